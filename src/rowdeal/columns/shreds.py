"""Any Arrow type as fields, and back, with nothing lost.

A type is a tree, and each node keeps its null flags and its lengths, type codes or values in
fields of its own. Outside lists a row has a fixed number of entries of a node, so those fields are
fixed; inside lists they are `Runs`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.columns import buffers
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Encoded, Fetched, Field, Runs

#: Which entries of a node each row has: so many each, or those between its offsets.
Extent = int | np.ndarray
#: The place of a node: the column's name, then the number of each child on the way down.
Path = tuple[Any, ...]
Dictionaries = Mapping[Path, pa.Array]

_BOOL, _BYTE, _INT64 = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int64)


class TooLarge(DataError):
    """The rows are more than one array of their type can hold."""


class Node(ABC):
    def __init__(self, type: pa.DataType, path: Path) -> None:
        self.type, self.path = type, path

    @abstractmethod
    def fields(self, width: int | None) -> Iterator[Field]:
        """The fields, if each row has `width` entries; None where rows differ."""

    @abstractmethod
    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]: ...

    @abstractmethod
    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        """The array of `count` entries, from as many of `fields` as this node has."""

    def _narrow(self, values: np.ndarray, dtype: Any) -> pa.Buffer:
        """Rising offsets in the type's own width."""
        if len(values) and values[-1] > np.iinfo(dtype).max:
            raise TooLarge(
                f"column {self.path[0]!r} has more in one batch than an array of {self.type} "
                "holds; lower batch_size, or store the column in the type's large form"
            )
        return pa.py_buffer(values.astype(dtype, copy=False))


def node(type: pa.DataType, path: Path, dictionaries: Dictionaries) -> Node:
    def child(number: int, type: pa.DataType) -> Node:
        return node(type, (*path, number), dictionaries)

    if isinstance(type, pa.BaseExtensionType):
        return _Extension(type, path, child(0, type.storage_type))
    if isinstance(type, pa.DictionaryType):
        if path in dictionaries:
            return _Codes(type, path, dictionaries[path])
        return _Decoded(type, path, child(0, type.value_type))
    if isinstance(type, pa.RunEndEncodedType):
        return _RunEnds(type, path, child(0, type.value_type))
    if pa.types.is_null(type):
        return _Null(type, path)
    if type.num_fields or pa.types.is_struct(type):
        children = [child(i, type.field(i).type) for i in range(type.num_fields)]
        if isinstance(type, pa.UnionType):
            return _Union(type, path, children)
        if isinstance(type, pa.StructType | pa.FixedSizeListType):
            return _Aligned(type, path, children)
        return _List(type, path, children[0])
    if buffers.is_text(type) and not pa.types.is_fixed_size_binary(type):
        return _Text(type, path)
    return _Fixed(type, path)


def _field(dtype: np.dtype, width: int | None, times: int = 1) -> Field:
    return Field(dtype, (width * times,) if width and times else None)


def _emit(values: np.ndarray, extent: Extent, rows_of: int = 1) -> Encoded:
    """Values, `rows_of` for each entry, as a field."""
    if isinstance(extent, int):
        return [values.reshape(-1, extent * rows_of)]
    return Runs(values, extent if rows_of == 1 else extent * rows_of)


def _flat(fetched: Fetched) -> np.ndarray:
    return fetched.values if isinstance(fetched, Runs) else fetched.reshape(-1)


def _through(offsets: np.ndarray, extent: Extent) -> np.ndarray:
    """The rows' extent among the items that their entries have between `offsets`."""
    return np.ascontiguousarray(offsets[::extent]) if isinstance(extent, int) else offsets[extent]


def _flags(array: pa.Array, extent: Extent) -> Encoded:
    null = buffers.nulls(array)
    return _emit(np.zeros(len(array), bool) if null is None else null, extent)


class _Null(Node):
    def fields(self, width: int | None) -> Iterator[Field]:
        return iter(())

    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        return iter(())

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        return pa.nulls(count)


