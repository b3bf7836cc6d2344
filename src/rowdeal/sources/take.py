"""Picking rows out of Arrow data.

Arrow's own `take` first joins all chunks of a column, which copies it and fails beyond 2 GiB, and
it has no kernel for some types.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from rowdeal import jit

kernels = jit.lazy("rowdeal.sources.take_kernels")

Rows = TypeVar("Rows", pa.Table, pa.RecordBatch)
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

LARGE_ROW = 4096  # from here on, a slice for each row costs less than a second copy
_PIECE_BYTES = 1 << 30  # well inside 32-bit offsets


def take_rows(data: Rows, indices: np.ndarray) -> Rows:
    """These rows (in range, repeats allowed) of a table or record batch, as the same kind."""
    indices = np.asarray(indices, np.int64)
    columns = [Chunks(column).take(indices) for column in data.columns]
    if isinstance(data, pa.Table):
        return table_of(columns, data.schema, len(indices))
    if not columns:
        return no_columns(len(indices))
    return pa.RecordBatch.from_arrays([one_array(column) for column in columns], schema=data.schema)


def numbers_to_arrow(values: np.ndarray) -> pa.Array:
    """Flat, native integers or floats. Unlike `pa.array`, this does not import pandas."""
    buffer = pa.py_buffer(np.require(values, requirements=["C", "A"]))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def no_columns(rows: int) -> pa.RecordBatch:
    """A batch that has only a row count."""
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], ["_"]).select([])


def table_of(
    columns: Sequence[pa.Array | pa.ChunkedArray], schema: pa.Schema, rows: int
) -> pa.Table:
    """A table of `rows` rows, even if there are no columns."""
    if not columns:
        return pa.Table.from_batches([no_columns(rows)])
    return pa.Table.from_arrays(columns, schema=schema)


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column in one piece, copied only if it has several."""
    if isinstance(column, pa.Array):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])


def batches_of(data: pa.Table | pa.RecordBatch, batch_rows: int) -> Iterator[pa.RecordBatch]:
    """The rows in batches of 1 to `batch_rows`, without a copy."""
    if not data.num_columns:
        for start in range(0, data.num_rows, batch_rows):
            yield no_columns(min(batch_rows, data.num_rows - start))
        return
    for batch in data.to_batches() if isinstance(data, pa.Table) else [data]:
        for start in range(0, batch.num_rows, batch_rows):
            yield batch.slice(start, batch_rows)


def size_of(data: pa.Array | pa.ChunkedArray | pa.RecordBatch | pa.Table) -> int:
    """The bytes that these rows take."""
    try:
        return data.nbytes
    except pa.ArrowTypeError:  # Arrow cannot measure a slice of a view type
        return data.get_total_buffer_size()


def fixed_size(kind: pa.DataType) -> float | None:
    """The bytes in one value, if all have the same."""
    if isinstance(kind, pa.BaseExtensionType):
        return fixed_size(kind.storage_type)
    if pa.types.is_fixed_size_list(kind):
        item = fixed_size(kind.value_type)
        return item and item * kind.list_size
    fixed = pa.types.is_primitive(kind) or isinstance(kind, pa.FixedSizeBinaryType)
    return max(kind.bit_width / 8, 1) if fixed and not pa.types.is_null(kind) else None


