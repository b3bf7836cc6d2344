"""Text formats have no index, so each file is parsed once, into memory or a temporary file."""

import os
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import IO, Any, TypeAlias

import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.files.store import Handle, read_exactly
from rowdeal.sources.files.tables import Batches, TableFiles, cut
from rowdeal.sources.unify import unify

CHUNK_BYTES = 4 << 20  # of text in one partition
_MEMORY_BYTES = 16 << 20
_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
    b"\x04\x22M\x18": "lz4",
}

Kept: TypeAlias = pa.Buffer | tuple[IO[bytes], int, int]


def codec_of(handle: Handle) -> str | None:
    head = handle.stream.read(10)
    handle.stream.seek(0)
    return next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)


def blocks(handle: Handle) -> Iterator[bytes]:
    """The file's text, decompressed."""
    handle.prefetch([(0, CHUNK_BYTES)])
    codec = codec_of(handle)
    stream = pa.CompressedInputStream(handle.stream, codec) if codec else handle.stream
    while block := stream.read(CHUNK_BYTES):
        yield block


class _Spool:
    """Parsed batches by file. The temporary file has no name, so nothing outlives the process."""

    def __init__(self) -> None:
        self.chunks: dict[int, list[Kept]] = {}
        self._in_memory = 0
        # By process: a forked child reads its parent's file, but must not write to it.
        self._files: dict[int, IO[bytes]] = {}
        self._locks: dict[tuple[int, int | None], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Spool, ()

    def lock(self, index: int | None = None) -> threading.Lock:
        return self._locks.setdefault((os.getpid(), index), threading.Lock())

    def keep(self, table: pa.Table) -> Kept:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        data = sink.getvalue()
        with self.lock():
            if self._in_memory + len(data) <= _MEMORY_BYTES:
                self._in_memory += len(data)
                return data
            try:
                file = self._file()
                offset, written = file.tell(), 0
                while written < len(data):
                    written += file.write(data.slice(written))
            except OSError as error:
                raise DataError(
                    f"cannot keep parsed text in {tempfile.gettempdir()}: {error}. "
                    "Set TMPDIR to a folder with more room, or convert the data to Parquet."
                ) from None
            return file, offset, len(data)

    def _file(self) -> IO[bytes]:
        if os.getpid() not in self._files:
            file = self._files[os.getpid()] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, file.close)
        return self._files[os.getpid()]

    def load(self, index: int, group: int) -> Iterator[pa.RecordBatch]:
        kept = self.chunks[index][group]
        data = read_exactly(kept[0].fileno(), *kept[1:]) if isinstance(kept, tuple) else kept
        return iter(pa.ipc.open_stream(data))


class TextFiles(TableFiles):
    """A partition is one parsed chunk. An unpickled reader parses the files that it reads again."""

    def __init__(self, *args: Any) -> None:
        self._spool = _Spool()
        self._rows: dict[int, list[int]] = {}
        super().__init__(*args)

    @abstractmethod
    def _parse(self, index: int, handle: Handle) -> Iterator[pa.Table]:
        """The file's rows, in the same chunks each time, and at least one chunk."""

    def _convert(self, index: int, handle: Handle) -> tuple[list[pa.Schema], list[int]]:
        schemas, rows, chunks = [], [], []
        for table in self._parse(index, handle):
            schemas.append(table.schema)
            rows.append(len(table))
            chunks.append(self._spool.keep(table))
        if self._rows.setdefault(index, rows) != rows:
            raise self.store.changed(self.files[index])
        handle.check()
        self._spool.chunks[index] = chunks
        return schemas, rows

    def _inspect(self, index: int, handle: Handle) -> tuple[pa.Schema, Sequence[int]]:
        schemas, rows = self._convert(index, handle)
        named, first = [], 1
        for schema, count in zip(schemas, rows, strict=True):
            named.append((f"{self._file_name(index)} from row {first} on", schema))
            first += count
        return unify(named), rows

    def _batches(
        self, index: int, handle: Handle, group: int, columns: list[str], rows: range
    ) -> Batches:
        with self._spool.lock(index):
            if index not in self._spool.chunks:
                self._convert(index, handle)
        wanted = set(columns)
        for batch in cut(self._spool.load(index, group), rows.start, rows.stop, rows.step):
            yield batch.select([name for name in batch.schema.names if name in wanted])
