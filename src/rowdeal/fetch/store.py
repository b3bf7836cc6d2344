"""Stores: segments in memory that rows are gathered from."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from rowdeal import jit
from rowdeal.fetch.fields import Allocate, Fetched, Field, Runs
from rowdeal.fetch.memory import address
from rowdeal.fetch.segment import Segment
from rowdeal.fetch.slots import FAULT_SLOT, WIDTH, Slots

kernels = jit.lazy("rowdeal.fetch.gather_kernels")

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


class Located(NamedTuple):
    """Packed rows: row i lies at addresses[i] in the form layouts[kinds[i]].

    It is only valid while whatever holds that memory lives.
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

    def find(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty(len(rows), np.int32)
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
        self._fixed: list[tuple[int, int, np.dtype]] = []  # place in the result, width, dtype
        self._runs: list[tuple[int, int, np.dtype]] = []  # place in the result, slot, dtype
        jobs, owners = [], []
        for place, index in enumerate(wanted):
            field, first = fields[index], slots.first[index]
            if field.widths is None:
                self._runs.append((place, first, field.dtype))
                continue
            size, width, offset = field.dtype.itemsize, sum(field.widths), 0
            for slot in range(first, slots.first[index + 1]):
                jobs.append((slot, slots.counts[slot], size, offset, width * size))
                owners.append(len(self._fixed))
                offset += slots.counts[slot] * size
            self._fixed.append((place, width, field.dtype))
        self._jobs = np.array(jobs, np.int64).reshape(-1, 5)
        self._owners = np.array(owners, np.int64)

    def gather(
        self, located: Located, allocate: Allocate = np.empty, cuts: Cuts | None = None
    ) -> list[Fetched]:
        rows = len(located.addresses)
        result: list[Fetched] = [None] * self._count
        for place, width, dtype in self._fixed:
            result[place] = allocate((rows, width), dtype)
        jobs = self._jobs.copy()
        targets = np.array([address(result[place]) for place, _, _ in self._fixed], np.int64)
        jobs[:, 3] += targets[self._owners]
        if not self._runs:
            kernels.gather(*located, jobs)
            return result

        starts = allocate((len(self._runs), rows), _INT64)
        offsets = allocate((len(self._runs), rows + 1), _INT64)
        more = []
        for j, (_, slot, _) in enumerate(self._runs):
            more.append((slot + 1, 1, 8, address(starts[j]), 8))
            more.append((slot + 2, 1, 8, address(offsets[j]) + 8, 8))
        kernels.gather(*located, np.concatenate([jobs, more]))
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
    kernels.gather(*located, np.array([[FAULT_SLOT, 1, 1, address(bad), 1]]))
    return int(bad.argmax()) if bad.any() else None
