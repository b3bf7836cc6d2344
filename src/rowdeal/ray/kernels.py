"""Kernels that find a window's rows: their nodes, and their places in the replies."""

import numpy as np

from rowdeal.fetch.pointers import load
from rowdeal.fetch.slots import STRIDE
from rowdeal.jit import kernel

u64 = np.uint64


@kernel
def look_up(table: np.ndarray, values: np.ndarray) -> None:
    """`values[:] = table[values]`, for which NumPy would fill two fresh arrays."""
    for i in range(len(values)):
        values[i] = table[u64(values[i])]


@kernel
def follow(
    kinds: np.ndarray,
    cursors: np.ndarray,
    numbers: np.ndarray,
    layouts: np.ndarray,
    addresses: np.ndarray,
) -> None:
    """Take each row from its node's reply, which has them in the order wanted.

    `kinds` comes in as each row's node, and leaves as its layout. A node's cursor is the addresses
    of its next row and of that row's kind, the bytes of a kind (1 or 4, or 0 if all are alike), and
    where the layouts of its kinds start in `numbers`.
    """
    for i in range(len(kinds)):
        node = u64(kinds[i])
        row, kind, size = cursors[node, 0], cursors[node, 1], cursors[node, 2]
        own = 0 if size == 0 else load(kind, 0, 1) & 0xFF if size == 1 else load(kind, 0, 4)
        layout = numbers[u64(cursors[node, 3] + own)]
        addresses[i], kinds[i] = row, layout
        cursors[node, 0] = row + (layouts[u64(layout), STRIDE] or load(row, 0, 4))
        cursors[node, 1] = kind + size
