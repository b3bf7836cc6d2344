"""Reading a source in blocks of bounded size, and packing each into a segment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa

from rowdeal.fetch.fetcher import Job
from rowdeal.fetch.memory import pages
from rowdeal.fetch.segment import Segment

BLOCK_BYTES = 8 << 20
_COLUMN_BYTES = 32 << 10  # of each column in a block, or wide tables would spend it all on calls
#: Arrow's allocator keeps many times what a thread needs, which a smaller budget cannot spare.
_TIGHT_BYTES = 256 << 20
_COPIES = 6  # blocks' worth of memory that a thread takes: pages, batch, fields and segment


def block_rows(job: Job, streams: int) -> int:
    """The rows of a block, when `streams` blocks are being decoded at once."""
    wanted = max(BLOCK_BYTES, len(job.recipe.columns) * _COLUMN_BYTES)
    nbytes = min(wanted, job.memory // (_COPIES * streams))
    return max(int(nbytes / job.row_bytes), 1)


def cut(starts: np.ndarray, rows: int) -> np.ndarray:
    """Boundaries that cut each partition into blocks of `rows` rows and a rest."""
    counts = -(-np.diff(starts) // rows)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.append(np.repeat(starts[:-1], counts) + within * rows, starts[-1])


def join(bounds: np.ndarray, rows: int) -> list[int]:
    """Some of these boundaries: neighbours are joined as long as they make at most `rows` rows."""
    joined, index = [int(bounds[0])], 0
    while index < len(bounds) - 1:
        index = max(int(np.searchsorted(bounds, joined[-1] + rows, "right")) - 1, index + 1)
        joined.append(int(bounds[index]))
    return joined


def pack_blocks(
    job: Job, bounds: Sequence[int], allocate: Callable[[int], np.ndarray] = pages
) -> Iterator[Segment]:
    """Segments for the rows between each two boundaries, read in one pass.

    A block gives one segment, unless it holds more of a column than one Arrow array can.
    """
    reader = job.reader
    largest = max(stop - start for start, stop in pairwise(bounds))
    batches = reader.scan(job.recipe.columns, bounds[0], bounds[-1], largest)
    held: list[pa.RecordBatch] = []
    for first, stop in pairwise(bounds):
        start = first
        with job.meter.reading():
            rows = sum(batch.num_rows for batch in held)
            while rows < stop - start:
                held.append(next(batches))
                rows += held[-1].num_rows
            if stop == bounds[-1]:
                next(batches, None)  # lets the reader make its closing checks
        block, held = held, []
        if rows > stop - start:
            keep = block[-1].num_rows - (rows - (stop - start))
            block[-1], held = block[-1].slice(0, keep), [block[-1].slice(keep)]
        if len(block) > 1:
            # Lists may overflow their offsets, and dictionaries their indices.
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                block = pa.Table.from_batches(block).combine_chunks().to_batches()
        while block:
            segment = pack_batch(job, block.pop(0), start, allocate)
            start += segment.rows
            yield segment
        ends_partition = reader.partition_of(stop) != reader.partition_of(first)
        if ends_partition and job.memory < _TIGHT_BYTES * job.threads:
            pa.default_memory_pool().release_unused()


def pack_batch(
    job: Job, batch: pa.RecordBatch, start: int, allocate: Callable[[int], np.ndarray] = pages
) -> Segment:
    """One segment of the stored rows from `start` on."""
    with job.meter.timing("decode"):
        encoded, faults = job.recipe.encode(batch)
        if job.strict and faults.first is not None:
            raise job.rejected(start + faults.first, faults.why)
        job.meter.count("decoded_rows", batch.num_rows)
        return job.packer.pack(encoded, faults, allocate)
