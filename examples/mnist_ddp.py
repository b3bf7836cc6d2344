"""Handwritten digits, learnt with plain DistributedDataParallel on any number of processes.

    torchrun --nproc-per-node 2 examples/mnist_ddp.py

The loader finds its rank by itself, so there is no sampler and no set_epoch.
"""

import argparse

import public_data
import torch
import torch.distributed as dist
from torch import nn

import rowdeal
from rowdeal.torch import Loader


def main(epochs):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)

    images, labels = public_data.digits()
    training, held_out = rowdeal.open({"image": images, "label": labels}).split(0.9, 0.1)
    columns = rowdeal.col("image", "float32", shape=(1, 28, 28)), "label"
    train_loader = Loader(training, batch_size=32, columns=columns)
    test_loader = Loader(held_out, batch_size=256, columns=columns, shuffle=False)
    if dist.get_rank() == 0:
        print(f"Data: {public_data.DIGITS_CREDIT}.")

    for epoch in range(epochs):
        for x, y in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(x / 255), y).backward()
            optimizer.step()

        # Each held-out row goes to exactly one rank, so the sums are exact.
        counts = torch.zeros(2, dtype=torch.int64)
        with torch.no_grad():
            for x, y in test_loader:
                counts += torch.tensor([(model(x / 255).argmax(1) == y).sum(), len(y)])
        dist.all_reduce(counts)
        if dist.get_rank() == 0:
            right, total = counts.tolist()
            print(f"epoch {epoch}: held-out accuracy {right / total:.1%} on {total} digits")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    main(parser.parse_args().epochs)
