"""Packing and gathering return every bit."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rowdeal.fetch.fields import Faults, Field, Runs
from rowdeal.fetch.memory import Recycler, address
from rowdeal.fetch.segment import Packer
from rowdeal.fetch.store import Cuts, Gatherer, Store

dtypes = st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
widths = st.none() | st.lists(st.sampled_from([1, 1, 2, 37]), min_size=1, max_size=3).map(tuple)
fields = st.lists(st.builds(Field, dtypes.map(np.dtype), widths), min_size=1, max_size=5)


def values(rng, dtype, count):
    """Values at the edges of some number of bits, with or without a sign."""
    bits = int(rng.choice([0, 1, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 63]))
    edges = [0, (1 << bits) - 1, (1 << bits) // 3] + [-(1 << bits), -1] * int(rng.integers(2))
    return rng.choice(np.array(edges), count).astype(f"i{dtype.itemsize}").view(dtype)


def encode(rng, field, rows):
    if field.widths is not None:
        return [values(rng, field.dtype, rows * w).reshape(rows, w) for w in field.widths]
    offsets = np.append(0, np.cumsum(rng.choice([0, 1, 5, 70], rows)))
    return Runs(values(rng, field.dtype, offsets[-1]), offsets)


def by_row(data):
    if isinstance(data, Runs):
        return [run.tobytes() for run in np.split(data.values, data.offsets[1:-1])]
    return [row.tobytes() for row in (np.hstack(data) if isinstance(data, list) else data)]


@given(fields, st.lists(st.integers(1, 200), min_size=1, max_size=4), st.integers(0, 999))
def test_any_rows_of_segments_packed_apart_come_back_bit_for_bit(fields, sizes, seed):
    rng = np.random.default_rng(seed)
    parts = [[encode(rng, field, rows) for field in fields] for rows in sizes]
    store = Store([Packer(fields).pack(p, Faults(n)) for p, n in zip(parts, sizes, strict=True)])
    rows = rng.integers(0, sum(sizes), 150)
    wanted = [*rng.permutation(len(fields)), 0]
    for index, found in zip(
        wanted, Gatherer(fields, wanted).gather(store.locate(rows)), strict=True
    ):
        stored = [row for part in parts for row in by_row(part[index])]
        assert by_row(found) == [stored[row] for row in rows]


@given(dtypes.map(np.dtype), st.integers(1, 100), st.integers(0, 999))
def test_many_alike_columns_come_back_stacked_and_apart(dtype, rows, seed):
    rng = np.random.default_rng(seed)
    fields = [Field(dtype, (1,) * 40), *[Field(dtype)] * 40]
    matrices = [np.hstack([values(rng, dtype, 20 * 9).reshape(9, 20) for _ in "ab"]) for _ in "ab"]
    parts = [[list(m.T), *([column] for column in m.T)] for m in matrices]
    store = Store([Packer(fields).pack(part, Faults(9)) for part in parts])
    rows = rng.integers(0, 18, rows)
    stacked, *apart = Gatherer(fields, range(41)).gather(store.locate(rows))
    assert stacked.tobytes() == np.hstack(apart).tobytes() == np.vstack(matrices)[rows].tobytes()
    assert all(column.flags.c_contiguous for column in apart)


@given(st.sampled_from([64, 65, 79, 301, 768, 7001]), st.sampled_from([3, 5001, 30_000]))
def test_long_rows_come_back_whatever_their_alignment(width, count):
    matrix = np.random.default_rng(width).random((50, width), np.float32)
    fields = [Field(matrix.dtype, (width,)), Field(np.dtype(bool))]
    store = Store([Packer(fields).pack([[matrix], [np.ones(50, bool)]], Faults(50))])
    rows = np.arange(min(count, 2_000_000 // width)) * 7 % 50
    assert np.array_equal(Gatherer(fields, [0]).gather(store.locate(rows))[0], matrix[rows])


@settings(max_examples=20)
@given(fields, st.integers(0, 999), st.sampled_from([0, 8, 24]))
def test_outputs_too_large_for_the_caches_equal_small_ones(fields, seed, skew):
    def allocate(shape, dtype):
        return np.ndarray(shape, dtype, np.zeros(np.prod(shape) * 8 + skew, np.uint8), skew)

    rng = np.random.default_rng(seed)
    fields = [field for field in fields if field.widths] + [Field(np.dtype(np.int64), (9,))]
    parts = [[encode(rng, field, 50) for field in fields] for _ in "ab"]
    store = Store([Packer(fields).pack(part, Faults(50)) for part in parts])
    gatherer, rows = Gatherer(fields, range(len(fields))), rng.integers(0, 100, 60_001)
    each = gatherer.gather(store.locate(np.arange(100)))
    for small, large in zip(each, gatherer.gather(store.locate(rows), allocate), strict=True):
        assert large.tobytes() == small[rows].tobytes()


def test_integers_are_stored_as_narrow_as_their_values_allow():
    fields = [Field(np.dtype(np.int64), (1, 1, 1, 1))]
    pieces = [np.array([[0], [top]]) for top in (0, 255, -129, 2**24 - 1)]
    assert Packer(fields).pack([pieces], Faults(2)).stride == 0 + 1 + 2 + 3


def test_cuts_deliver_only_part_of_each_run():
    fields = [Field(np.dtype(np.int32), None)]
    store = Store([Packer(fields).pack([Runs(np.arange(9), np.array([0, 4, 9]))], Faults(2))])
    cuts = Cuts(np.array([3, 1]), np.array([2, 1]))
    (found,) = Gatherer(fields, [0]).gather(store.locate(np.array([1, 0])), cuts=cuts)
    assert (found.values.tolist(), found.offsets.tolist()) == ([7, 8, 1], [0, 2, 3])


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    recycler = Recycler(1 << 20)
    first = recycler.allocate((10_000,), np.dtype(np.int64))
    place, view = address(first), first[5:6]
    del first
    second = recycler.allocate((10_000,), np.dtype(np.int64))
    assert address(second) != place and place % 64 == 0
    del view
    assert address(recycler.allocate((10_000,), np.dtype(np.int64))) == place
