"""NumPy arrays as Arrow arrays: the first axis is the rows."""

import math

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.limits import check_row_bytes
from rowdeal.sources.take import numbers_to_arrow

# Arrow has no coarser units; these hold the same instants exactly.
_DATE_UNITS = {"Y": "D", "M": "D", "W": "D", "h": "s", "m": "s"}
_DURATION_UNITS = {"W": "s", "D": "s", "h": "s", "m": "s"}


def arrow_type(dtype: np.dtype, row_shape: tuple[int, ...] = ()) -> pa.DataType:
    """The type that `array_to_arrow` gives to an array of shape (rows, *row_shape)."""
    dtype = np.dtype(dtype)
    row_shape, dtype = (*row_shape, *dtype.shape), dtype.base
    check_row_bytes(math.prod(row_shape) * dtype.itemsize)
    kind = _value_type(dtype)
    if row_shape and _is_tensor(kind, row_shape):
        return pa.fixed_shape_tensor(kind, row_shape)
    for size in reversed(row_shape):
        kind = pa.list_(kind, size)
    return kind


def array_to_arrow(array: np.ndarray) -> pa.Array:
    """The array's rows, sharing its memory if it is contiguous and numeric. Masked means null."""
    kind = arrow_type(array.dtype, array.shape[1:])
    masked = isinstance(array, np.ma.MaskedArray)
    values = _values((array if masked else np.ascontiguousarray(array)).reshape(-1))
    if isinstance(kind, pa.FixedShapeTensorType):
        storage = pa.FixedSizeListArray.from_arrays(values, math.prod(array.shape[1:]))
        return pa.ExtensionArray.from_storage(kind, storage)
    for axis in range(array.ndim - 1, 0, -1):
        lists = pa.list_(values.type, array.shape[axis])
        count = math.prod(array.shape[:axis])
        values = pa.Array.from_buffers(lists, count, [None], children=[values])
    return values


def _is_tensor(kind: pa.DataType, row_shape: tuple[int, ...]) -> bool:
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return numeric and all(row_shape)


def _is_small_float(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "ml_dtypes" and "float" in dtype.name


def _stored(dtype: np.dtype) -> np.dtype:
    """The nearest NumPy type that Arrow has and that holds every value of `dtype`."""
    if _is_small_float(dtype):
        return np.dtype(np.float32)
    if dtype.kind in "Mm":
        unit = np.datetime_data(dtype)[0]
        units = _DATE_UNITS if dtype.kind == "M" else _DURATION_UNITS
        return np.dtype(f"{dtype.kind}8[{units.get(unit, unit)}]")
    return dtype.newbyteorder("=")


def _value_type(dtype: np.dtype) -> pa.DataType:
    if dtype.names:
        return pa.struct([(name, arrow_type(dtype[name])) for name in dtype.names])
    if dtype.kind in "UT":
        return pa.string()
    if dtype.kind == "S":
        return pa.binary()
    if dtype.type is np.void:
        return pa.binary(dtype.itemsize)
    try:
        return pa.from_numpy_dtype(_stored(dtype))
    except (pa.ArrowException, TypeError):
        raise DataError(
            f"arrays of type {dtype} cannot be read: convert them to booleans, integers, floats of "
            "at most 64 bits, strings or times"
        ) from None


def _values(flat: np.ndarray) -> pa.Array:
    kind = _value_type(flat.dtype)
    if flat.dtype.names:
        fields = [array_to_arrow(flat[name]) for name in flat.dtype.names]
        return pa.StructArray.from_arrays(fields, fields=list(kind))
    mask = np.ma.getmaskarray(flat) if isinstance(flat, np.ma.MaskedArray) else None
    flat = np.asarray(flat)
    if flat.dtype.kind in "UTS" or flat.dtype.type is np.void:
        # Arrow's own conversion of these cuts a value at its first zero byte.
        return pa.array(flat.astype(object), kind, mask=mask, from_pandas=True)
    flat = np.require(flat, _stored(flat.dtype), ["C", "A"])
    if mask is None and flat.dtype.kind in "iuf":
        return numbers_to_arrow(flat)
    return pa.array(flat, kind, mask=mask)
