"""Which rows one rank gets at each step of an epoch. Nothing here reads them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rowdeal.fetch import fetcher
from rowdeal.order import Shuffle, Window
from rowdeal.order.packing import Pieces
from rowdeal.order.schedule import Schedule, count_steps
from rowdeal.ranks import Ranks
from rowdeal.sources.view import View


class Place(NamedTuple):
    """A point in the run that means the same on any world size and batch size."""

    epoch: int
    #: How many of the epoch's positions were dealt.
    position: int = 0


@dataclass(frozen=True)
class Plan:
    """All that decides which rows come when."""

    view: View
    batch_size: int
    shuffle: Shuffle
    seed: int
    last: str
    ranks: Ranks
    #: The lanes of a run that began on another world size.
    saved_lanes: int | None = None
    #: This process makes the steps `turn`, `turn + turns`, ... of those that are left in an epoch.
    turn: int = 0
    turns: int = 1

    @property
    def lanes(self) -> int:
        if self.shuffle is True:
            return 1
        given = self.shuffle.lanes if isinstance(self.shuffle, Window) else None
        return self.saved_lanes or given or self.ranks.world_size

    def size(self, epoch: int) -> int:
        return self.view.order(self.shuffle, self.seed, epoch, self.lanes).size

    def length(self, epoch: int) -> int:
        """The steps of a whole epoch."""
        return count_steps(self.size(epoch), self.batch_size * self.ranks.world_size, self.last)

    def deal(self, place: Place) -> "Deal":
        """The steps from this place to the end of its epoch, or the next if none is left."""
        deal = Deal(self, place)
        if deal.schedule.first < deal.schedule.stop:
            return deal
        if place.position:
            return self.deal(Place(place.epoch + 1))
        raise ValueError(
            f"last='drop' leaves no batch: an epoch has {deal.order.size:,} rows, and a step takes "
            f"{self.batch_size * self.ranks.world_size:,}; lower batch_size, or use last='keep' "
            "or last='pad'"
        )


class Picked(NamedTuple):
    """The rows of some steps."""

    rows: np.ndarray
    #: Step i has rows[bounds[i]:bounds[i + 1]].
    bounds: list[int]
    #: The rows from this one on are padding.
    real: int
    #: What to fetch: the stored rows, or if the rows are packed, those of their `pieces`.
    stored: np.ndarray
    pieces: Pieces | None = None
    #: Row i is the back[i]-th of those that `pieces` make, if that differs.
    back: np.ndarray | None = None


class Deal:
    """One rank's steps from a place to the end of its epoch."""

    def __init__(self, plan: Plan, place: Place) -> None:
        self.plan, self.epoch = plan, place.epoch
        self.order = plan.view.order(plan.shuffle, plan.seed, place.epoch, plan.lanes)
        rank, world_size = plan.ranks.rank, plan.ranks.world_size
        self.schedule = schedule = Schedule(
            self.order.size, plan.batch_size, rank, world_size, plan.last, place.position
        )
        self.steps = range(schedule.first + plan.turn, schedule.stop, plan.turns)
        self.rows_per_step: float = min(plan.batch_size, self.order.size)
        #: For a local order, how many consecutive stored rows of a lane are needed together.
        self.reach = self.order.reach
        view = plan.view
        if view.packer is not None:
            self.rows_per_step *= view.packer.touched
            view = view.packer.documents
        if self.reach is not None and (view is not plan.view or view.spread > 1):
            # A stream holds the rows that a part leaves out too.
            self.reach = math.ceil(max(self.reach, self.rows_per_step) * view.spread)
            self.rows_per_step *= view.spread

    def place(self, step: int) -> Place:
        """Where the run is when this step comes next."""
        if step >= self.schedule.stop:
            return Place(self.epoch + 1)
        return Place(self.epoch, self.schedule.position(step))

    def step_at(self, place: Place) -> int | None:
        """The step of this deal that comes next at `place`, if there is one."""
        if place.epoch != self.epoch:
            return None
        plan, schedule = self.plan, self.schedule
        dealt = -(-(place.position - schedule.origin) // (plan.batch_size * plan.ranks.world_size))
        step = schedule.first + dealt
        if step + plan.turn in self.steps and schedule.position(step) == place.position:
            return step + plan.turn
        return None

    def pick(self, steps: range) -> Picked:
        starts, stops = self.schedule.items(steps)
        bounds = [0, *np.cumsum(stops - starts).tolist()]
        padding = max(int(stops[-1]) - self.schedule.real, 0)
        positions, view = self.schedule.positions(starts, stops), self.plan.view
        if view.packer is None:
            rows, stored = view.find(self.order, positions)
            return Picked(rows, bounds, bounds[-1] - padding, stored)
        rows, pieces, back = self.order.rows(positions), view.pieces(self.order, positions), None
        if view.packer.long and (np.diff(rows) < 0).any():
            # Fetchers move a document once for pieces that follow each other, so within each step
            # the rows that share one must stand together.
            together = np.lexsort((rows, np.repeat(np.arange(len(starts)), stops - starts)))
            pieces, back = Pieces.join([pieces], together), np.argsort(together)
        stored = view.packer.documents.locate(pieces.documents)
        return Picked(rows, bounds, bounds[-1] - padding, stored, pieces, back)

    def stored(self, steps: range) -> np.ndarray:
        return self.pick(steps).stored

    def count(self, steps: range) -> int:
        if self.plan.view.packer is not None:
            return sum(map(len, fetcher.pieces(self, steps, 1 << 17)))
        starts, stops = self.schedule.items(steps)
        return int((stops - starts).sum())
