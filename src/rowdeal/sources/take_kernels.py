"""Kernels that bring rows of one size straight to their places, from memory or from a file."""

import numpy as np
from numba import types

from rowdeal.jit import kernel

_long = types.int64
_copy = types.ExternalFunction("memcpy", _long(_long, _long, _long))
_read_at = types.ExternalFunction("pread", _long(types.int32, _long, _long, _long))
_BLOCK = 256


@kernel
def copy_rows(
    rows: np.ndarray, starts: np.ndarray, bases: np.ndarray, size: int, target: int
) -> None:
    """Row r lies at bases[k] + r * size, where starts[k] is the last that is not above r."""
    sources = np.empty(_BLOCK, np.int64)
    for first in range(0, len(rows), _BLOCK):
        count = min(_BLOCK, len(rows) - first)
        for i in range(count):
            row, low, left = rows[first + i], 0, len(starts)
            while left > 1:
                half = left >> 1
                low += half * (starts[np.uint64(low + half)] <= row)
                left -= half
            sources[i] = bases[np.uint64(low)] + row * size
        # A loop of its own is short enough for many rows' cache misses to overlap.
        for i in range(count):
            _copy(target + (first + i) * size, sources[i], size)


@kernel
def read_rows(descriptor: int, offsets: np.ndarray, size: int, target: int) -> bool:
    """Whether each row came whole from one read."""
    for i in range(len(offsets)):
        if _read_at(np.int32(descriptor), target + i * size, size, offsets[i]) != size:
            return False
    return True
