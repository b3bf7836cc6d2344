"""The specs that deliver a column's own values: `col`, `padded`, `mask` and `not_null`."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.columns import buffers
from rowdeal.columns.column import Block, Column, Shape
from rowdeal.columns.dense import Dense
from rowdeal.columns.dtypes import as_dtype, fit
from rowdeal.columns.items import Items, Numbers, held
from rowdeal.columns.lists import Mask, Padded, Unpadded
from rowdeal.columns.output import Output, Spec, Target
from rowdeal.columns.text import Text
from rowdeal.errors import whole_number
from rowdeal.fetch.fields import Reject
from rowdeal.sources.view import View


class Values(Spec):
    """A spec that turns each single value of one column into a number."""

    name: str

    def block(self, view: View, ragged: bool | None = None) -> Block:
        return Block(Column(view, self.name), None, ragged)

    @abstractmethod
    def items(self, column: Column, target: Target) -> Items:
        """The conversion, short of what the target cannot hold."""

    def bind(self, view: View, target: Target) -> Output:
        return self.output(self.block(view), target)

    def output(self, block: Block, target: Target) -> Output:
        items = held(block.column, self.items(block.column, target), target)
        if block.ragged:
            return Unpadded(block, items, target)
        return Dense([(block, items)], block.shape)


@dataclass(frozen=True)
class Col(Values):
    name: str
    dtype: np.dtype | None = None
    shape: Shape | None = None
    fill: Any = None

    def block(self, view: View, ragged: bool | None = None) -> Block:
        return Block(Column(view, self.name), self.shape, ragged)

    def items(self, column: Column, target: Target) -> Items:
        return Numbers(column, target, self.dtype, self.fill)

    def output(self, block: Block, target: Target) -> Output:
        leaf = block.column.leaf
        text = buffers.is_text(leaf) and block.column.extension != "lance.bfloat16"
        filled = pa.types.is_null(leaf) and isinstance(self.fill, str | bytes)
        if self.dtype is None and (text or filled):
            return Text(block, self.fill, target)
        return super().output(block, target)


@dataclass(frozen=True)
class NotNull(Values):
    name: str
    label = None

    def block(self, view: View, ragged: bool | None = None) -> Block:
        column = Column(view, self.name)
        column.levels = []  # it is the row's whole value that is null or not
        return Block(column, None, ragged)

    def items(self, column: Column, target: Target) -> Items:
        return _Present()


class _Present(Items):
    dtype = np.dtype(bool)
    key = "not_null"

    def convert(self, array: pa.Array, reject: Reject) -> np.ndarray:
        return buffers.bits(buffers.plain(array).is_valid())


@dataclass(frozen=True)
class PaddedSpec(Spec):
    values: Values
    length: int | None
    value: Any
    side: str

    @property
    def label(self) -> str | None:
        return self.values.label

    def bind(self, view: View, target: Target) -> Output:
        block = self.values.block(view, ragged=True)
        column = block.column
        items = held(column, self.values.items(column, target), target)
        value = fit(self.value, items.dtype)
        if value is None:
            raise column.error(
                f"arrives as {items.dtype}, which cannot hold the padding value={self.value!r}; "
                f"give another, or a dtype, as in padded(rowdeal.col({column.name!r}, 'int64'))"
            )
        return Padded(block, items, value, self.length, self.side == "left")


@dataclass(frozen=True)
class MaskSpec(Spec):
    name: str
    length: int | None
    side: str
    label = None

    def bind(self, view: View, target: Target) -> Output:
        column = Column(view, self.name)
        if not isinstance(buffers.plain_type(column.type), buffers.LISTS):
            raise column.error(
                f"has type {column.type}, which is no list; for its nulls use rowdeal.not_null"
            )
        return Mask(column, self.length, self.side == "left")


def col(name: str, dtype: Any = None, shape: Any = None, fill: Any = None) -> Spec:
    """A column, in its stored type or in `dtype`; "a.b" is field b of the struct column a.

    Fixed-size lists and tensors arrive as `(batch, ...)`, and other lists as `Ragged`. `shape` is
    that of one row, for lists that all have one length; None as its first axis keeps that one
    ragged. `fill` stands for nulls, which integers and booleans cannot hold otherwise.
    """
    return Col(checked_name(name), as_dtype(dtype), _shape(shape), fill)


def padded(
    name: str | Spec, length: int | None = None, value: Any = 0, side: str = "right"
) -> Spec:
    """Lists padded with `value` to the batch's longest, or padded and cut to `length`.

    `side` is where the padding goes; a list that is cut keeps its first items. `name` may be a
    `col`, for its dtype and fill, or a `category`.
    """
    return PaddedSpec(_values(name), _length(length), value, _side(side))


def mask(name: str | Spec, length: int | None = None, side: str = "right") -> Spec:
    """True where `padded`, with the same arguments, has a real item."""
    return MaskSpec(_values(name).name, _length(length), _side(side))


def not_null(name: str) -> Spec:
    """True where the column is not null. A stored NaN is a value, not a null."""
    return NotNull(checked_name(name))


def checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a column name must be a string, not {name!r}")
    return str(name)


def _values(name: Any) -> Values:
    if isinstance(name, str):
        return Col(str(name))
    if not isinstance(name, Values):
        raise TypeError(f"name must be a column's name, a col or a category, not {name!r}")
    return name


def _length(length: Any) -> int | None:
    return None if length is None else whole_number("length", length, 1)


def _side(side: Any) -> str:
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    return side


def _shape(shape: Any) -> Shape | None:
    if shape is None:
        return None
    axes = tuple(shape) if np.iterable(shape) else (shape,)
    return tuple(
        size if size == -1 or (size is None and i == 0) else whole_number("shape", size, 1)
        for i, size in enumerate(axes)
    )
