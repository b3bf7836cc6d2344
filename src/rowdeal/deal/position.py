"""Where a loader is, and where its next pass starts.

A pass cannot say that it is a peek. It is taken for one if it ends, or another begins, after its
first batch and before it was asked for a second.
"""

from typing import NamedTuple

from rowdeal.deal.plan import Deal, Place

MOST_PEEKS = 100


class Chosen(NamedTuple):
    """A place that the user chose. The next pass starts there."""

    place: Place
    loaded: bool = False


class Left(NamedTuple):
    """A place at which a pass was left. The next pass is a new epoch."""

    place: Place


class Cursor:
    """The place of a running pass, kept as a step because it moves with every batch."""

    __slots__ = ("before", "deal", "step")

    def __init__(self, deal: Deal, step: int, before: "Mark | None") -> None:
        self.deal, self.step = deal, step
        #: Where the loader was, for as long as this pass may be a peek.
        self.before = before

    @property
    def place(self) -> Place:
        return self.deal.place(self.step)


Mark = Chosen | Left | Cursor


class Position:
    def __init__(self) -> None:
        self.mark: Mark = Chosen(Place(0))
        #: Raised whenever the user chooses a place. Older passes no longer move the loader.
        self.choices = 0
        self._peeks = 0

    def __getstate__(self) -> dict[str, object]:
        mark = self.mark
        if isinstance(mark, Cursor):
            mark = mark.before if isinstance(mark.before, Chosen) else Left(mark.place)
        return {**self.__dict__, "mark": mark}

    def choose(self, place: Place, loaded: bool = False) -> None:
        if place != self.mark.place:
            self._peeks = 0
        self.mark = Chosen(place, loaded)
        self.choices += 1

    def choose_epoch(self, epoch: int) -> None:
        if isinstance(self.mark, Cursor):
            self.undo_peek(self.mark)
        mark = self.mark
        if not (isinstance(mark, Chosen) and mark.loaded) or epoch > mark.place.epoch:
            self.choose(Place(epoch))
        elif epoch < mark.place.epoch:
            raise ValueError(
                f"set_epoch({epoch}) would go back from the loaded state, which is in epoch "
                f"{mark.place.epoch}. Loop over range(loader.epoch, ...), or call seek({epoch}, 0) "
                "to go back on purpose."
            )

    def next_pass(self) -> Place:
        """Where a new pass starts."""
        if isinstance(self.mark, Cursor):
            self.undo_peek(self.mark)
        if self._peeks >= MOST_PEEKS - 1:
            self._peeks = 0
            raise RuntimeError(
                f"{MOST_PEEKS} passes in a row took only their first batch, which is the same one "
                "each time: next(iter(loader)) is a peek. Keep the iterator, or use "
                "loader.steps(n)."
            )
        place = self.mark.place
        if place.position and not isinstance(self.mark, Chosen):
            return Place(place.epoch + 1)
        return place

    def confirm(self, cursor: Cursor) -> None:
        """This pass is no peek."""
        cursor.before = None
        self._peeks = 0

    def undo_peek(self, cursor: Cursor) -> None:
        if cursor.before is not None and self.mark is cursor:
            self.mark = cursor.before
            self._peeks += 1
