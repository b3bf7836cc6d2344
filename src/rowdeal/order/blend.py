"""The order of a mixture. No release may change what it returns.

Each source is an endless sequence of *items*: its own epochs, here called *cycles*, end to end. A
mixture's epoch takes the same number of items from a source as every other epoch does.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rowdeal import jit
from rowdeal.order.orders import Lanes, Order

kernels = jit.lazy("rowdeal.order.view_kernels")

#: Of blocks times sources: counting this many takes some seconds.
_MOST_COUNTS = 1 << 30


class Groups:
    """Numbers sorted by the range starts[k]:starts[k + 1] that they lie in."""

    def __init__(self, numbers: np.ndarray, starts: np.ndarray) -> None:
        #: Counted from the start of their range. Number i is numbers[places[i]].
        self.numbers, self.places = np.empty((2, len(numbers)), np.int64)
        self._bounds = np.zeros(len(starts) + 1, np.int64)
        kernels.group(numbers, starts, self._bounds, self.numbers, self.places)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each range that has numbers, and a view of them."""
        bounds = self._bounds[:-1].tolist()
        for k in np.flatnonzero(np.diff(bounds)).tolist():
            yield k, self.numbers[bounds[k] : bounds[k + 1]]

    def unsorted(self) -> np.ndarray:
        """What `numbers` holds by now, in the order in which they were given."""
        return self.numbers.take(self.places, mode="clip")  # the quickest mode


class Proportions:
    """How many of an epoch's first positions each source has, at the end of every block."""

    def __init__(self, shares: np.ndarray, size: int) -> None:
        blocks = -(-size // kernels.BLOCK)
        if blocks * len(shares) > _MOST_COUNTS:
            most = _MOST_COUNTS // len(shares) * kernels.BLOCK
            raise ValueError(
                f"an epoch of {len(shares)} mixed sources can have {most:,} rows, not {size:,}: "
                "lower `rows`, and run on across epochs with loader.steps(n)"
            )
        self.shares, self.size = shares, size
        self.marks = np.empty((-(-blocks // kernels.MARK_EVERY), len(shares)), np.int64)
        self.totals = np.zeros(len(shares), np.int64)
        kernels.apportion(shares, size, self.marks, self.totals)
        self.firsts = np.append(0, np.cumsum(self.totals))


class Composite(Order):
    """An order that hands each position on to one of several others."""

    @abstractmethod
    def groups(self, positions: np.ndarray) -> tuple[Groups, Callable[[int], Order]]:
        """The positions in the other orders, and each group's order."""

    def first_row(self, group: int) -> int:
        return 0

    def rows(self, positions: np.ndarray) -> np.ndarray:
        groups, order_of = self.groups(positions)
        for k, inner in groups:
            np.add(order_of(k).rows(inner), self.first_row(k), out=inner)
        return groups.unsorted()


class Permutations(Order):
    """The items of a source whose cycles are plain permutations, however short."""

    def __init__(self, rows: int, key: int) -> None:
        self._rows, self._key = rows, key

    def rows(self, positions: np.ndarray) -> np.ndarray:
        rows = positions.copy()
        kernels.permute_cycles(rows, self._rows, self._key)
        return rows


class Cycles(Composite):
    """The items of any source. `starts` is for cycles that differ in size: those known so far."""

    def __init__(self, cycle: Callable[[int], Order], starts: list[int] | None) -> None:
        self._cycle, self._starts = cycle, starts

    def groups(self, positions: np.ndarray) -> tuple[Groups, Callable[[int], Order]]:
        low, high, known = int(positions.min()), int(positions.max()), self._starts
        if known is None:
            size = self._cycle(0).size
            first = low // size
            starts = np.arange(first, high // size + 2) * size
        else:
            while known[(count := len(known)) - 1] <= high:
                # Not `append`: another thread may be adding the same.
                known[count : count + 1] = [known[count - 1] + self._cycle(count - 1).size]
            first, starts = 0, np.array(known)
        return Groups(positions, starts), lambda k: self._cycle(first + k)


class Blend(Composite):
    """Source k has the rows from starts[k] on, and `items(k)` is the order of its items."""

    def __init__(
        self,
        proportions: Proportions,
        starts: Sequence[int],
        items: Callable[[int], Order],
        key: int,
        epoch: int,
        lanes: int,
    ) -> None:
        self.size, self._proportions = proportions.size, proportions
        self._starts, self._items = starts, items
        self._key, self._epoch, self._lanes = key, epoch, lanes

    def first_row(self, group: int) -> int:
        return self._starts[group]

    def groups(self, positions: np.ndarray) -> tuple[Groups, Callable[[int], Order]]:
        found = self._proportions
        tables = found.shares, found.size, found.marks, found.firsts, self._key
        items = np.empty_like(positions)
        if self._lanes == 1:
            kernels.blend(positions, *tables, items)
        else:
            positions = Lanes(self.size, self._lanes).rows(positions)
            ascending = np.argsort(positions, kind="stable")
            kernels.blend(positions[ascending], *tables, items)
            items[ascending] = items.copy()
        groups = Groups(items, found.firsts)
        if self._epoch:
            for k, inner in groups:
                inner += self._epoch * int(found.totals[k])
        return groups, self._items
