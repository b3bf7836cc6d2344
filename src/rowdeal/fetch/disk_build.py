"""Building a store on disk, together with any other process on the host that wants it.

Each process appends segments to a file of its own, and publishes a list of them for each share
of the source that it claims. Whoever finds every share done joins the lists into the manifest.
A killed builder's claims lapse, and its finished shares are kept.
"""

import contextlib
import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import TypeVar

import xxhash

from rowdeal.fetch import cache
from rowdeal.fetch.build import Share, builders, pack_share, packed_bytes, progress, shares
from rowdeal.fetch.cache import MANIFEST, Damaged, Entry
from rowdeal.fetch.disk import DiskStore, Record, checksum, write_at
from rowdeal.fetch.fetcher import Job
from rowdeal.fetch.memory import Recycler
from rowdeal.fetch.segment import FORMAT
from rowdeal.threads import Stop, run_all

T = TypeVar("T")


def cache_key(job: Job) -> str | None:
    identity = job.reader.identity()
    if identity is None:
        return None
    text = "\0".join([str(FORMAT), identity, job.recipe.key, str(shares(job))])
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


def is_cached(job: Job) -> bool:
    key = cache_key(job)
    return key is not None and os.path.exists(cache.folder() / key / MANIFEST)


def on_disk(job: Job, use: Callable[[DiskStore], T]) -> T:
    """`use` a store of the job's rows: the cache's, rebuilt if damaged, or else a private one."""
    key = cache_key(job)
    for _ in range(3 if key else 0):
        disk = None
        try:
            assert key is not None
            disk = _open_cached(job, key)
            return use(disk)
        except Damaged:
            if disk is not None:
                disk.discard()
        except OSError as error:
            if disk is not None:
                raise
            logging.getLogger("rowdeal").warning("cannot use the cache: %s", error)
            break
    return use(_build_private(job))


class _Writer:
    """Appends shares to this process's file, from several threads."""

    def __init__(self, job: Job) -> None:
        self.name = f"{uuid.uuid4().hex}.rows"
        self._job, self._end = job, 0
        self._lock = threading.Lock()
        self._scratch = Recycler(job.memory // 4)

    def write(
        self, descriptor: int, share: Share, stop: Stop, advance: Callable[[int], object]
    ) -> list[Record]:
        job, records = self._job, []
        for segment in pack_share(job, share, stop, self._scratch.take):
            data, rows = segment.buffer, segment.rows
            with self._lock:
                offset, self._end = self._end, self._end + len(data)
                if not offset:
                    # One segment is a rough guide. Running out of room later is an error too.
                    expected = packed_bytes(segment) * len(job.reader) // rows
                    cache.trim(expected)
                    cache.make_room(descriptor, expected // 2)
            with job.meter.timing("read"):
                write_at(descriptor, data, offset)
                records.append(
                    Record(self.name, offset, len(data), checksum(data), rows, segment.fault)
                )
            advance(rows)
        return records


def _build_private(job: Job) -> DiskStore:
    """A store in a file without a name, which goes when this process does."""

    def write(share: Share, stop: Stop) -> list[Record]:
        return writer.write(file.fileno(), share, stop, advance)

    writer = _Writer(job)
    with contextlib.ExitStack() as on_failure, progress(job) as advance:
        file = on_failure.enter_context(cache.scratch_file())
        done = run_all(write, shares(job), builders(job), job.stop)
        on_failure.pop_all()
    return DiskStore([r for part in done for r in part], {writer.name: file}, None, writer.name)


def _open_cached(job: Job, key: str) -> DiskStore:
    """The store under `key`, built first if need be. A damaged one is removed: ask again."""
    entry = Entry(key)
    try:
        ours = None if entry.has(MANIFEST) else _build(job, entry)
        records = [Record(*record) for record in entry.load(MANIFEST)["records"]]
        names = {record.file for record in records}
        files = {name: open(entry.open(name), "rb", buffering=0) for name in names}  # noqa: SIM115
        store = DiskStore(records, files, entry, ours)
    except (Damaged, FileNotFoundError) as error:
        entry.discard()
        entry.close()
        raise Damaged from error
    except OSError:
        entry.close()
        cache.trim()  # give back the disk that the attempt took
        raise
    except BaseException:
        entry.close()  # a traceback that someone keeps must not pin the folder
        raise
    if store.nbytes > cache.limit():
        weakref.finalize(store, _leave, entry)
    return store


def _leave(entry: Entry) -> None:
    entry.close()
    with contextlib.suppress(OSError):
        cache.trim()


def _build(job: Job, entry: Entry) -> str:
    def done(name: str) -> bool:
        return entry.has(name) or entry.has(MANIFEST)  # in this order: the manifest replaces it

    def attempt(share: Share, stop: Stop) -> bool:
        name = _name(share)
        if not done(name):
            with entry.claim(name, wait=False) as claimed:
                if not claimed:
                    return False
                if not done(name):
                    # Closed before it is published: readers take an open writer for damage.
                    with open(entry.open(writer.name, os.O_WRONLY | os.O_CREAT), "wb") as file:
                        records = writer.write(file.fileno(), share, stop, advance)
                    entry.publish(name, records)
                    return True
        advance(share[1] - share[0])
        return True

    writer, left = _Writer(job), shares(job)
    with progress(job) as advance:
        while left:
            finished = run_all(attempt, left, builders(job), job.stop)
            if left := [share for share, ok in zip(left, finished, strict=True) if not ok]:
                time.sleep(0.02)  # others hold these; take over any that they drop
    with entry.claim(MANIFEST, wait=True):
        if not entry.has(MANIFEST):
            _finish(job, entry)
    cache.trim()
    return writer.name


def _name(share: Share) -> str:
    return f"{share[0]}-{share[1]}"


def _finish(job: Job, entry: Entry) -> None:
    records = [Record(*record) for share in shares(job) for record in entry.load(_name(share))]
    ends: dict[str, int] = {}
    for record in records:
        ends[record.file] = max(ends.get(record.file, 0), record.offset + record.nbytes)
    for name, end in ends.items():
        with open(entry.open(name, os.O_WRONLY), "wb") as file:
            if os.fstat(file.fileno()).st_size > end:  # what a killed builder left unfinished
                file.truncate(end)
    about = {"source": job.reader.name(0), "columns": job.recipe.columns, "rows": len(job.reader)}
    entry.publish(MANIFEST, {"about": about, "records": records})
    for name in set(entry.names()) - {"lock", MANIFEST, *ends}:
        entry.remove(name)
