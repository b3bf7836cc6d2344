"""Stores: segments in memory that rows are gathered from."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from rowdeal import jit
from rowdeal.fetch import moves
from rowdeal.fetch.fields import Allocate, Fetched, Field, Runs
from rowdeal.fetch.memory import address
from rowdeal.fetch.segment import Segment
from rowdeal.fetch.slots import FAULT_SLOT, WIDTH, Slots

kernels = jit.lazy("rowdeal.fetch.gather_kernels")

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_MANY_FIELDS = 32


class Located(NamedTuple):
    """Packed rows: row i lies at addresses[i] in the form layouts[kinds[i]].

    The arrays are contiguous int64, int32 and int64. It is only valid while whatever holds the
    rows' memory lives.
    """

    addresses: np.ndarray
    kinds: np.ndarray
    layouts: np.ndarray


class Cuts(NamedTuple):
    """Of row i's runs, only the `counts[i]` values after the first `skips[i]`, which must exist."""

    skips: np.ndarray
    counts: np.ndarray


class Finder:
    """Finds which of some ascending ranges of rows each row is in, faster than a search."""

    def __init__(self, starts: np.ndarray, stop: int) -> None:
        shift = (stop // min(64 * len(starts), 1 << 16)).bit_length()
        edges = np.arange((stop >> shift) + 2) << shift
        cells = np.maximum(np.searchsorted(starts, edges, "right") - 1, 0).astype(np.int32)
        self.tables = np.array(starts, np.int64), cells, shift

    def find(self, rows: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        found = allocate((len(rows),), _INT32)
        kernels.find(rows, *self.tables, found)
        return found


class Layouts:
    """Numbers the distinct layouts, so that the gather can tell when rows share one."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def number(self, layout: np.ndarray) -> int:
        return self._numbers.setdefault(layout.tobytes(), len(self._numbers))

    def table(self) -> np.ndarray:
        return np.array([np.frombuffer(layout, np.int64) for layout in self._numbers])


class Store:
    """Segments in ascending order, the first row of each numbered by `starts`.

    Without `starts` they follow each other from 0.
    """

    def __init__(self, segments: Sequence[Segment], starts: Sequence[int] | None = None) -> None:
        self.segments = segments
        self.nbytes = sum(len(segment.buffer) for segment in segments)
        if starts is None:
            starts = np.cumsum([0, *(segment.rows for segment in segments[:-1])]).tolist()
        self.starts = starts
        self._finder = Finder(np.array(starts), starts[-1] + segments[-1].rows)
        layouts, table = Layouts(), []
        for s in segments:
            base = address(s.buffer)
            table.append(
                (base + s.rows_at, s.stride, base + s.offsets_at, layouts.number(s.layout))
            )
        self._table, self._layouts = np.array(table, np.int64), layouts.table()

    def first_fault(self) -> int | None:
        """The first row that an encoder rejected."""
        pairs = zip(self.starts, self.segments, strict=True)
        return next((start + s.fault for start, s in pairs if s.fault >= 0), None)

    def guard(self) -> AbstractContextManager[None]:
        """Hold this while reading rows. It raises `Damaged` if they cannot be trusted."""
        return nullcontext()

    def locate(self, rows: np.ndarray, allocate: Allocate = np.empty) -> Located:
        """Where these rows lie. Each must be in one of the segments."""
        addresses, kinds = allocate((len(rows),), _INT64), allocate((len(rows),), _INT32)
        kernels.locate(rows, *self._finder.tables, self._table, addresses, kinds)
        return Located(addresses, kinds, self._layouts)


class Gatherer:
    """Delivers the `wanted` ones of `fields` from packed rows."""

    def __init__(self, fields: Sequence[Field], wanted: Sequence[int]) -> None:
        slots = Slots(fields)
        self._count = len(wanted)
        self._runs: list[tuple[int, int, np.dtype]] = []  # place in the result, slot, dtype
        alike: defaultdict[tuple[int, np.dtype], list[int]] = defaultdict(list)
        for place, index in enumerate(wanted):
            field = fields[index]
            if field.widths is None:
                self._runs.append((place, slots.first[index], field.dtype))
            else:
                alike[sum(field.widths), field.dtype].append(place)
        #: Fields that share one allocation: their places in the result, width and dtype. Sharing
        #: saves calls, but a field that the caller keeps then holds all the others.
        self._groups: list[tuple[list[int], int, np.dtype]] = []
        for (width, dtype), places in alike.items():
            parts = [places] if len(places) > _MANY_FIELDS else [[place] for place in places]
            self._groups += [(part, width, dtype) for part in parts]
        table = []
        for group, (places, width, dtype) in enumerate(self._groups):
            for member, place in enumerate(places):
                offset, size = 0, dtype.itemsize
                for slot in range(slots.first[wanted[place]], slots.first[wanted[place] + 1]):
                    count = slots.counts[slot]
                    table.append((slot, count, size, offset, width * size, group, member, -1))
                    offset += count * size
        # Where each run starts and how long it is go to two more targets.
        for member, (_, slot, _) in enumerate(self._runs):
            table += [
                (slot + 1 + k, 1, 8, 8 * k, 8, len(self._groups) + k, member, -1) for k in (0, 1)
            ]
        self._table = np.array(table, np.int64).reshape(-1, 8)
        self._fitted = b"", moves.plain(self._table)

    def _moves(self, layouts: np.ndarray) -> moves.Moves:
        seen, fitted = self._fitted
        if seen != (key := layouts.tobytes()):
            fitted = moves.fit(self._table, layouts)
            self._fitted = key, fitted
        return fitted

    def gather(
        self, located: Located, allocate: Allocate = np.empty, cuts: Cuts | None = None
    ) -> list[Fetched]:
        rows = len(located.addresses)
        result: list[Fetched] = [None] * self._count
        targets = []
        for places, width, dtype in self._groups:
            if len(places) == 1:
                result[places[0]] = block = allocate((rows, width), dtype)
            else:
                # An odd number of cache lines apart, or all would compete for the same cache set.
                unit = 64 // math.gcd(64, width * dtype.itemsize)
                block = allocate((len(places), (-(-rows // unit) | 1) * unit, width), dtype)
                for place, matrix in zip(places, block[:, :rows], strict=True):
                    result[place] = matrix
            targets.append((address(block), block.strides[0]))
        fitted = self._moves(located.layouts)
        if not self._runs:
            kernels.gather(*located, *fitted, np.array(targets))
            return result

        count = len(self._runs)
        starts, offsets = allocate((count, rows), _INT64), allocate((count, rows + 1), _INT64)
        targets += [(address(starts), 8 * rows), (address(offsets), 8 * rows + 8)]
        kernels.gather(*located, *fitted, np.array(targets))
        offsets[:, 0] = 0
        if cuts is not None:
            offsets[:, 1:] = cuts.counts
        np.cumsum(offsets, axis=1, out=offsets)
        copies = []
        for (place, slot, dtype), ends in zip(self._runs, offsets, strict=True):
            result[place] = Runs(allocate((int(ends[-1]),), dtype), ends)
            copies.append((slot, dtype.itemsize, address(result[place].values)))
        skips = np.empty(0, np.int64) if cuts is None else cuts.skips
        kernels.gather_runs(*located, np.array(copies, np.int64), starts, offsets, skips)
        return result


def first_fault(located: Located) -> int | None:
    """The first of these rows that an encoder rejected."""
    if not (located.layouts[:, FAULT_SLOT] & WIDTH).any():
        return None
    bad = np.empty(len(located.addresses), bool)
    move = moves.plain(np.array([(FAULT_SLOT, 1, 1, 0, 1, 0, 0, -1)]))
    kernels.gather(*located, *move, np.array([(address(bad), 0)]))
    return int(bad.argmax()) if bad.any() else None
