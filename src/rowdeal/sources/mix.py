"""`rowdeal.mix`: the rows of several sources, in fixed proportions."""

import copy
import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np

from rowdeal.errors import DataError
from rowdeal.order import Order, Shuffle, Window
from rowdeal.order.blend import Blend, Composite, Cycles, Groups, Permutations, Proportions
from rowdeal.order.orders import derive_key
from rowdeal.order.packing import Pieces
from rowdeal.sources.chain import ChainReader, LinkReader
from rowdeal.sources.memo import Memo
from rowdeal.sources.packed import Packed, Packer
from rowdeal.sources.part import Derived
from rowdeal.sources.reader import Reader
from rowdeal.sources.selection import Selection
from rowdeal.sources.view import View

_DESCRIBED = 1000  # characters; a longer description of the sources is digested


class Joined(Derived):
    """The rows of several views, one after another. A reader that they share is stored once."""

    def __init__(self, parts: Sequence[View], columns: Sequence[str] | None = None) -> None:
        readers = list({id(part.reader): part.reader for part in parts}.values())
        super().__init__(readers[0] if len(readers) == 1 else ChainReader(readers, columns))
        firsts = dict(zip(map(id, readers), np.cumsum([0, *map(len, readers)]), strict=False))
        #: Where each part's stored rows start among those of `reader`.
        self._firsts = [int(firsts[id(part.reader)]) for part in parts]
        self._set_parts(parts)

    def _set_parts(self, parts: Sequence[View]) -> None:
        self.parts = list(parts)
        self.starts = np.cumsum([0, *map(len, parts)])
        self.whole = all(part.whole for part in parts)
        in_place = self._firsts == self.starts[:-1].tolist()
        self._plain = in_place and all(part.table is part.reader for part in parts)
        self._table = self.reader
        if not self._plain:
            self._table = ChainReader([part.table for part in parts], self.schema.names)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def table(self) -> Reader:
        return self._table

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def locate(self, rows: np.ndarray) -> np.ndarray:
        if self._plain:
            return rows
        groups = Groups(rows, self.starts)
        for k, inner in groups:
            np.add(self.parts[k].locate(inner), self._firsts[k], out=inner)
        return groups.unsorted()

    def moved(self, move: Callable[[Reader], Reader]) -> Self:
        view = super().moved(move)

        # No part may keep its old reader, whose rows would travel with every copy of the view.
        @functools.cache
        def stretch(first: int, rows: int) -> Reader:
            if rows == len(view.reader):
                return view.reader
            return LinkReader(view.reader, first, first + rows)

        def move_part(part: View, first: int) -> View:
            return part.moved(lambda own: stretch(first, len(own)))

        view._set_parts(list(map(move_part, self.parts, self._firsts)))
        return view


