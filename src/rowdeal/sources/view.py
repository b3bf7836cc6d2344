"""A view: which stored rows a source has, and in which order an epoch deals them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from rowdeal.order import Order, Shuffle, make_order
from rowdeal.sources.reader import Reader

if TYPE_CHECKING:
    from rowdeal.order.packing import Pieces
    from rowdeal.sources.packed import Packer
    from rowdeal.sources.selection import Selection


class View:
    """All rows of a reader. Subclasses select rows (`locate`) or change their draw (`order`)."""

    #: Every stored row is dealt in every epoch, so a bad value anywhere is an error at once.
    whole = True
    #: An epoch deals each row once, in one of the plain orders.
    permutes = True
    #: The stored rows that lie between one row and the next, on average.
    spread = 1.0
    #: If rows are packed, a loader fetches this one's documents and not the rows of `reader`.
    packer: "Packer | None" = None

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __len__(self) -> int:
        """How many rows there are; row numbers run up to this."""
        return len(self.reader)

    @property
    def schema(self) -> pa.Schema:
        return self.reader.schema

    @property
    def table(self) -> Reader:
        """A reader whose row numbers are this view's."""
        return self.reader

    @property
    def nbytes(self) -> int:
        """The memory that this view's indexes hold, which counts against a loader's budget."""
        return 0

    def describe(self) -> list[Any]:
        """The steps that made this view, JSON-safe. Saved states hold it: never reword it."""
        return []

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """The stored rows behind these rows."""
        return rows

    def find(self, order: Order, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows at these positions of one of this view's orders, and the stored rows."""
        rows = order.rows(positions)
        return rows, self.locate(rows)

    def groups(self) -> np.ndarray:
        """The boundaries, in rows of this view, of the row groups that `Window` shuffles."""
        return self.table.starts

    def order(self, shuffle: Shuffle, seed: int, epoch: int, lanes: int) -> Order:
        """Which row each position of this epoch holds."""
        return make_order(shuffle, len(self), self.groups, seed, epoch, lanes)

    def scan(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Every row once, in row order."""
        return self.table.scan(columns)

    def pieces(self, order: Order, positions: np.ndarray) -> "Pieces":
        """What the packed rows at these positions of one of this view's orders are made of."""
        raise NotImplementedError

    def moved(self, move: Callable[[Reader], Reader]) -> Self:
        """The same view, with move(reader) in place of the reader that loaders fetch from."""
        view = copy.copy(self)
        view.reader = move(self.reader)
        return view

    def indexed(self) -> "View":
        """The rows for a caller that picks them by number, and so ignores `order`."""
        if not self.permutes:
            raise ValueError(
                "a map-style data set leaves the order to its sampler, which would ignore this "
                "source's weights: use a Loader, or the sources that this one was made from"
            )
        return self

    def check_selectable(self, step: str) -> None:
        if self.packer is not None:
            raise ValueError(
                f"{step}() has no meaning on packed rows, which differ from epoch to epoch: "
                f"{step} the documents, and then pack them"
            )

    def select(self, selection: "Selection", step: str) -> "View":
        """Some of the rows, drawn as these are. `step` names the call that chose them."""
        from rowdeal.sources.part import Part

        return Part(self, selection, step)
