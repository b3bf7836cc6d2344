"""Which pieces of which documents fill each packed row. No release may change that."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rowdeal.order.orders import Lanes, Order

#: Documents between two entries of an epoch's index.
STRIDE = 16
_CHUNK = STRIDE << 14


def expand(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of counts[i] numbers from starts[i], one after another."""
    ends = np.cumsum(counts)
    return np.repeat(starts - ends + counts, counts) + np.arange(ends[-1] if len(ends) else 0)


class Pieces(NamedTuple):
    """Stretches of documents. Packed row i is made of the next per_row[i] of them."""

    documents: np.ndarray
    #: A piece is `counts` of its document's tokens, after the first `skips`.
    skips: np.ndarray
    counts: np.ndarray
    #: Whether a separator follows them.
    closed: np.ndarray
    per_row: np.ndarray

    @staticmethod
    def join(parts: "Sequence[Pieces]", rows: np.ndarray) -> "Pieces":
        """The pieces of these of all the parts' rows."""
        *columns, per_row = map(np.concatenate, zip(*parts, strict=True))
        chosen = expand((np.cumsum(per_row) - per_row)[rows], per_row[rows])
        return Pieces._make([*(column[chosen] for column in columns), per_row[rows]])


class Tape:
    """Documents end to end in some order. It knows where every STRIDE-th of them starts."""

    def __init__(self, order: Order, lengths: np.ndarray, separated: bool) -> None:
        self._order, self._lengths, self._separated = order, lengths, separated
        self._starts = np.zeros(-(-order.size // STRIDE) + 1, np.int64)
        for start in range(0, order.size, _CHUNK):
            positions = np.arange(start, min(start + _CHUNK, order.size))
            sums = np.add.reduceat(self._measure(positions)[1], positions[::STRIDE] - start)
            self._starts[start // STRIDE + 1 :][: len(sums)] = sums
        np.cumsum(self._starts, out=self._starts)
        self.tokens = int(self._starts[-1])

    def _measure(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        documents = self._order.rows(positions)
        return documents, np.add(self._lengths[documents], self._separated, dtype=np.int64)

    def cut(self, rows: np.ndarray, length: int) -> Pieces:
        begins = rows * length
        low = np.searchsorted(self._starts, begins, "right") - 1
        high = np.searchsorted(self._starts, begins + length)
        strides = np.unique(expand(low, high - low))
        positions = (strides[:, None] * STRIDE + np.arange(STRIDE)).ravel()
        documents, sizes = self._measure(np.minimum(positions, self._order.size - 1))
        sizes[positions >= self._order.size] = 0
        ends = (np.cumsum(sizes.reshape(-1, STRIDE), 1) + self._starts[strides, None]).ravel()
        documents, ends, sizes = (array[sizes > 0] for array in (documents, ends, sizes))

        first = np.searchsorted(ends, begins, "right")
        per_row = np.searchsorted(ends, begins + length) - first + 1
        at = expand(first, per_row)
        sizes = sizes[at]
        offsets = np.repeat(begins, per_row) - (ends[at] - sizes)  # of the row, in the document
        skips, stops = np.maximum(offsets, 0), np.minimum(offsets + length, sizes)
        closed = (stops == sizes) & self._separated
        return Pieces(documents[at], skips, stops - skips - closed, closed, per_row)


class Packing(Order):
    """An epoch's packed rows, numbered as they are cut from its tape.

    The tape is made when first needed, and so is the size where `tokens` is not known.
    """

    def __init__(
        self, tape: Callable[[], Tape], length: int, tokens: int | None, lanes: int
    ) -> None:
        self._make_tape, self._length, self._tokens, self._lanes = tape, length, tokens, lanes

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        tokens = self._make_tape().tokens if self._tokens is None else self._tokens
        if tokens < self._length:
            raise ValueError(
                f"an epoch draws {tokens:,} tokens, too few for one packed row of "
                f"{self._length:,}: lower `length`, or draw more documents"
            )
        return tokens // self._length

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return Lanes(self.size, self._lanes).rows(positions)

    def pieces(self, positions: np.ndarray) -> Pieces:
        return self._make_tape().cut(self.rows(positions), self._length)
