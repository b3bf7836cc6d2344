"""Arrays and frames that another library holds in chunks, fetched one block of rows at a time."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.memory import MemoryReader, even_partitions
from rowdeal.sources.reader import READ_BYTES, Reader, partitions_of
from rowdeal.sources.take import batches_of, fixed_size, no_columns
from rowdeal.sources.unify import conform, unify


class BlockReader(Reader):
    """Subclasses set the partitions, then call `_describe`."""

    label: str
    #: The rows that the library decodes at once. None: a whole partition.
    grain: int | None = None

    @abstractmethod
    def _block(self, start: int, stop: int, columns: Sequence[str] | None) -> MemoryReader:
        """The rows start:stop, all of one partition, in memory, with at least these columns."""

    def _fetch(self, start: int, stop: int, columns: Sequence[str] | None) -> MemoryReader:
        if not self.fork_safe and os.getpid() != self._process:
            raise DataError(
                f"{self.label} can be read only by the process that opened it: use no DataLoader "
                "workers, or write the data to Parquet first"
            )
        try:
            block = self._block(start, stop, columns)
        except (DataError, MemoryError):
            raise
        except Exception as error:  # a graph runs the user's code, which may raise anything
            raise DataError(f"cannot read rows {start:,} on of {self.label}: {error!r}") from error
        if len(block) != stop - start:
            raise DataError(f"{self.label} changed its length since it was opened: open it again")
        return block

    def _describe(self, empty: Reader) -> None:
        """Take the schema from a block of no rows, and from real ones where it hides a type."""
        self._process = os.getpid()
        self.form = empty.form
        self.schema = _widened(empty.schema)
        self._row_bytes: dict[str, float] = {}
        for start, stop in zip(self.starts.tolist(), self.starts[1:].tolist(), strict=False):
            hidden = [field.name for field in self.schema if _hides_type(field.type)]
            if hidden and stop > start:
                found = _widened(self._fetch(start, stop, hidden).schema_of(hidden))
                self.schema = unify([(self.label, self.schema), (f"its rows {start:,} on", found)])

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        if not columns:
            yield from batches_of(no_columns(stop - start), batch_rows)
            return
        schema = self.schema_of(columns)
        start, stop = start + int(self.starts[partition]), stop + int(self.starts[partition])
        while start < stop:
            end = stop
            if self.grain:  # end on a chunk's edge, so that none is decoded twice
                end = min(-(-(start + batch_rows) // self.grain) * self.grain, stop)
            block = self._fetch(start, end, columns)
            for batch in block.batches(columns, 0, end - start, batch_rows):
                yield conform(batch, schema, self.label)
            start = end

    def pick(
        self, partition: int, columns: Sequence[str], rows: np.ndarray, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        gaps = np.flatnonzero(np.diff(rows) > (self.grain or np.inf)) + 1
        for run in np.split(rows, gaps):
            yield from super().pick(partition, columns, run, batch_rows)

    def name(self, partition: int) -> str:
        return self.label

    def row_bytes(self, columns: Sequence[str]) -> float:
        sizes = [fixed_size(self.schema.field(name).type) for name in columns]
        if None not in sizes:
            return sum(filter(None, sizes))
        if len(self) and not self._row_bytes:
            stop = min(int(self.starts[self.partition_of(0) + 1]), 16)
            block = self._fetch(0, stop, None)
            self._row_bytes = {name: block.row_bytes([name]) for name in self.schema.names}
        return sum(self._row_bytes.get(name, 0) for name in columns)


def chunk_partitions(array: Any, grain: int) -> np.ndarray:
    """Partition sizes for an array in chunks of `grain` rows: runs of whole chunks."""
    rows = array.shape[0]
    usual = min(even_partitions(rows).max(initial=1), 4 * READ_BYTES // fixed_row_bytes(array))
    return partitions_of(rows, max(usual // grain, 1) * grain)


def fixed_row_bytes(array: Any) -> int:
    if not array.shape:
        raise DataError("an array needs an axis of rows, and this is a single value")
    return max(int(np.prod(array.shape[1:])) * array.dtype.itemsize, 1)


def _hides_type(kind: pa.DataType) -> bool:
    children = [kind.field(index).type for index in range(kind.num_fields)]
    if pa.types.is_dictionary(kind):
        children = [kind.value_type]
    return pa.types.is_null(kind) or any(map(_hides_type, children))


def _widened(schema: pa.Schema) -> pa.Schema:
    """The schema with room for the categories of blocks that have not been seen."""
    return pa.schema(
        field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))
        if pa.types.is_dictionary(field.type)
        else field
        for field in schema
    )
