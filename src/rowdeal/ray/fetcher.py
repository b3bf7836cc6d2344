"""The Ray fetcher: the spill's exchange, with the object store in place of files.

For each window of steps, a rank sends every node the numbers of the rows that it wants from it.
The replies are the window: batches are gathered from them where they arrive.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowdeal.fetch.choose import Access
from rowdeal.fetch.fetcher import Direct, Feed, Job, Rows, Wants, pieces
from rowdeal.fetch.fields import Allocate, Fetched
from rowdeal.fetch.store import Cuts, Located
from rowdeal.ray.convert import Conversions
from rowdeal.ray.exchange import Exchange, Pulled
from rowdeal.ray.packing import Packing
from rowdeal.sources.filter import FilteredReader
from rowdeal.threads import Stop

#: A window is this large for each node, so that a call costs little beside its reply.
REPLY_BYTES = 8 << 20
_LEAST_NODES = 2
# Two windows are held at once. A node's store also has the replies that are on their way out.
_MEMORY_SHARE, _STORE_SHARE = 0.35, 0.2
_INDEX_BYTES = 56  # for each row of a window, while it is asked for and placed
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


class RayFetcher(Direct):
    name = "ray"

    def __init__(self, job: Job, supply: Supply, access: Access) -> None:
        super().__init__(job)
        self._supply, self._unplanned = supply, access.unplanned
        self._conversions = Conversions(job, supply.packing)
        useful = REPLY_BYTES * max(len(supply.exchange.nodes), _LEAST_NODES)
        stored = min(useful, supply.spare * _STORE_SHARE / job.processes)
        self._window_rows = min(
            stored / supply.row_bytes,
            job.memory * _MEMORY_SHARE / (supply.row_bytes + _INDEX_BYTES),
        )

    def feed(self, wants: Wants) -> Feed | Rows:  # type: ignore[override]
        if self._unplanned:
            return self
        # Equal windows, since a small last one would leave no time to fetch the next.
        count = max(-int(-len(wants.steps) * wants.rows_per_step // self._window_rows), 1)
        most = self._window_rows // wants.rows_per_step
        return _Epoch(self, wants, max(int(min(-(-len(wants.steps) // count), most)), 1))

    def fetch(
        self, rows: np.ndarray, at: int, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        return self.pull(rows, self.job.stop).fetch(rows, 0, allocate, cuts)

    def pull(self, rows: np.ndarray, stop: Stop) -> Rows:
        job, supply = self.job, self._supply
        reader = job.reader
        while isinstance(reader, FilteredReader):
            rows, reader = reader.selection.locate(rows), reader.parent
        with job.meter.timing("read"):
            pulled = supply.exchange.pull(rows, supply.columns, stop)
        job.meter.count("ray_calls", len(pulled.memory))
        job.meter.count("ray_bytes", sum(map(len, pulled.memory)))
        return _Window(job, pulled, self._conversions)


class _Epoch(Feed):
    def __init__(self, fetcher: RayFetcher, wants: Wants, window_steps: int) -> None:
        self._fetcher, self._wants, self.window_steps = fetcher, wants, window_steps

    def load(self, steps: range, stop: Stop) -> Rows:
        rows = np.concatenate(list(pieces(self._wants, steps, _PIECE_ROWS)))
        return self._fetcher.pull(rows, stop)


class _Window(Rows):
    def __init__(self, job: Job, pulled: Pulled, conversions: Conversions) -> None:
        self._job, self._pulled = job, pulled
        self._conversion, self._layouts = conversions.choose(pulled.located.layouts)

    def fetch(
        self, rows: np.ndarray, at: int, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        addresses, kinds, layouts = self._pulled.located
        part = slice(at, at + len(rows))
        located = Located(addresses[part], kinds[part], layouts)
        return self._conversion.fetch(located, self._layouts, rows, allocate, cuts)
