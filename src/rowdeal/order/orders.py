"""Orders: pure functions from a position in an epoch to a row.

Saved states point into these orders, so no release may change what they return.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rowdeal import jit
from rowdeal.errors import whole_number

kernels = jit.lazy("rowdeal.order.kernels")


@dataclass(frozen=True)
class Window:
    """A local shuffle that needs no store: row groups in random order, then `rows` at a time.

    The shuffled row groups are cut into `lanes` (by default, one for each rank), and each lane is
    shuffled within consecutive windows of `rows` rows.
    """

    rows: int
    lanes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", whole_number("Window's rows", self.rows, 1))
        if self.lanes is not None:
            object.__setattr__(self, "lanes", whole_number("Window's lanes", self.lanes, 1))


Shuffle = bool | Window


def derive_key(purpose: str, *numbers: int) -> int:
    """63 bits that depend on everything given, so that seed 1 never replays seed 0's epoch 1."""
    text = ":".join([purpose, *(str(int(number)) for number in numbers)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


class Order(ABC):
    """The rows at the `size` positions of one epoch."""

    size: int
    #: For a local order, how many consecutive rows of a lane are shuffled together; else None.
    reach: int | None = None

    @abstractmethod
    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The rows at these positions; both are int64."""


class Permutation(Order):
    """All rows in a random order, computed without a table of them."""

    def __init__(self, size: int, key: int) -> None:
        self.size, self._key = size, key

    def rows(self, positions: np.ndarray) -> np.ndarray:
        rows = np.empty_like(positions)
        kernels.permute(positions, self.size, self._key, rows)
        return rows


class Lanes(Order):
    """Rows in source order, cut into contiguous lanes that positions visit in turn."""

    reach = 1

    def __init__(self, size: int, lanes: int) -> None:
        self.size, self._lanes = size, lanes

    def rows(self, positions: np.ndarray) -> np.ndarray:
        if self._lanes == 1:
            return positions
        rows = np.empty_like(positions)
        kernels.walk_lanes(positions, self.size, self._lanes, rows)
        return rows


class Windows(Order):
    """Shuffled row groups, cut into lanes and shuffled within windows of each."""

    def __init__(self, groups: np.ndarray, reach: int, lanes: int, key: int) -> None:
        groups = np.unique(groups)  # empty groups take no part
        count = len(groups) - 1
        chosen = Permutation(count, derive_key("groups", key)).rows(np.arange(count))
        self._starts = np.concatenate([[0], np.cumsum(np.diff(groups)[chosen])])
        self._shifts = groups[chosen] - self._starts[:-1]
        self.size = int(groups[-1])
        self.reach = min(reach, self.size)
        self._lanes, self._key = lanes, key

    def rows(self, positions: np.ndarray) -> np.ndarray:
        items = Lanes(self.size, self._lanes).rows(positions)
        interleaved = len(positions) > 1 and (positions[1] - positions[0]) % self._lanes
        by_window = np.argsort(items) if interleaved else slice(None)
        found = np.array(items[by_window])
        kernels.shuffle_windows(
            found, self._lanes, self.reach, self._key, self._starts, self._shifts
        )
        rows = np.empty_like(found)
        rows[by_window] = found
        return rows


def make_order(
    shuffle: Shuffle, size: int, groups: Callable[[], np.ndarray], seed: int, epoch: int, lanes: int
) -> Order:
    """The order that a loader's `shuffle` argument asks for."""
    if isinstance(shuffle, Window):
        return Windows(groups(), shuffle.rows, lanes, derive_key("window", seed, epoch))
    return Permutation(size, derive_key("shuffle", seed, epoch)) if shuffle else Lanes(size, lanes)