class _Fixed(Node):
    """Values of one size, whatever they mean."""

    def __init__(self, type: pa.DataType, path: Path) -> None:
        super().__init__(type, path)
        size = type.bit_width // 8
        if pa.types.is_boolean(type):
            self._dtype: np.dtype = _BOOL
        elif pa.types.is_fixed_size_binary(type):
            self._dtype = _BYTE
        else:  # integers stay integers, which the store can narrow
            letter = "u" if pa.types.is_unsigned_integer(type) else "i"
            self._dtype = np.dtype(f"{'f' if pa.types.is_floating(type) else letter}{min(size, 8)}")
        self._count = 1 if self._dtype == _BOOL else size // self._dtype.itemsize

    def fields(self, width: int | None) -> Iterator[Field]:
        yield _field(_BOOL, width)
        if self._count:
            yield _field(self._dtype, width, self._count)

    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        yield _flags(array, extent)
        if self._dtype == _BOOL:
            yield _emit(buffers.bits(array), extent)
        elif self._count:
            yield _emit(buffers.read(array, self._dtype, width=self._count), extent, self._count)

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        valid = buffers.validity(_flat(next(fields)))
        values = _flat(next(fields)) if self._count else np.empty(0, _BYTE)
        data = buffers.bitmap(values) if self._dtype == _BOOL else pa.py_buffer(values)
        return pa.Array.from_buffers(self.type, count, [valid, data])


class _Text(Node):
    def fields(self, width: int | None) -> Iterator[Field]:
        yield _field(_BOOL, width)
        if width != 1:  # a row's only string is as long as its run
            yield _field(_INT64, width)
        yield Field(_BYTE, None)

    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        yield _flags(array, extent)
        data, offsets = buffers.text_runs(array)
        if not (isinstance(extent, int) and extent == 1):
            yield _emit(np.diff(offsets), extent)
        yield Runs(data, _through(offsets, extent))

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        flags = next(fields)
        if not isinstance(flags, Runs) and flags.shape[1] == 1:
            data, offsets = next(fields)
        else:
            offsets, data = buffers.cumulative(_flat(next(fields))), next(fields).values
        large = self.type in (pa.large_string(), pa.large_binary())
        parts = [
            buffers.validity(_flat(flags)),
            self._narrow(offsets, np.int64 if large else np.int32),
            pa.py_buffer(data),
        ]
        if self.type not in (pa.string_view(), pa.binary_view()):
            return pa.Array.from_buffers(self.type, count, parts)
        plain = pa.string() if buffers.is_string(self.type) else pa.binary()
        return pa.Array.from_buffers(plain, count, parts).cast(self.type)


class _List(Node):
    """Lists, their views and maps."""

    def __init__(self, type: pa.DataType, path: Path, items: Node) -> None:
        super().__init__(type, path)
        self._items = items

    def fields(self, width: int | None) -> Iterator[Field]:
        yield _field(_BOOL, width)
        yield _field(_INT64, width)
        yield from self._items.fields(None)

    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        items, offsets = buffers.list_runs(array)
        yield _flags(array, extent)
        yield _emit(np.diff(offsets), extent)
        yield from self._items.shred(items, _through(offsets, extent))

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        valid, lengths = buffers.validity(_flat(next(fields))), _flat(next(fields))
        offsets = buffers.cumulative(lengths)
        large = isinstance(self.type, pa.LargeListType | pa.LargeListViewType)
        dtype = np.int64 if large else np.int32
        parts = [valid, self._narrow(offsets, dtype)]
        if isinstance(self.type, pa.ListViewType | pa.LargeListViewType):
            parts.append(pa.py_buffer(lengths.astype(dtype)))
        items = self._items.build(fields, int(offsets[-1]))
        return pa.Array.from_buffers(self.type, count, parts, children=[items])


class _Aligned(Node):
    """Structs and fixed-size lists, whose children have entries under null ones too."""

    def __init__(self, type: pa.DataType, path: Path, children: list[Node]) -> None:
        super().__init__(type, path)
        self._children = children
        self._size: int = getattr(type, "list_size", 1)

    def fields(self, width: int | None) -> Iterator[Field]:
        yield _field(_BOOL, width)
        for child in self._children if self._size else ():
            yield from child.fields(width and width * self._size)

    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        yield _flags(array, extent)
        size = self._size
        if isinstance(array, pa.StructArray):
            for number, child in enumerate(self._children):
                yield from child.shred(array.field(number), extent)
        elif size:
            items = array.values.slice(array.offset * size, len(array) * size)
            yield from self._children[0].shred(items, extent * size)

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        valid = buffers.validity(_flat(next(fields)))
        children = [
            child.build(fields, count * self._size) if self._size else pa.nulls(0, child.type)
            for child in self._children
        ]
        return pa.Array.from_buffers(self.type, count, [valid], children=children)


