"""The compiled parts of columns. Each is called with one set of types, so it compiles once."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rowdeal.jit import kernel

_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_P5 = np.uint64(0x27D4EB2F165667C5)


@intrinsic
def _copy(_: Any, to: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    """memcpy between arrays of bytes; Numba's slice assignment goes byte by byte."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ends = [
            builder.gep(
                context.make_array(signature.args[i])(context, builder, args[i]).data, [args[i + 1]]
            )
            for i in (0, 2)
        ]
        cgutils.raw_memcpy(builder, *ends, args[4], 1)
        return context.get_dummy_value()

    return types.void(to, types.int64, source, types.int64, types.int64), build


@intrinsic
def _word(_: Any, data: Any, at: Any, like: Any) -> Any:
    """The integer of the type of `like` whose bytes start at data[at], aligned or not."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        base = context.make_array(data)(context, builder, args[0]).data
        pointer = context.get_value_type(like).as_pointer()
        return builder.load(builder.bitcast(builder.gep(base, [args[1]]), pointer), align=1)

    return like(data, types.int64, like), build


@intrinsic
def _rotate(_: Any, value: Any, count: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        back = builder.sub(args[1].type(64), args[1])
        return builder.or_(builder.shl(args[0], args[1]), builder.lshr(args[0], back))

    return types.uint64(types.uint64, types.uint64), build


@kernel(nogil=False)
def longest(starts: np.ndarray, stops: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    """The length of the longest run in each batch."""
    for batch in range(len(out)):
        most = 0
        for row in range(bounds[batch], bounds[batch + 1]):
            if stops[row] - starts[row] > most:
                most = stops[row] - starts[row]
        out[batch] = most


@kernel(nogil=False)
def rebase(offsets: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    """Each batch's offsets from 0, one after another."""
    for batch in range(len(bounds) - 1):
        first = offsets[bounds[batch]]
        for row in range(bounds[batch], bounds[batch + 1] + 1):
            out[row + batch] = offsets[row] - first


@kernel
def pad(
    data: np.ndarray,
    size: int,
    starts: np.ndarray,
    stops: np.ndarray,
    bounds: np.ndarray,
    widths: np.ndarray,
    places: np.ndarray,
    blank: np.ndarray,
    left: bool,
    out: np.ndarray,
) -> None:
    """Write each batch at out[places[batch]:], in rows of widths[batch] values of `size` bytes.

    A row is the values starts[row]:stops[row] of `data`, cut to fit, and the rest from `blank`.
    """
    for batch in range(len(widths)):
        at, width = places[batch], widths[batch] * size
        for row in range(bounds[batch], bounds[batch + 1]):
            real = (stops[row] - starts[row]) * size
            if real > width:
                real = width
            _copy(out, at + width - real if left else at, data, starts[row] * size, real)
            _copy(out, at if left else at + real, blank, 0, width - real)
            at += width


@kernel
def xxh64(data: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """XXH64, with seed 0, of each run of bytes."""
    zero = np.uint64(0)
    for row in range(len(out)):
        at, end = offsets[row], offsets[row + 1]
        total = _P5
        if end - at >= 32:
            a, b, c, d = _P1 + _P2, _P2, zero, zero - _P1
            while end - at >= 32:
                a = _rotate(a + _word(data, at, zero) * _P2, 31) * _P1
                b = _rotate(b + _word(data, at + 8, zero) * _P2, 31) * _P1
                c = _rotate(c + _word(data, at + 16, zero) * _P2, 31) * _P1
                d = _rotate(d + _word(data, at + 24, zero) * _P2, 31) * _P1
                at += 32
            total = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
            for lane in (a, b, c, d):
                total = (total ^ (_rotate(lane * _P2, 31) * _P1)) * _P1 + _P4
        total += np.uint64(end - offsets[row])
        while end - at >= 8:
            total ^= _rotate(_word(data, at, zero) * _P2, 31) * _P1
            total = _rotate(total, 27) * _P1 + _P4
            at += 8
        if end - at >= 4:
            total ^= np.uint64(_word(data, at, np.uint32(0))) * _P1
            total = _rotate(total, 23) * _P2 + _P3
            at += 4
        while at < end:
            total = _rotate(total ^ (np.uint64(data[at]) * _P5), 11) * _P1
            at += 1
        total = (total ^ (total >> np.uint64(33))) * _P2
        total = (total ^ (total >> np.uint64(29))) * _P3
        out[row] = total ^ (total >> np.uint64(32))


@kernel
def find(
    data: np.ndarray,
    offsets: np.ndarray,
    hashes: np.ndarray,
    key_data: np.ndarray,
    key_offsets: np.ndarray,
    key_hashes: np.ndarray,
    slots: np.ndarray,
    shift: np.uint64,
    out: np.ndarray,
) -> None:
    """The number of the key that equals each run of bytes, or -1.

    Keys are sorted by hash, and those with `hash >> shift == s` are slots[s]:slots[s + 1].
    """
    for row in range(len(out)):
        out[row] = -1
        start, size = offsets[row], offsets[row + 1] - offsets[row]
        slot = np.int64(hashes[row] >> shift)
        for key in range(slots[slot], slots[slot + 1]):
            if key_hashes[key] == hashes[row] and key_offsets[key + 1] - key_offsets[key] == size:
                same = 0
                while same < size and data[start + same] == key_data[key_offsets[key] + same]:
                    same += 1
                if same == size:
                    out[row] = key
                    break
