"""pandas frames and series in, and Arrow tables out as pandas or NumPy with no value lost."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError, need
from rowdeal.sources.limits import check_width
from rowdeal.sources.memory import (
    CONVERSION_ERRORS,
    ArrowColumn,
    Column,
    MemoryReader,
    object_column,
    open_column,
)
from rowdeal.sources.take import is_list, one_array, unwrap, without_views

_DTYPE = b"rowdeal:pandas"  # field metadata: the dtype that the column had in pandas
_MASKED = ("Int", "UInt", "Float", "boolean")


class _SeriesColumn(Column):
    """A NumPy or extension array of pandas. NaN is null, as in a file that pandas writes."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self.type = pa.array(values[:0], from_pandas=True).type

    def get(self, rows: slice | np.ndarray) -> pa.Array:
        return pa.array(self.values[rows], from_pandas=True)

    def row_bytes(self) -> float:
        return self.values.nbytes / max(len(self.values), 1)

    def has_nulls(self) -> bool | None:
        return False if isinstance(self.values, np.ndarray) else None


class _CategoryColumn(Column):
    def __init__(self, values: Any) -> None:
        self._codes = values.codes
        empty = pa.array(values[:0])
        self._dictionary, self.type = empty.dictionary, empty.type

    def get(self, rows: slice | np.ndarray) -> pa.Array:
        codes = self._codes[rows]
        indices = pa.array(codes, mask=codes < 0)
        return pa.DictionaryArray.from_arrays(indices, self._dictionary, ordered=self.type.ordered)

    def row_bytes(self) -> float:
        return self._codes.itemsize


def open_frame(frame: Any) -> MemoryReader:
    check_width(frame.shape[1])
    pairs = [_series_column(str(name), series) for name, series in frame.items()]
    schema = pa.schema([field for field, _ in pairs])
    return MemoryReader(schema, [column for _, column in pairs], len(frame), "the dataframe")


def open_series(series: Any) -> MemoryReader:
    field, column = _series_column("data" if series.name is None else str(series.name), series)
    return open_column(field, column, len(series), "the series")


def _series_column(name: str, series: Any) -> tuple[pa.Field, Column]:
    import pandas as pd

    dtype = series.dtype
    column: Column
    try:
        if isinstance(dtype, pd.CategoricalDtype):
            column = _CategoryColumn(series.array)
        elif isinstance(series.array, pd.arrays.ArrowExtensionArray):
            column = ArrowColumn(pa.array(series.array))
        elif isinstance(dtype, np.dtype | pd.SparseDtype):
            values = series.to_numpy()
            dtype = values.dtype
            column = object_column(values, True) if dtype.kind == "O" else _SeriesColumn(values)
        else:
            column = _SeriesColumn(series.array)
    except CONVERSION_ERRORS:
        column = object_column(series.to_numpy(object), True)
    # pandas 3 copies on write only while another series refers to the values.
    column.owner = series
    return pa.field(name, column.type, metadata={_DTYPE: str(dtype)}), column


def to_pandas(table: pa.Table | pa.RecordBatch) -> Any:
    """The rows as a dataframe that owns its writable values, with no value changed."""
    pd = need("pandas", "pandas")
    columns = {}
    for name, column, dtype in zip(
        table.schema.names, table.columns, former_dtypes(table.schema), strict=True
    ):
        values = pandas_values(column, dtype)
        # Given bare objects, pandas would look for another type.
        columns[name] = (
            pd.Series(values, dtype=object, copy=False) if values.dtype == object else values
        )
    return pd.DataFrame(columns, index=pd.RangeIndex(table.num_rows), copy=False)


def former_dtypes(schema: pa.Schema) -> list[str]:
    """The dtype that each column had in pandas, or "" if it did not come from there."""
    saved = _saved_dtypes((schema.metadata or {}).get(b"pandas"))
    return [(f.metadata or {}).get(_DTYPE, b"").decode() or saved.get(f.name, "") for f in schema]


def is_numpy(dtype: str) -> bool:
    """Whether numbers or booleans with this former dtype, and no nulls, become a NumPy array."""
    return not (dtype.startswith((*_MASKED, "object")) or dtype.endswith("[pyarrow]"))


@lru_cache(maxsize=16)
def _saved_dtypes(metadata: bytes | None) -> dict[str, str]:
    """The dtypes that pandas recorded when it wrote a file or table."""
    try:
        columns = json.loads(metadata or "{}")["columns"]
        return {c.get("field_name", c["name"]): str(c["numpy_type"]) for c in columns}
    except (ValueError, KeyError, TypeError):
        return {}


