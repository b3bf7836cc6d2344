"""How a loader's memory and threads are shared between processes, batches and the fetcher."""

import math
from typing import NamedTuple

from rowdeal import host
from rowdeal.columns import Layout
from rowdeal.deal.packing import PackingStage
from rowdeal.deal.plan import Plan
from rowdeal.fetch.fetcher import Job
from rowdeal.meter import Meter

#: Batches are made about this many bytes at a time; more where the calls for each would show.
CHUNK_BYTES, LARGE_CHUNK_BYTES = 16 << 20, 64 << 20
_DEFAULT_SHARE = 0.5  # of the host's memory
_BATCH_SHARE = 0.15  # of a process's
_INDEX_BYTES = 32  # for each row on its way: its position, its number, and where it lies


class Budget(NamedTuple):
    job: Job
    #: Bytes for batches that the caller has not taken yet.
    batches: int
    #: A guess at the bytes that one step takes while it is made.
    step_bytes: float
    #: What lies between the job's fields and the layout's, if the rows are packed.
    packing: PackingStage | None = None


def divide(
    plan: Plan, layout: Layout, memory: int | None, threads: int | None, meter: Meter
) -> Budget:
    view, processes = plan.view, plan.ranks.local_size * plan.turns
    total = memory or int(host.memory_limit() * _DEFAULT_SHARE)
    share = total // processes - view.nbytes
    threads = threads or max(host.usable_cores() // processes, 1)
    leader = plan.ranks.local_rank == 0 and plan.turn == 0
    reader, recipe, packing = view.reader, layout.recipe, None
    if view.packer is not None:
        packing = PackingStage(view.packer, recipe)
        reader, recipe = view.packer.documents.reader, packing.recipe
    job = Job(reader, recipe, view.whole, share, threads, processes, leader, meter)
    fetched = 2 * view.reader.row_bytes(view.schema.names) if packing else job.row_bytes
    delivered = sum(
        output.signature.dtype.itemsize * math.prod(size or 1 for size in output.signature.shape)
        for output in layout.outputs
    )
    rows = plan.batch_size if plan.last == "pad" else min(plan.batch_size, len(view))
    step_bytes = rows * (max(fetched, delivered) + _INDEX_BYTES)
    if 2 * step_bytes > share:
        needed = math.ceil(2 * step_bytes + view.nbytes) * processes
        raise ValueError(
            f"memory is {total:,} bytes, too little for batches of {rows:,} rows (about "
            f"{step_bytes:,.0f} bytes each) in {processes} process{'es' * (processes > 1)}: raise "
            f"memory to at least {needed:,}, or lower batch_size"
        )
    useful = (2 * job.readers + 2) * max(LARGE_CHUNK_BYTES, step_bytes) * 1.25
    batches = int(min(max(share * _BATCH_SHARE, 3 * step_bytes), share / 2, useful))
    job.memory = share - batches
    return Budget(job, batches, step_bytes, packing)
