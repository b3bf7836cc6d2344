"""Packing a whole source, in parallel."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pyarrow as pa

from rowdeal.fetch.blocks import block_rows, cut, join, pack_blocks
from rowdeal.fetch.fetcher import Job
from rowdeal.fetch.memory import Arena
from rowdeal.fetch.segment import Segment
from rowdeal.fetch.store import Store
from rowdeal.threads import Stop, run_all

_SHARE_BYTES = 64 << 20
_PAGE_BYTES = 2 << 20  # of a column in a file, as stored and as decompressed
_BAR_DELAY = 1  # seconds

Share = tuple[int, int]


class TooLarge(Exception):
    """The packed rows do not fit in this process's memory."""


def shares(job: Job) -> list[Share]:
    """The ranges of rows that threads and processes take in turn, the same for any budget."""
    reader = job.reader
    nbytes = min(max(len(reader) * job.row_bytes / 32, 1 << 20), _SHARE_BYTES)
    rows = max(int(nbytes / job.row_bytes), 1, min(len(job.recipe.columns) * 2, 8192))
    starts = cut(reader.starts, rows) if reader.random_access else np.unique(reader.starts)
    return list(pairwise(join(starts, rows)))


def builders(job: Job) -> int:
    """How many threads pack at once. Each holds a page of every column, and more if remote."""
    reader = job.reader
    if reader.in_memory:
        return job.threads
    held = float(np.diff(reader.starts).max()) * job.row_bytes
    pages = min(held, _PAGE_BYTES * len(job.recipe.columns))
    local = min(job.threads, int(job.memory / 1.5 / max(pages, 1)))
    return max(local, min(job.readers, int(job.memory / 2 / held)), 1)


def pack_share(
    job: Job, share: Share, stop: Stop, allocate: Callable[[int], np.ndarray]
) -> Iterator[Segment]:
    starts = job.reader.starts
    inner = starts[np.searchsorted(starts, share[0], "right") : np.searchsorted(starts, share[1])]
    rows = block_rows(job, builders(job))
    bounds = join(cut(np.array([share[0], *inner, share[1]]), rows), rows)
    for segment in pack_blocks(job, bounds, allocate):
        stop.check()
        yield segment


@contextmanager
def progress(job: Job) -> Iterator[Callable[[int], object]]:
    """A function to report packed rows to. After a while, a terminal shows them."""
    try:
        if not (job.leader and sys.stderr is not None and sys.stderr.isatty()):
            yield lambda rows: None
            return
        from tqdm import tqdm

        tqdm.monitor_interval = 0  # its thread would outlive the loader
        lock = threading.Lock()
        options = {"unit": " rows", "unit_scale": True, "delay": _BAR_DELAY, "leave": False}
        with tqdm(desc="rowdeal: packing", total=len(job.reader), **options) as bar:

            def advance(rows: int) -> None:
                with lock:
                    bar.update(rows)

            yield advance
    finally:
        pa.default_memory_pool().release_unused()


def build_in_memory(job: Job, limit: int) -> Store:
    arena = Arena()

    def allocate(nbytes: int) -> np.ndarray:
        if arena.used + nbytes > limit:
            raise TooLarge
        return arena.take(nbytes)

    def pack(share: Share, stop: Stop) -> list[Segment]:
        segments = []
        for segment in pack_share(job, share, stop, allocate):
            segments.append(segment)
            advance(segment.rows)
        return segments

    with progress(job) as advance:
        packed = run_all(pack, shares(job), builders(job), job.stop)
    return Store([segment for segments in packed for segment in segments])


def estimate_bytes(job: Job) -> int:
    """About the size of the packed source, from its first rows."""
    rows = min(len(job.reader), block_rows(job, job.threads), 4096)
    batches = job.reader.scan(job.recipe.columns, 0, rows, rows)
    total = sum(packed_bytes(job.packer.pack(*job.recipe.encode(batch))) for batch in batches)
    return total * len(job.reader) // rows


def packed_bytes(segment: Segment) -> int:
    """The part of a segment's size that grows with its rows."""
    return segment.rows * segment.stride or len(segment.buffer) - segment.offsets_at
