"""Tables, queries and streams of libraries that speak Arrow."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.memory import (
    ArrowColumn,
    CastColumn,
    Column,
    MemoryReader,
    UnreadableColumn,
    open_arrow_array,
    open_column,
    open_table,
    shaped,
)
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import size_of, without_views


class _ChosenRows(Column):
    def __init__(self, column: Column, rows: np.ndarray) -> None:
        self._column, self._rows, self.type = column, rows, column.type

    def get(self, rows: slice | np.ndarray) -> pa.Array | pa.ChunkedArray:
        return self._column.get(self._rows[rows].astype(np.int64))

    def row_bytes(self) -> float:
        return self._column.row_bytes()


def open_stream(stream: Any) -> Reader:
    """Run a query or stream once, and keep its rows."""
    label = f"the {type(stream).__name__}"
    try:
        if isinstance(stream, pa.RecordBatchReader):
            reader = open_table(stream.read_all(), label)
        elif pa.types.is_struct((values := pa.chunked_array(stream)).type):
            batches = map(pa.RecordBatch.from_struct_array, values.chunks)
            reader = open_table(pa.Table.from_batches(batches, pa.schema(values.type)), label)
        else:
            reader = open_arrow_array(values)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"cannot read {label}: {error}") from error
    if not len(reader):
        raise DataError(
            f"{label} gave no rows. A stream can be read only once: if it was read before, call "
            "rowdeal.open on it once and use that source everywhere."
        )
    reader.repeatable = False
    return reader


def open_scanner(scanner: Any) -> Reader:
    return open_stream(scanner.to_reader())


def open_duckdb_result(connection: Any) -> Reader:
    """What `connection.execute(query)` returns."""
    return open_stream(connection.to_arrow_reader())


def open_polars_frame(frame: Any) -> Reader:
    columns = [_polars_column(series) for series in frame.get_columns()]
    schema = pa.schema(zip(frame.columns, [column.type for column in columns], strict=True))
    return MemoryReader(schema, columns, len(frame), "the Polars frame")


def open_polars_series(series: Any) -> Reader:
    column = _polars_column(series)
    field = pa.field(series.name or "data", column.type)
    return open_column(field, column, len(series), "the Polars series")


def open_polars_query(query: Any) -> Reader:
    reader = open_polars_frame(query.collect())
    reader.repeatable = False
    return reader


def _polars_column(series: Any) -> Column:
    # Polars is never called after this: its thread pool hangs in a forked child.
    if series.dtype.is_object():
        return UnreadableColumn("it holds Python objects")
    try:
        values = pa.chunked_array(series)  # no copy, unlike `to_arrow`
    except pa.ArrowException:
        return UnreadableColumn(f"Arrow has no type for {series.dtype}")
    plain = without_views(values.type)
    if plain == values.type or pa.types.is_dictionary(plain):
        return ArrowColumn(values.cast(plain))
    return CastColumn(ArrowColumn(values), plain)


class HuggingFaceReader(MemoryReader):
    def __init__(self, dataset: Any) -> None:
        if dataset.format["type"] == "custom":
            raise DataError(
                "the Hugging Face data set has a transform, which rowdeal would skip: pass "
                "dataset.with_format(None), and give the loader a `transform`"
            )
        # A copy, since `set_format` changes a data set in place.
        self._dataset = dataset.with_format(None, dataset.format["columns"])
        names = dataset.column_names
        if not dataset.format["output_all_columns"]:
            names = [name for name in names if name in dataset.format["columns"]]
        self._dataset.set_format(None, names)
        columns = [_hugging_face_column(dataset.data.table[name]) for name in names]
        self._rows = np.zeros(0, np.int64)
        if dataset._indices is not None:  # what select, filter and shuffle leave
            self._rows = np.ascontiguousarray(dataset._indices.column(0).to_numpy())
            columns = [_ChosenRows(column, self._rows) for column in columns]
        schema = pa.schema(zip(names, [column.type for column in columns], strict=True))
        super().__init__(schema, columns, len(dataset), "the Hugging Face data set")
        self.in_memory = not dataset.cache_files

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFaceReader, (self._dataset,)  # which names its files instead of copying them

    def identity(self) -> str | None:
        try:
            files = [os.stat(file["filename"]) for file in self._dataset.cache_files]
        except OSError:
            return None
        stamps = [(f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns) for f in files]
        digest = hashlib.sha256(self._rows.data)
        digest.update(repr([self._dataset._fingerprint, len(self), stamps]).encode())
        return f"datasets {digest.hexdigest()}" if files else None


def _hugging_face_column(values: pa.ChunkedArray) -> Column:
    kind = values.type
    if not getattr(kind, "extension_name", "").startswith("datasets."):
        return ArrowColumn(values)
    # Array2D and its kin: nested lists whose shape is known.
    lists = ArrowColumn(pa.chunked_array([c.storage for c in values.chunks], kind.storage_type))
    return shaped(lists, kind.shape)


def open_arrow_dataset(dataset: Any) -> Reader:
    import pyarrow.dataset as ds

    if isinstance(dataset, ds.InMemoryDataset):
        return open_table(dataset.to_table())
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:  # it has a filter or a projection, which makes it a query
        return open_scanner(dataset.scanner())
    if not all(isinstance(fragment, ds.FileFragment) for fragment in fragments):
        return open_scanner(dataset.scanner())
    return FragmentReader(dataset.schema, fragments)


class FragmentReader(Reader):
    """The files of a `pyarrow.dataset`, read with its schema, partitioning and file system."""

    def __init__(self, schema: pa.Schema, files: Sequence[Any]) -> None:
        self.schema = schema
        self.remote = any(file.filesystem.type_name != "local" for file in files if file.filesystem)
        self._fragments, sizes = [], []
        self._row_bytes: dict[str, float] = {}
        for file in files:
            try:
                parquet = hasattr(file, "split_by_row_group")
                for fragment in file.split_by_row_group() if parquet else [file]:
                    self._fragments.append(fragment)
                    # `count_rows` of one row group may count its whole file.
                    sizes.append(fragment.row_groups[0].num_rows if parquet else file.count_rows())
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"cannot read {file.path}: {error}") from None
        self._set_partitions(sizes)

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        at = 0
        try:
            for batch in self._fragments[partition].to_batches(
                schema=self.schema,
                columns=list(columns),
                batch_size=batch_rows,
                batch_readahead=1,
                use_threads=False,
            ):
                first, last = max(start - at, 0), min(stop - at, batch.num_rows)
                if last > first:
                    yield batch.slice(first, last - first)
                at += batch.num_rows
                if at >= stop:
                    return
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"cannot read {self.name(partition)}: {error}") from None
        if at < stop:
            raise DataError(f"{self.name(partition)} changed since it was opened: open it again")

    def name(self, partition: int) -> str:
        return self._fragments[partition].path if self._fragments else "the pyarrow data set"

    def row_bytes(self, columns: Sequence[str]) -> float:
        if len(self) and (new := [name for name in columns if name not in self._row_bytes]):
            batch = next(self.scan(new, batch_rows=32))
            self._row_bytes.update({name: size_of(batch[name]) / len(batch) for name in new})
        return sum(self._row_bytes.get(name, 0) for name in columns)
