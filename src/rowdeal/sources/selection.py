"""A set of row numbers, held in at most four bits for each row that they span."""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from rowdeal import jit

kernels = jit.lazy("rowdeal.order.view_kernels")

Words = tuple[np.ndarray, np.ndarray]


def words_of(mask: np.ndarray, first: int) -> Words:
    """A mask of the rows from `first` on, as numbers and bits of its non-empty 64-row words."""
    padded = np.pad(mask, (first % 64, -(first + len(mask)) % 64))
    bits = np.packbits(padded, bitorder="little").view("<u8")
    used = np.flatnonzero(bits)
    return used + first // 64, bits[used]


class Selection:
    def __init__(self, pieces: Iterable[Words]) -> None:
        """Join what `words_of` gave for ascending runs of rows."""
        columns = zip(words_of(np.zeros(0, bool), 0), *pieces, strict=True)
        words, bits = (np.concatenate(column) for column in columns)
        # Neighbouring runs may share a word.
        firsts = np.flatnonzero(np.diff(words, prepend=-1))
        self._words = words[firsts].astype("<i8")
        self._bits = np.bitwise_or.reduceat(bits, firsts)
        self._before = np.append(0, np.cumsum(np.bitwise_count(self._bits), dtype=np.int64))
        # The word of every (1 << shift)-th row, which is about one for each word.
        self._shift = max(len(self) // max(len(firsts), 1), 1).bit_length() - 1
        sampled = np.arange(0, len(self), 1 << self._shift)
        self._guide = (np.searchsorted(self._before, sampled, "right") - 1).astype(np.uint32)

    @staticmethod
    def of(chunks: Iterable[np.ndarray]) -> "Selection":
        """The set of these ascending rows."""

        def words(rows: np.ndarray) -> Words:
            firsts = np.flatnonzero(np.diff(rows >> 6, prepend=-1))
            bits = np.uint64(1) << (rows & 63).astype(np.uint64)
            return rows[firsts] >> 6, np.bitwise_or.reduceat(bits, firsts)

        return Selection(map(words, chunks))

    def chunks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """What `between` gives, a little at a time."""
        for first in range(start, stop, 1 << 18):
            yield self.between(first, min(first + (1 << 18), stop))

    def __len__(self) -> int:
        return int(self._before[-1])

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + self._bits.nbytes + self._before.nbytes + self._guide.nbytes

    def digest(self) -> str:
        """Depends only on which rows are in the set. Saved states hold it: never change it."""
        digest = xxhash.xxh3_64(self._words.data)
        digest.update(self._bits.data)
        return digest.hexdigest()

    def locate(self, ranks: np.ndarray) -> np.ndarray:
        """The set's rows at these places, counted from its smallest."""
        ranks = np.ascontiguousarray(ranks, np.int64)
        rows = np.empty_like(ranks)
        kernels.select(ranks, self._guide, self._shift, self._before, self._words, self._bits, rows)
        return rows

    def count_below(self, rows: np.ndarray) -> np.ndarray:
        """How many of the set's rows are smaller than each of `rows`. The set must have one."""
        at = np.searchsorted(self._words, rows // 64)
        near = np.minimum(at, len(self._words) - 1)
        lower = self._bits[near] & ((np.uint64(1) << (rows % 64).astype(np.uint64)) - np.uint64(1))
        return self._before[at] + np.bitwise_count(lower) * (self._words[near] == rows // 64)

    def between(self, start: int, stop: int) -> np.ndarray:
        """The set's rows in start:stop, ascending."""
        first, last = np.searchsorted(self._words, [start // 64, -(-stop // 64)])
        ones = np.flatnonzero(np.unpackbits(self._bits[first:last].view("u1"), bitorder="little"))
        rows = self._words[first:last][ones >> 6] * 64 + (ones & 63)
        return rows[np.searchsorted(rows, start) : np.searchsorted(rows, stop)]
