"""`format="files"`: each file is a row."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rowdeal.sources.files.store import File, Store
from rowdeal.sources.files.tables import identity_of
from rowdeal.sources.reader import READ_BYTES, Reader
from rowdeal.sources.take import no_columns

_PARTITION_FILES = 1024


class WholeFiles(Reader):
    random_access = True
    schema = pa.schema({"path": pa.string(), "folder": pa.string(), "bytes": pa.large_binary()})

    def __init__(self, store: Store, files: Sequence[File]) -> None:
        self.store, self.files, self.remote = store, store.pin(files, many=True), store.remote
        sizes = np.array([file.size for file in self.files], np.int64)
        self._mean = float(sizes.mean())
        # A small file counts as a share of a partition, which bounds both its bytes and its files.
        weights = np.maximum(sizes, READ_BYTES // _PARTITION_FILES)
        self._set_partitions(
            np.unique((weights.cumsum() - weights) // READ_BYTES, return_counts=True)[1]
        )

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        rows = np.arange(self.starts[partition], self.starts[partition + 1])[start:stop]
        for first in range(0, len(rows), batch_rows):
            yield self._batch(rows[first : first + batch_rows], columns)

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return pa.Table.from_batches([self._batch(rows, columns)])

    def _batch(self, rows: np.ndarray, columns: Sequence[str]) -> pa.RecordBatch:
        files = [self.files[row] for row in rows.tolist()]
        batch = no_columns(len(files))
        for name in columns:
            values: list[str] | list[memoryview]
            if name == "bytes":
                values = self.store.map(self._contents, files)
            else:
                paths = [self._text(file) for file in files]
                values = paths if name == "path" else [path.split("/")[-2] for path in paths]
            field = self.schema.field(name)
            batch = batch.append_column(field, pa.array(values, field.type))
        return batch

    def _text(self, file: File) -> str:
        """The path as Arrow can hold it, even if it is not UTF-8."""
        raw = self.store.name(file.path).encode(errors="surrogateescape")
        return raw.decode(errors="backslashreplace")

    def _contents(self, file: File) -> memoryview:
        with self.store.reading(file.path), self.store.open(file) as handle:
            (data,) = handle.ranges([(0, file.size)])
            handle.check()
        return memoryview(data)

    def name(self, partition: int) -> str:
        first, end = self.starts[partition : partition + 2].tolist()
        names = dict.fromkeys(self._text(self.files[row]) for row in (first, end - 1))
        return " to ".join(names)

    def place(self, row: int) -> str:
        return f"{self._text(self.files[row])}, row {row}"

    def row_bytes(self, columns: Sequence[str]) -> float:
        sizes = {"path": len(self.files[0].path) + 4, "folder": 16, "bytes": self._mean + 8}
        return sum(sizes[name] for name in columns)

    def identity(self) -> str | None:
        return identity_of(self.store, self.files, "files")
