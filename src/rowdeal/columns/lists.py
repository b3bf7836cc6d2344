"""Lists of any length: as `Ragged`, padded, and the masks of the padded."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.columns import buffers
from rowdeal.columns.column import Block, Column
from rowdeal.columns.dtypes import carrier
from rowdeal.columns.items import Items
from rowdeal.columns.output import Chunk, Output, Ragged, Signature, Target
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Encoded, Encoder, Fetched, Field, Reject, Runs
from rowdeal.jit import lazy

kernels = lazy("rowdeal.columns.kernels")

_BYTE, _INT64 = np.dtype(np.uint8), np.dtype(np.int64)
_ALIGN = 64  # TensorFlow and JAX copy a batch that starts anywhere else


class Lists(Encoder):
    def __init__(self, block: Block, items: Items) -> None:
        self._block, self._items = block, items
        self.columns = [block.column.top]
        self.fields = [Field(carrier(items.dtype), None)]
        self.key = f"lists: {block.key}, {items.key}"

    def encode(self, batch: pa.RecordBatch, reject: Reject) -> Sequence[Encoded]:
        block = self._block
        array, offsets, reject_values = block.open(batch, reject)
        assert offsets is not None
        values = block.arrange(self._items.convert(array, reject_values))
        offsets = offsets if block.width == 1 else offsets * block.width
        return [Runs(values.reshape(-1).view(self.fields[0].dtype), offsets)]


class Lengths(Encoder):
    fields = (Field(_INT64),)

    def __init__(self, column: Column) -> None:
        self._column = column
        self.columns = [column.top]
        self.key = f"lengths: {column.key}"

    def encode(self, batch: pa.RecordBatch, reject: Reject) -> Sequence[Encoded]:
        _, offsets = buffers.list_runs(buffers.plain(self._column.array(batch)))
        return [[np.diff(offsets).reshape(-1, 1)]]


def split_ragged(
    values: np.ndarray, offsets: np.ndarray, chunk: Chunk, dtype: np.dtype
) -> list[Ragged]:
    """The chunk's lists as one `Ragged` a batch, with offsets of `dtype`."""
    bounds = np.array(chunk.bounds, np.int64)
    cuts = offsets[bounds].tolist()
    local = np.empty(len(offsets) + len(bounds) - 2, np.int64)
    kernels.rebase(offsets, bounds, local)
    if dtype != _INT64:
        if max(stop - start for start, stop in pairwise(cuts)) > np.iinfo(dtype).max:
            raise DataError(
                f"{chunk.place(0)}: a batch has more list items than {dtype} offsets can count; "
                "lower batch_size, or set jax_enable_x64"
            )
        local = local.astype(dtype)
    return [
        Ragged(values[cuts[i] : cuts[i + 1]], local[start + i : stop + i + 1])
        for i, (start, stop) in enumerate(pairwise(chunk.bounds))
    ]


class Unpadded(Output):
    def __init__(self, block: Block, items: Items, target: Target) -> None:
        self.encoders = [Lists(block, items)]
        self.signature = Signature(items.dtype, block.shape, ragged=True)
        self._block, self._offset_dtype = block, target.holder(_INT64)

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        (values, offsets), block = fields[0], self._block
        values = values.view(self.signature.dtype).reshape(-1, *block.shape)
        offsets = offsets if block.width == 1 else offsets // block.width
        return split_ragged(values, offsets, chunk, self._offset_dtype)


class _Rectangles(Output):
    """Runs of values written into rows of one length, for all of a chunk's batches in one call."""

    def __init__(self, value: np.ndarray, block: Block | None, length: int | None, left: bool):
        self._shape, self._unit = (block.shape, block.width) if block else ((), 1)
        self._value, self._length, self._left = value.tobytes(), length, left
        self.signature = Signature(value.dtype, (length, *self._shape))

    def _widths(self, starts: np.ndarray, stops: np.ndarray, chunk: Chunk) -> np.ndarray:
        """The number of values in a row of each batch."""
        widths = np.full(len(chunk.bounds) - 1, (self._length or 0) * self._unit, np.int64)
        if self._length is None:
            kernels.longest(starts, stops, np.array(chunk.bounds, np.int64), widths)
        return widths

    def _write(
        self,
        data: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        widths: np.ndarray,
        chunk: Chunk,
    ) -> list[np.ndarray]:
        dtype, each = self.signature.dtype, widths.tolist()
        rows = [stop - start for start, stop in pairwise(chunk.bounds)]
        sizes = [count * width * dtype.itemsize for count, width in zip(rows, each, strict=True)]
        places = [0, *accumulate(size + -size % _ALIGN for size in sizes)]
        out = chunk.allocate((places[-1],), _BYTE)
        kernels.pad(
            data,
            dtype.itemsize,
            starts,
            stops,
            np.array(chunk.bounds, np.int64),
            widths,
            np.array(places, np.int64),
            _repeated(self._value, max(each)),
            self._left,
            out,
        )
        return [
            out[at : at + size].view(dtype).reshape(count, width // self._unit, *self._shape)
            for at, size, count, width in zip(places, sizes, rows, each, strict=False)
        ]


class Padded(_Rectangles):
    def __init__(
        self, block: Block, items: Items, value: np.ndarray, length: int | None, left: bool
    ) -> None:
        super().__init__(value, block, length, left)
        self.encoders = [Lists(block, items)]

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        values, offsets = fields[0]
        starts, stops = offsets[:-1], offsets[1:]
        widths = self._widths(starts, stops, chunk)
        return self._write(values.view(_BYTE), starts, stops, widths, chunk)


class Mask(_Rectangles):
    """A run of trues as long as each list, padded with false."""

    def __init__(self, column: Column, length: int | None, left: bool) -> None:
        super().__init__(np.array(False), None, length, left)
        self.encoders = [Lengths(column)]

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        lengths = fields[0].reshape(-1)
        starts = _repeated(bytes(8), len(lengths)).view(_INT64)
        widths = self._widths(starts, lengths, chunk)
        return self._write(_repeated(b"\1", max(widths.tolist())), starts, lengths, widths, chunk)


def _repeated(value: bytes, count: int) -> np.ndarray:
    # Unlike NumPy's own constructors, this keeps the GIL.
    return np.frombuffer(bytearray(value) * count, _BYTE)
