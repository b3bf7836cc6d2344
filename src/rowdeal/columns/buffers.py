"""Arrow arrays as NumPy arrays and back, through their buffers.

pyarrow's own conversions copy, lose integers beside nulls, ignore slices or import pandas.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.sources.take import Chunks, one_array

_NARROW_LISTS = (pa.ListType, pa.MapType)
LISTS = (
    *_NARROW_LISTS,
    pa.LargeListType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.FixedSizeListType,
)
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
_NARROW = (pa.string(), pa.binary())


def is_string(type: pa.DataType) -> bool:
    return type in _STRINGS


def is_text(type: pa.DataType) -> bool:
    """Strings or bytes, in any layout."""
    return type in _STRINGS or type in _BINARIES or pa.types.is_fixed_size_binary(type)


def read(array: pa.Array, dtype: Any, buffer: int = 1, width: int = 1) -> np.ndarray:
    """A view of a buffer that has `width` values for each entry of the array."""
    dtype, count = np.dtype(dtype), len(array) * width
    if not count:
        return np.empty(0, dtype)
    start = array.offset * width * dtype.itemsize
    return np.frombuffer(array.buffers()[buffer], dtype, count, start)


def bits(array: pa.Array, buffer: int = 1) -> np.ndarray:
    """A bitmap of the array, as booleans."""
    if not len(array):
        return np.empty(0, bool)
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first)
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)


def nulls(array: pa.Array) -> np.ndarray | None:
    """Which entries of a `plain` array are null, or None if none is."""
    if not array.null_count:
        return None
    return np.ones(len(array), bool) if array.null_count == len(array) else ~bits(array, 0)


def bitmap(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def validity(null: np.ndarray | None) -> pa.Buffer | None:
    return bitmap(~null) if null is not None and null.any() else None


def wrap(values: np.ndarray, null: np.ndarray | None = None) -> pa.Array:
    """Flat numbers or booleans as an Arrow array."""
    data = bitmap(values) if values.dtype == bool else pa.py_buffer(values.view(np.uint8))
    type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(type, len(values), [validity(null), data])


def cumulative(lengths: np.ndarray) -> np.ndarray:
    """The offsets of runs of these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _offsets(array: pa.Array, narrow: bool) -> tuple[np.ndarray, int, int]:
    """The array's offsets as int64 from 0, and the stored first and last."""
    if not len(array):
        return np.zeros(1, np.int64), 0, 0
    size = 4 if narrow else 8
    stored = np.frombuffer(array.buffers()[1], f"i{size}", len(array) + 1, array.offset * size)
    first = int(stored[0])
    offsets = np.subtract(stored, first, dtype=np.int64) if first or narrow else stored
    return offsets, first, int(stored[-1])


def text_runs(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of strings or binary values, and their offsets."""
    type = array.type
    if pa.types.is_fixed_size_binary(type):
        size = type.byte_width
        return read(array, np.uint8, width=size), np.arange(len(array) + 1) * size
    if pa.types.is_string_view(type) or pa.types.is_binary_view(type):
        array = without_views(array)
    offsets, first, last = _offsets(array, type in _NARROW)
    if first == last:
        return np.empty(0, np.uint8), offsets
    return np.frombuffer(array.buffers()[2], np.uint8, last - first, first), offsets


def list_runs(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The items of any kind of list, and their offsets. A null list has no items."""
    type, null = array.type, nulls(array)
    if isinstance(type, pa.FixedSizeListType):
        size = type.list_size
        if null is not None:
            return array.flatten(), cumulative(~null * size)
        items = array.values.slice(array.offset * size, len(array) * size)
        return items, np.arange(len(array) + 1) * size
    if isinstance(type, pa.ListViewType | pa.LargeListViewType):
        dtype = np.int32 if isinstance(type, pa.ListViewType) else np.int64
        starts, lengths = read(array, dtype), read(array, dtype, 2)
    else:
        offsets, first, last = _offsets(array, isinstance(type, _NARROW_LISTS))
        if null is None or not (lengths := np.diff(offsets))[null].any():
            return array.values.slice(first, last - first), offsets
        starts = offsets[:-1] + first
    # Not `flatten`, which refuses maps, and extension types when no item is left.
    lengths = lengths if null is None else np.where(null, 0, lengths)
    offsets = cumulative(lengths)
    index = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return pick(array.values, index), offsets


def pick(array: pa.Array, index: np.ndarray) -> pa.Array:
    """The entries at `index`, in an array of the same type, whichever it is."""
    return one_array(Chunks(array).take(index)) if len(index) else array.slice(0, 0)


def without_views(array: pa.Array) -> pa.Array:
    """Strings and bytes with 64-bit offsets: `take` refuses views, and overflows 32 bits."""
    if array.type in _STRINGS:
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if array.type in _BINARIES else array


def take(array: pa.Array, index: np.ndarray) -> pa.Array:
    """The entries at `index`, with a null where it is negative."""
    return without_views(array).take(wrap(index, index < 0))


def plain_type(type: pa.DataType) -> pa.DataType:
    """The type of the values behind dictionaries, run ends and extensions."""
    while True:
        if isinstance(type, pa.BaseExtensionType):
            type = type.storage_type
        elif isinstance(type, pa.DictionaryType | pa.RunEndEncodedType):
            type = type.value_type
        else:
            return type


def run_of(array: pa.RunEndEncodedArray) -> np.ndarray:
    """For each entry, where its value lies in `array.values`."""
    ends = read(array.run_ends, f"i{array.type.run_end_type.byte_width}")
    return np.searchsorted(ends, np.arange(array.offset, array.offset + len(array)), "right")


def plain(array: pa.Array) -> pa.Array:
    """The values behind dictionaries, run ends and extensions."""
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif isinstance(array, pa.DictionaryArray):
            array = pc.take(without_views(array.dictionary), array.indices)
        elif isinstance(array, pa.RunEndEncodedArray):
            array = take(array.values, run_of(array))
        else:
            return array
