"""Hand-written epochs that keep only a part of the rows in memory."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import by_hand
from benchmarks.shape_data import Data, Shape, taking

_rng = np.random.default_rng(0)


def _row_groups(data: Data) -> list[tuple[pq.ParquetFile, int]]:
    files = map(pq.ParquetFile, sorted(Path(data.path()).iterdir()))
    return [(file, group) for file in files for group in range(file.num_row_groups)]


def _batches(shape: Shape, table: pa.Table) -> Iterator[Any]:
    return by_hand.shuffled(taking(shape.data.hold(table)), len(table), shape.batch_size)


def through_buckets(shape: Shape, buckets: int) -> Iterator[Any]:
    """A full shuffle in two passes: rows go to random files, and each file is shuffled."""
    groups = _row_groups(shape.data)
    schema = groups[0][0].schema_arrow
    with tempfile.TemporaryDirectory(dir=os.environ["ROWDEAL_BENCH_RUN"]) as folder:
        paths = [f"{folder}/{number}" for number in range(buckets)]
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(pa.ipc.new_file(path, schema)) for path in paths]
            for file, group in groups:
                table = file.read_row_group(group)
                parts = np.array_split(_rng.permutation(len(table)), buckets)
                for writer, rows in zip(writers, parts, strict=True):
                    writer.write(table.take(np.sort(rows)))
        for path in paths:
            with pa.memory_map(path) as mapped:
                if len(table := pa.ipc.open_file(mapped).read_all()):
                    yield from _batches(shape, table)


def through_windows(shape: Shape, windows: int) -> Iterator[Any]:
    """Row groups in random order, and the rows of several shuffled together."""
    groups = _row_groups(shape.data)
    for numbers in np.array_split(_rng.permutation(len(groups)), windows):
        tables = [groups[number][0].read_row_group(groups[number][1]) for number in numbers]
        yield from _batches(shape, pa.concat_tables(tables))


def point_reads(kind: str, path: str) -> by_hand.Take:
    if kind == "npy":
        return taking(np.load(path, mmap_mode="r"))
    import lance

    dataset = lance.dataset(path)
    return lambda rows: by_hand.vectors(dataset.take(rows)["x"])
