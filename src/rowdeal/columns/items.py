"""Items: how the single values of a column, in lists or not, become numbers."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.columns import buffers
from rowdeal.columns.column import Column
from rowdeal.columns.dtypes import bfloat16, cast, castable, fit, kind
from rowdeal.columns.output import Target
from rowdeal.fetch.fields import Reject

_INT64 = np.dtype(np.int64)
_NUMBERS = {
    pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code)
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
_INEXACT = "the type that the stack's columns share; give stack a dtype, or load the column apart"
_NARROWED = "and {} has 64-bit types switched off; set jax_enable_x64, or use rowdeal.category"


class Items(ABC):
    """Converts flat Arrow arrays of one type. `dense` and `lists` deal with the nesting."""

    dtype: np.dtype
    #: Equal keys mean the same conversion, in any process.
    key: str
    #: What nulls become, as an array with no axes; None if they are errors.
    fill: np.ndarray | None = None

    @abstractmethod
    def convert(self, array: pa.Array, reject: Reject) -> np.ndarray:
        """One number for each value, nulls included. Here `reject` counts values, not rows."""


def stored_dtype(column: Column) -> np.dtype | None:
    """The NumPy type that holds the column's values as they are stored, if there is one."""
    type = column.leaf
    if column.extension == "lance.bfloat16":
        return bfloat16()
    if column.extension == "arrow.bool8":
        return np.dtype(bool)
    if type.id in _NUMBERS:
        return _NUMBERS[type.id]
    if pa.types.is_null(type):
        return np.dtype(np.float32)
    if pa.types.is_date(type):
        return np.dtype("M8[D]" if pa.types.is_date32(type) else "M8[ms]")
    if pa.types.is_timestamp(type):
        return np.dtype(f"M8[{type.unit}]")
    if pa.types.is_time(type) or pa.types.is_duration(type):
        return np.dtype(f"m8[{type.unit}]")
    return None


def number_dtype(column: Column) -> np.dtype:
    """`stored_dtype`, or an error that says how else to load the column."""
    dtype = stored_dtype(column)
    if dtype is not None:
        return dtype
    type, name = column.leaf, column.name
    if pa.types.is_decimal(type):
        remedy = f"name one, as in rowdeal.col({name!r}, dtype='float64')"
    elif buffers.is_text(type):
        remedy = f"turn its values into codes with rowdeal.category({name!r}, ...)"
    elif pa.types.is_struct(type) and type.num_fields and not column.levels:
        remedy = f"ask for its fields, such as {name + '.' + type.field(0).name!r}"
    else:
        remedy = "leave it out of `columns`, or read it with rowdeal.arrow.Loader"
    raise column.error(f"has type {column.type}, for which there is no number type here; {remedy}")


def numbers(array: pa.Array, dtype: np.dtype) -> np.ndarray:
    """The values of a plain array whose `stored_dtype` is `dtype`; those of nulls are arbitrary."""
    if dtype.kind in "iuf":
        if isinstance(array, pa.NullArray):
            return np.zeros(len(array), dtype)
    elif dtype.kind == "b":
        if isinstance(array, pa.BooleanArray):
            return buffers.bits(array)
        return buffers.read(array, np.int8) != 0
    elif dtype.kind in "mM" and array.type.bit_width == 32:
        return buffers.read(array, np.int32).astype(np.int64).view(dtype)
    return buffers.read(array, dtype)


