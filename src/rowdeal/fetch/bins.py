"""Many append-only byte sequences in one file.

The file has no name, so nobody can tamper with it and it goes with the process, however that ends.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rowdeal import jit
from rowdeal.fetch.disk import read_at, write_at
from rowdeal.fetch.memory import address, pages

kernels = jit.lazy("rowdeal.fetch.spill_kernels")


class Bins:
    """Each bin fills an extent of the file, and gets a new one at the end when that is full."""

    def __init__(self, descriptor: int, count: int, expected: float) -> None:
        self._descriptor = descriptor
        self._extent = _whole_pages(int(expected * 1.1) + 1)
        self._starts = np.arange(count) * self._extent
        self._cursors, self._limits = self._starts.copy(), self._starts + self._extent
        self._end = count * self._extent
        self._full: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def append(self, bins: np.ndarray, data: np.ndarray, cuts: np.ndarray) -> None:
        """Add the bytes data[cuts[i]:cuts[i + 1]] to bins[i]. No bin may be named twice."""
        sizes = np.diff(cuts)
        for i in np.flatnonzero(self._cursors[bins] + sizes > self._limits[bins]):
            bin, room = int(bins[i]), max(self._extent // 4, _whole_pages(int(sizes[i])))
            self._full[bin] = self._extents(bin)
            self._starts[bin] = self._cursors[bin] = self._end
            self._limits[bin] = self._end = self._end + room
        offsets = self._cursors[bins]
        self._cursors[bins] += sizes
        done = 0
        while (
            done := kernels.write_all(self._descriptor, address(data), cuts, offsets, done)
        ) < len(bins):
            # Python finishes a short write, or raises the error that the kernel cannot.
            write_at(self._descriptor, data[cuts[done] : cuts[done + 1]], int(offsets[done]))
            done += 1

    def _extents(self, bin: int) -> list[tuple[int, int]]:
        return [*self._full.get(bin, ()), (int(self._starts[bin]), int(self._cursors[bin]))]

    def size(self, bin: int) -> int:
        return sum(stop - start for start, stop in self._extents(bin))

    def read_into(self, bin: int, out: np.ndarray) -> None:
        for start, stop in self._extents(bin):
            read_at(self._descriptor, out[: stop - start], start)
            out = out[stop - start :]

    def stream(self, bin: int, nbytes: int) -> Iterator[np.ndarray]:
        """The bin's bytes, at most `nbytes` at a time."""
        for start, stop in self._extents(bin):
            for offset in range(start, stop, nbytes):
                out = pages(min(nbytes, stop - offset))
                read_at(self._descriptor, out, offset)
                yield out


def _whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % 4096
