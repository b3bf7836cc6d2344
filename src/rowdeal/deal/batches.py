"""Making the batches of several steps at once: fetch, deliver, transform, convert."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rowdeal.columns import Layout, Ragged
from rowdeal.columns.output import Chunk
from rowdeal.deal.convert import Converter
from rowdeal.deal.packing import PackingStage
from rowdeal.deal.plan import Deal
from rowdeal.deal.strings import KeptStrings
from rowdeal.fetch.fetcher import Job, Rows
from rowdeal.fetch.memory import Recycler
from rowdeal.order.orders import derive_key

Transform = Callable[[Any, np.random.Generator], Any]


class Made(NamedTuple):
    #: Of each step up to the one that raised `error`, the batch and its rows.
    batches: Iterator[Any]
    rows: list[int]
    error: Exception | None
    nbytes: int
    #: Of the processor, and of waiting for the GIL or a read.
    busy_seconds: float
    idle_seconds: float


class Maker:
    """Safe on several threads. It must not refer to the loader, or that would never be freed."""

    def __init__(
        self,
        job: Job,
        layout: Layout,
        transform: Transform | None,
        converter: Converter | None,
        memory: int,
        packing: PackingStage | None = None,
        strings: KeptStrings | None = None,
    ) -> None:
        self._job, self._layout, self._packing, self._strings = job, layout, packing, strings
        self._transform, self._converter = transform, converter
        self._recycler = Recycler(memory)
        #: Python objects made for each step.
        self.leaves = len(layout.outputs)
        self.transforms = transform is not None

    def make(self, deal: Deal, steps: range, source: Rows, at: int) -> Made:
        """`at` rows of `source` come before those of these steps."""
        job, layout, packing, plan = self._job, self._layout, self._packing, deal.plan
        start, busy, nbytes = time.perf_counter(), time.thread_time(), 0

        def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            nonlocal nbytes
            array = self._recycler.allocate(shape, dtype)
            nbytes += array.nbytes
            return array

        def place(index: int) -> str:
            if packing:
                return packing.place(picked, index)
            return job.reader.place(int(stored[index]))

        with job.meter.timing("gather"):
            picked = deal.pick(steps)
        rows, bounds, real, stored = picked[:4]
        strings = self._strings
        if packing:
            fields = packing.fetch(source, picked, at, allocate, job.meter)
        elif strings and strings.has(rows):
            layout, fields, strings = strings.layout, strings.fetch(stored, allocate), None
        else:
            fields = source.fetch(stored, at, allocate)
        chunk = Chunk(rows, bounds, real, plan.seed, deal.epoch, allocate, place, job.meter.count)
        with job.meter.timing("decode"):
            values = layout.deliver(fields, chunk)
            if strings:
                strings.keep(chunk, values)
            converter = self._converter if self._transform is None else None
            leaves = values if converter is None else list(map(converter.convert_lazily, values))
            batches = layout.assemble_lazily(leaves)
        counts, error = list(map(operator.sub, bounds[1:], bounds)), None
        if self._transform is not None:
            with job.meter.timing("transform"):
                done, error = self._transform_all(deal, zip(steps, counts, batches, strict=True))
            batches, counts = iter(done), counts[: len(done)]
        busy = time.thread_time() - busy
        idle = time.perf_counter() - start - busy
        return Made(batches, counts, error, nbytes + 2 * rows.nbytes, busy, idle)

    def _transform_all(
        self, deal: Deal, batches: Iterable[tuple[int, int, Any]]
    ) -> tuple[list[Any], Exception | None]:
        assert self._transform is not None
        plan, done = deal.plan, []
        for step, rows, batch in batches:
            try:
                self._job.stop.check()
                key = derive_key("transform", plan.seed, deal.epoch, step, plan.ranks.rank)
                result = self._transform(batch, np.random.default_rng(key))
                done.append(finish(result, rows, self._converter))
            except Exception as error:
                error.add_note(f"in the transform, at step {step} of epoch {deal.epoch}")
                return done, error
        return done, None


def finish(value: Any, rows: int | None, converter: Converter | None, path: str = "") -> Any:
    """What a transform returned, with its row count checked and its arrays converted."""
    if isinstance(value, Mapping):
        return {key: finish(v, rows, converter, f"{path}[{key!r}]") for key, v in value.items()}
    if isinstance(value, Ragged):
        _check_rows(len(value.offsets) - 1, rows, path)
        if converter is None:
            return Ragged(*(finish(part, None, None) for part in value))
        held = (converter.hold(np.require(part, requirements=["C", "W"]), path) for part in value)
        return converter.convert([Ragged(*held)])[0]
    if isinstance(value, tuple):
        parts = [finish(v, rows, converter, f"{path}[{i}]") for i, v in enumerate(value)]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    if value is None and not path:
        raise TypeError("transform returned None: it must return the batch")
    if isinstance(value, list) or len(getattr(value, "shape", ())):
        _check_rows(len(value) if isinstance(value, list) else value.shape[0], rows, path)
    if not isinstance(value, np.ndarray):
        return value
    value = np.require(value, requirements=["C", "W"])
    return value if converter is None else converter.arrays([converter.hold(value, path)])[0]


def _check_rows(found: int, rows: int | None, path: str) -> None:
    if rows is not None and found != rows:
        raise ValueError(
            f"transform returned {found} rows in batch{path} for a batch of {rows}. It must keep "
            "the row count and nest with tuples or dicts; to leave rows out, use Source.filter."
        )
