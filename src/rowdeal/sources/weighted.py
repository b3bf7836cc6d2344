"""`Source.weighted` and `Source.balanced`: the same rows, drawn more or less often."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.order import Order, Shuffle
from rowdeal.order.draws import MOST_ROWS, ByClass, ByWeight, Draw, Drawn
from rowdeal.sources.part import Derived
from rowdeal.sources.reader import Reader
from rowdeal.sources.scanning import find_classes, first_true, scan_columns, type_of
from rowdeal.sources.selection import Selection
from rowdeal.sources.view import View


class Weighted(Derived):
    """`kind` is "weighted" or "balanced"."""

    permutes = False

    def __init__(self, parent: View, kind: str, column: str) -> None:
        if not parent.permutes:
            raise ValueError(
                f"{kind}() has no meaning on a source that is weighted, balanced, mixed or packed "
                "already: call it on the sources that this one was made from"
            )
        if len(parent) > MOST_ROWS:
            raise ValueError(
                f"{kind}() draws from up to {MOST_ROWS:,} rows, and {parent.reader.name(0)} has "
                f"{len(parent):,}: filter it into groups, and give those weights with rowdeal.mix"
            )
        super().__init__(parent.reader)
        self._parent, self._kind, self._column = parent, kind, column
        self.whole = parent.whole
        self._draw: Draw
        if kind == "balanced":
            remedy = "filter out the rows that have no class"
            self._draw = ByClass(*find_classes(parent.table, column, remedy))
        else:
            weights = _weights(parent.table, column)
            self.whole &= bool(weights.all())
            self._draw = ByWeight(weights)
        self._digest = self._draw.digest()

    def __len__(self) -> int:
        return len(self._parent)

    @property
    def table(self) -> Reader:
        return self._parent.table

    @property
    def nbytes(self) -> int:
        return self._parent.nbytes + self._draw.nbytes

    def describe(self) -> list[Any]:
        return [*self._parent.describe(), [self._kind, self._column, self._digest]]

    def locate(self, rows: np.ndarray) -> np.ndarray:
        return self._parent.locate(rows)

    def order(self, shuffle: Shuffle, seed: int, epoch: int, lanes: int) -> Order:
        if shuffle is not True:
            raise ValueError(
                f"shuffle={shuffle} has no meaning on a {self._kind} source, which draws from all "
                f"its rows at random: use shuffle=True, or the source without {self._kind}()"
            )
        return Drawn(self._draw, seed, epoch)

    def moved(self, move: Callable[[Reader], Reader]) -> Self:
        view = super().moved(move)
        view._parent = self._parent.moved(lambda _: view.reader)
        return view

    def select(self, selection: Selection, step: str) -> View:
        return Weighted(self._parent.select(selection, step), self._kind, self._column)


def _weights(reader: Reader, name: str) -> np.ndarray:
    kind, types = type_of(reader, name), pa.types
    numeric = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    if not any(test(kind) for test in numeric):
        raise DataError(
            f"{reader.name(0)}: column {name!r} is {kind}, and weights must be numbers. To draw "
            f"each of its values equally often, use balanced({name!r})"
        )

    def read(at: int, array: pa.Array) -> None:
        found = weights[at : at + len(array)]
        found[:] = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if (bad := ~((found >= 0) & (found < np.inf))).any():
            row = first_true(bad)
            value = array[row].as_py() if array[row].is_valid else "null"
            raise DataError(
                f"{reader.place(at + row)}: the weight in column {name!r} is {value}, and weights "
                "must be finite and not negative: correct it, or filter such rows out"
            )

    weights = np.empty(len(reader))
    scan_columns(reader, [name], read)
    if not weights.any():
        raise DataError(
            f"{reader.name(0)}: every weight in column {name!r} is 0, so no row can be drawn: "
            "give at least one row a weight above 0"
        )
    return weights
