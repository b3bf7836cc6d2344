"""Kernels that find packed rows and turn them into arrays.

Unsigned indexes spare the hot loops Numba's test for negative ones.
"""

import numpy as np

from rowdeal.fetch.pointers import copy, load, prefetch, store
from rowdeal.fetch.slots import FIXED, OFFSET_SHIFT, SIGNED, WIDTH
from rowdeal.jit import kernel
from rowdeal.order.kernels import last_at_most

_BLOCK = 32  # rows decoded together while the next ones are on their way from memory
_AHEAD = 256  # bytes of a row to ask for in advance; the processor follows on from there
_CODE = SIGNED | WIDTH

u64 = np.uint64

# A value is ((eight bytes & mask) ^ sign) - sign. Segments end with room for that load.
_MASKS = np.array([(1 << 8 * (c & WIDTH)) - 1 if c & WIDTH < 8 else -1 for c in range(32)])
_SIGNS = np.array([(_MASKS[c] + 1) >> 1 if c & SIGNED else 0 for c in range(32)])


@kernel
def find(
    rows: np.ndarray, starts: np.ndarray, cells: np.ndarray, shift: int, out: np.ndarray
) -> None:
    """For each row, the last start at or before it. cells[c] is that for row c << shift."""
    for i in range(len(rows)):
        cell = u64(rows[i] >> shift)
        first = np.int64(cells[cell])
        out[i] = last_at_most(starts, first, cells[cell + u64(1)] - first + 1, rows[i])


@kernel
def locate(
    rows: np.ndarray,
    starts: np.ndarray,
    cells: np.ndarray,
    shift: int,
    segments: np.ndarray,
    addresses: np.ndarray,
    kinds: np.ndarray,
) -> None:
    """Each row's address and layout. A segment is (rows' address, stride, offsets, layout)."""
    find(rows, starts, cells, shift, kinds)
    for i in range(len(rows)):
        s = u64(kinds[i])
        row, stride = rows[i] - starts[s], segments[s, 1]
        offset = row * stride if stride else load(segments[s, 2], row * 8, 8)
        addresses[i], kinds[i] = segments[s, 0] + offset, segments[s, 3]


@kernel
def _widen(target: int, values: int, count: int, code: int, width: int, size: int) -> None:
    mask, sign = _MASKS[code], _SIGNS[code]
    for i in range(count):
        store(target, i * size, size, ((load(values, i * width, width) & mask) ^ sign) - sign)


@kernel
def _expand(target: int, values: int, count: int, code: int, size: int) -> None:
    """Deliver consecutive stored values. Literal sizes let each loop vectorise."""
    width = code & WIDTH
    if width == size:
        copy(target, values, count * size)
    elif width == 0:
        for i in range(count * size):
            store(target, i, 1, 0)
    elif size == 2:
        _widen(target, values, count, code, 1, 2)
    elif size == 4:
        if width == 1:
            _widen(target, values, count, code, 1, 4)
        elif width == 2:
            _widen(target, values, count, code, 2, 4)
        else:
            _widen(target, values, count, code, 3, 4)
    elif width == 1:
        _widen(target, values, count, code, 1, 8)
    elif width == 2:
        _widen(target, values, count, code, 2, 8)
    elif width == 3:
        _widen(target, values, count, code, 3, 8)
    else:
        _widen(target, values, count, code, 4, 8)