def group_rows(starts: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each run starts[p]:starts[p + 1] that holds some of the sorted `rows`: p, and where."""
    cuts = np.searchsorted(rows, starts)
    for part in np.flatnonzero(np.diff(cuts)).tolist():
        yield part, rows[cuts[part] : cuts[part + 1]] - starts[part]


def without_views(kind: pa.DataType) -> pa.DataType:
    """The type with each string or binary view in it replaced by the large form."""

    def plain(field: pa.Field) -> pa.Field:
        return field.with_type(without_views(field.type))

    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct([plain(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(plain(kind.key_field), plain(kind.item_field), kind.keys_sorted)
    if pa.types.is_list(kind):
        return pa.list_(plain(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(plain(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_field), kind.list_size)
    return kind


def is_list(kind: pa.DataType) -> bool:
    """True for every form of list, and false for maps."""
    types = pa.types
    views = types.is_list_view(kind) or types.is_large_list_view(kind)
    return (
        views or types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    )


def child_types(kind: pa.DataType) -> list[pa.DataType]:
    """The types one level down, through extensions and dictionaries."""
    if isinstance(kind, pa.BaseExtensionType):
        return child_types(kind.storage_type)
    if isinstance(kind, pa.DictionaryType):
        return child_types(kind.value_type)
    return [kind.field(index).type for index in range(kind.num_fields)]


def unwrap(array: pa.Array) -> pa.Array:
    """The same values, with no extension, dictionary, run-end or view encoding at the top."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return unwrap(array.storage)
    if pa.types.is_dictionary(kind):
        return unwrap(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(kind):
        import pyarrow.compute as pc

        return unwrap(pc.run_end_decode(array))
    is_view = pa.types.is_string_view(kind) or pa.types.is_binary_view(kind)
    return array.cast(without_views(kind)) if is_view else array


class Chunks:
    """One column, measured once so that rows can be taken from it many times."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        chunks = [column] if isinstance(column, pa.Array) else column.chunks
        self.type = column.type
        self._chunks = [chunk for chunk in chunks if len(chunk)]
        if _nests_fixed_lists(self.type):  # Arrow takes the wrong rows from a slice of these
            self._chunks = [
                pa.concat_arrays([chunk])
                if size_of(chunk) < chunk.get_total_buffer_size()
                else chunk
                for chunk in self._chunks
            ]
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        if pa.types.is_dictionary(self.type):  # taken rows share the dictionary
            self.row_bytes = self.type.index_type.bit_width / 8
        else:
            self.row_bytes = size_of(column) / max(len(column), 1)

    def take(self, rows: np.ndarray) -> pa.ChunkedArray:
        return pa.chunked_array(self._pieces(rows) if len(rows) else [], self.type)

    def take_into(self, rows: np.ndarray, allocate: Allocate) -> pa.Array | pa.ChunkedArray:
        """`take`, in one copy if the rows are numbers of one shape without nulls."""
        if self._addresses is None:
            return self.take(rows)
        bases, size = self._addresses
        out = allocate((len(rows), size), np.dtype(np.uint8))
        rows = np.ascontiguousarray(rows, np.int64)
        kernels.copy_rows(rows, self._starts[:-1], bases, size, out.ctypes.data)
        return from_bytes(self.type, len(rows), pa.py_buffer(out))

    @cached_property
    def _addresses(self) -> tuple[np.ndarray, int] | None:
        """Where row 0 would lie if each chunk began with it, and the size of a row."""
        size, firsts = int(fixed_size(self.type) or 0), list(map(first_byte, self._chunks))
        if not (size and firsts and all(firsts)):
            return None
        return np.array(firsts, np.int64) - self._starts[:-1] * size, size

    def _pieces(self, rows: np.ndarray) -> list[pa.Array]:
        if len(rows) == 1:
            return [self._take(rows)]
        if len(rows) * self.row_bytes <= _PIECE_BYTES:
            try:
                return [self._take(rows)]
            except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError):
                pass  # offsets overflow, or the chunks' dictionaries cannot be merged
        half = len(rows) // 2
        return self._pieces(rows[:half]) + self._pieces(rows[half:])

    def _take(self, rows: np.ndarray) -> pa.Array:
        if self.row_bytes >= LARGE_ROW:
            parts = np.searchsorted(self._starts, rows, "right") - 1
            places = zip(parts.tolist(), (rows - self._starts[parts]).tolist(), strict=True)
            return _joined([self._chunks[part].slice(row, 1) for part, row in places])
        if len(self._chunks) == 1:
            return _take_array(self._chunks[0], rows)
        wanted, back = np.unique(rows, return_inverse=True)
        groups = group_rows(self._starts, wanted)
        pieces = [_take_array(self._chunks[part], within) for part, within in groups]
        return _take_array(pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces), back)


def first_byte(array: pa.Array) -> int:
    """The address of numbers in fixed-size lists or not; 0 for other types, or if any is null."""
    kind = array.type
    if array.null_count or not len(array):
        return 0
    if isinstance(kind, pa.BaseExtensionType):
        return first_byte(array.storage)
    if pa.types.is_fixed_size_list(kind):
        size = kind.list_size
        return first_byte(array.values.slice(array.offset * size, len(array) * size))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_timestamp(kind):
        return array.buffers()[1].address + array.offset * kind.byte_width
    return 0


def from_bytes(kind: pa.DataType, count: int, data: pa.Buffer) -> pa.Array:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(from_bytes(kind.storage_type, count, data))
    if pa.types.is_fixed_size_list(kind):
        items = from_bytes(kind.value_type, count * kind.list_size, data)
        return pa.Array.from_buffers(kind, count, [None], children=[items])
    return pa.Array.from_buffers(kind, count, [None, data])


def _nests_fixed_lists(kind: pa.DataType, inside: bool = False) -> bool:
    fixed = pa.types.is_fixed_size_list(getattr(kind, "storage_type", kind))
    return (fixed and inside) or any(_nests_fixed_lists(t, fixed) for t in child_types(kind))


def _take_array(array: pa.Array, rows: np.ndarray) -> pa.Array:
    try:
        return array.take(numbers_to_arrow(rows))
    except pa.ArrowNotImplementedError:
        plain = without_views(array.type)
        if plain != array.type and len(rows) * 64 >= len(array):
            return array.cast(plain).take(rows).cast(array.type)
        if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
            with suppress(ValueError):  # pyarrow 18 cannot build views from buffers
                return _take_views(array, rows).cast(plain).cast(array.type)
        return _joined([array.slice(row, 1) for row in rows.tolist()])


def _take_views(array: pa.Array, rows: np.ndarray) -> pa.Array:
    """Take the 16-byte views as if they were the values, and point them at the same bytes."""
    buffers = array.buffers()
    views = pa.Array.from_buffers(pa.binary(16), len(array), buffers[:2], offset=array.offset)
    taken = views.take(numbers_to_arrow(rows))
    return pa.Array.from_buffers(array.type, len(rows), [*taken.buffers(), *buffers[2:]])


def _joined(slices: list[pa.Array]) -> pa.Array:
    array = pa.concat_arrays(slices)
    plain = without_views(array.type)
    # Joined views would hold on to every buffer of every slice.
    return array if plain == array.type else array.cast(plain).cast(array.type)
