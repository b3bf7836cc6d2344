"""The spill fetcher: any order of a store that does not fit in memory, with sequential I/O.

Before an epoch, the rows that each window wants are listed by *slab*, a run of the store's segments
that fits in memory. Each slab is then read once and its rows appended to their windows on disk.
During the epoch, the windows are read back one by one: three passes over the packed bytes.
"""

import weakref
from collections.abc import Iterator
from typing import IO

import numpy as np

from rowdeal import jit
from rowdeal.errors import DataError
from rowdeal.fetch import cache
from rowdeal.fetch.bins import Bins
from rowdeal.fetch.blocks import join
from rowdeal.fetch.cache import Damaged
from rowdeal.fetch.disk import DiskStore
from rowdeal.fetch.disk_build import on_disk
from rowdeal.fetch.fetcher import Feed, Fetcher, Job, Rows, Wants, pieces
from rowdeal.fetch.fields import Allocate, Fetched
from rowdeal.fetch.memory import Recycler, address, pages
from rowdeal.fetch.segment import TAIL
from rowdeal.fetch.store import Cuts, Finder, Layouts, Located, Store
from rowdeal.threads import Stop

kernels = jit.lazy("rowdeal.fetch.spill_kernels")

# Shares of the job's memory. Two windows are held at once.
_WINDOW, _SLAB, _BUFFER = 0.25, 0.25, 0.04
# Beyond these sizes, memory only delays the first batch.
_MOST_BYTES, _FEWEST_BINS = 256 << 20, 256
_MOST_WINDOWS = 1 << 14  # into which a stretch of large rows may cut a local order
_SAMPLE_ROWS = 4096
_INDEX_BYTES = 12  # of a window's row: its address and its layout
_MARK = 1 << 31  # in a slab's list, _MARK + w starts the rows of window w
_BYTE = np.dtype(np.uint8)


def no_room(job: Job, error: OSError) -> DataError:
    return DataError(
        f"the rows of {job.reader.name(0)} do not fit in memory ({job.memory:,} bytes for this "
        f"process), and the disk of {cache.folder().parent} cannot take them ({error}). Raise "
        "memory, point ROWDEAL_CACHE at a larger disk, use shuffle=rowdeal.Window(...), which "
        "needs no disk, or spread the data over a Ray cluster with rowdeal.ray.distribute."
    )


