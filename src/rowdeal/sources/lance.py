"""Lance data sets, pinned to the version that was opened."""

import copy
import ctypes
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError, need
from rowdeal.sources.files.storage import lance_options, public, redact, scheme_of
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import (
    Allocate,
    batches_of,
    first_byte,
    fixed_size,
    from_bytes,
    no_columns,
    one_array,
    size_of,
    table_of,
)

_PARTITION_ROWS = 1 << 18
_PARTITION_BYTES = 64 << 20
_TAKE_BYTES = 256 << 20  # Lance builds one batch for a take, whose offsets have 32 bits
_HUGE_ROW = 128 << 10
_REUSED_BYTES = 2 << 20
_ROW_OPTIONS = ("filter", "limit", "offset", "nearest", "full_text_query", "fragments", "columns")


def open_lance(
    uri: str, version: int | str | None, storage_options: Mapping[str, Any] | None
) -> Reader:
    lance = need("lance", "lance")
    if isinstance(version, bool) or not isinstance(version, int | np.integer | str | None):
        raise TypeError(f"version must be a whole number or a tag, not {version!r}")
    options = lance_options(storage_options, uri)
    uri = public(uri) if scheme_of(uri) else os.path.abspath(uri)
    try:
        wanted = int(version) if isinstance(version, np.integer) else version
        dataset = lance.dataset(uri, version=wanted, storage_options=options)
    except (OSError, ValueError, OverflowError) as error:
        what = uri if version is None else f"version {version!r} of {uri}"
        raise DataError(redact(f"cannot open {what} with Lance: {error}", options)) from None
    return LanceReader(dataset)


def open_dataset(dataset: Any) -> Reader:
    for option in _ROW_OPTIONS:
        if (dataset._default_scan_options or {}).get(option) is not None:
            raise DataError(
                f"the Lance data set has a default scan {option}, which reads by row number would "
                "ignore: open it without, then use Source.filter or the loader's `columns`"
            )
    dataset = copy.copy(dataset)  # writing through the caller's handle moves it to a new version
    dataset._default_scan_options = None
    return LanceReader(dataset)


def open_lancedb(table: Any) -> Reader:
    need("lance", "lance")
    try:
        return open_dataset(table.to_lance())
    except NotImplementedError:
        raise DataError(
            "this LanceDB table is behind a server: pass table.to_arrow(), or the data set's URL"
        ) from None


