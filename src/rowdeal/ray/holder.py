"""The tasks that run beside the data: one node's, on the threads of one unnamed actor.

Plain tasks would either wait for CPUs that trainers hold or, asking for none, start a process
each; and every one would map all of the node's objects anew. The actor owns nothing. The packed
rows are its tasks' results, so Ray rebuilds lost ones by running those again, where it restarts.

References reach it inside lists, which Ray does not resolve: it fetches each only once.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from ray.exceptions import ObjectLostError, RayTaskError

from rowdeal import jit
from rowdeal.columns.codec import find_dictionaries
from rowdeal.columns.shreds import Dictionaries
from rowdeal.errors import DataError
from rowdeal.fetch.build import Share, pack_share
from rowdeal.fetch.fetcher import Job
from rowdeal.fetch.memory import Recycler, address, pages
from rowdeal.fetch.segment import TAIL, Segment
from rowdeal.fetch.store import Located, Store
from rowdeal.ray.packing import Packing
from rowdeal.sources.memory import open_table
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import size_of
from rowdeal.sources.unify import conform

kernels = jit.lazy("rowdeal.fetch.spill_kernels")

RAY_DATA = "the Ray Data set"
#: The actor's threads for packing. Those that serve wait for them while rows are rebuilt.
PACKING = "packing"
_DECODING_BYTES = 1 << 30
_RECYCLED_BYTES = 256 << 20
_BYTE = np.dtype(np.uint8)


class Manifest(NamedTuple):
    """What one node holds."""

    packing: Packing
    #: The first row of each share, ascending, and a reference to its segments' buffers.
    starts: list[int]
    shares: list[Any]
    label: str
    rebuildable: bool


class Reply(NamedTuple):
    """Packed rows, one after the other. Row i has the form layouts[kinds[i]]."""

    data: np.ndarray
    layouts: np.ndarray
    #: None if there is only one layout.
    kinds: np.ndarray | None


def make_job(reader: Reader, packing: Packing) -> Job:
    job = Job(reader, packing.recipe, strict=False, memory=_DECODING_BYTES, threads=1)
    job.packer = packing.packer  # which tends to give all shares one layout
    return job


def pack_buffers(
    job: Job, share: Share, allocate: Callable[[int], np.ndarray] = pages
) -> list[np.ndarray]:
    return [segment.buffer for segment in pack_share(job, share, job.stop, allocate)]


class Holder:
    def __init__(self) -> None:
        self._fetched: dict[bytes, Any] = {}
        self._fetching, self._opening = threading.Lock(), threading.Lock()
        self._open: tuple[Packing, Store] | None = None
        self._recycler = Recycler(_RECYCLED_BYTES)

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    # Packing. The `origin` is a reader, or the schema that a `block` of Ray Data is to get.

    def survey(self, block: Any) -> tuple[pa.Schema, list[int]]:
        """A block's schema, and the bytes of each column."""
        table = _to_arrow(block)
        return table.schema, list(map(size_of, table.columns))

    def dictionaries(self, origin: list[Any], share: Share, block: Any) -> Dictionaries:
        reader, share = self._reader(origin, share, block)
        return find_dictionaries(reader, None, *share)

    def pack(
        self, origin: list[Any], share: Share, block: Any, packing: list[Any]
    ) -> tuple[list[np.ndarray], int]:
        reader, share = self._reader(origin, share, block)
        job = make_job(reader, self._fetch(packing))
        return self.keep(pack_buffers(job, share, self._recycler.take))

    def keep(self, buffers: list[np.ndarray]) -> tuple[list[np.ndarray], int]:
        """As a task's result, the buffers lie on this node and belong to the caller."""
        return buffers, sum(map(len, buffers))

    def _reader(self, origin: list[Any], share: Share, block: Any) -> tuple[Reader, Share]:
        found = self._fetch(origin)
        if block is None:
            return found, share
        batches = [conform(batch, found, RAY_DATA) for batch in _to_arrow(block).to_batches()]
        return open_table(pa.Table.from_batches(batches, found), RAY_DATA), (0, share[1] - share[0])

    def _fetch(self, boxed: list[Any]) -> Any:
        with self._fetching:
            if (key := boxed[0].binary()) not in self._fetched:
                self._fetched[key] = ray.get(boxed[0])
            return self._fetched[key]

    # Serving.

    def publish(self, manifest: Manifest) -> Manifest:
        """Not `ray.put`: if a reply outlives such an object, Ray never frees what it refers to."""
        return manifest

    def open(self, manifest: list[Any]) -> None:
        """Map the rows and load the kernels, before any rank waits for that."""
        self.serve(manifest, np.array(self._opened(manifest)[1].starts[:1]), None)

    def serve(self, manifest: list[Any], rows: np.ndarray, columns: Sequence[str] | None) -> Reply:
        """These stored rows, as they are packed or with only `columns`."""
        packing, store = self._opened(manifest)
        allocate = self._recycler.allocate
        wide = allocate(rows.shape, np.dtype(np.int64))
        wide[:] = rows
        located = store.locate(wide, allocate)
        if columns is not None:
            segment = packing.repack(located, columns, allocate)
            return Reply(segment.buffer[segment.rows_at :], segment.layout[None], None)
        guess = len(rows) * store.nbytes // self._rows
        kinds, layouts = located.kinds, located.layouts
        if (kinds == kinds[0]).all():
            return Reply(self._copy(located, guess), layouts[kinds[:1]], None)
        narrow = kinds.astype(np.uint8) if len(layouts) <= 256 else kinds
        return Reply(self._copy(located, guess), layouts, narrow)

    def _copy(self, located: Located, guess: int) -> np.ndarray:
        addresses, kinds, layouts = located
        allocate = self._recycler.allocate
        data = allocate((guess + guess // 8 + TAIL,), _BYTE)
        ends, done, used = allocate((len(kinds) + 1,), np.dtype(np.int64)), 0, 0
        while True:
            room = len(data) - TAIL - used
            rest = addresses[done:], kinds[done:], layouts
            copied = kernels.copy_rows(*rest, address(data) + used, room, ends)
            done, used = done + copied, used + int(ends[copied])
            if done == len(kinds):
                return data[: used + TAIL]
            larger = allocate((2 * len(data) + int(ends[copied + 1] - ends[copied]),), _BYTE)
            larger[:used] = data[:used]
            data = larger

    def _opened(self, boxed: list[Any]) -> tuple[Packing, Store]:
        with self._opening:
            if self._open is None:
                manifest: Manifest = ray.get(boxed[0])
                segments, starts = [], []
                for start, buffers in zip(manifest.starts, _shares(manifest), strict=True):
                    for segment in map(Segment, buffers):
                        segments.append(segment)
                        starts.append(start)
                        start += segment.rows
                self._rows = sum(segment.rows for segment in segments)
                self._open = manifest.packing, Store(segments, starts)
                self._fetched = {}  # a reader may hold files and buffers
                self._recycler = Recycler(_RECYCLED_BYTES)  # replies have other sizes
                pa.default_memory_pool().release_unused()
            return self._open


def _shares(manifest: Manifest) -> list[list[np.ndarray]]:
    """The buffers, mapped. If this node took over from a lost one, that rebuilds them."""
    try:
        return ray.get(manifest.shares)
    except (ObjectLostError, RayTaskError) as error:
        if not manifest.rebuildable:
            why = (
                "they came from memory, not from files. Distribute the data again; write it to "
                "files first if it is to survive the loss of a node"
            )
        elif isinstance(error, RayTaskError):
            why = str(error.cause)
        else:
            why = f"Ray gave up ({type(error).__name__}). Distribute the data again"
    raise DataError(f"a Ray node lost rows of {manifest.label}, and they cannot be rebuilt: {why}")


def _to_arrow(block: Any) -> pa.Table:
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(block).to_arrow()
