"""`Source.vocabulary`: a column's values by frequency, counted batch by batch."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError
from rowdeal.sources.frames import convertible
from rowdeal.sources.names import reach, resolve
from rowdeal.sources.take import is_list, unwrap
from rowdeal.sources.view import View


def vocabulary(view: View, name: str, min_count: int, max_size: int | None) -> list[Any]:
    *_, kind = resolve(view.schema, name)
    with convertible(view.reader.name(0), pa.field(name, kind)):
        return _by_frequency(view, name, min_count, max_size)


def _by_frequency(view: View, name: str, min_count: int, max_size: int | None) -> list[Any]:
    top, path, kind = resolve(view.schema, name)
    leaf = _items(pa.nulls(0, kind)).type
    if pa.types.is_nested(leaf) or pa.types.is_interval(leaf):
        raise DataError(
            f"column {name!r} is {kind}, which has no vocabulary: name a column of plain values or "
            f"lists of them, or a struct's field as '{name}.field'"
        )
    counts: list[pa.Table] = []
    pending = 0
    for batch in view.scan([top]):
        items = _items(reach(batch.column(0), path)).drop_null()
        if len(items):
            found = pc.value_counts(items).flatten()
            counts.append(pa.table(found, names=["value", "count"]))
            pending += len(counts[-1])
            # Merging only when the new counts outgrow the merged ones keeps the work linear.
            if pending > max(2 * len(counts[0]), 1 << 20):
                counts = [_merged(counts)]
                pending = len(counts[0])
    if not counts:
        return []
    table = _merged(counts)
    table = table.filter(pc.greater_equal(table["count"], min_count))
    table = table.sort_by([("count", "descending"), ("value", "ascending")])
    return table["value"][:max_size].to_pylist()


def _items(array: pa.Array) -> pa.Array:
    """The plain values in the array, inside lists too."""
    array = unwrap(array)
    if is_list(array.type):
        return _items(array.flatten())
    if pa.types.is_floating(array.type):
        values = pc.add(array.cast(pa.float64()), 0.0)  # adding turns -0.0 into 0.0
        return values.filter(pc.invert(pc.is_nan(values)))
    if pa.types.is_string(array.type):  # the distinct values may exceed 2 GiB
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if pa.types.is_binary(array.type) else array


def _merged(counts: list[pa.Table]) -> pa.Table:
    groups = pa.concat_tables(counts).group_by("value", use_threads=False)
    table = groups.aggregate([("count", "sum")])
    return pa.table({"value": table["value"], "count": table["count_sum"]})
