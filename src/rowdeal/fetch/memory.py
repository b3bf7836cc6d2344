"""Memory for stores and batches. Fresh pages cost more than filling them, so batches reuse it."""

import contextlib
import math
import mmap
import sys
import threading

import numpy as np

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64  # frameworks copy what is less aligned


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def advise_huge_pages(mapping: mmap.mmap, nbytes: int) -> None:
    """Random access to small pages mostly waits for the page tables."""
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, nbytes - nbytes % _HUGE_PAGE)


def pages(nbytes: int) -> np.ndarray:
    """Bytes that go back to the system as soon as they are dropped, which malloc's may not."""
    if nbytes < _HUGE_PAGE:
        return np.empty(nbytes, np.uint8)
    # Linux aligns a mapping for huge pages only if its length is a multiple of them.
    mapping = mmap.mmap(-1, nbytes + -nbytes % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    advise_huge_pages(mapping, nbytes)
    return np.frombuffer(mapping, np.uint8, nbytes)


class Arena:
    """Cuts many long-lived buffers out of few large ones, so that they lie in huge pages."""

    def __init__(self) -> None:
        self.used = 0
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> np.ndarray:
        with self._lock:
            self.used += nbytes
            if nbytes > len(self._free):
                self._free = pages(max(nbytes, min(self.used - nbytes, 256 << 20)))
            taken, self._free = self._free[:nbytes], self._free[nbytes + -nbytes % _ALIGNMENT :]
            return taken


class Recycler:
    """Hands out arrays, and reuses one's memory once nothing refers to it.

    Every view of a buffer, and so every tensor, holds a reference to the array that owns it.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0
        self._buffers: dict[int, list[tuple[np.ndarray, int]]] = {}
        self._lock = threading.Lock()
        probe = [(np.empty(0), 0)]
        self._unused = sys.getrefcount(probe[0][0])

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes < 16 << 10:
            return np.empty(shape, dtype)
        size = nbytes + -nbytes % (1 << nbytes.bit_length() - 3)  # four sizes to an octave
        with self._lock:
            buffer, offset = self._find(size) or self._make(size)
            return np.ndarray(shape, dtype, buffer, offset)

    def take(self, nbytes: int) -> np.ndarray:
        return self.allocate((nbytes,), np.dtype(np.uint8))

    def _find(self, size: int) -> tuple[np.ndarray, int] | None:
        # Oldest first, and only a few: the caller may be keeping thousands.
        entries = self._buffers.get(size, [])
        for _ in range(min(len(entries), 8)):
            entries.append(entries.pop(0))
            if sys.getrefcount(entries[-1][0]) == self._unused:
                return entries[-1]
        return None

    def _make(self, size: int) -> tuple[np.ndarray, int]:
        buffer = pages(size + _ALIGNMENT * (size < _HUGE_PAGE))
        entry = buffer, -address(buffer) % _ALIGNMENT
        self._buffers[size] = [*self._buffers.pop(size, []), entry]
        self._held += size
        while self._held > self._limit:  # forget the sizes that were asked for longest ago
            oldest, entries = next(iter(self._buffers.items()))
            del entries[0]
            self._held -= oldest
            if not entries:
                del self._buffers[oldest]
        return entry
