"""Kernels that sort rows into windows on disk, and find them again."""

import numpy as np

from rowdeal.fetch.pointers import copy, load, prefetch, write_at
from rowdeal.fetch.slots import STRIDE
from rowdeal.jit import kernel

u64 = np.uint64


@kernel
def group(
    rows: np.ndarray,
    slabs: np.ndarray,
    starts: np.ndarray,
    mark: int,
    cuts: np.ndarray,
    out: np.ndarray,
) -> None:
    """Sort rows stably by slab. out[cuts[s]:cuts[s + 1]] gets `mark` and then slab s's rows,
    counted from its start, or nothing if it has none."""
    cursors = np.zeros(len(cuts), np.int64)
    for i in range(len(rows)):
        cursors[u64(slabs[i])] += 1
    cuts[0] = 0
    for s in range(len(cuts) - 1):
        cuts[s + 1] = cuts[s] + cursors[s] + (cursors[s] > 0)
        if cursors[s]:
            out[cuts[s]] = mark
        cursors[s] = cuts[s] + 1
    for i in range(len(rows)):
        slab = u64(slabs[i])
        out[u64(cursors[slab])] = rows[i] - starts[slab]
        cursors[slab] += 1


@kernel
def copy_rows(
    addresses: np.ndarray,
    kinds: np.ndarray,
    layouts: np.ndarray,
    target: int,
    room: int,
    ends: np.ndarray,
) -> int:
    """Copy as many packed rows as fit, and say how many. Row i ends at ends[i + 1]."""
    ends[0] = end = 0
    for i in range(len(addresses)):
        ahead = addresses[u64(min(i + 24, len(addresses) - 1))]
        size = layouts[u64(kinds[i]), STRIDE] or load(addresses[i], 0, 4)
        prefetch(ahead, 0)
        prefetch(ahead, min(size - 1, 64))
        ends[i + 1] = end + size
        if end + size > room:
            return i
        copy(target + end, addresses[i], size)
        end += size
    return len(addresses)


@kernel
def place(
    kinds: np.ndarray, segments: np.ndarray, slabs: int, base: int, addresses: np.ndarray
) -> None:
    """Find a window's rows, which lie at `base` slab by slab, each slab's in the order wanted.

    `kinds` comes in as each row's segment, or -1 to repeat the row before, and leaves as its
    layout. A segment is (slab, layout, stride).
    """
    cursors = np.zeros(slabs, np.int64)
    for i in range(len(kinds)):
        if kinds[i] >= 0:
            s = u64(kinds[i])
            cursors[u64(segments[s, 0])] += segments[s, 2] or -1  # bytes, or minus the rows
    at = base
    for k in range(slabs):
        amount, cursors[k] = cursors[k], at
        at += max(amount, 0)
        for _ in range(-amount):
            at += load(at, 0, 4)
    for i in range(len(kinds)):
        if kinds[i] < 0:
            addresses[i], kinds[i] = addresses[i - 1], kinds[i - 1]
            continue
        s = u64(kinds[i])
        slab = u64(segments[s, 0])
        at = cursors[slab]
        addresses[i], kinds[i] = at, segments[s, 1]
        cursors[slab] = at + (segments[s, 2] or load(at, 0, 4))


@kernel
def write_all(descriptor: int, base: int, cuts: np.ndarray, offsets: np.ndarray, first: int) -> int:
    """Write piece i at offsets[i], from `first` on, and return the first that failed, if any."""
    for i in range(first, len(offsets)):
        size = cuts[i + 1] - cuts[i]
        if size and write_at(np.int32(descriptor), base + cuts[i], size, offsets[i]) != size:
            return i
    return len(offsets)