class Spill(Fetcher):
    name = "spill"

    def __init__(self, job: Job, disk: DiskStore, local: bool = False) -> None:
        """With a `local` order, a window wants rows that are stored together."""
        super().__init__(job)
        self.disk, self._local = disk, local
        self._checked = False
        #: Files of past epochs. Overwriting their pages is cheaper than getting new ones.
        self.spare: list[IO[bytes]] = []
        weakref.finalize(self, _close, self.spare)
        self.windows = Recycler(int(2.5 * self.portion(_WINDOW)))

    def portion(self, share: float) -> int:
        most = max(_MOST_BYTES, self.disk.nbytes // _FEWEST_BINS)
        return int(min(self.job.memory * share, most * share / _WINDOW))

    def window_rows(self, wants: Wants) -> float:
        """How many rows fit a window, where those that come together may be the largest."""
        room, starts = self.portion(_WINDOW), self.disk.starts
        counts = np.diff(starts)
        sizes = np.array([record.nbytes for record in self.disk.records]) + _INDEX_BYTES * counts
        ends = np.append(0, np.cumsum(sizes))
        rows = room * (starts[-1] / ends[-1])
        if self._local and ends[-1] > room:
            firsts = np.clip(np.append(ends, ends - room), 0, ends[-1] - room)
            fewest = (
                np.interp(firsts + room, ends, starts) - np.interp(firsts, ends, starts)
            ).min()
            return min(rows, max(fewest, starts[-1] / _MOST_WINDOWS))
        if wants.steps and (sizes / counts).max() * rows > 1.25 * room:
            # A view may pick or favour the files with large rows.
            sample = next(pieces(wants, wants.steps, _SAMPLE_ROWS))[:_SAMPLE_ROWS]
            segments = np.searchsorted(starts, sample, "right") - 1
            return min(rows, room / (sizes[segments] / counts[segments]).mean())
        return rows

    def take_file(self, nbytes: int) -> IO[bytes]:
        if not self.spare:
            self.spare.append(cache.scratch_file())
            if not self._checked:
                # One epoch is written while another is read: fail before either starts.
                cache.make_room(self.spare[0].fileno(), 2 * nbytes)
                self._checked = True
        return self.spare.pop()

    def feed(self, wants: Wants) -> Feed:
        return _Epoch(self, wants)


def _close(files: list[IO[bytes]]) -> None:
    while files:
        files.pop().close()


class _Epoch(Feed):
    def __init__(self, spill: Spill, wants: Wants) -> None:
        self._spill, self._job, self._wants = spill, spill.job, wants
        self._row_bytes = spill.disk.nbytes / len(spill.job.reader)
        self.window_steps = max(int(spill.window_rows(wants) / wants.rows_per_step), 1)
        self._piece_rows = max(spill.portion(_BUFFER) // 24, 1024)

    def _wanted(self, steps: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A window's rows in pieces, and which of them only repeat the row before."""
        for rows in pieces(self._wants, steps, self._piece_rows):
            yield rows, np.flatnonzero(rows[1:] == rows[:-1]) + 1

    def prepare(self, stop: Stop) -> None:
        spill = self._spill
        try:
            try:
                self._scatter(spill.disk, stop)
            except Damaged:
                spill.disk.discard()
                spill.disk = on_disk(self._job, lambda disk: self._scatter(disk, stop))
        except OSError as error:
            raise no_room(self._job, error) from error

    def _scatter(self, disk: DiskStore, stop: Stop) -> DiskStore:
        spill, steps = self._spill, self._wants.steps
        windows = [
            steps[i : i + self.window_steps] for i in range(0, len(steps), self.window_steps)
        ]
        wanted = len(steps) * self._wants.rows_per_step
        file = spill.take_file(int(min(wanted * self._row_bytes, disk.nbytes)))
        weakref.finalize(self, spill.spare.append, file)
        window_bytes = (
            min(self.window_steps, len(steps)) * self._wants.rows_per_step * self._row_bytes
        )
        self._bins = Bins(file.fileno(), len(windows), window_bytes)

        ends = np.cumsum([0, *(record.nbytes for record in disk.records)])
        most = min(spill.portion(_SLAB), _MARK - 1)  # so a slab has fewer than _MARK rows
        slabs = np.searchsorted(ends, join(ends, most))
        self._slabs = len(slabs) - 1
        self._finder = Finder(disk.starts[:-1], len(self._job.reader))
        self._segments = np.zeros((len(disk.records), 3), np.int64)
        self._segments[:, 0] = np.repeat(np.arange(self._slabs), np.diff(slabs))
        layouts, memory = Layouts(), pages(int(np.diff(ends[slabs]).max()))
        self._buffer = pages(spill.portion(_BUFFER))
        with cache.scratch_file() as lists_file:
            lists = Bins(
                lists_file.fileno(), self._slabs, 4 * (wanted / self._slabs + len(windows))
            )
            self._list(windows, disk.starts[slabs], lists, stop)
            for slab in filter(lists.size, range(self._slabs)):
                segments = []
                for index in range(slabs[slab], slabs[slab + 1]):
                    stop.check()
                    with self._job.meter.timing("read"):
                        segment = disk.read(index, memory[ends[index] - ends[slabs[slab]] :])
                    self._segments[index, 1:] = layouts.number(segment.layout), segment.stride
                    segments.append(segment)
                self._deal_out(Store(segments), lists.stream(slab, 4 * self._piece_rows), stop)
        self._layouts = layouts.table()
        del self._buffer
        return disk

    def _list(self, windows: list[range], starts: np.ndarray, lists: Bins, stop: Stop) -> None:
        """Note for each slab the rows that each window wants of it."""
        finder, slabs = Finder(starts[:-1], int(starts[-1])), np.arange(len(starts) - 1)
        cuts = np.empty(len(starts), np.int64)
        for window, steps in enumerate(windows):
            for rows, repeats in self._wanted(steps):
                stop.check()
                rows = np.delete(rows, repeats) if len(repeats) else rows
                out = np.empty(len(rows) + len(slabs), np.uint32)
                kernels.group(rows, finder.find(rows), starts, _MARK + window, cuts, out)
                lists.append(slabs, out.view(np.uint8), cuts * 4)

    def _deal_out(self, slab: Store, listed: Iterator[np.ndarray], stop: Stop) -> None:
        """Append a slab's listed rows to their windows."""
        window = 0
        for raw in listed:
            entries = raw.view(np.uint32)
            marked = entries >= _MARK
            marks = np.flatnonzero(marked)
            windows = np.append(window, entries[marks] - _MARK).astype(np.int64)
            window = windows[-1]
            located = slab.locate(entries[~marked].astype(np.int64))
            count = len(located.kinds)
            windows, firsts = np.unique(windows, return_index=True)
            bounds = np.append(np.append(0, marks - np.arange(len(marks)))[firsts], count)
            ends, done = np.empty(count + 1, np.int64), 0
            while done < count:
                stop.check()
                rest = located.addresses[done:], located.kinds[done:], located.layouts
                with self._job.meter.timing("read"):
                    copied = kernels.copy_rows(
                        *rest, address(self._buffer), len(self._buffer), ends
                    )
                    if not copied:
                        self._buffer = pages(int(ends[1]))
                    self._bins.append(
                        windows, self._buffer, ends[np.clip(bounds - done, 0, copied)]
                    )
                done += copied

    def load(self, steps: range, stop: Stop) -> Rows:
        window = self._wants.steps.index(steps[0]) // self.window_steps
        allocate = self._spill.windows.allocate
        with self._job.meter.timing("read"):
            count = self._wants.count(steps)
            data = allocate((self._bins.size(window) + TAIL,), _BYTE)
            addresses = allocate((count,), np.dtype(np.int64))
            kinds, done = allocate((count,), np.dtype(np.int32)), 0
            self._bins.read_into(window, data)
            for rows, repeats in self._wanted(steps):
                stop.check()
                kinds[done : done + len(rows)] = self._finder.find(rows)
                kinds[done + repeats] = -1
                done += len(rows)
            kernels.place(kinds, self._segments, self._slabs, address(data), addresses)
        return PlacedRows(self._job, Located(addresses, kinds, self._layouts), data)


class PlacedRows(Rows):
    """A window's packed rows, located in the order in which they are wanted."""

    def __init__(self, job: Job, located: Located, memory: object) -> None:
        self._job, self._located, self._memory = job, located, memory

    def fetch(
        self, rows: np.ndarray, at: int, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        addresses, kinds, layouts = self._located
        part = slice(at, at + len(rows))
        with self._job.meter.timing("gather"):
            located = Located(addresses[part], kinds[part], layouts)
            return self._job.gather(located, rows, allocate, cuts)
