import itertools
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowdeal
from rowdeal import DataError
from rowdeal.fetch import cache, choose
from rowdeal.sources import view_of
from rowdeal.sources.selection import Selection
from viewing import epoch_of, numbered


def ids(source):
    return source.to_numpy(["id"])["id"].tolist()


@pytest.mark.parametrize("rows", [10, 4097, 300_001])
def test_parts_have_exact_sizes_and_cover_the_source_in_its_order(rows):
    parts = numbered(rows).split(0.7, 0.1, 0.2)
    assert np.abs(np.array(list(map(len, parts))) - np.array([0.7, 0.1, 0.2]) * rows).max() < 1
    found = list(map(ids, parts))
    assert all(part == sorted(part) for part in found)
    assert sorted(itertools.chain(*found)) == list(range(rows))
    assert np.sort(epoch_of(parts[0])).tolist() == found[0]


def test_splits_never_change():
    assert ids(numbered(20).split(0.75, 0.25)[1]) == [0, 4, 8, 9, 16]
    assert ids(numbered(100_000).split(0.00005, 0.99995, seed=7)[0]) == [
        1658,
        4497,
        23718,
        25984,
        57464,
    ]
    users = numbered(40, user=np.arange(40) // 2 % 13)
    assert ids(users.split(0.8, 0.2, by="user", seed=1)[1]) == [4, 5, 8, 9, 30, 31, 34, 35]


def test_every_row_is_as_likely_as_any_other_to_be_held_out():
    source = numbered(50)
    counts = np.bincount(
        [i for seed in range(300) for i in ids(source.split(0.8, 0.2, seed=seed)[1])]
    )
    assert np.square(counts - 60).sum() / 48 < 90  # chi-square, 49 degrees of freedom
    held = np.array(ids(numbered(200_000).split(0.5, 0.5)[0]))
    assert np.abs(np.bincount(held // 10_000) - 5000).max() < 200
    assert abs(np.mean(np.diff(held) == 1) - 0.5) < 0.01


@given(st.lists(st.integers(1, 400), min_size=1, max_size=300), st.sampled_from([1, 7, 1000]))
def test_a_selection_finds_its_rows_however_they_are_spaced(gaps, scale):
    rows = np.cumsum(np.where(np.array(gaps) > 300, np.array(gaps) * scale, 1))
    selection = Selection.of(np.array_split(rows, 3))
    ranks = np.arange(len(rows))[::-1]
    assert selection.locate(ranks).tolist() == rows[ranks].tolist()


@given(st.lists(st.integers(1, 60), min_size=2, max_size=9), st.integers(1, 9), st.integers(0, 9))
def test_few_keys_give_the_nearest_sizes_that_exist(counts, tenths, seed):
    source = numbered(sum(counts), key=np.repeat(np.arange(len(counts)), counts))
    parts = source.split(tenths / 10, 1 - tenths / 10, by="key", seed=seed)
    first, second = (set(part.vocabulary("key")) for part in parts)
    assert not first & second and sum(map(len, parts)) == len(source)
    wanted = len(source) * tenths / 10
    subsets = (c for n in range(1, len(counts)) for c in itertools.combinations(counts, n))
    assert abs(len(parts[0]) - wanted) <= min(abs(sum(c) - wanted) for c in subsets) + 1


def test_skewed_keys_give_exact_sizes_whatever_their_order_or_encoding():
    keys = np.random.default_rng(0).zipf(1.5, 20_000).clip(0, 3000)
    words = pa.array([None if key == 7 else f"user{key}" for key in keys])
    parts = rowdeal.open(pa.table({"user": words})).split(0.8, 0.1, 0.1, by="user")
    assert list(map(len, parts)) == [16_000, 2000, 2000]
    users = [set(part.to_arrow()["user"].to_pylist()) for part in parts]
    assert sum(map(len, users)) == len(set(keys))
    pieces = pa.chunked_array([words[9000:].dictionary_encode(), words[:9000].dictionary_encode()])
    again = rowdeal.open(pa.table({"user": pieces})).split(0.8, 0.1, 0.1, by="user")
    assert [set(part.to_arrow()["user"].to_pylist()) for part in again] == users


def test_float_keys_that_are_equal_stay_together():
    source = numbered(6, key=np.array([0.0, -0.0, np.nan, -np.nan, 1, 1]))
    assert sorted(map(ids, source.split(1 / 3, 1 / 3, 1 / 3, by="key"))) == [[0, 1], [2, 3], [4, 5]]


def test_parts_can_be_filtered_split_and_read_like_any_source():
    table = pa.table({"id": np.arange(1000), "word": [f"w{i % 7}" for i in range(1000)]})
    part = rowdeal.open(table).filter(pc.field("id") >= 100).split(0.5, 0.5)[0]
    inner = part.filter(pc.field("word") != "w3").split(0.6, 0.4, seed=2)[1]
    assert set(ids(inner)) < {i for i in ids(part) if i % 7 != 3}
    expected = table.take(ids(inner))
    assert pickle.loads(pickle.dumps(inner)).take([5, 0, 5]) == expected.take([5, 0, 5])
    assert inner.to_arrow() == expected
    assert 1000 / 8 < view_of(inner).nbytes < 1000


def test_loaders_on_two_parts_share_one_store(tmp_path, monkeypatch):
    monkeypatch.setattr(choose, "SMALL_BYTES", 0)
    pq.write_table(pa.table({"id": np.arange(5000)}), tmp_path / "a.parquet")
    parts = rowdeal.open(tmp_path).split(0.9, 0.1)
    with rowdeal.Loader(parts[0], 64) as train, rowdeal.Loader(parts[1], 64) as test:
        train.prepare()
        test.prepare()
        assert test.stats()["reason"] == "another loader holds the rows"
    epoch_of(rowdeal.open(tmp_path).split(0.5, 0.5, seed=3)[0])
    assert len(cache.stores()) == 1


def test_local_orders_of_a_part_are_streamed(tmp_path):
    pq.write_table(pa.table({"id": np.arange(40_000)}), tmp_path / "a.parquet", row_group_size=1000)
    part = rowdeal.open(tmp_path).split(0.9, 0.1)[1]
    lanes = [epoch_of(part, shuffle=False, rank=rank, world_size=3) for rank in range(3)]
    assert np.concatenate(lanes).tolist() == ids(part)
    with rowdeal.Loader(part, 20, columns="id", shuffle=rowdeal.Window(100)) as loader:
        batches = list(loader)
        assert loader.stats()["fetcher"] == "stream"
    assert sorted(np.concatenate(batches)) == ids(part)
    assert max(len(set(batch // 1000)) for batch in batches) <= 3


def test_a_bad_value_in_another_part_is_no_error():
    parts = rowdeal.open(pa.table({"id": [*range(9), None]})).split(0.5, 0.5)
    good, bad = sorted(parts, key=lambda part: part.to_arrow()["id"].null_count)
    assert len(epoch_of(good)) == 5
    with pytest.raises(DataError, match="row 9: column 'id' has a null"):
        epoch_of(bad)


def test_the_state_of_another_part_is_refused():
    first, second = numbered(100).split(0.5, 0.5)
    with pytest.raises(DataError, match=r"views: saved \[\['split', 50"):
        rowdeal.Loader(second, 4).load_state_dict(rowdeal.Loader(first, 4).state_dict())


@pytest.mark.parametrize(
    ("fractions", "options", "error", "message"),
    [
        ((0.8, 0.1), {}, ValueError, "sum to 0.9"),
        ((1.5, -0.5), {}, ValueError, "above 0"),
        ((np.nan, 1), {}, ValueError, "sum to 1"),
        ((), {}, TypeError, r"split\(0.9, 0.1\)"),
        (([0.5, 0.5],), {}, TypeError, "takes fractions"),
        ((0.999, 0.001), {}, ValueError, "0.001 of the 10 rows .* is no row"),
        ((0.5, 0.5), {"seed": 0.5}, TypeError, "seed"),
        ((0.5, 0.5), {"by": "kye"}, DataError, "Did you mean 'key'"),
        ((0.5, 0.5), {"by": "pair"}, DataError, "cannot group rows"),
        ((0.4, 0.3, 0.3), {"by": "key"}, DataError, "2 distinct values, too few for 3 parts"),
    ],
)
def test_a_bad_split_says_what_is_wrong(fractions, options, error, message):
    with pytest.raises(error, match=message):
        numbered(10, key=np.arange(10) % 2, pair=np.ones((10, 2))).split(*fractions, **options)