class LanceReader(Reader):
    random_access = True

    def __init__(self, dataset: Any) -> None:
        self._handles = {os.getpid(): dataset}
        # Lance's own recipe for a pickle holds the manifest, which pins the rows.
        self._reopen, (uri, self._options, *rest) = dataset.__reduce__()
        uri = str(uri) if scheme_of(str(uri)) else os.path.abspath(uri)
        self._arguments = (uri, self._options, *rest)
        self._name = f"{public(uri)} (version {dataset.version})"
        self.remote = scheme_of(uri) not in ("", "file", "memory")
        self._row_bytes: dict[str, float] = {}
        with self._errors():
            self._blobs = {field.name for field in dataset.schema if _is_blob(field)}
            self._nested_blobs = {field.name for field in dataset.schema if _holds_blob(field.type)}
            scanned = dataset.scanner(blob_handling="all_binary").projected_schema
            fields = [f.remove_metadata() if f.name in self._blobs else f for f in scanned]
            self.schema = pa.schema(fields, dataset.schema.metadata)
            self._cut(dataset.get_fragments())

    def _cut(self, fragments: Sequence[Any]) -> None:
        """Cut each fragment into equal partitions. Saved `Window` states point into them."""
        self._parts: list[tuple[int, int]] = []  # the fragment's id, and the first row within it
        sizes = []
        # Data and deletion files have random names, so these tell a rewritten data set apart.
        digest = hashlib.sha256(f"{self._name} {self.schema.names}".encode())
        for fragment in fragments:
            metadata, rows = fragment.metadata, fragment.count_rows()
            digest.update(json.dumps(metadata.to_json(), sort_keys=True, default=str).encode())
            nbytes = sum(file.file_size_bytes or 0 for file in metadata.files)
            count = min(max(-(-rows // _PARTITION_ROWS), -(-nbytes // _PARTITION_BYTES)), rows)
            for index in range(count):
                self._parts.append((fragment.fragment_id, rows * index // count))
                sizes.append(rows * (index + 1) // count - rows * index // count)
        self._set_partitions(sizes)
        self._identity = f"lance {digest.hexdigest()}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handles": {}}

    @property
    def _dataset(self) -> Any:
        # A forked child must neither use nor drop its parent's handle, whose threads are gone.
        if os.getpid() not in self._handles:
            self._handles[os.getpid()] = self._reopen(*self._arguments)
        return self._handles[os.getpid()]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except (OSError, ValueError, RuntimeError, pa.ArrowException) as error:
            message = (
                f"cannot read {self._name}: {error}. If this version was cleaned up or "
                "overwritten, open the data set again; a tag protects a version from clean-up."
            )
            raise DataError(redact(message, self._options)) from None

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        if not columns or start >= stop:
            yield from batches_of(no_columns(stop - start), batch_rows)
            return
        fragment, first = self._parts[partition]
        schema = self.schema_of(columns)
        with self._errors():
            batches = self._dataset.get_fragment(fragment).to_batches(
                columns=list(columns),
                offset=first + start,
                limit=stop - start,
                batch_size=min(batch_rows, stop - start),
                batch_readahead=2,
                blob_handling="all_binary",
            )
            for batch in batches:
                start += batch.num_rows
                batch = pa.RecordBatch.from_arrays(batch.columns, schema=schema)
                yield from batches_of(batch, batch_rows)
        if start != stop:
            raise DataError(f"{self._name} has other rows than its manifest says: it is damaged")

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        if not (len(rows) and columns) or self._nested_blobs.intersection(columns):
            return super().take(rows, columns)
        step = self.batch_rows(columns, _TAKE_BYTES)
        pieces = [self._take(rows[at : at + step], columns) for at in range(0, len(rows), step)]
        return pa.concat_tables(pieces)

    def take_into(self, rows: np.ndarray, columns: Sequence[str], allocate: Allocate) -> pa.Table:
        """Lance's allocator reuses small buffers and not large ones, so take few rows at once."""
        schema = self.schema_of(columns)
        sizes = [int(fixed_size(field.type) or 0) for field in schema]
        if self.remote or not all(sizes) or sum(sizes) < _HUGE_ROW:
            return self.take(rows, columns)
        outs = [allocate((len(rows), size), np.dtype(np.uint8)) for size in sizes]
        step = self.batch_rows(columns, _REUSED_BYTES)
        for at in range(0, len(rows), step):
            arrays = [one_array(each) for each in self._take(rows[at : at + step], columns).columns]
            for array, out in zip(arrays, outs, strict=True):
                if not (source := first_byte(array)):
                    return self.take(rows, columns)
                part = out[at : at + len(array)]
                ctypes.memmove(part.ctypes.data, source, part.nbytes)
        pairs = zip(schema.types, map(pa.py_buffer, outs), strict=True)
        return table_of([from_bytes(t, len(rows), data) for t, data in pairs], schema, len(rows))

    def _take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        arrays = {}
        with self._errors():
            if plain := [name for name in columns if name not in self._blobs]:
                table = self._dataset.take(rows, columns=plain)
                arrays = dict(zip(plain, table.columns, strict=True))
            for name in self._blobs.intersection(columns):
                blobs = self._dataset.read_blobs(name, indices=rows.tolist(), preserve_order=True)
                arrays[name] = pa.array([blob for _, blob in blobs], pa.large_binary())
            return table_of([arrays[name] for name in columns], self.schema_of(columns), len(rows))

    def name(self, partition: int) -> str:
        return self._name

    def row_bytes(self, columns: Sequence[str]) -> float:
        sizes = {n: fixed_size(self.schema.field(n).type) for n in {*columns} - {*self._row_bytes}}
        self._row_bytes.update({name: size for name, size in sizes.items() if size is not None})
        sampled = [name for name, size in sizes.items() if size is None]
        if sampled and len(self):
            if self._nested_blobs.intersection(sampled):
                table = pa.Table.from_batches(self.scan(sampled, 0, min(len(self), 8), 8))
            else:
                table = self._take(np.arange(0, len(self), len(self) // 8 + 1), sampled)
            self._row_bytes.update({name: size_of(table[name]) / len(table) for name in sampled})
        return sum(self._row_bytes.get(name, 0) for name in columns)

    def identity(self) -> str:
        return self._identity


def _is_blob(field: pa.Field) -> bool:
    marked = (field.metadata or {}).get(b"lance-encoding:blob", b"false") != b"false"
    return marked or getattr(field.type, "extension_name", None) == "lance.blob.v2"


def _holds_blob(kind: pa.DataType) -> bool:
    fields = map(kind.field, range(kind.num_fields))
    return any(_is_blob(field) or _holds_blob(field.type) for field in fields)
