"""Arrow IPC, as a file (which Feather is) or a stream. A partition is a run of record batches."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.files.store import Handle
from rowdeal.sources.files.tables import Batches, TableFiles, cut

_GROUP_BYTES = 16 << 20
_DICTIONARY, _RECORD_BATCH = 2, 3  # kinds of message


class ArrowFiles(TableFiles):
    remedy = "If it is truncated or damaged, replace it; if it is not Arrow IPC, move it away."

    def __init__(self, *args: Any) -> None:
        # By file: whether it is a stream, and each group's first batch, as number and offset.
        self._groups: dict[int, tuple[bool, list[tuple[int, int]]]] = {}
        super().__init__(*args)

    def _inspect(self, index: int, handle: Handle) -> tuple[pa.Schema, Sequence[int]]:
        source, size = handle.stream, self.files[index].size
        magic = source.read(6)
        if magic.startswith(b"FEA1"):
            raise DataError(f"{self._file_name(index)} is Feather 1. Write it again as Feather 2.")
        source.seek(0)
        stream = magic != b"ARROW1"
        if stream:
            schema = pa.ipc.open_stream(source).schema
            batches = list(_stream_batches(source, size))
        else:
            schema = pa.ipc.open_file(source).schema
            batches = list(_file_batches(source, size))
        firsts: list[tuple[int, int]] = []
        rows: list[int] = []
        for number, (offset, count) in enumerate(batches):
            if not firsts or offset - firsts[-1][1] >= _GROUP_BYTES:
                firsts.append((number, offset))
                rows.append(0)
            rows[-1] += count
        self._groups[index] = stream, firsts
        return schema, rows

    def _batches(
        self, index: int, handle: Handle, group: int, columns: list[str], rows: range
    ) -> Batches:
        stream, firsts = self._groups[index]
        (number, offset), source = firsts[group], handle.stream
        schema = self._schemas[self._schema_of[index]]
        if self.remote and rows.stop > 4096 and (stream or 2 * len(columns) > len(schema)):
            handle.prefetch([(offset, _GROUP_BYTES)])
        if stream and not offset:  # dictionaries, which only a reader from the start knows
            batches = iter(pa.ipc.open_stream(source))
        elif stream:
            source.seek(offset)
            messages = pa.ipc.MessageReader.open_stream(source)
            batches = (pa.ipc.read_record_batch(message, schema) for message in messages)
        else:
            fields = sorted(schema.get_field_index(name) for name in columns)
            options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
            reader = pa.ipc.open_file(source, options=options)
            batches = map(reader.get_batch, range(number, reader.num_record_batches))
        yield from cut(
            (_valid(b.select(columns)) for b in batches), rows.start, rows.stop, rows.step
        )


def _valid(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)  # IPC has no checksums, and a damaged offset would crash a kernel
    return batch


# pyarrow counts a batch's rows only by reading it, so the few fields that say where batches lie
# and how long they are come straight from the format's FlatBuffers.


def _field(data: bytes, table: int, number: int) -> int | None:
    """Where a table's field lies; None if it has its default."""
    layout = table - struct.unpack_from("<i", data, table)[0]
    if 4 + 2 * number >= struct.unpack_from("<H", data, layout)[0]:
        return None
    offset = struct.unpack_from("<H", data, layout + 4 + 2 * number)[0]
    return table + offset if offset else None


def _number(data: bytes, at: int | None, code: str = "<q") -> int:
    return 0 if at is None else struct.unpack_from(code, data, at)[0]


def _follow(data: bytes, at: int | None) -> int:
    return (at or 0) + _number(data, at, "<I")


def _message(source: pa.NativeFile, offset: int, size: int) -> tuple[int, int, int]:
    """The kind of the message at this offset (0 ends a stream), its rows and its end."""
    source.seek(offset)
    (length,) = struct.unpack("<i", source.read(4))
    if length == -1:
        (length,) = struct.unpack("<i", source.read(4))
    if length == 0:
        return 0, 0, source.tell()
    if not 0 < length <= size - source.tell():
        raise OSError("it ends in the middle of a message")
    data = source.read(length)
    root = _follow(data, 0)
    kind, body = _number(data, _field(data, root, 1), "B"), _number(data, _field(data, root, 3))
    if not 0 <= body <= size - source.tell():
        raise OSError("it ends in the middle of a batch")
    header = _follow(data, _field(data, root, 2))
    rows = _number(data, _field(data, header, 0)) if kind == _RECORD_BATCH else 0
    return kind, rows, source.tell() + body


def _stream_batches(source: pa.NativeFile, size: int) -> Iterator[tuple[int, int]]:
    """Each batch's offset and rows. In a stream with dictionaries every offset is 0."""
    offset, coded = 0, False
    while offset < size:
        kind, rows, end = _message(source, offset, size)
        coded |= kind == _DICTIONARY
        if kind == _RECORD_BATCH:
            yield 0 if coded else offset, rows
        elif not kind and end < size:
            raise OSError("more bytes follow the end of its stream")
        offset = end


def _file_batches(source: pa.NativeFile, size: int) -> Iterator[tuple[int, int]]:
    """Each batch's offset and rows."""
    source.seek(size - 10)
    (length,) = struct.unpack("<i", source.read(4))
    source.seek(size - 10 - length)
    footer = source.read(length)
    if (field := _field(footer, _follow(footer, 0), 3)) is not None:
        blocks = _follow(footer, field)
        for number in range(_number(footer, blocks, "<I")):
            offset = _number(footer, blocks + 4 + 24 * number)
            yield offset, _message(source, offset, size)[1]
