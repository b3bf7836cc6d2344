"""Kernels that find packed rows and turn them into arrays.

Unsigned indexes spare the hot loops Numba's test for negative ones.
"""

import numpy as np

from rowdeal.fetch.moves import (
    COUNT,
    MEMBER,
    OFFSET,
    SHUFFLE,
    SHUFFLE_BYTES,
    SIZE,
    SLOT,
    STRIDE,
    TARGET,
    VECTOR,
)
from rowdeal.fetch.pointers import copy, fence, load, prefetch, scratch, shuffle, store, stream_line
from rowdeal.fetch.slots import FIXED, OFFSET_SHIFT, SIGNED, WIDTH
from rowdeal.jit import kernel
from rowdeal.order.kernels import last_at_most

# Rows are delivered a block at a time, while the next ones are on their way from memory.
# Processors drop requests beyond some twenty at once, which bounds the small block.
_FEW_MOVES, _SMALL_BLOCK, _BLOCK = 4, 8, 64
_DISTANCE, _FLIGHT_BYTES = 48, 24 << 10  # the most that is asked for in advance
_WHOLE_BYTES, _AHEAD = 1024, 256  # of a longer row only the start is; its copy asks for the rest
_CACHED_BYTES = 4 << 20  # a larger output leaves the caches before anyone reads it
# A block's part of such an output is made in a stage and streamed, so its old lines are not read.
_LEAST_STAGED, _MOST_STAGED = 256, 16 << 10
_ABREAST, _COPY_BYTES = 4, 24  # memory gives more to so many long copies at once than to one
_COPIES_BYTES = _ABREAST * _COPY_BYTES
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
    rows: int, kinds: int, count: int, slot: int, each: int, target: int, stride: int, size: int
) -> None:
    """One value of each of `count` rows. Its descriptor lies at `slot + kind * each`."""
    if each:
        for i in range(count):
            descriptor = load(slot, load(kinds, i * 4, 4) * each, 8)
            code = u64(descriptor & _CODE)
            value = load(load(rows, i * 8, 8), descriptor >> OFFSET_SHIFT, 8) & _MASKS[code]
            store(target, i * stride, size, (value ^ _SIGNS[code]) - _SIGNS[code])
        return
    offset, code = load(slot, 0, 8) >> OFFSET_SHIFT, u64(load(slot, 0, 8) & _CODE)
    mask, sign = _MASKS[code], _SIGNS[code]
    if sign or stride != size:
        for i in range(count):
            value = load(load(rows, i * 8, 8), offset, 8) & mask
            store(target, i * stride, size, (value ^ sign) - sign)
    else:
        for i in range(count):
            store(target, i * size, size, load(load(rows, i * 8, 8), offset, 8) & mask)


@kernel
def _shuffle_rows(
    rows: int, kinds: int, count: int, shuffles: int, each: int, target: int, stride: int
) -> None:
    """A matrix's rows. Their shuffles lie at `shuffles + kind * each`."""
    for i in range(count):
        row, control = load(rows, i * 8, 8), shuffles + load(kinds, i * 4, 4) * each
        at = target + i * stride
        last = at + stride - VECTOR
        while at < last:
            shuffle(at, row + load(control, 3 * VECTOR, 8), control)
            at, control = at + VECTOR, control + SHUFFLE_BYTES
        shuffle(last, row + load(control, 3 * VECTOR, 8), control)


@kernel
def _copy_lines(copies: int, count: int, nbytes: int, stream: bool) -> None:
    """Make copies of at least 128 bytes, a cache line of each in turn.

    A copy is three addresses: its target, its source, and where to ask for as many bytes.
    """
    end = nbytes - 64 & -64
    for offset in range(0, end, 64):
        for i in range(0, count * _COPY_BYTES, _COPY_BYTES):
            target = load(copies, i, 8)
            at = offset + (-target & 63)
            prefetch(load(copies, i + 16, 8), offset)
            if stream:
                stream_line(target + at, load(copies, i + 8, 8) + at)
            else:
                copy(target + at, load(copies, i + 8, 8) + at, 64)
    for i in range(0, count * _COPY_BYTES, _COPY_BYTES):
        target, source, later = load(copies, i, 8), load(copies, i + 8, 8), load(copies, i + 16, 8)
        prefetch(later, end)
        prefetch(later, nbytes - 1)
        first = -target & 63
        if first:
            copy(target, source, first)
        at = first + end
        if stream and at + 64 <= nbytes:
            stream_line(target + at, source + at)
            at += 64
        if at < nbytes:
            copy(target + at, source + at, nbytes - at)


