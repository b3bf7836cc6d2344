"""Laying pieces of documents into packed rows."""

import numpy as np

from rowdeal.jit import kernel

u64 = np.uint64


@kernel
def number(sizes: np.ndarray, length: int, segments: np.ndarray, positions: np.ndarray) -> None:
    """For each token of pieces of these sizes: its piece within the row, and its place in that."""
    at, segment, room = u64(0), 0, length
    for size in sizes:
        segment += 1
        for i in range(size):
            segments[at + u64(i)] = segment
            positions[at + u64(i)] = i
        at += u64(size)
        room -= size
        if not room:
            segment, room = 0, length


@kernel
def separate(
    data: np.ndarray, counts: np.ndarray, closed: np.ndarray, marks: np.ndarray, out: np.ndarray
) -> None:
    """Copy runs of tokens as bytes, and after each closed one the next row of `marks`."""
    size, source, target, mark = marks.shape[1], u64(0), u64(0), 0
    for piece in range(len(counts)):
        count = counts[piece] * size
        for i in range(count):
            out[target + u64(i)] = data[source + u64(i)]
        source, target = source + u64(count), target + u64(count)
        if closed[piece]:
            for i in range(size):
                out[target + u64(i)] = marks[mark, i]
            target, mark = target + u64(size), mark + 1
