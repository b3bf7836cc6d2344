"""Kernels that turn columns into packed rows."""

import numpy as np

from rowdeal.fetch.pointers import copy, load, store
from rowdeal.fetch.slots import OFFSET_SHIFT, RUN, SIGNED, WIDTH
from rowdeal.jit import kernel

_BLOCK = 128  # rows whose cache lines stay at hand while each column is written into them


@kernel
def _bits(values: int, count: int, size: int) -> tuple[int, int]:
    magnitudes = signs = 0
    for i in range(count):
        value = load(values, i * size, size)
        negative = value >> 63
        magnitudes |= value ^ negative
        signs |= negative
    return magnitudes, signs


@kernel
def measure(pieces: np.ndarray, seen: np.ndarray, codes: np.ndarray) -> None:
    """Find the narrowest form for each piece: rows of (slot, address, values, size).

    `seen` keeps each slot's bits from earlier calls, so that segments tend to share a layout.
    """
    for p in range(len(pieces)):
        slot, values, count, size = pieces[p, 0], pieces[p, 1], pieces[p, 2], pieces[p, 3]
        if size == 8:
            magnitudes, signs = _bits(values, count, 8)
        elif size == 4:
            magnitudes, signs = _bits(values, count, 4)
        elif size == 2:
            magnitudes, signs = _bits(values, count, 2)
        else:
            magnitudes, signs = _bits(values, count, 1)
        magnitudes, signs = magnitudes | seen[slot, 0], signs | seen[slot, 1]
        seen[slot, 0], seen[slot, 1] = magnitudes, signs
        needed = magnitudes << 1 | 1 if signs else magnitudes
        width = 0
        while width < 5 and needed >> (8 * width):
            width += 1
        codes[slot] = size if width > 4 or width >= size else width | (signs & SIGNED)


@kernel
def _put(targets: np.ndarray, offset: int, values: int, size: int, width: int) -> None:
    """Write the low `width` bytes of consecutive values, one at each target."""
    if width == 1:
        for i in range(len(targets)):
            store(targets[i], offset, 1, load(values, i * size, 1))
    elif width == 2:
        for i in range(len(targets)):
            store(targets[i], offset, 2, load(values, i * size, 2))
    elif width == 3:
        for i in range(len(targets)):
            store(targets[i], offset, 3, load(values, i * size, 4))
    elif width == 4:
        for i in range(len(targets)):
            store(targets[i], offset, 4, load(values, i * size, 4))
    else:
        for i in range(len(targets)):
            store(targets[i], offset, 8, load(values, i * size, 8))


@kernel
def _shrink(target: int, values: int, count: int, size: int, width: int) -> None:
    """Write the low `width` bytes of consecutive values, one after the other."""
    if width == size:
        copy(target, values, count * size)
    elif width == 1:
        for i in range(count):
            store(target, i, 1, load(values, i * size, 1))
    elif width == 2:
        for i in range(count):
            store(target, i * 2, 2, load(values, i * size, 2))
    elif width == 3:
        for i in range(count):
            store(target, i * 3, 3, load(values, i * size, 4))
    else:
        for i in range(count):
            store(target, i * 4, 4, load(values, i * size, 4))


@kernel
def pack(pieces: np.ndarray, base: int, offsets: np.ndarray, sized: bool) -> None:
    """Write row r at base + offsets[r].

    A piece is (descriptor, address, values in a row, size, and for a run the addresses of its
    offsets and of where it starts in each row).
    """
    addresses = np.empty(_BLOCK, np.int64)
    for start in range(0, len(offsets) - 1, _BLOCK):
        targets = addresses[: min(_BLOCK, len(offsets) - 1 - start)]
        for i in range(len(targets)):
            targets[i] = base + offsets[start + i]
            if sized:
                store(targets[i], 0, 4, offsets[start + i + 1] - offsets[start + i])
        for p in range(len(pieces)):
            offset, width = pieces[p, 0] >> OFFSET_SHIFT, pieces[p, 0] & WIDTH
            values, count, size = pieces[p, 1], pieces[p, 2], pieces[p, 3]
            if width == 0:
                continue
            if count == 1:
                _put(targets, offset, values + start * size, size, width)
                continue
            for i in range(len(targets)):
                row, target = start + i, targets[i] + offset
                first, length = row * count, count
                if count == RUN:
                    first = load(pieces[p, 4], row * 8, 8)
                    length = load(pieces[p, 4], row * 8 + 8, 8) - first
                    target += load(pieces[p, 5], row * 8, 8)
                _shrink(target, values + first * size, length, size, width)