class Mix(Joined):
    permutes = False

    def __init__(self, parts: Sequence[View], shares: np.ndarray, rows: int | None) -> None:
        for number, part in enumerate(parts):
            if not len(part):
                raise DataError(f"source {number} of the mix, {part.reader.name(0)}, has no rows")
        self.packer = _shared_packer(parts)
        self._proportions = Proportions(shares, rows or sum(map(len, parts)))
        super().__init__(parts)
        self._cycle_starts: Memo[list[int]] = Memo(4 * len(parts))

    def _set_parts(self, parts: Sequence[View]) -> None:
        super()._set_parts(parts)
        self.whole &= bool(self._proportions.totals.all())

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._proportions.marks.nbytes

    def describe(self) -> list[Any]:
        shares = self._proportions.shares.tolist()
        sources: Any = [
            [share, len(part), part.describe()]
            for share, part in zip(shares, self.parts, strict=True)
        ]
        if len(text := json.dumps(sources)) > _DESCRIBED:
            sources = f"{len(shares)} sources, {hashlib.sha256(text.encode()).hexdigest()[:16]}"
        return [["mix", self._proportions.size, sources]]

    def order(self, shuffle: Shuffle, seed: int, epoch: int, lanes: int) -> Order:
        if isinstance(shuffle, Window):
            raise ValueError(
                "Window has no meaning on a mixture, whose sources each go at their own pace: "
                "use shuffle=True"
            )
        if not shuffle:  # every epoch is the same
            seed = epoch = 0
            for part in self.parts:
                part.order(False, 0, 0, 1)  # some refuse

        def items(k: int) -> Order:
            part, own = self.parts[k], derive_key("source", seed, k)
            if shuffle and part.permutes:
                return Permutations(len(part), own)
            starts = None
            if isinstance(part, Packed) and part.varies:
                starts = self._cycle_starts.get((shuffle, own), lambda: [0])
            return Cycles(lambda cycle: part.order(shuffle, own, cycle, 1), starts)

        key = derive_key("mix", seed, epoch)
        return Blend(self._proportions, self.starts.tolist(), items, key, epoch, lanes)

    def find(self, order: Order, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._plain:
            return super().find(order, positions)
        # While they are grouped by source: `locate` would have to group them again.
        assert isinstance(order, Composite)
        groups, items_of = order.groups(positions)
        stored = []
        for k, items in groups:
            rows = items_of(k).rows(items)
            stored.append(self.parts[k].locate(rows) + self._firsts[k])
            np.add(rows, self.starts[k], out=items)
        return groups.unsorted(), np.concatenate(stored).take(groups.places, mode="clip")

    def pieces(self, order: Order, positions: np.ndarray) -> Pieces:
        assert isinstance(order, Composite) and self.packer is not None
        documents = self.packer.documents
        assert isinstance(documents, Joined)
        by_source, items_of = order.groups(positions)
        found = []
        for k, items in by_source:
            cycles = items_of(k)
            assert isinstance(cycles, Composite)
            by_cycle, cycle = cycles.groups(items)
            parts = [self.parts[k].pieces(cycle(c), inner) for c, inner in by_cycle]
            pieces = Pieces.join(parts, by_cycle.places)
            found.append(pieces._replace(documents=pieces.documents + documents.starts[k]))
        return Pieces.join(found, by_source.places)

    def moved(self, move: Callable[[Reader], Reader]) -> Self:
        if self.packer is None:
            return super().moved(move)
        documents = self.packer.documents.moved(move)
        assert isinstance(documents, Joined)

        def move_part(part: View, own: View) -> View:
            return part.moved(lambda _: own.reader)

        view = copy.copy(self)
        Joined.__init__(view, list(map(move_part, self.parts, documents.parts)))
        view.packer = replace(self.packer, documents=documents)
        return view

    def select(self, selection: Selection, step: str) -> View:
        parts = []
        for k, part in enumerate(self.parts):
            start, stop = self.starts[k : k + 2].tolist()
            own = Selection.of(rows - start for rows in selection.chunks(start, stop))
            if not len(own):
                raise DataError(
                    f"the {step} leaves source {k} of the mix, {part.reader.name(0)}, no rows for "
                    f"its share: {step} the sources first, and mix what is left"
                )
            parts.append(part.select(own, step))
        rows = max(self._proportions.size * len(selection) // len(self), 1)
        view = copy.copy(self)  # with this reader, so that the two share a store
        view._proportions = Proportions(self._proportions.shares, rows)
        view._set_parts(parts)
        return view


def _shared_packer(parts: Sequence[View]) -> Packer | None:
    packers = [part.packer for part in parts if part.packer is not None]
    if not packers:
        return None
    if len(packers) < len(parts):
        raise ValueError(
            "packed sources mix only with packed sources: pack each to weight tokens, or pack the "
            "mix to weight documents"
        )
    first = packers[0]
    for packer in packers:
        if (set(packer.columns), packer.length) != (set(first.columns), first.length):
            raise DataError(
                f"packed sources clash: one has {first.columns} in rows of {first.length}, and "
                f"another {packer.columns} in rows of {packer.length}. Pack them alike."
            )
    documents = Joined([packer.documents for packer in packers], first.stored)
    return Packer.join(packers, documents)


def shares_of(weights: Any, count: int) -> np.ndarray:
    """The weights of `count` sources, scaled to sum to 1."""
    listed = list(weights) if np.iterable(weights) else None
    if listed is None or not all(isinstance(weight, Real) for weight in listed):
        raise TypeError(f"weights must be a list of numbers, such as [3, 1], not {weights!r:.200}")
    if len(listed) != count or not count:
        raise ValueError(
            f"mix needs one or more sources and a weight for each, but has {count} sources and "
            f"{len(listed)} weights"
        )
    values = np.array(listed, np.float64)
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise ValueError(
            f"weights must be finite, not negative and not all 0, unlike {values.tolist()!r:.200}"
        )
    values = np.ldexp(values, -np.frexp(values.max())[1])  # exact, and the sum cannot overflow
    return values / math.fsum(values)
