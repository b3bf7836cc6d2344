"""A view: which stored rows a source has, and in which order an epoch deals them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.order import Order, Shuffle, make_order
from rowdeal.sources.reader import Reader


class View:
    """All rows of a reader. Subclasses select rows (`locate`) or change their draw (`order`)."""

    #: Every stored row is dealt in every epoch, so a bad value anywhere is an error at once.
    whole = True

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __len__(self) -> int:
        """How many rows there are; row numbers run up to this."""
        return len(self.reader)

    @property
    def schema(self) -> pa.Schema:
        return self.reader.schema

    @property
    def nbytes(self) -> int:
        """The memory that this view's indexes hold, which counts against a loader's budget."""
        return 0

    def describe(self) -> list[Any]:
        """The steps that made this view, JSON-safe. Saved states hold it: never reword it."""
        return []

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """The stored rows behind these rows."""
        return rows

    def groups(self) -> np.ndarray:
        """The boundaries, in rows of this view, of the row groups that `Window` shuffles."""
        return self.reader.starts

    def order(self, shuffle: Shuffle, seed: int, epoch: int, lanes: int) -> Order:
        """Which row each position of this epoch holds."""
        return make_order(shuffle, len(self), self.groups, seed, epoch, lanes)

    def scan(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Every row once, in row order."""
        return self.reader.scan(columns)
