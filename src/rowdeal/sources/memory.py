"""Rows that lie in this process's memory, converted to Arrow only as they are read."""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.arrays import array_to_arrow, arrow_type
from rowdeal.sources.limits import MAX_DEPTH
from rowdeal.sources.reader import Reader, partitions_of
from rowdeal.sources.take import Allocate, Chunks, batches_of, size_of, table_of

CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)


class Column(ABC):
    """One column in memory."""

    type: pa.DataType
    #: What must stay alive for the values to stay as they are.
    owner: object = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "owner"}

    @abstractmethod
    def get(self, rows: slice | np.ndarray) -> pa.Array | pa.ChunkedArray:
        """A run of rows, or these row numbers."""

    def take_into(self, rows: np.ndarray, allocate: Allocate) -> pa.Array | pa.ChunkedArray:
        return self.get(rows)

    @abstractmethod
    def row_bytes(self) -> float: ...

    def has_nulls(self) -> bool | None:
        """Of integers or booleans; None if only reading them tells."""
        return None


class ArrowColumn(Column):
    def __init__(self, values: pa.Array | pa.ChunkedArray) -> None:
        self.values = values
        self.type = values.type

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self.values, "type": self.type}

    @cached_property
    def _chunks(self) -> Chunks:
        return Chunks(self.values)

    def get(self, rows: slice | np.ndarray) -> pa.Array | pa.ChunkedArray:
        return self.values[rows] if isinstance(rows, slice) else self._chunks.take(rows)

    def take_into(self, rows: np.ndarray, allocate: Allocate) -> pa.Array | pa.ChunkedArray:
        return self._chunks.take_into(rows, allocate)

    def row_bytes(self) -> float:
        return self._chunks.row_bytes

    def has_nulls(self) -> bool | None:
        return self.values.null_count > 0


class ArrayColumn(Column):
    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.type = arrow_type(values.dtype, values.shape[1:])

    def get(self, rows: slice | np.ndarray) -> pa.Array:
        values = self.values
        if isinstance(rows, np.ndarray) and _takes_well(values):
            return array_to_arrow(values.take(rows, axis=0))
        return array_to_arrow(values[rows])

    def take_into(self, rows: np.ndarray, allocate: Allocate) -> pa.Array:
        values = self.values
        if (
            type(values) is not np.ndarray
            or values.dtype.kind not in "biuf"
            or not _takes_well(values)
        ):
            return self.get(rows)
        out = allocate((len(rows), *values.shape[1:]), values.dtype)
        # The default mode would take into a buffer first.
        return array_to_arrow(values.take(rows, 0, out, "clip"))

    def row_bytes(self) -> float:
        return self.values[:1].nbytes

    def has_nulls(self) -> bool | None:
        return bool(np.ma.is_masked(self.values))


def _takes_well(values: np.ndarray) -> bool:
    """`take` beats indexing, but it copies all of an array that is strided or unaligned."""
    return values.flags.c_contiguous and values.flags.aligned


class CastColumn(Column):
    def __init__(self, column: Column, kind: pa.DataType) -> None:
        self._column, self.type = column, kind

    def get(self, rows: slice | np.ndarray) -> pa.Array | pa.ChunkedArray:
        return self._column.get(rows).cast(self.type)

    def row_bytes(self) -> float:
        return self._column.row_bytes()


def shaped(lists: Column, shape: Sequence[int | None]) -> Column:
    """Nested lists whose lengths are known, as fixed-size lists. None is a length that varies."""
    kind = lists.type
    for _ in shape:
        kind = kind.value_type
    for size in reversed(shape):
        kind = pa.list_(kind, -1 if size is None else size)
    return CastColumn(lists, kind)


class UnreadableColumn(Column):
    """Values that have no Arrow type. They fail when they are read, not before."""

    type = pa.null()

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def get(self, rows: slice | np.ndarray) -> pa.Array:
        raise TypeError(self._reason)

    def row_bytes(self) -> float:
        return 0


def object_column(values: np.ndarray, nan_is_null: bool) -> Column:
    try:
        return _ObjectColumn(values, nan_is_null)
    except CONVERSION_ERRORS as error:
        return UnreadableColumn(str(error))


