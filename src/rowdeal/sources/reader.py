"""What every kind of source implements: stored rows, in partitions, as Arrow data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rowdeal.sources.limits import check_rows
from rowdeal.sources.take import Allocate, group_rows, no_columns, take_rows

if TYPE_CHECKING:
    import pyarrow.compute as pc

READ_BYTES = 16 << 20  # decoded bytes to read at a time, where the caller has no tighter budget


def partitions_of(rows: int, size: int) -> np.ndarray:
    """The sizes of partitions of `size` rows, and of the rest."""
    check_rows(rows)
    return np.diff(np.append(np.arange(0, rows, size), rows))


def merged_nulls(parts: Sequence[dict[str, bool]]) -> dict[str, bool]:
    """`known_nulls` of all rows, from that of each part of them."""
    everywhere = {name: False for part in parts[:1] for name in set(part).intersection(*parts)}
    return everywhere | {name: True for part in parts for name, has in part.items() if has}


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
    #: A forked child of this process can read. If not, its reads raise a `DataError`.
    fork_safe = True
    #: Every batch has the same dictionaries, so one row shows them all.
    fixed_dictionaries = False
    #: The shape of a batch under `columns=None`:
    #: - None: a dict of all columns by name.
    #: - "array": the only column, bare. It is named "data", or after its series.
    #: - a tuple or dict, as the data was: each entry is a column's name (an array or series) or a
    #:   list of names (a dataframe or table, which gives a dict by those names).
    #: In a tuple, arrays are named "0", "1", ... by place, and series keep their names. In a dict
    #: both are named by key. A dataframe's columns keep their names, except those that occur twice,
    #: which become "key.name" or "place.name". Its entry is then a dict: own name -> column.
    form: Any = None

    def _set_partitions(self, sizes: Sequence[int] | np.ndarray) -> None:
        check_rows(float(np.sum(sizes, dtype=np.float64)))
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
        """Where the partition lies, for messages: a path or URL, without credentials.

        Partition 0 has a name even if there are no rows.
        """

    @abstractmethod
    def row_bytes(self, columns: Sequence[str]) -> float:
        """A cheap estimate of the decoded bytes in one row of these columns."""

    def identity(self) -> str | None:
        """A text that changes whenever the rows may have; None keeps them out of the cache."""
        return None

    def may_match(self, expression: "pc.Expression") -> np.ndarray:
        """For each partition, False if its path or statistics rule out every row."""
        return np.ones(len(self.starts) - 1, bool)

    def known_nulls(self, columns: Sequence[str]) -> dict[str, bool]:
        """Whether they hold a null, for those flat columns where that needs no reading of rows."""
        return {}

    def take_into(self, rows: np.ndarray, columns: Sequence[str], allocate: Allocate) -> pa.Table:
        """`take`, which may put values in memory from `allocate`: fresh pages are slow to fill."""
        return self.take(rows, columns)

    def schema_of(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in columns], self.schema.metadata)

    def partition_of(self, row: int) -> int:
        return int(np.searchsorted(self.starts, row, "right")) - 1

    def place(self, row: int) -> str:
        """Where a row lies, for messages."""
        return f"{self.name(self.partition_of(row))}, row {row}"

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
        if not columns:
            return pa.Table.from_batches([no_columns(len(rows))])
        wanted, back = np.unique(rows, return_inverse=True)
        batch_rows = self.batch_rows(columns)
        pieces: list[pa.RecordBatch] = []
        for partition, within in group_rows(self.starts, wanted):
            pieces += self.pick(partition, columns, within, batch_rows)
        table = pa.Table.from_batches(pieces, self.schema_of(columns))
        return table if np.array_equal(wanted, rows) else take_rows(table, back)

    def pick(
        self, partition: int, columns: Sequence[str], rows: np.ndarray, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Some of a partition's rows (at least one, ascending, no repeats), read in one pass."""
        at = int(rows[0])
        for batch in self.read(partition, columns, at, int(rows[-1]) + 1, batch_rows):
            first, last = np.searchsorted(rows, [at, at + batch.num_rows])
            if last - first == batch.num_rows:
                yield batch
            elif last > first:
                yield take_rows(batch, rows[first:last] - at)
            at += batch.num_rows
