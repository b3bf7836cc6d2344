"""Python strings, kept from one epoch to the next: making one holds the GIL, and copies it."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rowdeal.columns import Layout
from rowdeal.columns.output import Chunk, Output
from rowdeal.columns.text import Text
from rowdeal.deal.plan import Plan
from rowdeal.fetch.fetcher import Fetcher
from rowdeal.fetch.fields import Fetched
from rowdeal.fetch.resident import Resident

_OBJECT_BYTES = 96  # a string's header and the pointer to it
_WIDEST = 4  # one emoji gives every character of its string four bytes


class _Kept(Output):
    def __init__(self, made: Output, rows: int) -> None:
        self.signature, self.strings = made.signature, np.empty(rows, object)

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        return chunk.split(self.strings.take(chunk.rows))


class KeptStrings:
    """For rows that it `has`, its `layout` and `source` stand in for the loader's."""

    def __init__(self, layout: Layout, fetcher: Resident, rows: int, places: list[int]) -> None:
        self._first_epoch: int | None = None
        self._seen = np.zeros(rows, bool)
        self._kept = {place: _Kept(layout.outputs[place], rows) for place in places}
        self.layout = copy.copy(layout)
        self.layout.outputs = [self._kept.get(i, each) for i, each in enumerate(layout.outputs)]
        encoders = [encoder for output in self.layout.outputs for encoder in output.encoders]
        self.source = Resident(fetcher.job.wanting(encoders), fetcher.store)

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

    def keep(self, chunk: Chunk, values: Sequence[Any]) -> None:
        """Note what the loader's layout delivered. A job of one epoch should pay nothing."""
        if self._first_epoch is None:
            self._first_epoch = chunk.epoch
        if chunk.epoch != self._first_epoch:
            for place, kept in self._kept.items():
                kept.strings[chunk.rows] = np.concatenate(values[place])
            self._seen[chunk.rows] = True
