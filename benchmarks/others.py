"""Other libraries' rows a second on clicks, as tensors in batches of 4,096."""

import contextlib
import itertools
import logging
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import pyarrow.parquet as pq
import torch

from benchmarks import by_hand, workloads
from benchmarks.harness import SCALE, fresh, rate, shared
from benchmarks.workloads import BATCH

#: How long a loader runs whose every batch costs the same, if its epoch would take minutes.
SECONDS = max(3 * SCALE, 0.3)


def clicks_tensors() -> tuple[torch.Tensor, torch.Tensor]:
    table = pq.read_table(workloads.clicks())
    features = by_hand.matrix(table.select(workloads.FEATURES))
    return torch.from_numpy(features), torch.from_numpy(table["label"].to_numpy())


def after_first(batches: Any) -> float:
    """The rate from the second batch on, which leaves out a start that an epoch would spread."""
    running = iter(batches)
    next(running)
    return rate(running, SECONDS)


def data_loader() -> float:
    dataset = torch.utils.data.TensorDataset(*clicks_tensors())
    loaders = [
        torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
        for workers in (0, 2)
    ]
    return max(map(after_first, loaders))


def hugging_face() -> float:
    import datasets

    dataset = datasets.Dataset(pq.read_table(workloads.clicks()), fingerprint="clicks")
    return after_first(dataset.shuffle(0, keep_in_memory=True).with_format("torch").iter(BATCH))


def polars_epochs() -> Any:
    """A function that gives one epoch. Whole columns are shuffled, then cut without a copy."""
    import polars

    frame = polars.read_parquet(workloads.clicks()).rechunk()

    def epoch() -> Iterator[dict[str, torch.Tensor]]:
        mixed = frame.sample(fraction=1.0, shuffle=True)
        columns = [torch.from_numpy(column.to_numpy()).split(BATCH) for column in mixed]
        names = frame.columns
        for batch in zip(*columns, strict=True):
            yield dict(zip(names, batch, strict=True))

    return epoch


def lance_take() -> float:
    import lance

    dataset = lance.dataset(workloads.clicks_lance())

    def take(rows: Any) -> dict[str, torch.Tensor]:
        rows.sort()  # the order within a batch does not matter, and Lance reads sorted rows faster
        table = dataset.take(rows)
        return {name: torch.from_numpy(table[name].to_numpy()) for name in table.column_names}

    return after_first(by_hand.shuffled(take, dataset.count_rows(), BATCH))


def lance_dataset_epochs() -> Any:
    """A function that gives the rate of `LanceDataset`, which reorders fixed batches."""
    from lance.sampler import ShardedBatchSampler
    from lance.torch.data import LanceDataset

    sampler, epochs = ShardedBatchSampler(0, 1, randomize=True), itertools.count()
    dataset = LanceDataset(workloads.clicks_lance(), BATCH, sampler=sampler)

    def measure() -> float:
        sampler.set_epoch(next(epochs))
        return rate(dataset, SECONDS / 2)

    return measure


def ray_materialized() -> float:
    return shared("ray-materialized", lambda: fresh(ray_epoch, workloads.clicks(), True))


def ray_from_files() -> float:
    return shared("ray-from-files", lambda: fresh(ray_epoch, workloads.clicks(), False))


def ray_epoch(path: str, materialize: bool, s3: dict[str, str] | None = None) -> float:
    """One epoch of `random_shuffle`, on a cluster whose workers have already run one."""
    with _ray_data() as data:
        import pyarrow.fs

        def epoch(dataset: Any) -> int:
            batches = dataset.random_shuffle().iter_batches(batch_size=BATCH, prefetch_batches=4)
            tensors = ({k: torch.from_numpy(v) for k, v in batch.items()} for batch in batches)
            return sum(len(batch["label"]) for batch in tensors)

        epoch(data.read_parquet(workloads.clicks_sample()))
        filesystem = s3 and pyarrow.fs.S3FileSystem(
            access_key=s3["key"],
            secret_key=s3["secret"],
            endpoint_override=s3["endpoint"],
            region="us-east-1",
        )
        start = time.perf_counter()
        dataset = data.read_parquet(path.removeprefix("s3://"), filesystem=filesystem)
        if materialize:
            dataset = dataset.materialize()
            start = time.perf_counter()
        return epoch(dataset) / (time.perf_counter() - start)


@contextlib.contextmanager
def _ray_data() -> Iterator[Any]:
    import psutil
    import ray.data

    quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
    # Enough for the table and its shuffled copies, so that Ray spills nothing.
    store = min(max(int(8e9 * SCALE), 200 << 20), psutil.virtual_memory().available // 2)
    # The folder's name is short because it holds sockets, whose paths are limited.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        ray.init("local", object_store_memory=store, _temp_dir=folder, **quiet)
        try:
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            ray.data.DataContext.get_current().enable_progress_bars = False
            yield ray.data
        finally:
            ray.shutdown()