class _Union(Node):
    def __init__(self, type: pa.DataType, path: Path, children: list[Node]) -> None:
        super().__init__(type, path)
        self._children = list(zip(type.type_codes, children, strict=True))
        self._dense = type.mode == "dense"

    def fields(self, width: int | None) -> Iterator[Field]:
        yield _field(np.dtype(np.int8), width)
        for _, child in self._children:
            yield from child.fields(None if self._dense else width)

    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        codes = buffers.read(array, np.int8)
        yield _emit(codes, extent)
        for number, (code, child) in enumerate(self._children):
            if self._dense:
                mine = codes == code
                values = buffers.pick(array.field(number), buffers.read(array, np.int32, 2)[mine])
                yield from child.shred(values, _through(buffers.cumulative(mine), extent))
            else:
                yield from child.shred(array.field(number), extent)

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        codes = _flat(next(fields))
        parts, children = [None, pa.py_buffer(codes)], []
        if self._dense:
            places = np.empty(count, np.int32)
            parts.append(pa.py_buffer(places))
            for code, child in self._children:
                mine = np.flatnonzero(codes == code)
                places[mine] = np.arange(len(mine))
                children.append(child.build(fields, len(mine)))
        else:
            children = [child.build(fields, count) for _, child in self._children]
        return pa.Array.from_buffers(self.type, count, parts, children=children)


class _Wrapper(Node):
    """Another form of its child's values."""

    def __init__(self, type: pa.DataType, path: Path, values: Node) -> None:
        super().__init__(type, path)
        self._values = values

    def fields(self, width: int | None) -> Iterator[Field]:
        return self._values.fields(width)


class _Extension(_Wrapper):
    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        return self._values.shred(array.storage, extent)

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        return self.type.wrap_array(self._values.build(fields, count))


class _RunEnds(_Wrapper):
    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        return self._values.shred(buffers.pick(array.values, buffers.run_of(array)), extent)

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        type = self.type.run_end_type
        ends = self._narrow(np.arange(1, count + 1), f"i{type.byte_width}")
        children = [pa.Array.from_buffers(type, count, [None, ends])]
        children.append(self._values.build(fields, count))
        return pa.Array.from_buffers(self.type, count, [None], children=children)


class _Decoded(_Wrapper):
    """A dictionary that is not known beforehand: rows keep their values, and are encoded anew."""

    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        return self._values.shred(
            buffers.without_views(array.dictionary).take(array.indices), extent
        )

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        values = self._values.build(fields, count)
        try:
            encoded = buffers.without_views(values).dictionary_encode()
            indices, values = encoded.indices, encoded.dictionary.cast(values.type)
        except pa.ArrowNotImplementedError:  # nested values cannot be hashed
            indices = buffers.wrap(np.arange(count), buffers.nulls(values))
        self._narrow(np.array([len(values) - 1]), self.type.index_type.to_pandas_dtype())
        return _dictionary(self.type, indices.cast(self.type.index_type), values)


class _Codes(Node):
    """Codes into one dictionary that has the values of all batches."""

    def __init__(self, type: pa.DataType, path: Path, dictionary: pa.Array) -> None:
        super().__init__(type, path)
        self._dictionary = dictionary
        self._indices = _Fixed(type.index_type, path)

    def fields(self, width: int | None) -> Iterator[Field]:
        return self._indices.fields(width)

    def shred(self, array: pa.Array, extent: Extent) -> Iterator[Encoded]:
        indices = array.indices
        if not array.dictionary.equals(self._dictionary):
            own, known = map(buffers.without_views, (array.dictionary, self._dictionary))
            indices = pc.index_in(own, value_set=known).take(indices)
        return self._indices.shred(indices.cast(self.type.index_type), extent)

    def build(self, fields: Iterator[Fetched], count: int) -> pa.Array:
        return _dictionary(self.type, self._indices.build(fields, count), self._dictionary)


def _dictionary(type: pa.DataType, indices: pa.Array, values: pa.Array) -> pa.Array:
    return pa.DictionaryArray.from_arrays(indices, values, ordered=type.ordered, safe=False)