class Numbers(Items):
    """Numbers, booleans, times and decimals, in their stored type or in `dtype`."""

    def __init__(
        self, column: Column, target: Target, dtype: np.dtype | None, fill: Any, exact: bool = False
    ) -> None:
        self.name, self.exact = column.name, exact
        self.decimal = dtype is not None and pa.types.is_decimal(column.leaf)
        if dtype is not None and self.decimal:
            self.stored = np.dtype({"f": "f8", "u": "u8"}.get(kind(dtype), "i8"))
        elif dtype is not None and pa.types.is_null(column.leaf):
            self.stored = np.dtype(np.int8)
        else:
            self.stored = number_dtype(column)
        self.dtype = self.stored if dtype is None else dtype
        if not castable(self.stored, self.dtype):
            raise column.error(f"has type {column.type}, which cannot become {self.dtype}")
        if fill is not None:
            self.fill = self._given(column, fill)
        elif self.dtype.kind in "mM":
            if target.times and self.stored.kind in "mM":
                self.fill = np.array("NaT", self.dtype)
        elif kind(self.dtype) == "f" and (kind(self.stored) == "f" or column.leaf == pa.null()):
            self.fill = np.array(np.nan, self.dtype)
        filled = None if self.fill is None else self.fill.tobytes().hex()
        self.key = f"numbers({self.stored}, {self.dtype}, {filled}, {exact})"

    def _given(self, column: Column, fill: Any) -> np.ndarray:
        value = fit(fill, self.dtype, self.exact)
        if value is None and self.stored.kind in "mM":  # a date, where numbers are asked for
            time = fit(fill, self.stored)
            value = None if time is None else fit(time.view(np.int64), self.dtype)
        if value is None:
            raise column.error(
                f"arrives as {self.dtype}, which cannot hold fill={fill!r}; "
                "give another fill, or a dtype that holds it"
            )
        return value

    def convert(self, array: pa.Array, reject: Reject) -> np.ndarray:
        array = buffers.plain(array)
        null = buffers.nulls(array)
        values = self._decimals(array, reject) if self.decimal else numbers(array, self.stored)
        out, bad = cast(values, self.dtype, self.exact)
        if bad is not None:
            remedy = _INEXACT if self.exact else "the dtype asked for; ask for one that holds it"
            reject(
                bad if null is None else bad & ~null,
                lambda i: _misfit(self.name, values[i], self.dtype, remedy),
            )
        if null is None:
            return out
        if self.fill is None:
            reject(null, lambda _: self._no_fill())
        return np.where(null, np.zeros((), self.dtype) if self.fill is None else self.fill, out)

    def _no_fill(self) -> str:
        return (
            f"column {self.name!r} has a null, and nothing stands for it; name a value, as in "
            f"rowdeal.col({self.name!r}, fill=0), or filter such rows out"
        )

    def _decimals(self, array: pa.Array, reject: Reject) -> np.ndarray:
        if self.stored.kind == "f":
            return buffers.read(array.cast(pa.float64()), np.float64)
        wide = array.cast(pa.decimal256(76, array.type.scale))
        whole = wide.cast(pa.from_numpy_dtype(self.stored), safe=False)
        changed = pc.not_equal(whole.cast(wide.type), wide)
        null = buffers.nulls(array)
        remedy = "the dtype asked for; ask for a float"
        reject(
            buffers.bits(changed) if null is None else buffers.bits(changed) & ~null,
            lambda i: _misfit(self.name, array[i].as_py(), self.dtype, remedy),
        )
        return buffers.read(whole, self.stored)


class Cast(Items):
    """Other items in another type. `remedy` follows the name of that type in messages."""

    def __init__(
        self, column: Column, items: Items, dtype: np.dtype, exact: bool, remedy: str
    ) -> None:
        self.name, self.items, self.dtype = column.name, items, dtype
        self.exact, self.remedy = exact, remedy
        self.key = f"cast({items.key}, {dtype}, {exact})"
        if not castable(items.dtype, dtype):
            raise column.error(f"arrives as {items.dtype}, which cannot become {dtype}")
        if items.fill is not None:
            fill, bad = cast(items.fill.reshape(1), dtype, exact)
            if bad is None:
                self.fill = fill.reshape(())
            elif items.fill == items.fill:  # NaN is only a fault where there is a null
                raise column.error(f"has fill={items.fill}, which does not fit {dtype}, {remedy}")

    def convert(self, array: pa.Array, reject: Reject) -> np.ndarray:
        values = self.items.convert(array, reject)
        out, bad = cast(values, self.dtype, self.exact)
        if bad is not None:
            reject(bad, lambda i: _misfit(self.name, values[i], self.dtype, self.remedy))
        return out


def stacked(column: Column, items: Items, dtype: np.dtype, exact: bool) -> Items:
    """The items in the type of the stack that they are part of."""
    if items.dtype == dtype:
        return items
    remedy = _INEXACT if exact else "the stack's dtype; ask for one that holds it"
    return Cast(column, items, dtype, exact, remedy)


def held(column: Column, items: Items, target: Target) -> Items:
    """The items in the type in which the target receives them."""
    dtype = target.holder(items.dtype)
    if dtype == items.dtype:
        return items
    return Cast(column, items, dtype, False, _NARROWED.format(target.name))


def _misfit(name: str, value: Any, dtype: np.dtype, remedy: str) -> str:
    return f"column {name!r} holds {value}, which does not fit {dtype}, {remedy}"
