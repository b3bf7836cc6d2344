"""Fields: the plain arrays that Arrow rows become, and the only thing that fetchers move.

Values are converted once, when they are packed, so the kernels know nothing of types.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Field:
    """Values of one dtype (1, 2, 4 or 8 bytes) in every row.

    A fixed field is given in pieces, `widths[i]` values a row in piece i, and comes back as one
    (rows, sum of widths) matrix. With `widths=None` rows differ in length, and it is `Runs`.
    """

    dtype: np.dtype
    widths: tuple[int, ...] | None = (1,)


class Runs(NamedTuple):
    """Row i is values[offsets[i]:offsets[i + 1]]; offsets are int64, from 0 to len(values)."""

    values: np.ndarray
    offsets: np.ndarray


#: reject(bad, why): `bad` has a boolean for each row, and why(row) names the column and remedy.
#: It returns, since a view may never deal those rows: carry on with any value in their place.
Reject = Callable[[np.ndarray, Callable[[int], str]], None]
#: allocate(shape, dtype): an uninitialised array that nobody else refers to.
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
#: A field going in: its pieces, or `Runs`.
Encoded = Sequence[np.ndarray] | Runs
#: A field coming out: a matrix or `Runs`, which its receiver owns.
Fetched = Any


class Encoder(ABC):
    """Turns Arrow rows into some fields. Picklable, and safe on several threads."""

    #: The top-level columns that it reads.
    columns: Sequence[str]
    fields: Sequence[Field]
    #: Equal keys mean equal fields from equal data, in any process. Part of the cache's key.
    key: str

    @abstractmethod
    def encode(self, batch: pa.RecordBatch, reject: Reject) -> Sequence[Encoded]:
        """One entry for each field; it may share memory with `batch`."""


class Faults:
    """The rows of one batch that encoders rejected."""

    def __init__(self, rows: int) -> None:
        self.bad = np.zeros(rows, bool)
        self.first: int | None = None
        self.why = ""

    def reject(self, bad: np.ndarray, why: Callable[[int], str]) -> None:
        if bad.any():
            self.bad |= bad
            row = int(bad.argmax())
            if self.first is None or row < self.first:
                self.first, self.why = row, why(row)


class Recipe:
    """All the fields that a loader needs. Equal encoders are stored once."""

    def __init__(self, encoders: Sequence[Encoder]) -> None:
        self.given = list(encoders)
        self.encoders = sorted({e.key: e for e in encoders}.values(), key=lambda e: e.key)
        self.key = "\n".join(encoder.key for encoder in self.encoders)
        self.columns = list(dict.fromkeys(name for e in self.encoders for name in e.columns))
        self.fields: list[Field] = []
        self._starts = {}
        for encoder in self.encoders:
            self._starts[encoder.key] = len(self.fields)
            self.fields += encoder.fields
        #: What a fetch returns: an index into `fields` for each field of each encoder as given.
        self.wanted = self.indexes(encoders)

    def indexes(self, encoders: Sequence[Encoder]) -> list[int]:
        return [self._starts[e.key] + i for e in encoders for i in range(len(e.fields))]

    def encode(self, batch: pa.RecordBatch) -> tuple[list[Encoded], Faults]:
        faults = Faults(batch.num_rows)
        return [data for e in self.encoders for data in e.encode(batch, faults.reject)], faults
