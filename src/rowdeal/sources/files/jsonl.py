"""JSON Lines: one object on each line."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rowdeal.errors import DataError
from rowdeal.sources.files.store import Handle
from rowdeal.sources.files.text import TextFiles, blocks
from rowdeal.sources.limits import MAX_DEPTH, check_width
from rowdeal.sources.unify import leaves

_LONGEST_LINE = 1 << 30
_TOO_DEEP = f"its values are nested more than {MAX_DEPTH} deep"


class JsonFiles(TextFiles):
    remedy = "Each line must be one JSON object in UTF-8, and each field must keep to one type."

    def _parse(self, index: int, handle: Handle) -> Iterator[pa.Table]:
        before = 0
        for text in _whole_lines(blocks(handle)):
            if not before:
                text = text.removeprefix(codecs.BOM_UTF8)
            if re.match(rb"\s*\[", text):
                raise OSError("it holds a JSON array, not JSON Lines")
            try:
                table = _table(text, self._file_name(index))
            except pa.ArrowInvalid as error:
                if line := _first_bad_line(text):
                    raise OSError(f"line {before + line} is not a JSON object in UTF-8") from None
                raise OSError(re.sub(r" in row \d+", "", str(error))) from None
            yield table
            before += text.count(b"\n")


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The text, cut only between lines."""
    held: list[bytes] = []
    for piece in pieces:
        if held and (end := held[-1].rfind(b"\n") + 1):
            yield b"".join([*held[:-1], held[-1][:end]])
            held = [held[-1][end:]]
        held.append(piece)
        if sum(map(len, held)) > _LONGEST_LINE:
            raise OSError("a line is longer than 1 GiB")
    yield b"".join(held)


def _first_bad_line(text: bytes) -> int | None:
    for number, line in enumerate(text.split(b"\n"), 1):
        try:
            if line.strip() and not isinstance(json.loads(line.decode()), dict):
                return number
        except ValueError:
            return number
        except RecursionError:
            raise OSError(_TOO_DEEP) from None
    return None


def _rows(text: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in text.split(b"\n") if line.strip()]


def _table(text: bytes, where: str) -> pa.Table:
    if not text.strip():
        return pa.table({})
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)

    def parse(schema: pa.Schema | None) -> pa.Table:
        parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
        return pyarrow.json.read_json(pa.BufferReader(text), reading, parsing)

    try:
        table = parse(None)
    except pa.ArrowInvalid as error:
        if not re.search("CAPACITY|Invalid JSON value", str(error)) or _first_bad_line(text):
            raise
        # Some releases of Arrow refuse a line of over a megabyte, and the NaN that Python writes.
        rows = _rows(text)
        check_width(max(map(len, rows)))
        return pa.table(pa.RecordBatch.from_struct_array(pa.array(rows)))
    check_width(table.num_columns)
    fields = [field.with_type(_as_written(field.type)) for field in table.schema]
    if huge := [i for i, column in enumerate(table.columns) if _has_huge_floats(column)]:
        rows = _rows(text)
        for i in huge:
            name = fields[i].name
            values = [row.get(name) for row in rows]
            fields[i] = fields[i].with_type(_exact(fields[i].type, values, f"{name!r} of {where}"))
    if not table.schema.equals(pa.schema(fields)):
        table = parse(pa.schema(fields))
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        # Arrow miscounts lists that start with nulls, unless it is told their type.
        if _first_bad_line(text):
            raise
        table = pa.Table.from_pylist(_rows(text), table.schema)
    return table


def _as_written(kind: pa.DataType, depth: int = 0) -> pa.DataType:
    """Arrow takes strings that look like dates for timestamps, in one chunk and not the next."""
    if depth > MAX_DEPTH:
        raise OSError(_TOO_DEEP)
    if pa.types.is_list(kind):
        return pa.list_(_as_written(kind.value_type, depth + 1))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_written(field.type, depth + 1)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _has_huge_floats(column: pa.ChunkedArray) -> bool:
    floats = (
        leaf for chunk in column.chunks for leaf in leaves(chunk) if leaf.type == pa.float64()
    )
    return any((pc.max(pc.abs(leaf)).as_py() or 0) >= 2**53 for leaf in floats)


def _exact(kind: pa.DataType, values: list[Any], column: str) -> pa.DataType:
    """The type that rounds none of these values: Arrow makes floats of integers beyond int64."""
    values = [value for value in values if value is not None]
    if pa.types.is_list(kind):
        return pa.list_(_exact(kind.value_type, [item for v in values for item in v], column))
    if pa.types.is_struct(kind):
        return pa.struct(
            [(f.name, _exact(f.type, [v.get(f.name) for v in values], column)) for f in kind]
        )
    if kind != pa.float64():
        return kind
    if all(isinstance(value, int) and 0 <= value < 2**64 for value in values):
        return pa.uint64()
    for value in values:
        if isinstance(value, int) and (abs(value) > 1e308 or float(value) != value):
            raise DataError(
                f"column {column} holds {value}, which no type holds exactly along with the "
                "column's other numbers. Write them as strings."
            )
    return kind
