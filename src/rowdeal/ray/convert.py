"""A loader's fields, from rows that were packed before its columns were known.

Nothing converted is kept, so a node holds its share once, whatever loaders there are. Numbers that
need at most widening go straight into their matrix: to the gather, a layout only says where each
value lies. Other columns become Arrow data again, mostly without a copy, and are encoded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowdeal.columns.dense import Matrix, Piece
from rowdeal.columns.items import Cast, Numbers
from rowdeal.fetch.fetcher import Job
from rowdeal.fetch.fields import Allocate, Encoded, Encoder, Faults, Fetched, Field, Recipe
from rowdeal.fetch.points import as_fetched
from rowdeal.fetch.segment import Packer
from rowdeal.fetch.slots import FIXED, SIGNED, STRIDE, WIDTH, Slots
from rowdeal.fetch.store import Cuts, Gatherer, Located, Store
from rowdeal.ray.packing import Packing


class _Straight(NamedTuple):
    """A piece of a matrix whose values are stored as they are wanted, if the layouts allow."""

    slot: int
    #: The slots of its null flags, which take no bytes if there is no null.
    flags: list[int]
    #: If its integer type changes: values narrowed to fewer bytes than this fit every type.
    below: int | None
    signed: bool

    def fits(self, layouts: np.ndarray) -> bool:
        codes = layouts[:, self.slot]
        if (layouts[:, self.flags] & WIDTH).any():
            return False
        if self.below is None:
            return True
        return (codes & WIDTH).max() < self.below and (self.signed or not (codes & SIGNED).any())


def _straight(piece: Piece, packing: Packing, slots: Slots) -> _Straight | None:
    (block, items), dtypes = piece, set()
    column, kind = block.column, block.column.type
    kind = kind.value_type if pa.types.is_fixed_size_list(kind) else kind
    while type(items) is Cast:
        dtypes.add(items.dtype)
        items = items.items
    number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if column.path or not number or type(items) is not Numbers:
        return None
    dtypes |= {items.stored, items.dtype}
    kinds = {dtype.kind for dtype in dtypes}
    if len(dtypes) > 1 and not kinds <= {"i", "u"}:
        return None
    *flags, slot = (slots.first[place] for place in packing.places[column.top])
    below = min(dtype.itemsize for dtype in dtypes) if len(dtypes) > 1 else None
    return _Straight(slot, flags, below, "u" not in kinds)


class Conversions:
    """Chooses for each window how the job's fields are made."""

    def __init__(self, job: Job, packing: Packing) -> None:
        self._job, self._packing = job, packing
        slots = Slots(packing.recipe.fields)
        self._candidates: dict[int, list[_Straight]] = {}
        for index, encoder in enumerate(job.recipe.given):
            if type(encoder) is Matrix:
                found = [_straight(piece, packing, slots) for piece in encoder.pieces]
                if None not in found:
                    self._candidates[index] = list(filter(None, found))
        self._made: dict[tuple[int, ...], Conversion] = {}

    def choose(self, layouts: np.ndarray) -> "tuple[Conversion, np.ndarray]":
        """The conversion for rows in these layouts, and the layouts of its straight fields."""
        straight = tuple(
            index
            for index, pieces in self._candidates.items()
            if all(piece.fits(layouts) for piece in pieces)
        )
        if straight not in self._made:
            self._made[straight] = Conversion(self._job, self._packing, straight)
        slots = [piece.slot for index in straight for piece in self._candidates[index]]
        return self._made[straight], np.ascontiguousarray(layouts[:, [0, *slots, FIXED, STRIDE]])


class Conversion:
    """Makes the fields of the job's encoders; those numbered in `straight` by a gather alone."""

    def __init__(self, job: Job, packing: Packing, straight: Sequence[int]) -> None:
        self._job, self._packing, self._straight = job, packing, set(straight)
        given: list[Encoder] = job.recipe.given
        # As integers, each piece has a slot of its own.
        fields = [given[index].fields[0] for index in straight]
        fields = [Field(np.dtype(f"i{field.dtype.itemsize}"), field.widths) for field in fields]
        self._gatherer = Gatherer(fields, range(len(fields)))
        self._rest = rest = Recipe([e for i, e in enumerate(given) if i not in self._straight])
        self._packer, self._cutter = Packer(rest.fields), Gatherer(rest.fields, rest.wanted)

    def fetch(
        self,
        located: Located,
        layouts: np.ndarray,
        rows: np.ndarray,
        allocate: Allocate,
        cuts: Cuts | None,
    ) -> list[Fetched]:
        matrices, others = [], []
        if self._straight:
            with self._job.meter.timing("gather"):
                matrices = self._gatherer.gather(located._replace(layouts=layouts), allocate)
        if self._rest.fields:
            with self._job.meter.timing("decode"):
                if cuts is None:
                    parts = [encoded for encoded, _ in self._encode(located, rows, allocate)]
                    others = as_fetched(self._rest, parts, allocate)
                else:
                    others = self._cut(located, rows, allocate, cuts)
        matrix, other = iter(matrices), iter(others)
        return [
            next(matrix).view(field.dtype) if index in self._straight else next(other)
            for index, encoder in enumerate(self._job.recipe.given)
            for field in encoder.fields
        ]

    def _encode(
        self, located: Located, rows: np.ndarray, allocate: Allocate
    ) -> list[tuple[list[Encoded], Faults]]:
        parts, done = [], 0
        for batch in self._packing.decode(located, self._rest.columns, allocate):
            encoded, faults = self._rest.encode(batch)
            if faults.first is not None:
                raise self._job.rejected(int(rows[done + faults.first]), faults.why)
            parts.append((encoded, faults))
            done += batch.num_rows
        return parts

    def _cut(
        self, located: Located, rows: np.ndarray, allocate: Allocate, cuts: Cuts
    ) -> list[Fetched]:
        """Pieces of rows. A row that is cut many times in succession is encoded once."""
        fresh = np.append(True, rows[1:] != rows[:-1])
        once = Located(located.addresses[fresh], located.kinds[fresh], located.layouts)
        store = Store([self._packer.pack(*p) for p in self._encode(once, rows[fresh], allocate)])
        return self._cutter.gather(store.locate(np.cumsum(fresh) - 1), allocate, cuts)
