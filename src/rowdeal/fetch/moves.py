"""Moves: how the gather kernel gets each slot of a packed row into its matrix."""

from typing import NamedTuple

import numpy as np

from rowdeal.fetch.slots import OFFSET_SHIFT, SIGNED, WIDTH

#: The entries of a move. It writes COUNT values of SIZE bytes from SLOT at OFFSET in each row of
#: the matrix MEMBER of TARGET, whose rows have STRIDE bytes. If SHUFFLE is not -1, it does that
#: with COUNT shuffles from that one on.
SLOT, COUNT, SIZE, OFFSET, STRIDE, TARGET, MEMBER, SHUFFLE = range(8)

#: A shuffle delivers this many bytes. It is three masks of that size, and then where it reads.
VECTOR, SHUFFLE_BYTES = 16, 64
_FEWEST_JOINED = 8  # below this, a loop over each row's values is slower than one for each slot
_LONG_BYTES = 256  # a move of this size beats shuffles
_MOST_SHUFFLE_BYTES = 8 << 20


class Moves(NamedTuple):
    table: np.ndarray
    #: For each layout, its shuffles.
    shuffles: np.ndarray


def plain(table: np.ndarray) -> Moves:
    return Moves(table, np.empty((0, 0, SHUFFLE_BYTES), np.uint8))


def fit(table: np.ndarray, layouts: np.ndarray) -> Moves:
    """The quickest moves that do for these layouts what one move for each slot does."""
    narrow = table[:, STRIDE] < VECTOR
    rest = table[~narrow]
    ends = np.flatnonzero((rest[:-1, TARGET:SHUFFLE] != rest[1:, TARGET:SHUFFLE]).any(1)) + 1
    moves, shuffles, count = [table[narrow]], [], 0
    for matrix in np.split(rest, ends) if len(rest) else ():
        joined, nbytes = _join(matrix, layouts), matrix[0, STRIDE]
        affordable = (count + nbytes // VECTOR) * SHUFFLE_BYTES * len(layouts) < _MOST_SHUFFLE_BYTES
        if affordable and nbytes < _LONG_BYTES * len(joined):
            found = _shuffles(matrix, layouts)
            if found is not None:
                joined = matrix[:1].copy()
                joined[0, [COUNT, SHUFFLE]] = found.shape[1], count
                shuffles.append(found)
                count += found.shape[1]
        moves.append(joined)
    table = np.concatenate(moves)
    return Moves(table, np.concatenate(shuffles, axis=1)) if shuffles else plain(table)


def _join(matrix: np.ndarray, layouts: np.ndarray) -> np.ndarray:
    """One move for each long run of slots that all layouts store alike and side by side."""
    descriptors = layouts[:, matrix[:, SLOT]]
    sizes = matrix[:, COUNT] * (descriptors & WIDTH) << OFFSET_SHIFT
    begins = np.append(True, (descriptors[:, :-1] + sizes[:, :-1] != descriptors[:, 1:]).any(0))
    runs = np.cumsum(begins)
    firsts = np.flatnonzero(begins | (np.bincount(runs)[runs] < _FEWEST_JOINED))
    joined = matrix[firsts]
    joined[:, COUNT] = np.add.reduceat(matrix[:, COUNT], firsts)
    return joined


def _shuffles(matrix: np.ndarray, layouts: np.ndarray) -> np.ndarray | None:
    """None if the slots lie too far apart. The last shuffle overlaps the one before it."""
    size, nbytes = matrix[0, SIZE], matrix[0, STRIDE]
    firsts = np.minimum(np.arange(0, nbytes, VECTOR), nbytes - VECTOR)
    delivered = firsts[:, None] + np.arange(VECTOR)
    move = matrix[np.searchsorted(matrix[:, OFFSET], delivered, "right") - 1]
    value, byte = np.divmod(delivered - move[..., OFFSET], size)
    descriptors = layouts[:, move[..., SLOT]]
    width = descriptors & WIDTH
    # Past its stored bytes, a value takes the last of them for the sign.
    stored = (descriptors >> OFFSET_SHIFT) + value * width + np.clip(width - 1, 0, byte)
    starts = stored.min(-1, keepdims=True)
    if (stored - starts).max() >= VECTOR:
        return None
    keep = byte < width
    extend = ~keep & (descriptors & SIGNED > 0)
    masks = np.concatenate([stored - starts, keep * 0xFF, extend * 0xFF], axis=-1).astype(np.uint8)
    return np.concatenate([masks, starts.repeat(2, -1).view(np.uint8)], axis=-1)
