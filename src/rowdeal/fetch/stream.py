"""The stream fetcher: for local orders, the few blocks that the next window needs."""

import weakref
from collections.abc import Iterator

import numpy as np

from rowdeal.fetch.blocks import block_rows, cut, pack_blocks
from rowdeal.fetch.build import builders
from rowdeal.fetch.fetcher import Feed, Fetcher, Job, Rows, Wants, pieces
from rowdeal.fetch.memory import Arena, Recycler
from rowdeal.fetch.resident import Resident
from rowdeal.fetch.segment import Segment
from rowdeal.fetch.store import Finder, Store
from rowdeal.threads import Pool, Stop

#: Windows of the order in memory at once: batches straddle two while the next is read.
WINDOWS_HELD = 3.5
_WINDOW_BYTES = 128 << 20  # decoded, at most, where the order leaves the choice to us


class Stream(Fetcher):
    name = "stream"

    def __init__(self, job: Job, reach: int, lanes: int) -> None:
        """This rank reads `lanes` lanes, each shuffled within `reach` rows."""
        super().__init__(job)
        reader = job.reader
        self._readers = builders(job)
        size = block_rows(job, 2 * max(self._readers, lanes))
        self._bounds = cut(reader.starts, size)
        self._finder = Finder(self._bounds[:-1], len(reader))
        self._partitions = np.searchsorted(reader.starts, self._bounds[:-1], "right")
        self._gap = reach // size + 1
        # Enough partitions at a time to keep every reader busy.
        busy = self._readers * max(size, len(reader) // (len(reader.starts) - 1))
        affordable = min(job.memory / 2 / WINDOWS_HELD, _WINDOW_BYTES) / job.row_bytes
        self._window_rows = max(reach * lanes, int(min(busy, affordable)))
        #: Later epochs need not read again.
        self._keep = len(reader) * job.row_bytes <= job.memory / 2
        # Fresh pages cost more than packing, and so do those that a new thread's allocator takes.
        recycler = Recycler(int(job.memory * 0.75))
        self._allocate = Arena().take if self._keep else recycler.take
        self._pool = Pool(self._readers, Stop(job.stop))
        weakref.finalize(self, self._pool.close)
        self._held: dict[int, list[Segment]] = {}
        #: Readers that stopped within a partition, by the block that they would give next.
        self._cursors: dict[int, Iterator[Segment]] = {}
        self._most_cursors = 2 * lanes

    def feed(self, wants: Wants) -> Feed | Rows:
        if self._keep and len(self._held) == len(self._partitions):
            return self._rows(range(len(self._partitions)))
        return _Feed(self, wants, max(int(self._window_rows / wants.rows_per_step), 1))

    def load(self, wants: Wants, steps: range, stop: Stop) -> Rows:
        needed = np.zeros(len(self._partitions), bool)
        for rows in pieces(wants, steps, 1 << 17):
            needed[self._finder.find(rows)] = True
        blocks = np.flatnonzero(needed).tolist()
        if not self._keep and blocks:
            near = {b + d for b in blocks for d in (-1, 0, 1)}
            self._held = {b: segments for b, segments in self._held.items() if b in near}
        runs = self._runs([block for block in blocks if block not in self._held])
        for found in self._pool.run_all(self._read, runs, stop):
            self._held.update(found)
        for block in list(self._cursors)[: -self._most_cursors]:
            del self._cursors[block]
        return self._rows(blocks)

    def _runs(self, blocks: list[int]) -> list[range]:
        """Runs of blocks to read in one pass. Starting anew within a row group decodes all that
        comes before, so a run carries on from a reader that is near, and over small gaps."""
        if self.job.reader.random_access:
            return [range(block, block + 1) for block in blocks]
        runs: list[range] = []
        for block in blocks:
            partition = self._partitions[block]
            first = int(np.searchsorted(self._partitions, partition))
            if runs and runs[-1].start >= first and block - runs[-1].stop <= self._gap:
                runs[-1] = range(runs[-1].start, block + 1)
                continue
            lowest = max(first, block - self._gap, runs[-1].stop if runs else 0)
            start = max((b for b in self._cursors if lowest <= b <= block), default=block)
            runs.append(range(start, block + 1))
        return runs

    def _read(self, run: range, stop: Stop) -> dict[int, list[Segment]]:
        end = run.stop
        if not self.job.reader.random_access:
            end = int(np.searchsorted(self._partitions, self._partitions[run.start], "right"))
        cursor = self._cursors.pop(run.start, None)
        bounds = self._bounds[run.start : end + 1].tolist()
        cursor = cursor or pack_blocks(self.job, bounds, self._allocate)
        found: dict[int, list[Segment]] = {}
        for block in run:
            stop.check()
            found[block], left = [], self._bounds[block + 1] - self._bounds[block]
            while left:
                found[block].append(next(cursor))
                left -= found[block][-1].rows
        if run.stop < end:
            self._cursors[run.stop] = cursor
        return found

    def _rows(self, blocks: list[int] | range) -> Rows:
        segments, starts = [], []
        for block in blocks:
            start = int(self._bounds[block])
            for segment in self._held[block]:
                segments.append(segment)
                starts.append(start)
                start += segment.rows
        return Resident(self.job, Store(segments, starts))


class _Feed(Feed):
    def __init__(self, stream: Stream, wants: Wants, window_steps: int) -> None:
        self._stream, self._wants, self.window_steps = stream, wants, window_steps

    def load(self, steps: range, stop: Stop) -> Rows:
        return self._stream.load(self._wants, steps, stop)
