"""A part of a source, which shares the store of the whole."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc

from rowdeal.sources.filter import FilteredReader, filter_view, matching
from rowdeal.sources.reader import Reader
from rowdeal.sources.selection import Selection
from rowdeal.sources.view import View


class Derived(View):
    """A view that is made from others, and says in `select` how to keep some of its rows."""


@filter_view.register
def _filter(view: Derived, expression: pc.Expression) -> View:
    view.check_selectable("filter")
    return view.select(matching(view.table, expression), "filter")


class Part(Derived):
    """Some of a reader's rows, in their stored order, so that local orders stay local."""

    whole = False

    def __init__(self, parent: View, selection: Selection, step: str) -> None:
        super().__init__(parent.reader)
        self._steps = [*parent.describe(), [step, len(selection), selection.digest()]]
        self._inherited: int = parent.nbytes
        if isinstance(parent, Part):
            self._inherited = parent._inherited
            selection = Selection.of(map(parent.locate, selection.chunks(0, len(parent))))
        self._selection: Selection = selection
        self._table = FilteredReader(self.reader, selection)
        self.spread = len(self.reader) / len(selection)

    def __len__(self) -> int:
        return len(self._selection)

    @property
    def table(self) -> Reader:
        return self._table

    @property
    def nbytes(self) -> int:
        return self._inherited + self._selection.nbytes

    def describe(self) -> list[Any]:
        return list(self._steps)

    def locate(self, rows: np.ndarray) -> np.ndarray:
        return self._selection.locate(rows)

    def moved(self, move: Callable[[Reader], Reader]) -> Self:
        view = super().moved(move)
        view._table = FilteredReader(view.reader, self._selection)
        return view
