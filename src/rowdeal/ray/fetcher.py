"""The Ray fetcher: the spill's exchange, with the object store in place of files.

For each window of steps, a rank sends every node the numbers of the rows that it wants from it.
The replies are the window: batches are gathered from them where they arrive.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowdeal.fetch.choose import Access
from rowdeal.fetch.fetcher import Direct, Feed, Job, Rows, Wants, pieces
from rowdeal.fetch.fields import Allocate, Fetched
from rowdeal.fetch.memory import Recycler
from rowdeal.fetch.spill import PlacedRows
from rowdeal.fetch.store import Cuts, Located, Store
from rowdeal.ray.convert import Conversions
from rowdeal.ray.exchange import Exchange, Pulled
from rowdeal.ray.packing import Packing
from rowdeal.sources.filter import FilteredReader
from rowdeal.sources.selection import Selection
from rowdeal.threads import Stop

#: A window is this large for each node, so that a call costs little beside its reply.
REPLY_BYTES = 16 << 20
_LEAST_NODES = 2
# Two windows are held at once. A node's store also has the replies that are on their way out.
_MEMORY_SHARE, _STORE_SHARE = 0.35, 0.2
_INDEX_BYTES = 56  # for each row of a window, while it is asked for and placed
_COPIES = 3  # of a mixture's window, while it is put in order and packed
_PIECE_ROWS = 1 << 16


class Supply(NamedTuple):
    """How the rows that some columns need arrive."""

    exchange: Exchange
    #: The columns that the nodes pick out, or None for whole rows.
    columns: Sequence[str] | None
    packing: Packing
    row_bytes: float
    #: The least room that a node's object store has beside the data.
    spare: int


def make_fetcher(job: Job, access: Access, reader: object, supply: Supply) -> "_Windowed":
    """`supply` is that of `reader`, which the job's reader is, filters or mixes with others."""
    inner, selections = job.reader, []
    while isinstance(inner, FilteredReader):
        selections.append(inner.selection)
        inner = inner.parent
    if inner is reader:
        return _Exchanging(job, access, supply, selections)
    return _Taking(job, access, supply, _COPIES * job.row_bytes)


class _Windowed(Direct):
    name = "ray"

    def __init__(self, job: Job, access: Access, supply: Supply, row_bytes: float) -> None:
        """A row of a window takes `row_bytes` of this process's memory."""
        super().__init__(job)
        self._unplanned = access.unplanned
        useful = REPLY_BYTES * max(len(supply.exchange.nodes), _LEAST_NODES)
        stored = min(useful, supply.spare * _STORE_SHARE / job.processes)
        affordable = job.memory * _MEMORY_SHARE / (row_bytes + _INDEX_BYTES)
        self._window_rows = min(stored / supply.row_bytes, affordable)
        self.allocate = Recycler(int(2 * self._window_rows * _INDEX_BYTES)).allocate

    def feed(self, wants: Wants) -> Feed | Rows:  # type: ignore[override]
        if self._unplanned:
            return self
        steps = max(len(wants.steps), 1)
        windows = math.ceil(steps / max(self._window_rows // wants.rows_per_step, 1))
        # Equal windows, since a small last one would leave no time to fetch the next epoch's first.
        return _Epoch(self, wants, math.ceil(steps / windows))

    def fetch(
        self, rows: np.ndarray, at: int, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        return self.pull(rows, self.job.stop).fetch(rows, 0, allocate, cuts)

    @abstractmethod
    def pull(self, rows: np.ndarray, stop: Stop) -> Rows:
        """A window of these stored rows."""


class _Epoch(Feed):
    def __init__(self, fetcher: _Windowed, wants: Wants, window_steps: int) -> None:
        self._fetcher, self._wants, self.window_steps = fetcher, wants, window_steps

    def load(self, steps: range, stop: Stop) -> Rows:
        rows, done = self._fetcher.allocate((self._wants.count(steps),), np.dtype(np.int64)), 0
        for piece in pieces(self._wants, steps, _PIECE_ROWS):
            rows[done : done + len(piece)] = piece
            done += len(piece)
        return self._fetcher.pull(rows, stop)


class _Exchanging(_Windowed):
    def __init__(self, job: Job, access: Access, supply: Supply, filters: list[Selection]) -> None:
        super().__init__(job, access, supply, supply.row_bytes)
        self._supply, self._filters = supply, filters
        self._conversions = Conversions(job, supply.packing)

    def pull(self, rows: np.ndarray, stop: Stop) -> Rows:
        meter = self.job.meter
        for selection in self._filters:
            rows = selection.locate(rows)
        with meter.timing("read"):
            pulled = self._supply.exchange.pull(rows, self._supply.columns, stop, self.allocate)
        meter.count("ray_calls", len(pulled.memory))
        meter.count("ray_bytes", sum(map(len, pulled.memory)))
        return _Window(pulled, self._conversions)


class _Window(Rows):
    def __init__(self, pulled: Pulled, conversions: Conversions) -> None:
        self._pulled = pulled
        self._conversion, self._layouts = conversions.choose(pulled.located.layouts)

    def fetch(
        self, rows: np.ndarray, at: int, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        addresses, kinds, layouts = self._pulled.located
        part = slice(at, at + len(rows))
        located = Located(addresses[part], kinds[part], layouts)
        return self._conversion.fetch(located, self._layouts, rows, allocate, cuts)


class _Taking(_Windowed):
    """For a mixture of sources that are packed differently: they meet as Arrow data."""

    def pull(self, rows: np.ndarray, stop: Stop) -> Rows:
        job = self.job
        wanted, back = np.unique(rows, return_inverse=True)
        with job.meter.reading():
            table = job.reader.take(wanted, job.recipe.columns)
        segments, done = [], 0
        for batch in filter(len, table.to_batches()):
            stop.check()
            with job.meter.timing("decode"):
                encoded, faults = job.recipe.encode(batch)
                if faults.first is not None:
                    raise job.rejected(int(wanted[done + faults.first]), faults.why)
                segments.append(job.packer.pack(encoded, faults))
            done += len(batch)
        store = Store(segments)
        return PlacedRows(job, store.locate(back), store)
