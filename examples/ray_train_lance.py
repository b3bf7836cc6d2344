"""Ray Train on a Lance data set: a full shuffle, a lost worker, and an exact resume.

    python examples/ray_train_lance.py

It joins the cluster that RAY_ADDRESS names, or starts Ray on this machine. On several machines,
--folder must be one that all of them reach. One worker kills itself in the middle of an epoch, and
Ray Train restarts both from the last checkpoint, which holds the loader's position.
"""

import argparse
import os
import signal
import tempfile

import lance
import public_data
import pyarrow as pa
import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device, prepare_model
from torch import nn

import rowdeal
from rowdeal.torch import Loader

CHECKPOINT_STEPS = 30


def train(config):
    source, context = config["source"], ray.train.get_context()
    columns = ("pixels", "label", rowdeal.row_index())
    loader = Loader(source, 64, columns=columns, device=get_device())  # it finds its own rank
    torch.manual_seed(0)
    model = prepare_model(nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    uses = torch.zeros(len(source), dtype=torch.int64, device=get_device())  # only for the proof

    if resumed := ray.train.get_checkpoint():
        with resumed.as_directory() as folder:
            saved = torch.load(f"{folder}/rank-{context.get_world_rank()}.pt", get_device())
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        uses = saved["uses"]
    start = [loader.epoch, loader.step]

    def report(loss):
        total = uses.clone()
        torch.distributed.all_reduce(total)
        metrics = {"loss": loss.item(), "start": start, "uses": total.unique().tolist()}
        with tempfile.TemporaryDirectory() as folder:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**state, "uses": uses}, f"{folder}/rank-{context.get_world_rank()}.pt")
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))

    for _ in range(loader.epoch, config["epochs"]):
        for pixels, labels, rows in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pixels / 255), labels)
            loss.backward()
            optimizer.step()
            uses[rows] += 1
            if loader.step % CHECKPOINT_STEPS == 0:  # step 0 is the start of the next epoch
                report(loss)
            if (loader.epoch, loader.step) == (1, 35) and context.get_world_rank() and not resumed:
                os.kill(os.getpid(), signal.SIGKILL)


def main(folder, epochs):
    print(f"Data: {public_data.DIGITS_CREDIT}.")
    images, labels = public_data.digits()
    pixels = pa.FixedSizeListArray.from_arrays(images.ravel(), 784)
    lance.write_dataset(pa.table({"pixels": pixels, "label": labels}), f"{folder}/digits.lance")

    ray.init()
    source = rowdeal.ray.distribute(f"{folder}/digits.lance")
    result = TorchTrainer(
        train,
        train_loop_config={"source": source, "epochs": epochs},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=folder, failure_config=ray.train.FailureConfig(max_failures=1)
        ),
    ).fit()
    metrics = result.metrics
    print("The last workers started at epoch {}, step {}.".format(*metrics["start"]))
    print(f"Times that each row was trained on: {metrics['uses']}. Loss: {metrics['loss']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument(
        "--folder", help="where to make a temporary folder for data and checkpoints"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(scratch, options.epochs)
