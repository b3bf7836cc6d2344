"""Shapes of data that nothing was tuned for, and how one would hold and batch each by hand."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import rowdeal
from benchmarks import by_hand, workloads
from benchmarks.harness import scaled


@dataclass(frozen=True)
class Data:
    name: str
    rows: int
    make: Callable[[np.random.Generator, int], pa.Table]
    #: The columns of a matrix; without them there is one column, "x".
    stack: int = 0
    files: int = 2
    groups: int = 8

    def path(self) -> str:
        def write(folder: Path) -> None:
            rows = max(self.rows // self.files, 1)
            workloads.write_parts(
                folder, lambda rng, _: self.make(rng, rows), self.files, self.groups
            )

        return workloads.stored(write, f"shape_{self.name}")()

    @property
    def columns(self) -> Any:
        return rowdeal.stack(_names(self.stack)) if self.stack else "x"

    def hold(self, table: pa.Table) -> np.ndarray | pa.ListArray:
        """The rows in the form that is quickest to take from."""
        if self.stack:
            return by_hand.matrix(table)
        column = table["x"]
        if pa.types.is_fixed_size_list(column.type):
            return by_hand.vectors(column)
        return column.combine_chunks() if pa.types.is_list(column.type) else column.to_numpy()

    def times(self, factor: int) -> "Data":
        more = {"rows": self.rows * factor, "files": self.files * factor}
        return replace(self, name=f"{self.name}_{factor}x", **more)


def taking(held: np.ndarray | pa.ListArray) -> by_hand.Take:
    if isinstance(held, np.ndarray):
        return lambda rows: held.take(rows, axis=0)
    return lambda rows: by_hand.ragged(held.take(rows))


def _names(width: int) -> list[str]:
    return [f"x{number}" for number in range(width)]


def _floats(name: str, rows: int, width: int, **layout: int) -> Data:
    def make(rng: np.random.Generator, rows: int) -> pa.Table:
        return pa.table(list(rng.random((width, rows), np.float32)), names=_names(width))

    return Data(name, rows, make, width, **layout)


def _hashes(name: str, rows: int, width: int, **layout: int) -> Data:
    def make(rng: np.random.Generator, rows: int) -> pa.Table:
        return pa.table(list(rng.integers(-(2**63), 2**63, (width, rows))), names=_names(width))

    return Data(name, rows, make, width, **layout)


def _vectors(name: str, rows: int, width: int) -> Data:
    def make(rng: np.random.Generator, rows: int) -> pa.Table:
        return pa.table({"x": workloads.vectors(rng.random((rows, width), np.float32))})

    return Data(name, rows, make)


def _strings(rng: np.random.Generator, rows: int) -> pa.Table:
    offsets = np.concatenate([[0], np.cumsum(rng.integers(1000, 3000, rows))]).astype(np.int32)
    letters = rng.integers(97, 123, offsets[-1], np.uint8)
    return pa.table(
        {"x": pa.StringArray.from_buffers(rows, *map(pa.py_buffer, (offsets, letters)))}
    )


def _heavy_tail(rng: np.random.Generator, rows: int) -> pa.Table:
    lengths = (8 * rng.pareto(1.2, rows)).clip(0, 200_000).astype(int)
    return pa.table({"x": workloads.lists(rng.integers(1 << 20, size=lengths.sum()), lengths)})


def _one_column(rng: np.random.Generator, rows: int) -> pa.Table:
    return pa.table({"x": rng.random(rows, np.float32)})


TINY = _floats("tiny", 1000, 16, files=1, groups=1)
FEW = _floats("few", scaled(20_000, 1000), 16, files=1, groups=1)
FLOATS = _floats("floats", scaled(500_000, 5000), 16)
MANY = _floats("many", scaled(4_000_000, 5000), 8)
ONE_COLUMN = Data("one_column", scaled(4_000_000, 5000), _one_column)
WIDE = _floats("wide", scaled(4000, 64), 5000, files=1, groups=2)
HASHES = _hashes("hashes", scaled(500_000, 5000), 16)
SHORT_COLUMN = Data("short_column", scaled(1_000_000, 5000), _one_column)
FEW_HASHES = _hashes("few_hashes", scaled(50_000, 1000), 16)
STRINGS = Data("strings", scaled(32_000, 1000), _strings)
LISTS = Data("lists", scaled(250_000, 5000), _heavy_tail)
VECTORS = _vectors("vectors", scaled(4000, 64), 4096)
MEGABYTES = _vectors("megabytes", scaled(128, 32), 1 << 18)
TINY_FILES = _floats("tiny_files", 50 * scaled(10_000), 16, files=scaled(10_000), groups=1)
HUGE_GROUP = _hashes("huge_group", scaled(12_000_000), 32, files=1, groups=1)


@dataclass(frozen=True)
class Shape:
    what: str
    data: Data
    batch_size: int
    threads: int | None = None


SHAPES = {
    "1000_rows": Shape("1,000 rows", TINY, 100),
    "one_column": Shape("one column", ONE_COLUMN, 4096),
    "short_column": Shape("one column", SHORT_COLUMN, 4096),
    "few_hashes": Shape("16 int64 hashes", FEW_HASHES, 1024),
    "5000_columns": Shape("5,000 columns", WIDE, 128),
    "hashes": Shape("16 int64 hashes", HASHES, 1024),
    "long_strings": Shape("2 kB strings", STRINGS, 256),
    "heavy_tail": Shape("lists with a heavy tail", LISTS, 256),
    "16kb_rows": Shape("16 kB rows", VECTORS, 64),
    "1mb_rows": Shape("1 MB rows", MEGABYTES, 2),
    "tiny_files": Shape("10,000 tiny files", TINY_FILES, 1024),
    "huge_group": Shape("one 3 GB row group", HUGE_GROUP, 4096),
    "batch_1": Shape("batches of 1", FEW, 1),
    "batch_32": Shape("batches of 32", FLOATS, 32),
    "batch_million": Shape("batches of a million", MANY, scaled(1_000_000)),
    "one_thread": Shape("one thread", FLOATS, 1024, threads=1),
}
