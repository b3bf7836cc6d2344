"""Parquet files. A partition is a row group."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowdeal.sources.files.int96 import exact_timestamps, needs_nanoseconds
from rowdeal.sources.files.prune import Bounds
from rowdeal.sources.files.store import Handle, Range
from rowdeal.sources.files.tables import Batches, TableFiles, cut
from rowdeal.sources.reader import merged_nulls

_FOOTER_BYTES = 4 << 20  # of stored footers to keep; parsed, they are several times larger
_TAIL_BYTES = 256 << 10  # holds most footers, so that one request fetches them
_PAGE_BYTES = 1100 << 10  # a little over the usual limit of a page
_PREFETCH_BYTES = 32 << 20
_PYARROW = int(pa.__version__.split(".")[0])
# Pages are read one by one, so memory does not grow with a row group. pyarrow 18 fails at that.
_BUFFER_BYTES = 32 << 10 if _PYARROW > 18 else 0
# pyarrow.parquet's own default, from the release that has the option.
_EXTENSIONS = {"arrow_extensions_enabled": True} if _PYARROW > 20 else {}
_LEAF_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


class _Footers:
    """The most recently used footers. They are not pickled."""

    def __init__(self) -> None:
        self._kept: OrderedDict[int, pq.FileMetaData] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Footers, ()

    def get(self, index: int) -> pq.FileMetaData | None:
        return self._kept.get(index)

    def put(self, index: int, footer: pq.FileMetaData) -> None:
        # Never waits: after a fork, the lock's holder may not exist.
        if self._lock.acquire(blocking=False):
            try:
                self._bytes += 0 if index in self._kept else footer.serialized_size
                self._kept[index] = footer
                self._kept.move_to_end(index)
                while self._bytes > _FOOTER_BYTES and len(self._kept) > 2:
                    self._bytes -= self._kept.popitem(last=False)[1].serialized_size
            finally:
                self._lock.release()


class ParquetFiles(TableFiles):
    remedy = "If it is truncated or damaged, replace it; if it is not Parquet, move it away."

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._footers = _Footers()
        self._leaves: dict[int, dict[str, list[int]]] = {}
        self._int96: dict[int, set[str]] = {}  # by file, the columns with such timestamps
        self._int96_unit = "us"
        super().__init__(*args, **kwargs)
        if self._int96 and self._has_nanoseconds(min(self._int96)):
            self._int96_unit, self._leaves = "ns", {}
            super().__init__(*args, **kwargs)

    def _has_nanoseconds(self, index: int) -> bool:
        """Whether the file's first INT96 values need them; microseconds reach many more years."""
        with self._open(index) as handle:
            coarse, fine = self._reader(index, handle), self._reader(index, handle, "ns")
            leaves_of = self._leaves_of(index, coarse)
            leaves = [leaf for name in self._int96[index] for leaf in leaves_of[name]]
            groups = list(range(coarse.num_row_groups))
            heads = [
                r.iter_batches(4096, groups, leaves, use_threads=False) for r in (coarse, fine)
            ]
            return needs_nanoseconds(*(next(head) for head in heads))

    def _reader(self, index: int, handle: Handle, unit: str = "") -> Any:
        # ParquetFile would index every column at each call, and takes "a.b" for a struct's field.
        footer = self._footers.get(index)
        if footer is None:
            size = self.files[index].size
            handle.prefetch([(max(size - _TAIL_BYTES, 0), min(size, _TAIL_BYTES))])
        reader = pq.ParquetReader()
        reader.open(
            handle.stream,
            metadata=footer,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=unit or self._int96_unit,
            page_checksum_verification=True,
            **_EXTENSIONS,
        )
        if footer is None and self._schema_of:
            handle.check()  # a footer read again must be the one that was counted
        self._footers.put(index, reader.metadata)
        return reader

    def _inspect(self, index: int, handle: Handle) -> tuple[pa.Schema, Sequence[int]]:
        reader = self._reader(index, handle)
        footer, schema = reader.metadata, reader.schema_arrow
        # The footer's own total is wrong in some writers' files.
        rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        if any(rows) and " int96 " in str(footer.schema):
            paths, stored = reader.column_paths, footer.schema
            legacy = [i for i in range(len(paths)) if stored.column(i).physical_type == "INT96"]
            if legacy:
                self._int96[index] = {paths[leaf][0] for leaf in legacy}
        return schema, rows

    def _leaves_of(self, index: int, reader: Any) -> dict[str, list[int]]:
        """The numbers of each column's leaves, which files with one schema share."""
        number = self._schema_of[index]
        if number not in self._leaves:
            leaves: dict[str, list[int]] = {}
            for leaf, path in enumerate(reader.column_paths):
                leaves.setdefault(path[0], []).append(leaf)
            self._leaves[number] = leaves
        return self._leaves[number]

    def _batches(
        self, index: int, handle: Handle, group: int, columns: list[str], rows: range
    ) -> Batches:
        reader = self._reader(index, handle)
        leaves_of, int96 = self._leaves_of(index, reader), self._int96.get(index, ())
        leaves = [leaf for name in columns for leaf in leaves_of[name]]
        if self.remote:
            handle.prefetch(*_first_bytes(reader.metadata.row_group(group), leaves, rows.stop))
        # Callers spread partitions over their threads, which is faster if there are enough.
        threads = not self.remote and rows.stop > 4096 and len(self._places) < (os.cpu_count() or 1)
        size = min(rows.step, rows.stop)
        batches = reader.iter_batches(size, [group], leaves, use_threads=threads)
        if legacy := [leaf for name in columns if name in int96 for leaf in leaves_of[name]]:
            other = self._reader(index, handle, "us" if self._int96_unit == "ns" else "ns")
            twins = other.iter_batches(size, [group], legacy, use_threads=False)
            batches = exact_timestamps(batches, twins, self._file_name(index))
        yield from cut(batches, rows.start, rows.stop, rows.step)

    def _stored_bytes(self, partition: int, columns: list[str]) -> dict[str, float]:
        index, number = self._places[partition].tolist()
        with self._open(index) as handle:
            reader = self._reader(index, handle)
            group, leaves_of = reader.metadata.row_group(number), self._leaves_of(index, reader)
            return {
                name: sum(_chunk_bytes(group.column(i)) for i in leaves_of[name]) / group.num_rows
                for name in self._stored(index, columns)
            }

    def known_nulls(self, columns: Sequence[str]) -> dict[str, bool]:
        def of_file(index: int) -> dict[str, bool]:
            stored = self._stored(index, columns)
            parts, absent = [], {}
            for name in set(columns).difference(stored):
                absent[name] = not (
                    name in self._constants and self._constants[name][index].is_valid
                )
            with self._open(index) as handle:
                reader = self._reader(index, handle)
                leaves_of, footer = self._leaves_of(index, reader), reader.metadata
                for group in map(footer.row_group, range(footer.num_row_groups)):
                    nulls = {name: _null_count(group.column(leaves_of[name][0])) for name in stored}
                    if group.num_rows:
                        parts.append({name: n > 0 for name, n in nulls.items() if n is not None})
            return merged_nulls(parts) | absent

        return merged_nulls(self.store.map(of_file, np.unique(self._places[:, 0]).tolist()))

    def _only_nulls(self, index: int, columns: list[str]) -> frozenset[str]:
        with self._open(index) as handle:
            reader = self._reader(index, handle)
            footer, paths = reader.metadata, reader.column_paths
            groups = [g for g in map(footer.row_group, range(footer.num_row_groups)) if g.num_rows]
            return frozenset(
                path[0]
                for leaf, path in enumerate(paths)
                # Below the top, an empty list or a struct of nulls counts as a null too.
                if len(path) == 1
                and path[0] in columns
                and not footer.schema.column(leaf).max_repetition_level
                and groups
                and all(_null_count(group.column(leaf)) == group.num_rows for group in groups)
            )

    def _bounds(self, index: int, groups: list[int], columns: list[str]) -> list[dict[str, Bounds]]:
        found: list[dict[str, Bounds]] = [{} for _ in groups]
        schema = self._schemas[self._schema_of[index]]
        kinds = {name: schema.field(name).type for name in columns}
        kinds = {n: t for n, t in kinds.items() if _ordered(t) and t == self.schema.field(n).type}
        if kinds:
            with self._open(index) as handle:
                reader = self._reader(index, handle)
                leaves_of = self._leaves_of(index, reader)
                for number, bounds in zip(groups, found, strict=True):
                    group = reader.metadata.row_group(number)
                    for name, kind in kinds.items():
                        if each := _chunk_bounds(group.column(leaves_of[name][0]), kind):
                            bounds[name] = each
        return found


