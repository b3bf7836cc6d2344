"""Seeded data sets. Each function gives a path, and makes the data the first time.

Sizes follow `--scale`. A group adds a data set of its own with the same decorator:

    @workloads.stored
    def photos(folder): ...     # fills the empty folder; callers write photos()
"""

import fcntl
import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import FOLDER, SCALE, scaled

CARDINALITIES = (2385, 201, 201, 6, 19, 1441, 201, 22, 156, 1216, 9216, 88999, 941792, 9405, 83332,
                 828767, 945195, 3, 50)  # fmt: skip
IDS = [f"id{number}" for number in range(len(CARDINALITIES))]
#: Every column of clicks but "label".
FEATURES = ["key", *IDS]
CLICKS_ROWS = 50 * scaled(200_000)
BATCH = 4096

#: The columns of the recommender rows, beside "label".
DENSE = [f"dense{number}" for number in range(13)]
CATEGORIES = [f"category{number}" for number in range(26)]
HISTORIES = [f"history{number}" for number in range(3)]

WIDE = [f"x{number}" for number in range(1000)]


def stored(make: Callable[[Path], object], name: str | None = None) -> Callable[[], str]:
    """Turn a function that fills a folder into one that gives the filled folder's path."""

    @functools.wraps(make)
    def find() -> str:
        folder = FOLDER / f"data-{SCALE:g}" / (name or make.__name__)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                draft = folder.with_suffix(".draft")
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                make(draft)
                draft.rename(folder)
        return str(folder)

    return find


def write_parts(
    folder: Path, make: Callable[[np.random.Generator, int], pa.Table], files: int, groups: int = 5
) -> None:
    """Snappy Parquet files of `make(rng, file number)`, each in `groups` row groups."""
    for number in range(files):
        table = make(np.random.default_rng(number), number)
        size = -(-len(table) // groups)
        pq.write_table(table, folder / f"part-{number:05}.parquet", row_group_size=size)


def lists(values: np.ndarray, lengths: np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values)


def vectors(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def clicks_part(rng: np.random.Generator, number: int, rows: int = CLICKS_ROWS // 10) -> pa.Table:
    ids = {
        name: rng.integers(size, size=rows) for name, size in zip(IDS, CARDINALITIES, strict=True)
    }
    return pa.table({"key": np.arange(rows) + number * rows, **ids, "label": rng.random(rows)})


@stored
def clicks(folder: Path) -> None:
    """10 M rows of an int64 key, 19 int64 ids and a float64 label, in 10 files of 5 row groups."""
    write_parts(folder, clicks_part, files=10)


@stored
def clicks_10x(folder: Path) -> None:
    """100 M rows of the same, in 100 files."""
    write_parts(folder, clicks_part, files=100)


@stored
def clicks_lance(folder: Path) -> None:
    import lance
    import pyarrow.dataset

    lance.write_dataset(pyarrow.dataset.dataset(clicks()).scanner().to_reader(), folder)


@stored
def tokens(folder: Path) -> None:
    """500 k lists of int32 in "tokens", with lognormal lengths near 200."""

    def part(rng: np.random.Generator, number: int) -> pa.Table:
        lengths = rng.lognormal(np.log(200), 0.5, scaled(50_000)).astype(int).clip(1, 2048)
        values = rng.integers(1, 50_000, lengths.sum(), dtype=np.int32)
        return pa.table({"tokens": lists(values, lengths)})

    write_parts(folder, part, files=10)


@stored
def recommender(folder: Path) -> None:
    """2 M rows of 13 floats with nulls, 26 string categories, 3 id lists and a label."""

    def part(rng: np.random.Generator, number: int) -> pa.Table:
        rows, columns = scaled(200_000), {}
        for name in DENSE:
            columns[name] = pa.array(rng.random(rows, np.float32), mask=rng.random(rows) < 0.1)
        for name, size in zip(CATEGORIES, np.geomspace(4, 100_000, 26).astype(int), strict=True):
            words = pa.array([f"{word * 2654435761 % 2**32:08x}" for word in range(size)])
            columns[name] = words.take((size * rng.random(rows) ** 3).astype(int))  # skewed
        for name in HISTORIES:
            lengths = rng.poisson(8, rows)
            columns[name] = lists(rng.integers(1_000_000, size=lengths.sum()), lengths)
        return pa.table({**columns, "label": (rng.random(rows) < 0.2).astype(np.float32)})

    write_parts(folder, part, files=10, groups=2)


@stored
def wide(folder: Path) -> None:
    """200 k rows of 1,000 float32 columns."""

    def part(rng: np.random.Generator, number: int) -> pa.Table:
        return pa.table(list(rng.random((len(WIDE), scaled(50_000)), np.float32)), names=WIDE)

    write_parts(folder, part, files=4, groups=2)


@stored
def embeddings(folder: Path) -> None:
    """250 k rows of 768 float32 in "embedding", a fixed-size list."""

    def part(rng: np.random.Generator, number: int) -> pa.Table:
        return pa.table({"embedding": vectors(rng.random((scaled(50_000), 768), np.float32))})

    write_parts(folder, part, files=5)


@stored
def clicks_sample(folder: Path) -> None:
    """2,000 rows of clicks, at any scale."""
    write_parts(folder, functools.partial(clicks_part, rows=1000), files=2, groups=1)
