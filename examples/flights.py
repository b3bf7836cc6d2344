"""Will a flight that has just left New York arrive more than 15 minutes late?

    python examples/flights.py

Two processes train one model with DistributedDataParallel, on monthly Parquet files. They stop in
the middle of an epoch, and two new processes carry on from the very next row.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import public_data
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn

import rowdeal
from rowdeal.torch import Loader

NUMBERS = ["dep_delay", "distance", "hour", "day"]
CATEGORIES = ["carrier", "origin", "dest", "month"]
LATE_MINUTES = 15
WORKERS, BATCH_SIZE, EPOCHS = 2, 1024, 3
STOP = 1, 50  # the epoch and step at which the first run ends


class LateArrival(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(size, 4) for size in sizes)
        self.scale = nn.BatchNorm1d(len(NUMBERS))
        width = len(NUMBERS) + 4 * len(sizes)
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers, codes):
        embedded = [embed(code) for embed, code in zip(self.embeddings, codes.T, strict=True)]
        return self.layers(torch.cat([self.scale(numbers), *embedded], 1))[:, 0]


def columns(vocabularies):
    """What a batch holds: a matrix of numbers, a matrix of codes, the delay and the row."""
    codes = [rowdeal.category(name, vocabulary=values) for name, values in vocabularies.items()]
    return rowdeal.stack(NUMBERS, "float32"), rowdeal.stack(codes), "arr_delay", rowdeal.row_index()


def train(checkpoint, stop):
    """One worker. It resumes from the checkpoint if there is one, and writes it when it ends."""
    context = rowdeal.get_context()
    vocabularies = context.inputs["vocabularies"]
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = LateArrival(list(map(len, vocabularies.values())))
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = Loader(context.inputs["train"], BATCH_SIZE, columns=columns(vocabularies))

    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    seen = {}
    for epoch in range(loader.epoch, EPOCHS):
        first, start, losses, rows = loader.step, time.perf_counter(), [], []
        for numbers, codes, delay, row in loader:
            late = (delay > LATE_MINUTES).float()
            loss = nn.functional.binary_cross_entropy_with_logits(parallel(numbers, codes), late)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            rows.append(row)
            if (loader.epoch, loader.step) == stop:
                break
        seen[epoch] = torch.cat(rows).numpy()
        if context.rank == 0:
            rate = context.world_size * len(seen[epoch]) / (time.perf_counter() - start)
            print(
                f"epoch {epoch}, steps {first + 1:3} to {first + len(losses):3} of {len(loader)}: "
                f"loss {np.mean(losses):.3f}, {rate:9,.0f} rows/s"
            )
        if (loader.epoch, loader.step) == stop:
            break

    if context.rank == 0:  # the loader's state is the same on every rank
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    dist.destroy_process_group()
    return seen


@torch.no_grad()
def evaluate(checkpoint, held_out, vocabularies):
    """The model's accuracy, and that of always answering "on time"."""
    model = LateArrival(list(map(len, vocabularies.values()))).eval()
    model.load_state_dict(torch.load(checkpoint)["model"])
    right = on_time = 0
    for numbers, codes, delay, _ in Loader(held_out, 8192, columns=columns(vocabularies)):
        right += ((model(numbers, codes) > 0) == (delay > LATE_MINUTES)).sum().item()
        on_time += (delay <= LATE_MINUTES).sum().item()
    return right / len(held_out), on_time / len(held_out)


def feeding_rate(source, vocabularies):
    """Shuffled rows a second with no model to wait for, after a first epoch."""
    with Loader(source, BATCH_SIZE, columns=columns(vocabularies)) as loader:
        list(loader)
        start = time.perf_counter()
        rows = sum(len(batch[0]) for batch in loader.steps(50 * len(loader)))
        return rows / (time.perf_counter() - start)


def main(folder):
    print(f"Will a flight arrive late?\nData: {public_data.FLIGHTS_CREDIT}.\n")
    table = public_data.flights()
    for month in range(1, 13):
        rows = table.filter(pc.field("month") == month)
        pq.write_table(rows, folder / f"2013-{month:02}.parquet")

    flights = rowdeal.open(folder / "*.parquet")
    arrived = flights.filter(pc.field("arr_delay").is_valid())
    training, held_out = arrived.split(0.9, 0.1)
    vocabularies = {name: arrived.vocabulary(name) for name in CATEGORIES}
    print(
        f"{len(flights):,} flights lie in 12 Parquet files. Of the {len(arrived):,} that arrived,"
    )
    print(f"{len(training):,} are for training and {len(held_out):,} are held out.")

    checkpoint = folder / "checkpoint.pt"
    launch = {"inputs": {"train": training, "vocabularies": vocabularies}, "gpus_per_worker": 0}
    print(f"\nTraining on {WORKERS} processes, until the middle of epoch {STOP[0]}:", flush=True)
    before = rowdeal.run_script(train, WORKERS, args=[checkpoint, STOP], **launch)
    print(f"\nResuming from the checkpoint, on {WORKERS} new processes:", flush=True)
    after = rowdeal.run_script(train, WORKERS, args=[checkpoint, None], **launch)

    early, late = (np.concatenate([seen[STOP[0]] for seen in run]) for run in (before, after))
    assert np.array_equal(np.sort(np.concatenate([early, late])), np.arange(len(training)))
    print(
        f"\nEpoch {STOP[0]} dealt {len(early):,} rows before the stop and {len(late):,} after it:"
    )
    print("every row exactly once.\n")

    accuracy, baseline = evaluate(checkpoint, held_out, vocabularies)
    print(f'Held-out accuracy  {accuracy:.1%}  (always saying "on time" gets {baseline:.1%})')
    print(f"The loader alone   {feeding_rate(training, vocabularies):,.0f} shuffled rows/s")


if __name__ == "__main__":
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it warns where DNS is absent
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
