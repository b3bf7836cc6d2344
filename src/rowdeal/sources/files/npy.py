"""NumPy's .npy files, read with plain reads: a mapped file that shrinks kills the process."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.arrays import array_to_arrow, arrow_type
from rowdeal.sources.files.store import File, Handle, Store
from rowdeal.sources.files.tables import Batches, TableFiles
from rowdeal.sources.take import LARGE_ROW, Allocate, Chunks, no_columns, take_rows

_GROUP_BYTES = 16 << 20
_GAP_BYTES = 8 << 10  # reading this much costs less than another call


class _Header(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def group_rows(self) -> int:
        return max(_GROUP_BYTES // max(self.row_bytes, 1), 1)


class NpyFiles(TableFiles):
    """Plain arrays have the one column "data"; structured ones have a column for each field."""

    remedy = "If it is truncated or damaged, replace it; if it is not .npy, move it away."

    def __init__(self, store: Store, files: Sequence[File], constants: dict[str, pa.Array]) -> None:
        self._headers: dict[int, _Header] = {}
        super().__init__(store, files, constants)
        headers = [self._headers[index] for index in range(len(files))]
        self._firsts = np.cumsum([0] + [header.shape[0] for header in headers])
        self.random_access = not any(header.fortran for header in headers)
        if not constants and not any(header.dtype.names for header in headers):
            self.form = "array"

    def _inspect(self, index: int, handle: Handle) -> tuple[pa.Schema, Sequence[int]]:
        source, name = handle.stream, self._file_name(index)
        version, _ = np.lib.format.read_magic(source)
        if version == 1:
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(source)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(source, 1 << 20)
        if version == 3 and dtype.names:  # version 2's layout, in UTF-8
            dtype.names = tuple(field.encode("latin-1").decode() for field in dtype.names)
        if dtype.hasobject:
            raise DataError(f"{name} holds pickled objects. Save numbers or strings, or Parquet.")
        if not shape:
            raise DataError(f"{name} holds one value and no rows. Save an array of rows.")
        header = _Header(source.tell(), shape, dtype, fortran and math.prod(shape[1:]) > 1)
        if (size := header.offset + shape[0] * header.row_bytes) != self.files[index].size:
            raise OSError(f"it has {self.files[index].size} bytes, and its header implies {size}")
        self._headers[index] = header
        columns = _columns(np.empty((0, *shape[1:]), dtype))
        schema = pa.schema((n, arrow_type(a.dtype, a.shape[1:])) for n, a in columns.items())
        step = header.group_rows
        return schema, [min(step, shape[0] - first) for first in range(0, shape[0], step)]

    def _batches(
        self, index: int, handle: Handle, group: int, columns: list[str], rows: range
    ) -> Batches:
        header = self._headers[index]
        base = group * header.group_rows
        for first in rows:
            count = min(rows.step, rows.stop - first)
            yield _batch(_run(handle, header, base + first, count), columns)

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return self.take_into(rows, columns, np.empty)

    def take_into(self, rows: np.ndarray, columns: Sequence[str], allocate: Allocate) -> pa.Table:
        if not self.random_access:
            return super().take(rows, columns)
        owners = np.searchsorted(self._firsts, rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(rows) else []
        schema = self._selected(columns)

        def from_one_file(places: np.ndarray) -> pa.RecordBatch:
            index = int(owners[places[0]])
            stored = self._stored(index, columns)
            if not stored:
                return self._complete(index, no_columns(len(places)), schema)
            header, within = self._headers[index], rows[places] - self._firsts[index]
            array = allocate((len(places), *header.shape[1:]), header.dtype)
            with self._open(index) as handle:
                offsets = header.offset + within * header.row_bytes
                if header.row_bytes < LARGE_ROW or not handle.read_rows(offsets, array):
                    _gather(handle, header, within, array)
                handle.check()
            return self._complete(index, _batch(array, stored), schema)

        table = pa.Table.from_batches(self.store.map(from_one_file, parts), schema)
        if len(parts) < 2 or not columns:
            return table
        back = np.argsort(order)
        if allocate is np.empty:  # no loader asks, so no kernel is worth loading
            return take_rows(table, back)
        return pa.table([Chunks(c).take_into(back, allocate) for c in table.columns], schema=schema)


def _columns(array: np.ndarray) -> dict[str, np.ndarray]:
    return {name: array[name] for name in array.dtype.names or ()} or {"data": array}


def _batch(array: np.ndarray, columns: list[str]) -> pa.RecordBatch:
    found = _columns(array)
    return pa.record_batch([array_to_arrow(found[name]) for name in columns], columns)


def _run(handle: Handle, header: _Header, first: int, count: int) -> np.ndarray:
    """`count` rows from `first` on."""
    shape = (count, *header.shape[1:])
    if not header.fortran:
        (data,) = handle.ranges(
            [(header.offset + first * header.row_bytes, count * header.row_bytes)]
        )
        return np.ndarray(shape, header.dtype, data)
    size, total = header.dtype.itemsize, header.shape[0]
    starts = [header.offset + (item * total + first) * size for item in range(math.prod(shape[1:]))]
    data = b"".join(handle.ranges([(start, count * size) for start in starts]))
    return np.ndarray(shape, header.dtype, data, order="F")


def _gather(handle: Handle, header: _Header, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with these rows, by one read for each run of rows that lie close together."""
    size = header.row_bytes
    order = np.argsort(rows)
    wanted = rows[order]
    apart = (np.diff(wanted) - 1) * size > _GAP_BYTES
    begins = np.flatnonzero(np.r_[True, apart | (np.diff(wanted // header.group_rows) > 0)])
    ends = np.r_[begins[1:], len(rows)]
    lengths = wanted[ends - 1] - wanted[begins] + 1
    before = np.cumsum(lengths) - lengths
    places = wanted + np.repeat(before - wanted[begins], ends - begins)  # among all rows read
    # A group's worth at a time, since the gaps may be far larger than the rows.
    rounds = np.flatnonzero(np.diff(before // header.group_rows)) + 1
    for runs in np.split(np.arange(len(begins)), rounds):
        offsets = (header.offset + wanted[begins[runs]] * size).tolist()
        data = b"".join(
            handle.ranges(list(zip(offsets, (lengths[runs] * size).tolist(), strict=True)))
        )
        read = np.ndarray((lengths[runs].sum(), *header.shape[1:]), header.dtype, data)
        span = slice(begins[runs[0]], ends[runs[-1]])
        out[order[span]] = read[places[span] - before[runs[0]]]
