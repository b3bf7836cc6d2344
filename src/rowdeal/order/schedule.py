"""Which positions of an epoch each rank takes at each step."""

from typing import Any

import numpy as np

from rowdeal import jit

kernels = jit.lazy("rowdeal.order.kernels")

LAST = ("keep", "drop", "pad")


def count_steps(size: int, global_batch: int, last: str) -> int:
    """How many steps deal `size` positions."""
    return size // global_batch if last == "drop" else -(-size // global_batch)


def _can_keep(rows: int, batch_size: int, world_size: int) -> bool:
    """Whether every rank can have a row in every step."""
    return rows % world_size == 0 or (batch_size > 1 and rows > world_size)


def _cannot_keep(size: int, origin: int, batch_size: int, world_size: int) -> ValueError:
    how = f"to {world_size} ranks in batches of {batch_size} without leaving a rank an empty batch"
    if not _can_keep(size, batch_size, world_size):  # so the next epoch would be no way out
        return ValueError(
            f"last='keep' cannot deal {size} rows {how}: use last='drop' or last='pad'"
        )
    return ValueError(
        f"the run resumes at position {origin} of {size}, and last='keep' cannot deal the "
        f"{size - origin} rows left in that epoch {how}: use last='drop' or last='pad' (with "
        "rowdeal.not_padding() in columns), or skip those rows with "
        "loader.seek(state['epoch'] + 1) after load_state_dict(state)"
    )


class Schedule:
    """The steps that deal an epoch's positions from `origin` on.

    A rank takes every `world_size`-th position; those are its *items*, and its batches are
    consecutive runs of them. Steps are numbered so that the last is always `stop - 1`, which makes
    a schedule from any of these steps on agree with this one.
    """

    def __init__(
        self, size: int, batch_size: int, rank: int, world_size: int, last: str, origin: int = 0
    ) -> None:
        self.size, self.batch_size, self.origin = size, batch_size, origin
        self.rank, self.world_size = rank, world_size
        left, global_batch = size - origin, batch_size * world_size
        self.stop = count_steps(size, global_batch, last)
        self.first = self.stop - count_steps(left, global_batch, last)
        #: This rank's items that are not padding.
        self.real = max(-(-(left - rank) // world_size), 0)
        self._items = self.real if last == "keep" else (self.stop - self.first) * batch_size
        self._moved = 0  # items that the last step takes from the one before it
        if last == "keep" and 0 < left % global_batch < world_size:
            if not _can_keep(left, batch_size, world_size):
                raise _cannot_keep(size, origin, batch_size, world_size)
            self._moved = batch_size // 2

    def position(self, step: int) -> int:
        """The first position that the steps before this one leave undealt."""
        return self.origin + self._before(step) * self.world_size

    def items(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """Where each of these steps starts and stops among this rank's items."""
        numbers = np.arange(steps.start, steps.stop, steps.step)
        return self._before(numbers), np.minimum(self._before(numbers + 1), self._items)

    def positions(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The positions of these ranges of items. Padding repeats the epoch's first positions."""
        out = np.empty(int((stops - starts).sum()), np.int64)
        kernels.spread(starts, stops, self.origin + self.rank, self.world_size, self.size, out)
        return out

    def _before(self, step: Any) -> Any:
        return (step - self.first) * self.batch_size - self._moved * (step == self.stop - 1)
