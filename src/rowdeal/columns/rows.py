"""Values that describe a row and not its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowdeal.columns.output import Chunk, Output, Signature, Spec, Target
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Fetched
from rowdeal.sources.view import View


@dataclass(frozen=True)
class RowIndex(Spec):
    label = "row_index"

    def bind(self, view: View, target: Target) -> Output:
        dtype = target.holder(np.dtype(np.int64))
        if len(view) - 1 > np.iinfo(dtype).max:
            raise DataError(
                f"{view.reader.name(0)}: row_index() cannot count {len(view)} rows in {dtype}, and "
                f"{target.name} has 64-bit types switched off; set jax_enable_x64"
            )
        return _Rows(dtype)


class _Rows(Output):
    def __init__(self, dtype: np.dtype) -> None:
        self.signature = Signature(dtype)

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        return chunk.split(chunk.rows.astype(self.signature.dtype))


@dataclass(frozen=True)
class NotPadding(Spec, Output):
    label = "not_padding"
    marks_padding = True
    signature = Signature(np.dtype(bool))

    def bind(self, view: View, target: Target) -> Output:
        return self

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        real = min(chunk.real, len(chunk.rows))
        flags = bytearray(b"\1") * real + bytes(len(chunk.rows) - real)
        return chunk.split(np.frombuffer(flags, bool))


def row_index() -> Spec:
    """Each row's number in the loader's source, as int64."""
    return RowIndex()


def not_padding() -> Spec:
    """True for real rows, and False for those that `last="pad"` adds to fill the last batch."""
    return NotPadding()