@kernel
def _note_copy(copies: int, index: int, target: int, source: int, later: int) -> None:
    store(copies, index * _COPY_BYTES, 8, target)
    store(copies, index * _COPY_BYTES + 8, 8, source)
    store(copies, index * _COPY_BYTES + 16, 8, later)


@kernel
def gather(
    addresses: np.ndarray,
    kinds: np.ndarray,
    layouts: np.ndarray,
    table: np.ndarray,
    shuffles: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Make these moves for each row. A target is (address, bytes between its matrices)."""
    total, fixed = len(addresses), layouts[0, FIXED]
    # Addresses, since a slice or a `ctypes` in the loops would count references.
    every_row, every_kind = np.int64(addresses.ctypes.data), np.int64(kinds.ctypes.data)
    every_layout, every_shuffle = np.int64(layouts.ctypes.data), np.int64(shuffles.ctypes.data)
    # Loads reach past a row's end, and would wait for that cache line like any other.
    reach = fixed + VECTOR - 2 if fixed <= _WHOLE_BYTES else _AHEAD - 1
    distance = max(min(_FLIGHT_BYTES // fixed, _DISTANCE) & -_ABREAST, _ABREAST)
    block = _BLOCK if len(table) > _FEW_MOVES else min(_SMALL_BLOCK, distance)
    share = -(-block // len(table))
    delivered = asked = 0
    for j in range(len(table)):
        delivered += table[j, COUNT] * (table[j, SIZE] if table[j, SHUFFLE] < 0 else VECTOR)
    stream, stage = total * delivered > _CACHED_BYTES, scratch(_MOST_STAGED)
    copies = scratch(_COPIES_BYTES)
    for start in range(0, total, block):
        count, rows, own = min(block, total - start), every_row + start * 8, every_kind + start * 4
        kind, differences = load(own, 0, 4), 0
        for i in range(count):
            differences |= load(own, i * 4, 4) ^ kind
        each = layouts.strides[0] if differences else 0
        layout = every_layout if differences else every_layout + kind * layouts.strides[0]
        for j in range(len(table)):
            # A few requests before each move, so that waiting and delivering overlap.
            while asked < min(start + max(distance, block) + min((j + 1) * share, block), total):
                row, offset = addresses[u64(asked)], 0
                while offset < reach:
                    prefetch(row, offset)
                    offset += 64
                prefetch(row, reach)
                asked += 1
            slot, t = layout + table[j, SLOT] * 8, u64(table[j, TARGET])
            values, size, stride = table[j, COUNT], table[j, SIZE], table[j, STRIDE]
            target = targets[t, 0] + targets[t, 1] * table[j, MEMBER] + table[j, OFFSET]
            final = target = target + start * stride
            whole = table[j, SHUFFLE] >= 0 or values * size == stride < _AHEAD
            if stream and whole and _LEAST_STAGED <= count * stride <= _MOST_STAGED:
                target = stage
            if table[j, SHUFFLE] >= 0:
                first = every_shuffle + table[j, SHUFFLE] * SHUFFLE_BYTES
                _shuffle_rows(rows, own, count, first, shuffles.strides[0], target, stride)
            elif values != 1:
                noted, nbytes = np.int64(0), values * size
                for i in range(count):
                    descriptor = load(slot, load(own, i * 4, 4) * each, 8)
                    offset = descriptor >> OFFSET_SHIFT
                    at, source = target + i * stride, load(rows, i * 8, 8) + offset
                    if descriptor & WIDTH == size and nbytes >= _AHEAD:
                        later = addresses[u64(min(start + i + distance, total - 1))] + offset
                        later = later if nbytes <= _FLIGHT_BYTES else source + _FLIGHT_BYTES // 4
                        _note_copy(copies, noted, at, source, later)
                        noted += 1
                    else:
                        _expand(at, source, values, descriptor & _CODE, size)
                    if noted == _ABREAST or (noted and i == count - 1):
                        _copy_lines(copies, noted, nbytes, stream)
                        noted = np.int64(0)
            elif size == 8:
                _column(rows, own, count, slot, each, target, stride, 8)
            elif size == 4:
                _column(rows, own, count, slot, each, target, stride, 4)
            elif size == 2:
                _column(rows, own, count, slot, each, target, stride, 2)
            else:
                _column(rows, own, count, slot, each, target, stride, 1)
            if target == stage:
                first, end = -final & 63, count * stride - (final + count * stride & 63)
                if first:
                    copy(final, stage, first)
                for offset in range(first, end, 64):
                    stream_line(final + offset, stage + offset)
                if end < count * stride:
                    copy(final + end, stage + end, count * stride - end)
    fence()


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
