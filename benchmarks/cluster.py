"""A Ray cluster of two nodes on loopback, with a trainer on each."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import psutil
import ray
import ray.data
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import rowdeal.torch
from benchmarks import workloads
from benchmarks.harness import SCALE, Result, case, fresh, rows_in
from benchmarks.workloads import BATCH
from ray_cluster import start_cluster

NODES = 2
LATER_EPOCHS = 3
BASELINE = "Ray Data `random_shuffle` + `streaming_split`, materialized"
QUIET = {"RAY_LOG_TO_DRIVER": "0"}


class Trainer:
    """Takes its rows as a dict of tensors, and does nothing with them."""

    def use_source(self, source: Any, rank: int) -> None:
        loader = rowdeal.torch.Loader(source, BATCH, rank=rank, world_size=NODES)
        self._batches = lambda: loader

    def use_shard(self, shard: Any) -> None:
        self._batches = lambda: (
            {name: torch.from_numpy(column) for name, column in batch.items()}
            for batch in shard.iter_batches(batch_size=BATCH, prefetch_batches=4)
        )

    def epochs(self, count: int) -> int:
        return sum(rows_in(batch) for _ in range(count) for batch in self._batches())


def with_rowdeal(path: str, trainers: list[Any]) -> None:
    source = rowdeal.ray.distribute(path)
    ray.get([trainer.use_source.remote(source, rank) for rank, trainer in enumerate(trainers)])


def with_ray_data(path: str, trainers: list[Any]) -> None:
    ray.data.DataContext.get_current().enable_progress_bars = False
    homes = [node["NodeID"] for node in ray.nodes()]
    shuffled = ray.data.read_parquet(path).materialize().random_shuffle()
    shards = shuffled.streaming_split(NODES, locality_hints=homes)
    ray.get([t.use_shard.remote(shard) for t, shard in zip(trainers, shards, strict=True)])


def rates(begin: Callable[[str, list[Any]], None], path: str) -> tuple[float, float]:
    """Rows a second from the files to the end of the first epoch, and in the epochs after it."""
    logging.disable(logging.WARNING)
    # Enough for Ray Data's table and its shuffled copies, so that it spills nothing.
    store = min(max(int(4e9 * SCALE), 200 << 20), psutil.virtual_memory().available // 4)
    # Each node has a CPU for its trainer and one for Ray Data's tasks.
    with start_cluster(NODES, cpus=2, store_bytes=store):
        homes = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
        actor = ray.remote(num_cpus=1)(Trainer)
        trainers = [actor.options(scheduling_strategy=home).remote() for home in homes]

        def epochs(count: int) -> int:
            return sum(ray.get([trainer.epochs.remote(count) for trainer in trainers]))

        begin(workloads.clicks_sample(), trainers)  # trainers and workers import their libraries
        epochs(1)
        start = time.perf_counter()
        begin(path, trainers)
        first = epochs(1) / (time.perf_counter() - start)
        start = time.perf_counter()
        return first, epochs(LATER_EPOCHS) / (time.perf_counter() - start)


@case
def two_trainers() -> Iterator[Result]:
    path = workloads.clicks()
    with mock.patch.dict(os.environ, QUIET):  # Ray reads this when it is imported
        ours, theirs = (fresh(rates, begin, path) for begin in (with_rowdeal, with_ray_data))
    what = "clicks, 2 nodes, 2 trainers"
    yield Result(f"{what}, later epochs", ours[1], theirs[1], BASELINE, at_least=5)
    yield Result(f"{what}, first epoch, from the files", ours[0], theirs[0], BASELINE, at_least=3)
