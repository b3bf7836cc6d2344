"""Rows copied once out of the caller's memory, to where every worker of a machine can map them."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.host import memory_limit, usable_cores
from rowdeal.sources.memory import ArrowColumn, Column, MemoryReader
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import size_of

# Rows are taken fastest from a column of one piece, but a piece is held twice while it is copied.
_PIECE_BYTES = 128 << 20
_COPYING_THREADS = 4


class Store(Protocol):
    """Holds arrays for other processes."""

    @property
    def inheritable(self) -> bool: ...

    def put(self, value: Any) -> Any: ...

    def get(self, entries: Sequence[Any]) -> list[Any]: ...


@dataclass(frozen=True)
class Layout:
    """A reader, with entries of a store in place of its rows."""

    schema: pa.Schema
    starts: np.ndarray
    form: Any
    label: str
    #: For each column, its pieces' entries, or why it cannot be read.
    columns: Sequence[list[Any] | str]


def copy_rows(reader: Reader, store: Store) -> Layout:
    """Put every row of `reader` in the store."""
    names = reader.schema.names
    if (size := len(reader) * reader.row_bytes(names)) > memory_limit():
        raise DataError(
            f"its {size / 2**30:,.1f} GiB exceed this machine's memory. Pass the path of a file "
            "that holds the data, such as a .npy or Parquet file, instead"
        )

    def copy_column(name: str) -> list[Any] | str:
        try:
            return _copy(reader, [name], store)[0]
        except DataError as error:  # as in the caller, this matters only if the column is used
            return str(error.__cause__ or error)

    columns: Sequence[list[Any] | str]
    if isinstance(reader, MemoryReader):
        with ThreadPoolExecutor(min(usable_cores(), _COPYING_THREADS)) as threads:
            columns = list(threads.map(copy_column, names))
    else:
        columns = _copy(reader, names, store)  # in one pass: a second might give other rows
    label = reader.name(0) if len(reader) else "the input"
    return Layout(reader.schema, reader.starts, reader.form, label, columns)


def _copy(reader: Reader, names: list[str], store: Store) -> list[list[Any]]:
    entries: list[list[Any]] = [[] for _ in names]
    for batches in _runs(reader.scan(names)):
        for index, column in enumerate(entries):
            column += map(store.put, _joined([batch.column(index) for batch in batches]))
    return entries


def _runs(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    run, size = [], 0
    for batch in batches:
        run.append(batch)
        size += size_of(batch)
        if size >= _PIECE_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run


def _joined(arrays: list[pa.Array]) -> list[pa.Array]:
    """Fresh arrays, since the pickle of a slice holds all that it was cut from."""
    try:
        return [pa.concat_arrays(arrays)]
    except pa.ArrowException:  # dictionaries that cannot be merged
        return [pa.concat_arrays([array]) for array in arrays]


class _Unreadable(Column):
    def __init__(self, kind: pa.DataType, problem: str) -> None:
        self.type = kind
        self._problem = problem

    def get(self, rows: slice | np.ndarray) -> pa.Array:
        raise TypeError(self._problem)

    def row_bytes(self) -> float:
        return 8


class SharedReader(MemoryReader):
    """A worker's side: the rows of a layout, where they lie in the store."""

    #: Other processes map the same rows, so a loader should not pack a copy of its own.
    shared = True

    def __init__(self, store: Store, layout: Layout) -> None:
        columns = [
            _Unreadable(field.type, entries)
            if isinstance(entries, str)
            else ArrowColumn(pa.chunked_array(store.get(entries), field.type))
            for field, entries in zip(layout.schema, layout.columns, strict=True)
        ]
        super().__init__(layout.schema, columns, int(layout.starts[-1]), layout.label)
        self.starts, self.form = layout.starts, layout.form
        self._store, self._layout = store, layout

    def __reduce__(self) -> tuple[Any, ...]:
        if self._store.inheritable:
            return SharedReader, (self._store, self._layout)
        state = {
            key: value for key, value in vars(self).items() if key not in ("_store", "_layout")
        }
        return object.__new__, (MemoryReader,), state
