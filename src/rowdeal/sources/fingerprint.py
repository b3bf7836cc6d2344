"""A small description of a view's data that survives copying it, and tells it from other data.

Saved states hold fingerprints, so what is digested here must never change.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from decimal import Context
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import is_list, unwrap
from rowdeal.sources.view import View

_PARTITIONS = 4
_ROWS = 16
_COLUMNS = 16
_BYTES = 4 << 20  # fewer rows are sampled where they are large
_NAMES = 32  # more column names than this are digested
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def fingerprint(view: View) -> dict[str, Any]:
    reader = view.reader
    names = [name for name in _names(reader.schema) if reader.schema.field(name).type != pa.null()]
    names = [names[index] for index in _spread(len(names), _COLUMNS)]
    rows = _sample_rows(reader, names)
    if reader.in_memory:  # a column of mixed objects is an error only for those who ask for it
        names = [name for name in names if _is_readable(reader, rows, name)]
    return {**_outline(view), "sampled_rows": rows, "values": _digests(reader, rows, names)}


def mismatch(view: View, saved: Any) -> str | None:
    """None if `saved` is the fingerprint of the same data, else what differs."""
    outline, reader = _outline(view), view.reader
    if not isinstance(saved, dict) or not {*outline, "sampled_rows", "values"} <= saved.keys():
        return f"the saved fingerprint is damaged: {saved!r:.200}"
    if differing := [key for key in outline if saved[key] != outline[key]]:
        return "; ".join(
            f"{key}: saved {saved[key]!r:.1000}, current {outline[key]!r}" for key in differing
        )
    rows, values = saved["sampled_rows"], saved["values"]
    if not (
        isinstance(rows, list)
        and isinstance(values, dict)
        and len(rows) <= _ROWS
        and all(type(row) is int and row >= 0 for row in rows)
    ):
        return f"the saved fingerprint is damaged: {saved!r:.200}"
    if max(rows, default=-1) >= len(reader) or not values.keys() <= set(reader.schema.names):
        return (
            f"sampled rows and columns: saved {rows} of {list(values)}, current data has "
            f"{len(reader):,} stored rows or lacks such a column"
        )
    current = _digests(reader, rows, list(values))
    if differing := [name for name in values if values[name] != current[name]]:
        name = differing[0]
        return (
            f"values of {', '.join(map(repr, differing))} in rows {rows}: saved digest "
            f"{values[name]!s:.20}, current {current[name]} (other values, or the same rows or "
            "files in another order)"
        )
    return None


def _outline(view: View) -> dict[str, Any]:
    names = _names(view.schema)
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]
    return {
        "rows": len(view),
        "columns": names if len(names) <= _NAMES else f"{len(names)} names with digest {digest}",
        "views": json.loads(json.dumps(view.describe())),
    }


def _names(schema: pa.Schema) -> list[str]:
    # pandas adds its index to a file under such a name.
    return sorted(name for name in schema.names if not name.startswith("__index_level_"))


def _spread(count: int, most: int) -> list[int]:
    """Up to `most` numbers below `count`, evenly apart, the first and last among them."""
    if count <= most:
        return list(range(count))
    return [index * (count - 1) // (most - 1) for index in range(most)]


def _sample_rows(reader: Reader, names: Sequence[str]) -> list[int]:
    """Rows that are cheap to read: those that partitions begin with."""
    count = min(max(reader.batch_rows(names, _BYTES), _PARTITIONS), _ROWS)
    filled = np.flatnonzero(np.diff(reader.starts))
    if len(filled) == 1 and reader.random_access:
        return _spread(len(reader), count)
    chosen = filled[_spread(len(filled), _PARTITIONS)]
    bounds = zip(reader.starts[chosen].tolist(), reader.starts[chosen + 1].tolist(), strict=True)
    return [row for start, stop in bounds for row in range(start, stop)[: count // len(chosen)]]


def _is_readable(reader: Reader, rows: list[int], name: str) -> bool:
    try:
        reader.take(np.array(rows, np.int64), [name])
    except DataError:
        return False
    return True


def _digests(reader: Reader, rows: list[int], names: list[str]) -> dict[str, str]:
    table = reader.take(np.array(rows, np.int64), names)
    digests = {}
    for name in names:
        digest = hashlib.sha256()
        if rows:
            for piece in _canonical(pa.concat_arrays([unwrap(c) for c in table[name].chunks])):
                digest.update(len(piece).to_bytes(8, "little") + piece)
        digests[name] = digest.hexdigest()[:12]
    return digests


def _canonical(array: pa.Array) -> Iterator[bytes]:
    """The values as bytes that do not depend on the width, form or unit that holds them."""
    array = unwrap(array)
    kind = array.type
    if pa.types.is_floating(kind):
        array = array.cast(pa.float64())
    valid = pc.invert(array.is_null(nan_is_null=True))
    present = _numbers(valid)
    if not present.any():
        return
    yield present.tobytes()
    if pa.types.is_map(kind):  # not by `view`, which aborts on some nested types
        parts, entries = array.buffers()[:2], array.values
        array = pa.Array.from_buffers(
            pa.list_(entries.type), len(array), parts, -1, array.offset, [entries]
        )
    if is_list(array.type):
        yield _integers(_numbers(pc.list_value_length(array).drop_null()))
        yield from _canonical(array.flatten())
    elif pa.types.is_struct(kind):
        for name, place in sorted((field.name, place) for place, field in enumerate(kind)):
            yield name.encode()
            if not pa.types.is_union(kind[place].type):  # Arrow aborts on giving one its nulls
                yield from _canonical(pc.struct_field(array, [place]))
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        # As floats, which pandas makes of integers with nulls; then the bits that floats lose.
        values = _numbers(array.filter(valid))
        floats = values.astype("<f8") + 0.0
        yield floats.tobytes()
        if pa.types.is_integer(kind):
            lost = values[np.abs(floats) >= 2.0**53].astype(np.int64) & 0x7FF
            if lost.any():
                yield _integers(lost)
    elif pa.types.is_date(kind) or hasattr(kind, "unit"):
        ticks = array.filter(valid).view(pa.int32() if kind.bit_width == 32 else pa.int64())
        values = _numbers(ticks).astype(np.int64) * (86400 if kind == pa.date32() else 1)
        per_second = _PER_SECOND[getattr(kind, "unit", "ms" if kind == pa.date64() else "s")]
        yield _integers(values // per_second)
        yield _integers(values % per_second * (10**9 // per_second))
    else:
        for value in array.to_pylist():
            if pa.types.is_decimal(kind) and value is not None:
                value = value.normalize(Context(prec=80))
            if value is not None:
                yield value if isinstance(value, bytes) else str(value).encode()


def _numbers(array: pa.Array) -> np.ndarray:
    """Unlike `to_numpy`, this does not import pandas, which would be much of a restart."""
    return np.from_dlpack(array.cast(pa.uint8()) if array.type == pa.bool_() else array)


def _integers(values: np.ndarray) -> bytes:
    return values.astype("<i8").tobytes()