class _ObjectColumn(Column):
    def __init__(self, values: np.ndarray, nan_is_null: bool) -> None:
        self.values = values
        self._nan_is_null = nan_is_null
        self._blank: np.ndarray | None = None
        self.type = self._infer()

    def _infer(self) -> pa.DataType:
        first = next((value for value in self.values if not _is_missing(value)), None)
        if isinstance(first, np.ndarray) and first.ndim > 1:  # Arrow converts only flat ones
            self._blank = np.zeros_like(first)
            return arrow_type(first.dtype, first.shape)
        if _is_too_deep(first):  # Arrow would overflow the stack
            raise TypeError(f"its values are nested more than {MAX_DEPTH} deep")
        kind = pa.infer_type(self.values, from_pandas=self._nan_is_null)
        if pa.types.is_date(kind) and any(isinstance(v, datetime.datetime) for v in self.values):
            raise TypeError("it holds both dates and datetimes")
        if pa.types.is_timestamp(kind) and any(
            getattr(v, "nanosecond", 0) > 0 for v in self.values
        ):
            return pa.timestamp("ns", kind.tz)
        return kind

    def get(self, rows: slice | np.ndarray) -> pa.Array | pa.ChunkedArray:
        values = self.values[rows]
        if self._blank is None:
            return pa.array(values, self.type, from_pandas=self._nan_is_null)
        missing = np.array([_is_missing(value) for value in values], bool)
        cells = [self._blank, *(self._blank if _is_missing(v) else v for v in values)]
        array = array_to_arrow(np.stack(cells, dtype=self._blank.dtype, casting="safe")[1:])
        return array.take(pa.array(np.arange(len(array)), mask=missing)) if missing.any() else array

    def row_bytes(self) -> float:
        sample = np.arange(0, len(self.values), len(self.values) // 16 + 1)
        try:
            return size_of(self.get(sample)) / max(len(sample), 1)
        except CONVERSION_ERRORS:
            return 8  # reading the column reports it


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _is_too_deep(value: object) -> bool:
    """Judged by the first item of each list or dict."""
    for _ in range(MAX_DEPTH + 1):
        if not isinstance(value, list | tuple | dict):
            return False
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return True


def even_partitions(rows: int) -> np.ndarray:
    """Partition sizes that depend only on the row count. Saved `Window` states point into them."""
    return partitions_of(rows, min(max(-(-rows // 64), 256), 1 << 16))


class MemoryReader(Reader):
    random_access = True
    in_memory = True

    def __init__(self, schema: pa.Schema, columns: Sequence[Column], rows: int, label: str) -> None:
        self.schema = schema
        self._columns = dict(zip(schema.names, columns, strict=True))
        self._label = label
        self._set_partitions(even_partitions(rows))

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        first = int(self.starts[partition])
        return self.batches(columns, first + start, first + stop, batch_rows)

    def batches(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """The rows start:stop. Unlike `scan`, a batch does not end where a partition does."""
        for begin in range(start, stop, batch_rows):
            end = min(begin + batch_rows, stop)
            yield from batches_of(self._get(slice(begin, end), end - begin, columns), batch_rows)

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return self._get(rows, len(rows), columns)

    def take_into(self, rows: np.ndarray, columns: Sequence[str], allocate: Allocate) -> pa.Table:
        return self._table(lambda column: column.take_into(rows, allocate), len(rows), columns)

    def name(self, partition: int) -> str:
        return self._label

    def row_bytes(self, columns: Sequence[str]) -> float:
        return sum(self._columns[name].row_bytes() for name in columns)

    def known_nulls(self, columns: Sequence[str]) -> dict[str, bool]:
        return {n: has for n in columns if (has := self._columns[n].has_nulls()) is not None}

    def _get(self, rows: slice | np.ndarray, count: int, columns: Sequence[str]) -> pa.Table:
        return self._table(lambda column: column.get(rows), count, columns)

    def _table(self, get: Callable[[Column], Any], count: int, columns: Sequence[str]) -> pa.Table:
        arrays = []
        for name in columns:
            try:
                arrays.append(get(self._columns[name]))
            except CONVERSION_ERRORS as error:
                raise DataError(
                    f"column {name!r} of {self._label} cannot be read: {error}. Convert it to "
                    "values of one type, or leave it out of `columns`."
                ) from error
        return table_of(arrays, self.schema_of(columns), count)


def open_table(table: pa.Table, label: str = "the Arrow table") -> MemoryReader:
    columns = [ArrowColumn(column) for column in table.columns]
    return MemoryReader(table.schema, columns, table.num_rows, label)


def open_column(field: pa.Field, column: Column, rows: int, label: str) -> MemoryReader:
    """One bare array or series."""
    reader = MemoryReader(pa.schema([field]), [column], rows, label)
    reader.form = "array"
    return reader


def open_arrow_array(array: pa.Array | pa.ChunkedArray, name: str = "data") -> MemoryReader:
    return open_column(pa.field(name, array.type), ArrowColumn(array), len(array), "the array")


def open_array(array: np.ndarray) -> MemoryReader:
    """A NumPy array. The fields of a flat structured one are its columns."""
    if not array.ndim:
        raise DataError("an array needs an axis of rows, and this is a single value")
    if not isinstance(array, np.ma.MaskedArray):
        array = np.asarray(array)
    if array.dtype.names and array.ndim == 1:
        columns = [_column(array[name]) for name in array.dtype.names]
        schema = pa.schema(zip(array.dtype.names, [c.type for c in columns], strict=True))
        return MemoryReader(schema, columns, len(array), "the array")
    column = _column(array)
    return open_column(pa.field("data", column.type), column, len(array), "the array")


def open_tensor(tensor: Any) -> MemoryReader:
    """A torch tensor."""
    if tensor.device.type != "cpu":
        raise DataError(f"the tensor is on {tensor.device}: pass tensor.cpu()")
    import torch

    if tensor.layout != torch.strided:
        raise DataError("the tensor is sparse: pass tensor.to_dense()")
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return open_array(tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return open_array(tensor.numpy(force=True))


def _column(array: np.ndarray) -> Column:
    if array.dtype != object:
        return ArrayColumn(array)
    if not len(array):
        return object_column(np.empty(0, object), nan_is_null=False)
    if array.ndim > 1:  # such as `frame.to_numpy()` gives: rows of one shape
        lists = _column(np.fromiter(array.tolist(), object, len(array)))
        return shaped(lists, array.shape[1:]) if lists.type.num_fields else lists
    if isinstance(array, np.ma.MaskedArray):
        array = np.fromiter(array.tolist(), object, len(array))
    # What pandas hands over as objects has NaN for a missing string or list.
    first = next((value for value in array if not _is_missing(value)), 0.0)
    return object_column(array, nan_is_null=not isinstance(first, float))