@kernel
def _column(
    rows: int, kinds: int, count: int, slot: int, alike: bool, target: int, stride: int, size: int
) -> None:
    """One value of each of `count` rows. `slot` is the address of its descriptor in layout 0."""
    if alike:
        descriptor = load(slot, load(kinds, 0, 8), 8)
        offset, code = descriptor >> OFFSET_SHIFT, u64(descriptor & _CODE)
        mask, sign = _MASKS[code], _SIGNS[code]
        if sign:
            for i in range(count):
                value = load(load(rows, i * 8, 8), offset, 8) & mask
                store(target, i * stride, size, (value ^ sign) - sign)
        else:
            for i in range(count):
                store(target, i * stride, size, load(load(rows, i * 8, 8), offset, 8) & mask)
        return
    for i in range(count):
        descriptor = load(slot, load(kinds, i * 8, 8), 8)
        code = u64(descriptor & _CODE)
        value = load(load(rows, i * 8, 8), descriptor >> OFFSET_SHIFT, 8) & _MASKS[code]
        store(target, i * stride, size, (value ^ _SIGNS[code]) - _SIGNS[code])


@kernel
def gather(
    addresses: np.ndarray,
    kinds: np.ndarray,
    layouts: np.ndarray,
    jobs: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Deliver slots of the fixed part.

    A job is (slot, values, size, offset in the row, bytes a row, target, matrix of that target),
    and a target is (address, bytes between its matrices).
    """
    total, table = len(addresses), np.int64(layouts.ctypes.data)
    reach = min(layouts[0, FIXED], _AHEAD) - 1
    share = -(-_BLOCK // len(jobs))
    scratch = np.empty(_BLOCK, np.int64)
    places = np.int64(scratch.ctypes.data)
    asked = 0
    for start in range(0, total, _BLOCK):
        count, rows = min(_BLOCK, total - start), np.int64(addresses.ctypes.data) + start * 8
        differences = 0
        for i in range(count):
            scratch[i] = kinds[u64(start + i)] * layouts.strides[0]
            differences |= scratch[i] ^ scratch[0]
        alike = differences == 0
        for j in range(len(jobs)):
            # A few requests before each job, so that waiting and decoding overlap.
            for i in range(asked, min(start + 2 * _BLOCK + min((j + 1) * share, _BLOCK), total)):
                row = addresses[u64(i)]
                for offset in range(0, reach, 64):
                    prefetch(row, offset)
                prefetch(row, reach)
                asked = i + 1
            slot, values, size, stride = table + jobs[j, 0] * 8, jobs[j, 1], jobs[j, 2], jobs[j, 4]
            t = u64(jobs[j, 5])
            target = targets[t, 0] + targets[t, 1] * jobs[j, 6] + jobs[j, 3] + start * stride
            if values != 1:
                for i in range(count):
                    descriptor = load(slot, scratch[i], 8)
                    source = load(rows, i * 8, 8) + (descriptor >> OFFSET_SHIFT)
                    _expand(target + i * stride, source, values, descriptor & _CODE, size)
            elif size == 8:
                _column(rows, places, count, slot, alike, target, stride, 8)
            elif size == 4:
                _column(rows, places, count, slot, alike, target, stride, 4)
            elif size == 2:
                _column(rows, places, count, slot, alike, target, stride, 2)
            else:
                _column(rows, places, count, slot, alike, target, stride, 1)
    scratch[0] = 0  # Numba frees an array after its last use by name


@kernel
def gather_runs(
    addresses: np.ndarray,
    kinds: np.ndarray,
    layouts: np.ndarray,
    jobs: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    skips: np.ndarray,
) -> None:
    """Deliver runs, less each row's first skips[row] values. A job is (slot, size, address)."""
    for i in range(len(addresses)):
        ahead = min(i + 8, len(addresses) - 1)
        for offset in range(0, _AHEAD, 64):
            prefetch(addresses[ahead], layouts[kinds[ahead], FIXED] + offset)
        for j in range(len(jobs)):
            descriptor, size = layouts[kinds[i], jobs[j, 0]], jobs[j, 1]
            source = addresses[i] + (descriptor >> OFFSET_SHIFT) + starts[j, i]
            if len(skips):
                source += skips[i] * (descriptor & WIDTH)
            first, count = offsets[j, i], offsets[j, i + 1] - offsets[j, i]
            _expand(jobs[j, 2] + first * size, source, count, descriptor & _CODE, size)
