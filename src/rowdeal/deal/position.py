"""Where a loader is, and where its next pass starts.

A pass cannot say that it is a peek. It is taken for one if it ends, or another begins, after its
first batch and before it was asked for a second. A wrapper that prefetches always asks for more, so
it is *lent* a whole epoch for each of its iterators.
"""

import warnings
from typing import NamedTuple

from rowdeal.deal.plan import Deal, Place, Plan

MOST_PEEKS = 100
_MOST_REPEATS = 3  # of a pinned epoch: a peek, a sanity check and the pass itself


class Chosen(NamedTuple):
    """A place that the user chose. The next pass starts there."""

    place: Place
    loaded: bool = False


class Left(NamedTuple):
    """A place at which a pass was left. The next pass is a new epoch."""

    place: Place


class Lent(NamedTuple):
    """A pass that a wrapper began at `start`. How much of it was used is not known."""

    start: Place
    #: The wrapper has asked for the last batch.
    ended: bool = False

    @property
    def place(self) -> Place:
        return Place(self.start.epoch + 1) if self.ended else self.start


class Cursor:
    """The place of a running pass, kept as a step because it moves with every batch."""

    __slots__ = ("before", "deal", "ended", "step")

    def __init__(self, deal: Deal, step: int, before: "Mark | None") -> None:
        self.deal, self.step = deal, step
        #: Where the loader was, for as long as this pass may be a peek.
        self.before = before
        self.ended = False

    @property
    def place(self) -> Place:
        return self.deal.place(self.step)


Mark = Chosen | Left | Lent | Cursor


class Position:
    def __init__(self) -> None:
        self.mark: Mark = Chosen(Place(0))
        #: Raised whenever the user chooses a place. Older passes no longer move the loader.
        self.choices = 0
        #: Where every wrapper's pass starts, since `set_epoch`.
        self.pin: Place | None = None
        #: The latest pass lent since the user chose a place.
        self.lent: Lent | None = None
        #: From this place on, a trainer counts the steps of wrappers' passes and moves the mark.
        self.counted: Place | None = None
        self._peeks = self._repeats = 0

    def __getstate__(self) -> dict[str, object]:
        mark = self._settled()
        mark = Left(mark.place) if isinstance(mark, Cursor) else mark
        return {**self.__dict__, "mark": mark, "counted": None}

    def _settled(self) -> Mark:
        """Where the loader is if every pass that may be a peek is one."""
        mark = self.mark
        while isinstance(mark, Cursor) and mark.before is not None:
            mark = mark.before
        return mark

    def choose(self, place: Place, loaded: bool = False) -> None:
        if place != self._settled().place:
            self._peeks = 0
        self.mark = Chosen(place, loaded)
        self.choices += 1
        self.pin = self.lent = self.counted = None

    def choose_epoch(self, epoch: int) -> None:
        self._choose_epoch(epoch)
        self.pin, self._repeats = self.mark.place, 0

    def follow_epoch(self, epoch: int) -> None:
        """Take a trainer's word for the epoch, unless a loaded state has finished that one."""
        mark = self.mark
        if not (isinstance(mark, Chosen) and mark.loaded and epoch < mark.place.epoch):
            self._choose_epoch(epoch)
        self._peeks = 0

    def _choose_epoch(self, epoch: int) -> None:
        mark = self.mark = self._settled()
        if isinstance(mark, Lent) and mark.place.position and mark.place.epoch == epoch:
            self.choose(mark.start, loaded=True)  # the wrapper may only have peeked
        elif not (isinstance(mark, Chosen) and mark.loaded) or epoch > mark.place.epoch:
            self.choose(Place(epoch))
        elif epoch < mark.place.epoch:
            raise ValueError(
                f"set_epoch({epoch}) would go back from the loaded state, which is in epoch "
                f"{mark.place.epoch}. Loop over range(loader.epoch, ...), or call seek({epoch}, 0) "
                "to go back on purpose."
            )

    def exactly(self) -> Place:
        """Where the loader is, or an error if only a wrapper's user can know."""
        mark = self.mark
        if isinstance(mark, Lent) and not mark.ended:
            raise RuntimeError(
                f"a wrapper that prefetches is in the middle of epoch {mark.start.epoch}, so the "
                "loader cannot know how many steps were trained. Save loader.state_at(epoch, "
                "step), or let these count: loader.callback() in Keras's fit, and "
                "StatefulDataLoader in place of DataLoader."
            )
        return mark.place

    def lend(self, plan: Plan, start: Place | None = None) -> Lent:
        """Begin a wrapper's pass. It starts at `start` if the wrapper restored that itself."""
        if start is None and self.pin is not None:
            start, self._repeats = self.pin, self._repeats + 1
            if plan.shuffle and self._repeats == _MOST_REPEATS + 1:
                warnings.warn(
                    f"set_epoch({start.epoch}) pins that epoch, and {self._repeats} passes have "
                    "had its order. Call set_epoch before every pass, or seek(epoch) once.",
                    stacklevel=2,
                )
        if start is None and self.counted:
            start = self.counted if self.lent is None else Place(self.lent.start.epoch + 1)
        deal = plan.deal(start or self.next_pass())
        self.lent = Lent(deal.place(deal.schedule.first))
        if not self.counted:
            self.mark = self.lent
        return self.lent

    def end(self, lent: Lent) -> None:
        if isinstance(self.mark, Lent) and self.mark == lent:
            self.mark = Lent(lent.start, ended=True)

    def adopt(self, other: "Position") -> None:
        """Take over what a copy in another process has lent."""
        self.mark, self.lent, self._repeats = other.mark, other.lent, other._repeats

    def own_pass(self) -> Place:
        """Where a pass over the loader itself starts."""
        if self.pin is not None and self.lent is not None:  # a pinned epoch is not used up
            self.mark, self.lent = Chosen(self.pin), None
        return self.next_pass()

    def next_pass(self) -> Place:
        """Where a new pass starts."""
        if self._peeks >= MOST_PEEKS - 1:
            self._peeks = 0
            raise RuntimeError(
                f"{MOST_PEEKS} passes in a row took only their first batch, which is the same one "
                "each time: next(iter(loader)) is a peek. Keep the iterator, or use "
                "loader.steps(n)."
            )
        mark = self._settled()
        place = mark.place
        if place.position and not isinstance(mark, Chosen):
            place = Place(place.epoch + 1)
        return place if self.lent is None else max(place, Place(self.lent.start.epoch + 1))

    def confirm(self, cursor: Cursor) -> None:
        """This pass is no peek."""
        cursor.before = self.pin = None
        self._peeks = 0

    def undo_peek(self, cursor: Cursor) -> None:
        """This pass has ended. If it was a peek, go back to the pass or place before it."""
        cursor.ended = True
        self._peeks += cursor.before is not None
        while isinstance(mark := self.mark, Cursor) and mark.ended and mark.before is not None:
            self.mark = mark.before
