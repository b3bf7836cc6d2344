"""Orders that draw rows by weight or by class. No release may change what they return.

An epoch has one *slot* for each row of the source. A draw says which row fills each slot, and a
permutation which slot each position holds, so no table is made for an epoch.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import xxhash

from rowdeal import jit
from rowdeal.order.orders import Order, Permutation, derive_key

kernels = jit.lazy("rowdeal.order.view_kernels")

MOST_ROWS = 1 << 31


class Draw(ABC):
    size: int
    #: What the kernel needs. The first `_defining` decide the draw, and the rest are shortcuts.
    tables: tuple[np.ndarray, ...]
    _defining: int

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    def digest(self) -> str:
        """Saved states hold it: never change it."""
        digest = xxhash.xxh3_64()
        for table in self.tables[: self._defining]:
            digest.update(table.data)
        return digest.hexdigest()

    @abstractmethod
    def fill(self, slots: np.ndarray, key: int) -> None:
        """Replace the slots by their rows in the draw that `key` picks."""


class ByWeight(Draw):
    """Systematic sampling: evenly spaced points on a line that the rows share by weight."""

    _defining = 1

    def __init__(self, weights: np.ndarray) -> None:
        """`weights` are float64, finite, not negative and not all 0. They are overwritten."""
        self.size = size = len(weights)
        self._unit, ring = 1 << 61 - size.bit_length(), kernels.RING
        weights /= weights.max()
        # Unlike NumPy's sum, this one is the same on every processor.
        weights *= size * self._unit / math.fsum(weights.data)
        edges = np.zeros(size + -size % ring + 1, np.int64)
        edges[1 : size + 1] = np.rint(weights, out=weights)
        np.cumsum(edges, out=edges)
        rings = edges[::ring].copy()
        points = np.append(np.arange(0, size, ring), size) * self._unit
        guide = np.searchsorted(rings[:-1], points, "right") - 1
        self.tables = edges, rings, guide.astype(np.int32)
        # Rounding leaves the line a trifle long or short, and the last point must lie on it.
        self._room = min(self._unit, int(edges[-1]) - (size - 1) * self._unit)

    def fill(self, slots: np.ndarray, key: int) -> None:
        offset = derive_key("offset", key) * self._room >> 63
        kernels.by_weight(slots, *self.tables, self._unit, offset, key)


class ByClass(Draw):
    """Each class fills as many slots as any other, give or take one, and so does each member."""

    _defining = 2

    def __init__(self, classes: np.ndarray, counts: np.ndarray) -> None:
        self.size = len(classes)
        members = np.argsort(classes, kind="stable").astype(np.uint32)
        self.tables = np.append(0, np.cumsum(counts)), members
        self._sizes = np.unique(counts)

    def fill(self, slots: np.ndarray, key: int) -> None:
        stride = derive_key("stride", key) >> 32
        while (np.gcd(stride, self._sizes) > 1).any():
            stride += 1
        kernels.by_class(slots, *self.tables, stride, key)


class Drawn(Order):
    def __init__(self, draw: Draw, seed: int, epoch: int) -> None:
        self.size, self._draw = draw.size, draw
        self._slots = Permutation(draw.size, derive_key("slots", seed, epoch))
        self._key = derive_key("draw", seed, epoch)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        rows = self._slots.rows(positions)
        self._draw.fill(rows, self._key)
        return rows
