"""The reader of a distributed source."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.fetch.choose import Access
from rowdeal.fetch.fetcher import Fetcher, Job
from rowdeal.ray.exchange import Exchange
from rowdeal.ray.fetcher import Supply, make_fetcher
from rowdeal.ray.packing import Packing
from rowdeal.sources.reader import Reader
from rowdeal.threads import Stop

_REPACK_SHARE = 0.5  # columns that make up less of a row are worth picking out before they travel


class Outline(NamedTuple):
    """What a distributed source keeps of the reader that it was made from."""

    starts: np.ndarray
    form: Any
    #: The name of each partition.
    names: list[str]
    row_bytes: Mapping[str, float]
    #: Why some columns cannot be read, which matters only to those who ask for them.
    unreadable: Mapping[str, str]


class RayReader(Reader):
    random_access = True
    remote = True
    fork_safe = False
    fixed_dictionaries = True

    def __init__(
        self, outline: Outline, packing: Packing, exchange: Exchange, nbytes: int, spare: int
    ) -> None:
        """The packed rows take `nbytes`, and leave `spare` bytes of the fullest object store."""
        self.schema, self.starts, self.form = packing.schema, outline.starts, outline.form
        self._outline, self._packing, self._exchange = outline, packing, exchange
        self._nbytes, self._spare = nbytes, spare

    def make_fetcher(self, job: Job, access: Access) -> Fetcher:
        return make_fetcher(job, access, self, self._supply(job.recipe.columns))

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        first = int(self.starts[partition])
        for at in range(first + start, first + stop, batch_rows):
            rows = np.arange(at, min(at + batch_rows, first + stop))
            yield from self.take(rows, columns).to_batches()

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        if not columns or not len(rows):
            return super().take(rows, columns)
        supply = self._supply(columns)
        pulled = supply.exchange.pull(np.array(rows, np.int64), supply.columns, Stop())
        return pa.Table.from_batches(supply.packing.decode(pulled.located, columns))

    def name(self, partition: int) -> str:
        return self._outline.names[partition]

    def place(self, row: int) -> str:
        origin = self._exchange.origin()
        return super().place(row) if origin is None else origin.place(row)

    def row_bytes(self, columns: Sequence[str]) -> float:
        return sum(self._outline.row_bytes[name] for name in columns)

    def _supply(self, columns: Sequence[str]) -> Supply:
        for name in self._outline.unreadable.keys() & columns:
            raise DataError(self._outline.unreadable[name])
        packed, wanted = self._nbytes / len(self), self.row_bytes(columns)
        if 0 < wanted < _REPACK_SHARE * sum(self._outline.row_bytes.values()):
            names = sorted(columns)
            part = self._packing.only(names)
            if part.recipe.fields:
                return Supply(self._exchange, names, part, min(packed, wanted), self._spare)
        return Supply(self._exchange, None, self._packing, packed, self._spare)
