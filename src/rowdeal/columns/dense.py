"""Values of one shape in every row: single numbers, blocks, and stacks of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.columns.column import Block
from rowdeal.columns.dtypes import carrier, cast
from rowdeal.columns.items import Items
from rowdeal.columns.output import Chunk, Output, Signature
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Encoded, Encoder, Fetched, Field, Reject

Piece = tuple[Block, Items]


class Matrix(Encoder):
    """Blocks side by side in one field, so that the gather writes the batch's matrix itself."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self._dtype = carrier(pieces[0][1].dtype)
        self.columns = list(dict.fromkeys(block.column.top for block, _ in pieces))
        self.fields = [Field(self._dtype, tuple(block.width for block, _ in pieces))]
        self.key = "matrix: " + "; ".join(f"{block.key}, {items.key}" for block, items in pieces)

    def encode(self, batch: pa.RecordBatch, reject: Reject) -> Sequence[Encoded]:
        pieces = []
        for block, items in self.pieces:
            array, _, reject_values = block.open(batch, reject)
            pieces.append(block.arrange(items.convert(array, reject_values)).view(self._dtype))
        return [pieces]


class Dense(Output):
    def __init__(self, pieces: Sequence[Piece], shape: tuple[int, ...]) -> None:
        self.encoders = [Matrix(pieces)]
        self.signature = Signature(pieces[0][1].dtype, shape)
        self._shape = shape
        self.bare = not shape and self.signature.dtype == self.encoders[0].fields[0].dtype

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        return chunk.split(fields[0].view(self.signature.dtype).reshape(-1, *self._shape))


class Joined(Output):
    """Outputs of fixed shapes side by side: a stack whose parts are not all plain columns."""

    def __init__(self, parts: Sequence[tuple[str, Output]], dtype: np.dtype, exact: bool) -> None:
        self._parts, self._exact = parts, exact
        self.encoders = [encoder for _, part in parts for encoder in part.encoders]
        self.marks_padding = any(part.marks_padding for _, part in parts)
        self._width = sum(math.prod(part.signature.shape) for _, part in parts)  # type: ignore[arg-type, misc]
        self.signature = Signature(dtype, (self._width,))

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        rows, dtype = len(chunk.rows), self.signature.dtype
        whole = replace(chunk, bounds=[0, rows])
        blocks, at = [], 0
        for name, part in self._parts:
            (values,) = part.deliver(fields[at : at + part.field_count], whole)
            at += part.field_count
            values = values.reshape(rows, -1)
            block, bad = cast(values, dtype, self._exact)
            if bad is not None:
                raise DataError(
                    f"{chunk.place(int(bad.any(1).argmax()))}: {name} gives {values[bad][0]}, "
                    f"which does not fit the stack's {dtype}; give stack a dtype that holds it"
                )
            blocks.append(block)
        out = chunk.allocate((rows, self._width), carrier(dtype)).view(dtype)
        return chunk.split(np.concatenate(blocks, axis=1, out=out))
