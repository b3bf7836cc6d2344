"""A column as specs see it: single values inside levels of lists, some of them of one length."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowdeal.columns import buffers
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Reject
from rowdeal.sources.names import reach, resolve
from rowdeal.sources.view import View

Shape = tuple[int | None, ...]


class Level(NamedTuple):
    """One level of lists: its axes as stored (None if lengths vary), and their logical order."""

    axes: tuple[int, ...] | None
    order: tuple[int, ...] = (0,)


class Column:
    def __init__(self, view: View, name: str) -> None:
        self.name = name
        self.where = view.reader.name(0)
        try:
            self.top, self.path, self.type = resolve(view.schema, name)
        except DataError as error:
            raise DataError(f"{self.where}: {error}") from None
        self.levels: list[Level] = []
        field = view.schema.field(self.top)
        for step in self.path:
            field = field.type.field(step)
        while isinstance(type := buffers.plain_type(field.type), buffers.LISTS):
            if isinstance(type, pa.MapType):
                break
            self.levels.append(_level(field.type, type))
            field = type.value_field
        #: The type of the single values.
        self.leaf = type
        # An extension whose package is not imported shows only in the field's metadata.
        self.extension: str = getattr(field.type, "extension_name", "") or (
            (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        )
        self.key = f"{(self.top, *self.path)!r}: {self.type} {self.extension}"

    def array(self, batch: pa.RecordBatch) -> pa.Array:
        array = batch.column(self.top)
        return reach(array, self.path) if self.path else array

    def error(self, text: str) -> DataError:
        return DataError(f"{self.where}: column {self.name!r} {text}")


def _level(given: pa.DataType, storage: pa.DataType) -> Level:
    if isinstance(given, pa.FixedShapeTensorType):
        return Level(tuple(given.shape), tuple(given.permutation or range(len(given.shape))))
    return Level((storage.list_size,) if isinstance(storage, pa.FixedSizeListType) else None)


class Block:
    """The values of each row or, if `ragged`, of each item of its list, in one shape.

    `ragged=None` decides by the column and `shape`.
    """

    def __init__(self, column: Column, shape: Shape | None, ragged: bool | None = None) -> None:
        self.column = column
        levels = column.levels
        if shape is None and any(level.axes is None for level in levels):
            declared = getattr(column.type, "shape", None)  # the tensors of Ray and Hugging Face
            if isinstance(declared, tuple) and None not in declared[1:]:
                shape = declared
        if shape and shape[0] is None:
            shape, self.ragged = shape[1:], True
        elif ragged and shape is not None:
            raise column.error(f"is padded, so its shape must begin with None, not be {shape}")
        else:
            varies = shape is None and bool(levels) and levels[0].axes is None
            self.ragged = varies or bool(ragged)
        if self.ragged:
            if not levels or len(levels[0].order) > 1:
                raise column.error(f"has type {column.type}, which is no list; ask for it by name")
            levels = levels[1:]

        self._sizes = self._lengths(levels, shape)
        self._axes: list[int] = []
        self._order: list[int] = []
        for level, size in zip(levels, self._sizes, strict=True):
            self._order += [len(self._axes) + axis for axis in level.order]
            self._axes += (size,) if level.axes is None else level.axes
        self.width = math.prod(self._sizes)
        if not self.width:
            raise column.error(f"has type {column.type}, with no values; leave it out of `columns`")
        self.shape = tuple(self._axes[axis] for axis in self._order)
        if shape is not None:
            try:
                self.shape = np.broadcast_to(0, self.width).reshape(shape).shape  # type: ignore[arg-type]
            except ValueError:
                raise self._mismatch(shape) from None
        self.key = f"{column.key}, {self.ragged}, {self._sizes}, {self._order}"

    def _lengths(self, levels: list[Level], shape: Shape | None) -> list[int]:
        """The length of the lists at each level."""
        sizes = [-1 if level.axes is None else math.prod(level.axes) for level in levels]
        free = [i for i, size in enumerate(sizes) if size < 0]
        if not free:
            return sizes
        column = self.column
        if shape is None:
            raise column.error(
                f"has type {column.type}: lists in lists, which no array holds. If the inner ones "
                f"have one length, give it, as in rowdeal.col({column.name!r}, shape=(None, 4)); "
                "otherwise use rowdeal.arrow.Loader"
            )
        wanted = [size or -1 for size in shape]
        if -1 in wanted:
            raise column.error(f"has lists of any length, so shape={shape} must give every axis")
        for i in free[:-1]:
            if i >= len(wanted):
                raise self._mismatch(shape)
            sizes[i] = wanted[i]
        sizes[free[-1]], rest = divmod(math.prod(wanted), -math.prod(sizes) or 1)
        if rest:
            raise self._mismatch(shape)
        return sizes

    def _mismatch(self, shape: Shape) -> DataError:
        return self.column.error(
            f"has type {self.column.type}, which does not match shape={shape}; correct the shape"
        )

    def open(
        self, batch: pa.RecordBatch, reject: Reject
    ) -> tuple[pa.Array, np.ndarray | None, Reject]:
        """The single values as stored, the rows' offsets if ragged, and a `reject` for values.

        The offsets count items, which have `width` values each. A null block has null values.
        """
        array, offsets = self.column.array(batch), None
        if self.ragged:
            array, offsets = buffers.list_runs(buffers.plain(array))
            reject = _by_run(reject, offsets)
        if not self._sizes:
            return array, offsets, reject

        index, width = None, 1  # where each value lies in `array`, once that is irregular
        for size in self._sizes:
            lists = buffers.plain(array)
            null = buffers.nulls(lists)
            array, starts = buffers.list_runs(lists)
            fixed = isinstance(lists, pa.FixedSizeListArray)
            if index is not None or null is not None or not (fixed or _even(starts, size)):
                index = self._place(starts, null, index, size, _by_block(reject, width))
            width *= size
        if index is not None:
            array = buffers.take(buffers.plain(array), index)
        return array, offsets, _by_block(reject, width)

    def _place(
        self,
        offsets: np.ndarray,
        null: np.ndarray | None,
        index: np.ndarray | None,
        size: int,
        reject: Reject,
    ) -> np.ndarray:
        """Where the `size` items of each list at `index` lie; -1 if it is null or rejected."""
        lengths = np.diff(offsets) if null is None else np.where(null, -1, np.diff(offsets))
        starts = offsets[:-1]
        if index is not None:
            lengths, starts = np.append(lengths, -1)[index], offsets[index]
        reject(
            (lengths != size) & (lengths >= 0),
            lambda i: (
                f"column {self.column.name!r} has a list of {lengths[i]} items where shape "
                f"{self.shape} needs {size}; correct the shape, or use rowdeal.padded"
            ),
        )
        return np.where((lengths == size)[:, None], starts[:, None] + np.arange(size), -1).ravel()

    def arrange(self, values: np.ndarray) -> np.ndarray:
        """Values as stored, as a matrix with one block a row, in the order of the logical axes."""
        if len(self._order) > 1 and self._order != sorted(self._order):
            values = values.reshape(-1, *self._axes).transpose(0, *(a + 1 for a in self._order))
            values = np.ascontiguousarray(values)
        return values.reshape(-1, self.width)


def _even(offsets: np.ndarray, size: int) -> bool:
    return bool((np.diff(offsets) == size).all())


def _by_block(reject: Reject, width: int) -> Reject:
    """Reject the block of `width` values that each bad value lies in."""

    def inner(bad: np.ndarray, why: Callable[[int], str]) -> None:
        if bad.any():
            blocks = bad.reshape(-1, width)
            reject(np.any(blocks, 1), lambda i: why(i * width + int(blocks[i].argmax())))

    return reject if width == 1 else inner


def _by_run(reject: Reject, offsets: np.ndarray) -> Reject:
    """Reject the row whose list holds each bad item."""

    def inner(bad: np.ndarray, why: Callable[[int], str]) -> None:
        if bad.any():
            rows = np.diff(buffers.cumulative(bad)[offsets]) > 0
            reject(rows, lambda i: why(int(offsets[i] + bad[offsets[i] :].argmax())))

    return inner
