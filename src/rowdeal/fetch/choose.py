"""Which fetcher serves a job. All give the same rows; they differ in time, memory and disk."""

import weakref
from typing import NamedTuple

from rowdeal.fetch.build import TooLarge, build_in_memory, estimate_bytes
from rowdeal.fetch.disk import DiskStore
from rowdeal.fetch.disk_build import is_cached, on_disk
from rowdeal.fetch.fetcher import Fetcher, Job
from rowdeal.fetch.mapped import MappedStore
from rowdeal.fetch.points import Points
from rowdeal.fetch.resident import Resident
from rowdeal.fetch.spill import Spill, no_room
from rowdeal.fetch.store import Store
from rowdeal.fetch.stream import WINDOWS_HELD, Stream
from rowdeal.sources.reader import Reader

LARGE_ROW_BYTES = 8 << 10
_COLUMN_BYTES = 256  # a point read makes calls for each column, so narrow ones are better packed
#: Decoded data up to this size is quicker to pack in each process than to share.
SMALL_BYTES = 64 << 20
_STORE_SHARE = 0.85  # of the memory; decoding takes the rest

_FITS = "the packed rows fit the memory budget"
_EXCEEDS = "the packed rows exceed the memory budget"
_NO_COPY = "the rows lie in memory, and a packed copy would not fit the budget"

#: Stores in use in this process, so that loaders on parts of one source share one.
_stores: "weakref.WeakKeyDictionary[Reader, weakref.WeakValueDictionary[str, Store]]"
_stores = weakref.WeakKeyDictionary()


class Access(NamedTuple):
    """How the rows will be asked for."""

    #: For a local order, how many consecutive rows of a lane are shuffled together.
    reach: int | None = None
    #: How many lanes this rank reads.
    lanes: int = 1
    #: Any rows at any time, unannounced. A store that exceeds the memory is then mapped anyway.
    unplanned: bool = False


def propose(job: Job, access: Access) -> tuple[str, str]:
    """The fetcher that the job is likely to get and why, without building anything."""
    reader = job.reader
    if not job.recipe.fields:
        return "points", "no column is read"
    if hasattr(reader, "make_fetcher"):
        return "ray", "the source lies in a Ray cluster"
    large = max(LARGE_ROW_BYTES, _COLUMN_BYTES * len(job.recipe.columns))
    if reader.fork_safe or not access.unplanned:
        if reader.random_access and job.row_bytes >= large:
            return "points", "the rows are large and can be read one by one"
        if (
            getattr(reader, "shared", False)
            and job.processes > 1
            and not _small(job, job.processes)
        ):
            return "points", "the workers share one copy of the rows"
    if _in_use(job) is not None:
        return "resident", "another loader holds the rows"
    if reader.in_memory and not _fits(job, len(reader), job.memory):
        return "points", _NO_COPY
    if access.reach is not None and not reader.in_memory:
        at_hand = is_cached(job) and _fits(job, len(reader), job.memory * job.processes)
        held = min(access.reach * access.lanes * WINDOWS_HELD, len(reader))
        if not at_hand and _fits(job, held, job.memory):
            return "stream", "the order is local"
    if access.unplanned or _fits(job, len(reader), job.memory * job.processes):
        return "resident", _FITS
    return "spill", _EXCEEDS


def _small(job: Job, copies: int = 1) -> bool:
    return copies * len(job.reader) * job.row_bytes <= SMALL_BYTES


def _fits(job: Job, rows: float, memory: int) -> bool:
    room = memory * _STORE_SHARE
    return rows * job.row_bytes <= room or rows / len(job.reader) * estimate_bytes(job) <= room


def _in_use(job: Job) -> Store | None:
    store = _stores[job.reader].get(job.recipe.key) if job.reader in _stores else None
    return store if store is not None and store.nbytes <= job.memory * job.processes else None


def choose(job: Job, access: Access) -> tuple[Fetcher, str]:
    """The job's fetcher, with its store built, and why it was chosen."""
    name, why = propose(job, access)
    if name == "ray":
        return job.reader.make_fetcher(job, access), why  # type: ignore[attr-defined]
    if name == "points":
        return Points(job), why
    if name == "stream":
        assert access.reach is not None
        return Stream(job, access.reach, access.lanes), why
    found = _in_use(job) or _build(job, access, likely_fits=name == "resident")
    if found is None:
        return Points(job), _NO_COPY
    if job.strict and (row := found.first_fault()) is not None:
        raise job.explain(row)  # a loader on a part of the source built it
    if isinstance(found, DiskStore):
        return Spill(job, found, access.reach is not None), _EXCEEDS
    _stores.setdefault(job.reader, weakref.WeakValueDictionary())[job.recipe.key] = found
    return Resident(job, found), why if name == "resident" else _FITS


def _build(job: Job, access: Access, likely_fits: bool) -> Store | DiskStore | None:
    """A store in memory if it fits, else one on disk; None if the source is in memory itself."""

    def in_memory() -> Store | None:
        try:
            return build_in_memory(job, int(job.memory * _STORE_SHARE))
        except TooLarge:
            return None

    def map_if_it_fits(disk: DiskStore) -> Store | DiskStore:
        room = job.memory * (job.processes if disk.named else 1)
        return MappedStore(disk, job) if access.unplanned or disk.nbytes <= room else disk

    reader = job.reader
    if reader.in_memory:
        return in_memory()
    small = _small(job) and not reader.remote
    small &= not (access.unplanned and job.processes > 1)  # or each would hold a copy
    private = likely_fits and (small or reader.identity() is None)
    if private and (store := in_memory()):
        return store
    try:
        return on_disk(job, map_if_it_fits)
    except OSError as error:
        if not private and (store := in_memory()):
            return store
        raise no_room(job, error) from error
