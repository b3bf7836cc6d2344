"""Random Arrow tables, and short ways to load one column."""

import decimal

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

import rowdeal
from rowdeal.columns.output import Target

TORCH_LIKE = Target("PyTorch", times=False)
JAX_LIKE = Target("JAX", times=False, strings=False, x64=False)


def batches(data, columns, batch_size=1000, target=None, **options):
    """One epoch in source order, as a framework described by `target` would get it."""

    class Loader(rowdeal.Loader):
        def _target(self):
            return target or Target()

    table = pa.table(data) if isinstance(data, dict) else data
    with Loader(table, batch_size, columns=columns, **{"shuffle": False, **options}) as loader:
        return list(loader)


def load(values, spec="x", target=None):
    """All of a column named x, as one batch."""
    (batch,) = batches({"x": values}, spec, target=target)
    return batch


def lists(ragged):
    return [part.tolist() for part in np.split(ragged.values, ragged.offsets[1:-1])]


def same(actual, expected, dtype):
    np.testing.assert_array_equal(actual, np.array(expected, dtype), strict=True)


INTEGERS = [pa.type_for_alias(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = [*INTEGERS, pa.bool_(), pa.float16(), pa.float32(), pa.float64()]
TEXTS = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()]
_LEAVES = [
    *NUMBERS,
    *TEXTS,
    pa.string_view(),
    pa.binary_view(),
    pa.binary(3),
    pa.null(),
    pa.date32(),
    pa.date64(),
    pa.time32("s"),
    pa.time64("us"),
    pa.timestamp("us", "UTC"),
    pa.duration("ms"),
    pa.month_day_nano_interval(),
    pa.decimal128(20, 3),
    pa.decimal256(50, 2),
    pa.uuid(),
    pa.fixed_shape_tensor(pa.int16(), [2, 3]),
    pa.dictionary(pa.int8(), pa.string()),
    pa.dictionary(pa.uint16(), pa.int64(), ordered=True),
    pa.run_end_encoded(pa.int32(), pa.string()),
]


def _nested(inner):
    fields = st.lists(inner, min_size=1, max_size=3).map(
        lambda types: [pa.field(f"f{i}", type) for i, type in enumerate(types)]
    )
    return st.one_of(
        *(inner.map(kind) for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)),
        st.builds(pa.list_, inner, st.integers(1, 3)),
        inner.map(lambda type: pa.map_(pa.string(), type)),
        fields.map(pa.struct),
        fields.map(pa.dense_union),
        # pyarrow 18 misreads slices of these, so it is no oracle for them.
        st.nothing() if pa.__version__.startswith("18.") else fields.map(pa.sparse_union),
    )


_RECURSIVE = st.recursive(st.sampled_from(_LEAVES), _nested, max_leaves=4)
ANY_TYPE = st.composite(lambda draw: draw(_RECURSIVE))()  # hides a repr of 100 kB


def random_array(type, count, rng, nulls=0.2):
    """An array that is a slice of a longer one, and has values hidden under its null lists."""
    skip = int(rng.integers(10))
    return _whole(type, count + skip + 1, rng, nulls).slice(skip, count)


def _whole(type, count, rng, nulls):
    null = rng.random(count) < nulls
    valid = pa.py_buffer(np.packbits(~null, bitorder="little"))

    def child(type, count):
        return random_array(type, count, rng, nulls)

    def build(buffers, children):
        buffers = [pa.py_buffer(b) if isinstance(b, np.ndarray) else b for b in buffers]
        return pa.Array.from_buffers(type, count, buffers, children=children)

    if isinstance(type, pa.BaseExtensionType):
        return type.wrap_array(_whole(type.storage_type, count, rng, nulls))
    if pa.types.is_dictionary(type):
        values = pa.array(rng.permutation(9)[:5]).cast(type.value_type)
        indices = pa.array(rng.integers(5, size=count), type.index_type, mask=null)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=type.ordered)
    if pa.types.is_run_end_encoded(type):
        ends = pa.array([*range(2, count, 3), count], type.run_end_type)
        return build([None], [ends, child(type.value_type, len(ends))])
    if pa.types.is_struct(type):
        return build([valid], [child(field.type, count) for field in type])
    if pa.types.is_union(type):
        parts = [None, rng.integers(type.num_fields, size=count).astype(np.int8)]
        parts += [np.arange(count, dtype=np.int32)] if type.mode == "dense" else []
        return build(parts, [child(field.type, count) for field in type])
    if pa.types.is_fixed_size_list(type):
        return build([valid], [child(type.value_type, count * type.list_size)])
    if type.num_fields:
        dtype = np.int64 if str(type).startswith("large") else np.int32
        offsets = np.cumsum(rng.integers(4, size=count + 1)).astype(dtype)
        total = int(offsets[-1])
        if pa.types.is_map(type):
            keys = pa.array(map(str, range(total)), pa.string())
            fields = [type.key_field, type.item_field]
            entries = pa.StructArray.from_arrays(
                [keys, child(type.item_type, total)], fields=fields
            )
            return build([valid, offsets], [entries])
        parts = [valid, offsets]
        if isinstance(type, pa.ListViewType | pa.LargeListViewType):
            parts = [valid, offsets[:-1][::-1].copy(), np.diff(offsets)[::-1].copy()]
        return build(parts, [child(type.value_type, total)])
    return _leaves(type, count, rng, null)


def _leaves(type, count, rng, null):
    if type in INTEGERS:
        dtype = type.to_pandas_dtype()
        info = np.iinfo(dtype)
        high = info.max if rng.random() < 0.5 else 100
        return pa.array(rng.integers(max(info.min, -high), high, count, dtype, True), mask=null)
    if type in NUMBERS:
        return pa.array(rng.normal(size=count).round(1).astype(type.to_pandas_dtype()), mask=null)

    def value(n):
        if pa.types.is_decimal(type):
            return decimal.Decimal(n * 10**15 - 7).scaleb(-2)
        if pa.types.is_interval(type):
            return (n, -n, n * 10**12)
        if pa.types.is_temporal(type):
            return n * 86_400_000 if type == pa.date64() else n
        if pa.types.is_fixed_size_binary(type):
            return bytes([n]) * type.byte_width
        return None if type == pa.null() else "é" * (n % 12) + str(n) * (n % 2)

    numbers = rng.integers(50, size=count).tolist()
    return pa.array(
        [None if gone else value(n) for n, gone in zip(numbers, null, strict=True)], type
    )


def random_table(types, rng, nulls=0.2, chunks=(11, 1, 17)):
    columns = [pa.chunked_array([random_array(t, n, rng, nulls) for n in chunks]) for t in types]
    return pa.table(columns, names=[f"c{i}" for i in range(len(types))])
