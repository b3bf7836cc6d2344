"""Rows copied once out of the caller's memory, to where every worker of a machine can map them."""

import copy
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.host import memory_limit, usable_cores
from rowdeal.sources.memory import ArrowColumn, MemoryReader, UnreadableColumn
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import size_of, without_views

# Rows are taken fastest from a column of one piece, but one that needs converting is held twice.
_PIECE_BYTES = 128 << 20
_PADDING = 1 << 10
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


def reduce_reader(reader: Reader, store: Store) -> Any:
    """How to pickle a reader for workers; NotImplemented if they can read its files themselves."""
    if not _parts(reader):
        if _is_copied(reader):
            return SharedReader, (store, copy_rows(reader, store))
        return NotImplemented
    # A filter or mixture keeps its shape, so that rows that several have in common are copied once.
    whole = copy.copy(reader)
    whole.repeatable = True
    if _is_copied(reader):
        vars(whole).update(shared=True, in_memory=True, random_access=True, fork_safe=True)
    return whole.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _parts(reader: Reader) -> list[Reader]:
    """The readers that this one is made of."""
    fields = [f if isinstance(f, list | tuple) else [f] for f in vars(reader).values()]
    return [part for field in fields for part in field if isinstance(part, Reader)]


def _is_copied(reader: Reader) -> bool:
    parts = _parts(reader)
    return all(map(_is_copied, parts)) if parts else reader.in_memory or not reader.repeatable


def copy_rows(reader: Reader, store: Store) -> Layout:
    """Put every row of `reader` in the store."""
    names = reader.schema.names
    if (size := len(reader) * reader.row_bytes(names)) > memory_limit():
        raise DataError(
            f"its {size / 2**30:,.1f} GiB exceed this machine's memory. Pass the path of a file "
            "that holds the data, such as a .npy or Parquet file, instead"
        )

    def copy_column(memory: MemoryReader, name: str) -> list[Any] | str:
        try:
            batches = memory.batches([name], 0, len(reader), _piece_rows(reader, name))
            return _copy(batches, 1, store)[0]
        except DataError as error:  # as in the caller, this matters only if the column is used
            return str(error.__cause__ or error)

    columns: Sequence[list[Any] | str]
    if isinstance(reader, MemoryReader):
        with ThreadPoolExecutor(min(usable_cores(), _COPYING_THREADS)) as threads:
            columns = list(threads.map(partial(copy_column, reader), names))
    else:  # in one pass, since a second might give other rows
        columns = _copy(reader.scan(names), len(names), store)
    label = reader.name(0) if len(reader) else "the input"
    return Layout(reader.schema, reader.starts, reader.form, label, columns)


def _piece_rows(reader: Reader, name: str) -> int:
    return math.ceil(_PIECE_BYTES / max(reader.row_bytes([name]), 1))


def _copy(rows: Iterable[pa.RecordBatch], width: int, store: Store) -> list[list[Any]]:
    entries: list[list[Any]] = [[] for _ in range(width)]
    for batches in _runs(rows):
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
    """The rows in arrays that are no slices, since a slice's pickle holds all of its parent."""
    kind = arrays[0].type
    if (plain := without_views(kind)) != kind:  # even joined, views keep their parents' buffers
        return [array.cast(kind) for array in _joined([array.cast(plain) for array in arrays])]
    if len(arrays) == 1 and arrays[0].get_total_buffer_size() < size_of(arrays[0]) + _PADDING:
        return arrays
    try:
        return [pa.concat_arrays(arrays)]
    except pa.ArrowException:  # dictionaries that cannot be merged
        return [pa.concat_arrays([array]) for array in arrays]


class SharedReader(MemoryReader):
    """A worker's side: the rows of a layout, where they lie in the store."""

    #: Other processes map the same rows, so a loader should not pack a copy of its own.
    shared = True

    def __init__(self, store: Store, layout: Layout) -> None:
        columns = [
            UnreadableColumn(entries)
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
