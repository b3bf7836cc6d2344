"""Strings and bytes, as NumPy arrays of Python objects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.columns import buffers
from rowdeal.columns.column import Block
from rowdeal.columns.lists import split_ragged
from rowdeal.columns.output import Chunk, Output, Signature, Target
from rowdeal.columns.shreds import node
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Encoded, Encoder, Fetched, Reject


class _Strings(Encoder):
    def __init__(self, block: Block, type: pa.DataType) -> None:
        self._block = block
        self.node = node(type, (block.column.name,), {})
        self.columns = [block.column.top]
        self.fields = list(self.node.fields(None if block.ragged else block.width))
        self.key = f"text: {block.key}"

    def encode(self, batch: pa.RecordBatch, reject: Reject) -> Sequence[Encoded]:
        block = self._block
        array, offsets, reject_values = block.open(batch, reject)
        array = buffers.plain(array)
        if isinstance(array, pa.NullArray):
            array = pa.nulls(len(array), self.node.type)
        elif buffers.is_string(array.type):
            self._check(array, reject_values)
        return list(
            self.node.shred(array, block.width if offsets is None else offsets * block.width)
        )

    def _check(self, array: pa.Array, reject: Reject) -> None:
        """Readers pass on whatever bytes a file calls a string."""
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            values = array.cast(pa.large_binary()).to_pylist()
            reject(
                np.array(
                    [v is not None and v.decode(errors="ignore").encode() != v for v in values]
                ),
                lambda i: (
                    f"column {self._block.column.name!r} holds {values[i]!r:.60}, which is not "
                    "UTF-8; store the column as binary"
                ),
            )


class Text(Output):
    def __init__(self, block: Block, fill: Any, target: Target) -> None:
        column = block.column
        if not target.strings:
            raise column.error(
                f"has type {column.type}, which {target.name} cannot hold; turn its values into "
                f"codes with rowdeal.category({column.name!r}, ...), or leave it out of `columns`"
            )
        null = pa.types.is_null(column.leaf)
        holds = type(fill) if null else str if buffers.is_string(column.leaf) else bytes
        if fill is not None and not isinstance(fill, holds):
            raise column.error(
                f"has type {column.type}, which cannot hold fill={fill!r}; give a {holds.__name__}"
            )
        self._block, self._fill, self._target = block, fill, target
        self.type = pa.large_string() if holds is str else pa.large_binary()
        self._strings = _Strings(block, self.type)
        self._offset_dtype = target.holder(np.dtype(np.int64))
        self.encoders = [self._strings]
        self.signature = Signature(np.dtype(object), block.shape, block.ragged)

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        block = self._block
        flags = fields[0].values if block.ragged else fields[0].reshape(-1)
        array = self._strings.node.build(iter(fields), len(flags))
        values = array.to_numpy(zero_copy_only=False, writable=True)
        if self._fill is not None and array.null_count:
            values[flags] = np.array(self._fill, object)
        elif array.null_count and not self._target.null_strings:
            first, name = int(flags.argmax()), block.column.name
            ends = fields[0].offsets[1:] if block.ragged else None
            row = first // block.width if ends is None else int(ends.searchsorted(first, "right"))
            raise DataError(
                f"{chunk.place(row)}: column {name!r} holds a null, which {self._target.name} "
                f"cannot hold; give it a fill, as in rowdeal.col({name!r}, fill='')"
            )
        values = block.arrange(values).reshape(-1, *block.shape)
        if not block.ragged:
            return chunk.split(values)
        return split_ragged(values, fields[0].offsets // block.width, chunk, self._offset_dtype)
