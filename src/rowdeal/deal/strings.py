"""Python strings, kept from one epoch to the next: making one holds the GIL, and copies it."""

import copy
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rowdeal.columns import Layout
from rowdeal.columns.output import Chunk, Output
from rowdeal.columns.text import Text
from rowdeal.deal.plan import Plan
from rowdeal.fetch.fetcher import Fetcher
from rowdeal.fetch.fields import Allocate, Fetched
from rowdeal.fetch.resident import Resident

_OBJECT_BYTES = 96  # a string's header and the pointer to it
_WIDEST = 4  # one emoji gives every character of its string four bytes


class _Kept(Output):
    def __init__(self, made: Output, rows: int) -> None:
        self.signature, self.strings = made.signature, np.empty(rows, object)

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        return chunk.split(self.strings.take(chunk.rows))


class KeptStrings:
    """For rows that it `has`, its `layout` and `fetch` stand in for the loader's."""

    def __init__(self, layout: Layout, fetcher: Resident, rows: int, places: list[int]) -> None:
        self._first_epoch: int | None = None
        self._seen = np.zeros(rows, bool)
        self._kept = {place: _Kept(layout.outputs[place], rows) for place in places}
        self.layout = copy.copy(layout)
        self.layout.outputs = [self._kept.get(i, each) for i, each in enumerate(layout.outputs)]
        encoders = [encoder for output in self.layout.outputs for encoder in output.encoders]
        self._fetcher, self._job = fetcher, fetcher.job.wanting(encoders) if encoders else None
        self._room = fetcher.job.memory - fetcher.store.nbytes - rows * (8 * len(places) + 1)

    @classmethod
    def if_useful(cls, plan: Plan, layout: Layout, fetcher: Fetcher) -> Self | None:
        """They are where this process meets every row in each epoch, and the budget has room."""
        places = [
            place
            for place, output in enumerate(layout.outputs)
            if isinstance(output, Text) and not (output.signature.ragged or output.signature.shape)
        ]
        alone = plan.ranks.world_size == plan.turns == 1
        if not (places and alone and plan.view.permutes and isinstance(fetcher, Resident)):
            return None
        rows, stored = len(plan.view), fetcher.store.nbytes
        most = len(places) * (rows * _OBJECT_BYTES + _WIDEST * stored)
        return cls(layout, fetcher, rows, places) if stored + most <= fetcher.job.memory else None

    def has(self, rows: np.ndarray) -> bool:
        return bool(self._seen[rows].all())

    def fetch(self, stored: np.ndarray, allocate: Allocate) -> list[Fetched]:
        """The fields of the other outputs."""
        return self._fetcher.fetch_for(self._job, stored, allocate) if self._job else []

    def keep(self, chunk: Chunk, values: Sequence[Any]) -> None:
        """Note what the loader's layout delivered. A job of one epoch should pay nothing."""
        if self._first_epoch is None:
            self._first_epoch = chunk.epoch
        if chunk.epoch == self._first_epoch or self._room < 0:
            return
        new = ~self._seen[chunk.rows]
        rows, made = chunk.rows[new], [np.concatenate(values[place])[new] for place in self._kept]
        # The store's size is no bound: it holds a run of zeros in no bytes at all.
        nbytes = sum(sum(map(sys.getsizeof, strings)) for strings in made)
        self._room -= nbytes
        if self._room >= 0:
            for kept, strings in zip(self._kept.values(), made, strict=True):
                kept.strings[rows] = strings
            self._seen[rows] = True
