"""One pass over a column, for the views that index it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError
from rowdeal.sources.names import reach, resolve
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import unwrap

T = TypeVar("T")


def type_of(reader: Reader, name: str) -> pa.DataType:
    """The type of a column's values, whatever encodes them."""
    try:
        kind = resolve(reader.schema, name)[2]
    except DataError as error:
        raise DataError(f"{reader.name(0)}: {error}") from None
    return unwrap(pa.nulls(0, kind)).type


def scan_columns(reader: Reader, names: Sequence[str], visit: Callable[..., T]) -> list[T]:
    """visit(first row, an array for each name) for every batch, run in parallel, in row order."""
    if not len(reader):
        raise DataError(f"{reader.name(0)} has no rows")
    places = [resolve(reader.schema, name)[:2] for name in names]
    columns = list(dict.fromkeys(top for top, _ in places))
    batch_rows = reader.batch_rows(columns, 4 << 20)

    def scan(partition: int) -> list[T]:
        at, stop = reader.starts[partition : partition + 2].tolist()
        found = []
        for batch in reader.scan(columns, at, stop, batch_rows):
            found.append(visit(at, *(unwrap(reach(batch[top], path)) for top, path in places)))
            at += batch.num_rows
        return found

    with ThreadPoolExecutor(16 if reader.remote else min(pa.cpu_count(), 16)) as pool:
        return [item for found in pool.map(scan, range(len(reader.starts) - 1)) for item in found]


def first_true(flags: Any) -> int:
    return int(np.argmax(flags))


def find_classes(reader: Reader, name: str, null: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's place among the column's sorted distinct values, and how many rows have each.

    Nulls and NaN are one value, the last; or an error, if `null` gives the remedy.
    """
    kind = type_of(reader, name)
    if kind.num_fields:
        raise DataError(
            f"{reader.name(0)}: column {name!r} is {kind}, which cannot group rows: name a column "
            f"of plain values, or a struct's field as '{name}.field'"
        )

    def encode(at: int, array: pa.Array) -> tuple[int, pa.Array]:
        array = _comparable(array)
        if null is not None and array.null_count:
            row = at + first_true(array.is_null())
            raise DataError(f"{reader.place(row)}: column {name!r} is null or NaN; {null}")
        encoded = array.dictionary_encode(null_encoding="encode")
        classes[at : at + len(array)] = np.from_dlpack(encoded.indices)
        return len(array), encoded.dictionary

    classes = np.empty(len(reader), np.uint32)
    batches = scan_columns(reader, [name], encode)
    values = pa.concat_arrays([distinct for _, distinct in batches])
    ranks = np.from_dlpack(pc.rank(values, tiebreaker="dense")).astype(np.int64) - 1
    count, at = int(ranks.max()) + 1, 0
    for rows, distinct in batches:
        classes[at : at + rows] = ranks[classes[at : at + rows]]
        at, ranks = at + rows, ranks[len(distinct) :]
    counts = np.zeros(count, np.int64)
    step = max(count, 1 << 20)  # bincount copies what it is given
    for start in range(0, len(classes), step):
        counts += np.bincount(classes[start : start + step], minlength=count)
    return classes.astype(np.min_scalar_type(count - 1), copy=False), counts


def _comparable(array: pa.Array) -> pa.Array:
    """The values in a type that Arrow can hash and sort, however many there are."""
    kind = array.type
    if pa.types.is_floating(kind):
        array = pc.add(array.cast(pa.float64()), 0.0)  # adding turns -0.0 into 0.0
        return pc.if_else(pc.is_nan(array), None, array)
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return array.cast(pa.large_binary())
    return array.cast(pa.int8()) if pa.types.is_null(kind) else array
