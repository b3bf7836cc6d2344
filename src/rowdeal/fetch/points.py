"""Point reads: rows straight from a source that has cheap random access, with no store."""

from collections import Counter

import numpy as np
import pyarrow as pa

from rowdeal.fetch.fetcher import Direct, Job
from rowdeal.fetch.fields import Allocate, Encoded, Fetched, Field, Recipe, Runs
from rowdeal.fetch.store import Cuts
from rowdeal.order.packing import expand


class Points(Direct):
    name = "points"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.threads = job.readers

    def fetch(
        self, rows: np.ndarray, at: int, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        job = self.job
        if not job.recipe.fields:
            return []
        if cuts is not None:  # a long document has many pieces, and is read once
            rows, back = np.unique(rows, return_inverse=True)
        with job.meter.reading():
            table = job.reader.take_into(rows, job.recipe.columns, allocate)
        with job.meter.timing("decode"):
            parts, done = [], 0
            for batch in _few_batches(table):
                encoded, faults = job.recipe.encode(batch)
                if faults.first is not None:
                    raise job.rejected(int(rows[done + faults.first]), faults.why)
                parts.append(encoded)
                done += batch.num_rows
        with job.meter.timing("gather"):
            fields = as_fetched(job.recipe, parts, allocate)
            if cuts is None:
                return fields
            return [_cut(f, back, cuts) if isinstance(f, Runs) else f[back] for f in fields]


def _few_batches(table: pa.Table) -> list[pa.RecordBatch]:
    batches = table.to_batches()
    if len(batches) > 1:
        batches = table.combine_chunks().to_batches()
    return [batch for batch in batches if batch.num_rows]


def as_fetched(recipe: Recipe, parts: list[list[Encoded]], allocate: Allocate) -> list[Fetched]:
    """The wanted fields of freshly read batches, with a copy only where one is needed."""
    uses = Counter(name for encoder in recipe.given for name in encoder.columns)
    # Fields made from one column may be the same memory, which each receiver must own.
    shared = [any(uses[name] > 1 for name in e.columns) for e in recipe.given for _ in e.fields]
    return [
        _join(recipe.fields[index], [part[index] for part in parts], copy, allocate)
        for index, copy in zip(recipe.wanted, shared, strict=True)
    ]


def _join(field: Field, parts: list[Encoded], copy: bool, allocate: Allocate) -> Fetched:
    def own(arrays: list[np.ndarray], axis: int = 0) -> np.ndarray:
        first = arrays[0]
        if len(arrays) == 1 and not copy and first.flags.carray and first.dtype == field.dtype:
            return first
        shape = [*first.shape]
        shape[axis] = sum(array.shape[axis] for array in arrays)
        out = allocate(tuple(shape), field.dtype)
        return np.concatenate(arrays, axis, out=out, casting="unsafe")

    if field.widths is None:
        runs = [Runs(*part) for part in parts]
        lengths = np.concatenate([[0], *(np.diff(run.offsets) for run in runs)])
        values = [run.values.reshape(-1)[run.offsets[0] : run.offsets[-1]] for run in runs]
        return Runs(own(values), np.cumsum(lengths))
    blocks = [
        own(
            [
                p.reshape(len(p), w) if p.ndim > 1 else p.reshape(-1, w)
                for p, w in zip(part, field.widths, strict=True)
            ],
            1,
        )
        for part in parts
    ]
    return blocks[0] if len(blocks) == 1 else own(blocks)


def _cut(runs: Runs, rows: np.ndarray, cuts: Cuts) -> Runs:
    values = runs.values[expand(runs.offsets[rows] + cuts.skips, cuts.counts)]
    return Runs(values, np.append(0, np.cumsum(cuts.counts)))
