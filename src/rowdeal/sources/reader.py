"""What every kind of source implements: stored rows, in partitions, as Arrow data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

READ_BYTES = 16 << 20  # decoded bytes to read at a time, where the caller has no tighter budget


class Reader(ABC):
    """Stored rows in a fixed order, cut into partitions.

    A reader is immutable, picklable and safe to use from several threads at once. `columns` always
    means top-level names of `schema`; it may be empty, and row counts must still be right.
    """

    schema: pa.Schema
    #: int64; partition p holds the rows starts[p]:starts[p + 1]. Set it with `_set_partitions`.
    starts: np.ndarray
    #: `take` costs about as much as the rows that it returns.
    random_access = False
    #: The rows lie in this process's memory.
    in_memory = False
    #: Reads wait on a network, so that more of them should be in flight than there are cores.
    remote = False
    #: Another process that opens the same data gets the same rows in the same order.
    repeatable = True
    #: The data was a tuple of arrays or one bare array; see `default_columns`.
    form: object = None

    def _set_partitions(self, sizes: Sequence[int] | np.ndarray) -> None:
        self.starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]).astype(np.int64)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @abstractmethod
    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """The partition's rows start:stop, typed as in `schema`, at most `batch_rows` at a time.

        Memory stays near one batch however large the partition. A failure is a `DataError` that
        names the file, as is data that changed since it was opened.
        """

    @abstractmethod
    def name(self, partition: int) -> str:
        """Where the partition lies, for messages: a path or URL, without credentials."""

    @abstractmethod
    def row_bytes(self, columns: Sequence[str]) -> float:
        """A cheap estimate of the decoded bytes in one row of these columns."""

    def identity(self) -> str | None:
        """A text that changes whenever the stored rows may have; None keeps them out of the cache."""
        return None

    def may_match(self, expression: pc.Expression) -> np.ndarray:
        """For each partition, False if its path or statistics rule out every row."""
        return np.ones(len(self.starts) - 1, bool)

    def partition_of(self, row: int) -> int:
        return int(np.searchsorted(self.starts, row, "right")) - 1

    def batch_rows(self, columns: Sequence[str], nbytes: int = READ_BYTES) -> int:
        """How many rows decode to about `nbytes`."""
        return int(min(max(nbytes // max(self.row_bytes(columns), 1), 1), 1 << 20))

    def scan(
        self,
        columns: Sequence[str],
        start: int = 0,
        stop: int | None = None,
        batch_rows: int | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """The rows start:stop in order, across partitions."""
        stop = len(self) if stop is None else stop
        batch_rows = batch_rows or self.batch_rows(columns)
        while start < stop:
            partition = self.partition_of(start)
            first, end = int(self.starts[partition]), min(int(self.starts[partition + 1]), stop)
            yield from self.read(partition, columns, start - first, end - first, batch_rows)
            start = end

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """These rows (int64, in range, repeats allowed) in the order given."""
        raise NotImplementedError