def _first_bytes(group: Any, leaves: list[int], rows: int) -> tuple[list[Range], list[int]]:
    """Where the first rows of these leaves probably lie, and where each leaf ends."""
    ranges, ends = [], []
    for leaf in leaves:
        chunk = group.column(leaf)
        data, size = chunk.data_page_offset, chunk.total_compressed_size
        first = min(chunk.dictionary_page_offset or data, data or chunk.dictionary_page_offset or 0)
        wanted = max(data - first, 0) + size * rows // group.num_rows + _PAGE_BYTES
        ranges.append((first, min(size, wanted)))
        ends.append(first + size)
    share = min(_PREFETCH_BYTES / max(sum(size for _, size in ranges), 1), 1)
    return [(first, int(size * share)) for first, size in ranges], ends


def _chunk_bytes(chunk: Any) -> int:
    values = chunk.num_values * _LEAF_BYTES.get(chunk.physical_type, 8)
    return max(values, chunk.total_uncompressed_size)


def _null_count(chunk: Any) -> int | None:
    stats = chunk.statistics
    return stats.null_count if stats is not None and stats.has_null_count else None


def _ordered(kind: pa.DataType) -> bool:
    """Whether writers agree on how to bound this type."""
    return (
        pa.types.is_integer(kind)
        or pa.types.is_timestamp(kind)
        or kind in (pa.bool_(), pa.date32(), pa.string(), pa.large_string())
    )


def _chunk_bounds(chunk: Any, kind: pa.DataType) -> Bounds | None:
    stats = chunk.statistics
    if stats is None or chunk.physical_type == "INT96":
        return None
    if not stats.has_min_max:
        return Bounds(None, None, True) if _null_count(chunk) == chunk.num_values else None
    try:
        if pa.types.is_timestamp(kind):
            # Stored in a unit of its own, which may not be the column's.
            logical = str(stats.logical_type)
            unit = "ms" if "milli" in logical else "us" if "micro" in logical else "ns"
            ends = pa.array([stats.min_raw, stats.max_raw], pa.timestamp(unit, kind.tz)).cast(kind)
            backwards = stats.min_raw > stats.max_raw
        else:
            ends, backwards = pa.array([stats.min, stats.max], kind), stats.min > stats.max
    except (ValueError, OverflowError, pa.ArrowException):  # such as text cut inside a character
        return None
    # Some writers count no nulls where there are some, so their count is not trusted.
    return None if backwards else Bounds(ends[0], ends[1], True)