def pandas_values(column: pa.Array | pa.ChunkedArray, dtype: str = "", nulls: bool = False) -> Any:
    """A NumPy or pandas array, of the `dtype` that the column had in pandas if it came from there.

    Other integers and booleans get pandas's nullable types if they have nulls, here or (`nulls`)
    in other batches. Types that pandas lacks stay Arrow's.
    """
    import pandas as pd

    kind = column.type
    if dtype.endswith("[pyarrow]"):
        return pd.arrays.ArrowExtensionArray(column)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        if dtype == "object":
            return to_numpy(column).astype(object)
        if is_numpy(dtype) and not (nulls or column.null_count):
            return to_numpy(column)
        masked_array = pd.arrays.BooleanArray if kind == pa.bool_() else pd.arrays.IntegerArray
        return masked_array(to_numpy(column.fill_null(pa.scalar(0).cast(kind))), _nulls(column))
    if pa.types.is_floating(kind):
        values = to_numpy(column)
        return pd.arrays.FloatingArray(values, _nulls(column)) if "Float" in dtype else values
    if pa.types.is_dictionary(kind):
        return _categorical(pd, column)
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        values = pd.array(to_numpy(column), copy=False)
        zone = getattr(kind, "tz", None)
        return values.tz_localize("UTC").tz_convert(zone) if zone else values
    if getattr(kind, "extension_name", "").startswith("pandas."):
        return column.to_pandas().array
    if (plain := without_views(kind)) != kind:
        column, kind = column.cast(plain), plain
    if kind in (pa.string(), pa.large_string()) and dtype != "object":
        if dtype == "string":
            return pd.StringDtype().__from_arrow__(column)
        return column.to_pandas().array
    if dtype == "object" or kind in (pa.binary(), pa.large_binary()):
        return _objects(column)
    return pd.arrays.ArrowExtensionArray(column)


def _categorical(pd: Any, column: pa.Array | pa.ChunkedArray) -> Any:
    ordered = column.type.ordered
    try:
        if not isinstance(column.type.value_type, pa.BaseExtensionType):
            return column.to_pandas().array.copy()
        array = one_array(column)  # such as the intervals of `pd.cut`, which Arrow cannot convert
        categories = pandas_values(array.dictionary)
        codes = to_numpy(array.indices.cast(pa.int64()).fill_null(-1))
        return pd.Categorical.from_codes(codes, categories, ordered)
    except CONVERSION_ERRORS:  # pandas allows no null or repeated category
        values = column.cast(column.type.value_type)
        return pd.Categorical(pandas_values(values), ordered=ordered)


@contextmanager
def convertible(where: str, field: pa.Field) -> Iterator[None]:
    """Name the column whose type Arrow cannot take apart, as with extensions in list views."""
    try:
        yield
    except MemoryError:
        raise
    except pa.ArrowException as error:
        raise DataError(
            f"{where}: column {field.name!r} is {field.type}, which Arrow cannot convert "
            f"({error}); leave it out, or read it with to_arrow()"
        ) from None


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The column as a writable array; of Python objects where no NumPy type holds every value."""
    if isinstance(column, pa.ChunkedArray) and column.num_chunks > 1:
        try:
            column = one_array(column)
        except pa.ArrowException:  # over 2 GiB, or dictionaries that cannot be merged
            return np.concatenate([to_numpy(chunk) for chunk in column.chunks])
    array = one_array(column)
    kind = array.type
    if pa.types.is_dictionary(kind):
        return to_numpy(unwrap(array))
    if isinstance(kind, pa.FixedShapeTensorType):
        block = to_numpy(array.storage.flatten()).reshape(
            len(array) - array.null_count, *kind.shape
        )
        if kind.permutation:
            block = block.transpose(0, *(axis + 1 for axis in kind.permutation))
        return _with_nulls(list(block), array) if array.null_count else block
    if pa.types.is_fixed_size_list(kind) and not array.null_count:
        values = to_numpy(array.flatten())
        return values.reshape(len(array), kind.list_size, *values.shape[1:])
    if is_list(kind):
        ends = np.cumsum(pc.list_value_length(array).drop_null().to_numpy())
        return _with_nulls(np.split(to_numpy(array.flatten()), ends)[:-1], array)
    exact = (pa.types.is_integer(kind) or pa.types.is_boolean(kind)) and not array.null_count
    times = pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind)
    if exact or times or pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if pa.types.is_time(kind):
        ticks = array.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
        return to_numpy(ticks.view(pa.duration(kind.unit)))
    return np.fromiter(array.to_pylist(), object, len(array))


def _objects(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """One Python object for each row."""
    if pa.types.is_temporal(column.type):
        return np.fromiter(column.to_pylist(), object, len(column))
    values = to_numpy(column)
    return np.fromiter(values, object, len(values)) if values.ndim > 1 else values


def _nulls(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return to_numpy(column.is_null()) if column.null_count else np.zeros(len(column), bool)


def _with_nulls(cells: list[np.ndarray], array: pa.Array) -> np.ndarray:
    """An object array of `cells` where `array` has a value, and None elsewhere."""
    result = np.full(len(array), None, object)
    result[~_nulls(array)] = np.fromiter(cells, object, len(cells))
    return result
