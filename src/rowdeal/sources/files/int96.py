"""INT96 timestamps, as Spark, Hive and Impala write them, fit no Arrow unit in general.

Arrow wraps them round in nanoseconds and cuts them in microseconds, without a word. Reading both
shows whether either happened.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.unify import leaves


def needs_nanoseconds(micro: pa.RecordBatch, nano: pa.RecordBatch) -> bool:
    """Whether nanoseconds hold these values and microseconds do not."""
    pairs = [pair for name in nano.schema.names for pair in _pairs(micro[name], nano[name])]
    return all(_exact(*pair, "ns") for pair in pairs) and not all(_exact(*p, "us") for p in pairs)


def exact_timestamps(
    batches: Iterable[pa.RecordBatch], twins: Iterable[pa.RecordBatch], where: str
) -> Iterator[pa.RecordBatch]:
    """The batches, checked against their INT96 columns read in the other unit."""
    for batch, twin in zip(batches, twins, strict=True):
        for name in twin.schema.names:
            values, others = batch[name], twin[name]
            if values.type == pa.timestamp("us"):
                values, others = _signed(values, others)
                place = batch.schema.get_field_index(name)
                batch = batch.set_column(place, batch.schema.field(place), values)
            for ours, other in _pairs(values, others):
                unit = ours.type.unit
                if not _exact(*((ours, other) if unit == "us" else (other, ours)), unit):
                    raise DataError(
                        f"column {name!r} of {where} has INT96 timestamps that do not fit "
                        f"{ours.type}, the type of the first rows. Rewrite it with int64 "
                        "timestamps, or leave the column out."
                    )
        yield batch


def _signed(micro: pa.Array, nano: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Spark writes its farthest dates as a negative day and time; Arrow reads both as unsigned."""
    us, ns = (array.view(pa.int64()).fill_null(0).to_numpy() for array in (micro, nano))
    negative = ((us - 2**64 // 1000) * 1000 == ns) & (us * 1000 != ns)
    if not negative.any():
        return micro, nano
    excess = np.uint64((2**64 // 1000 + 2**32 * 86_400 * 10**6) % 2**64).astype(np.int64)
    null = micro.is_null().to_numpy(zero_copy_only=False)
    us = np.where(negative, us - excess, us)
    ns = np.where(negative, us * 1000, ns)
    return pa.array(us, micro.type, mask=null), pa.array(ns, nano.type, mask=null)


def _pairs(a: pa.Array, b: pa.Array) -> list[tuple[pa.Array, pa.Array]]:
    return [(x, y) for x, y in zip(leaves(a), leaves(b), strict=True) if x.type != y.type]


def _exact(micro: pa.Array, nano: pa.Array, unit: str) -> bool:
    us, ns = (array.drop_null().cast(pa.int64()).to_numpy() for array in (micro, nano))
    # The product wraps just as Arrow's did.
    return np.array_equal(us * 1000, ns) if unit == "us" else np.array_equal(ns // 1000, us)
