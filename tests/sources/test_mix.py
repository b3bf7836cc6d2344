import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowdeal
from reading import assert_reads_as
from rowdeal import DataError
from rowdeal.sources import view_of
from viewing import epoch_of, numbered

APART = 1_000_000  # source k has the ids from k * APART on


def sources(*sizes):
    return [numbered(size, k * APART) for k, size in enumerate(sizes)]


def order_of(source, epoch=0, seed=0):
    order = view_of(source).order(True, seed, epoch, 1)
    return order.rows(np.arange(order.size))


WEIGHT = st.sampled_from([0, 1, 1, 1e-4, 3e-4, 1e-3, 50]) | st.floats(0, 10)


@settings(max_examples=30)
@given(st.lists(WEIGHT, min_size=1, max_size=25).filter(any), st.integers(1, 90_000))
def test_proportions_hold_within_a_row_at_every_block(weights, rows):
    mixed = rowdeal.mix([numbered(5000)] * len(weights), weights, rows=rows)
    origins, shares = order_of(mixed, epoch=3) // 5000, np.array(weights) / sum(weights)
    assert len(origins) == rows
    counts = np.zeros(len(weights))
    for start in range(0, rows, 1024):
        counts += np.bincount(origins[start : start + 1024], minlength=len(weights))
        assert np.abs(counts - shares * min(start + 1024, rows)).max() <= 1 - 1e-7


def test_any_position_gives_the_same_row_alone_as_in_sequence():
    order = view_of(rowdeal.mix(sources(9, 500, 70_000), [1e-4, 1, 2], rows=300_000)).order(
        True, 0, 1, 1
    )
    picks = np.random.default_rng(0).integers(300_000, size=500)
    whole = order.rows(np.arange(300_000))
    for positions in (picks, np.sort(picks), np.sort(picks)[::150].copy()):
        assert order.rows(positions).tolist() == whole[positions].tolist()


def test_no_row_repeats_until_its_source_is_used_up():
    sizes = 7, 1000, 5000
    with rowdeal.Loader(rowdeal.mix(sources(*sizes), [1, 1, 2], rows=3000), 500) as loader:
        dealt = np.concatenate([batch["id"] for batch in loader.steps(8 * len(loader))])
    for k, size in enumerate(sizes):
        own = dealt[dealt // APART == k] % APART
        cycles = own[: len(own) // size * size].reshape(-1, size)
        assert (np.sort(cycles) == np.arange(size)).all()
        assert len(np.unique(cycles, axis=0)) > 0.8 * len(cycles)


def test_every_rank_gets_every_source_at_random_places():
    mixed = rowdeal.mix(sources(20_000, 20_000), [1, 1])
    for rank in range(2):
        origins = epoch_of(mixed, rank=rank, world_size=2) // APART
        assert abs(origins.mean() - 0.5) < 0.02
        assert abs(np.mean(origins[1:] == origins[:-1]) - 0.5) < 0.02
    by_place = np.mean(
        [order_of(mixed, e)[: 39 << 10].reshape(-1, 1024) >= 20_000 for e in range(10)], (0, 1)
    )
    assert np.abs(by_place - 0.5).max() < 0.11  # 4.3 standard deviations


def test_mixtures_never_change():
    plain = rowdeal.mix(sources(10, 6000, 300), [0.2, 0.5, 0.3], rows=100_000)
    assert order_of(plain, 2, seed=1)[70_000:70_008].tolist() == [
        1,
        5211,
        5469,
        6225,
        8,
        6305,
        1193,
        5,
    ]
    assert epoch_of(plain, shuffle=False)[:8].tolist() == [
        2000000,
        0,
        1000000,
        1000001,
        1000002,
        1,
        2,
        1000003,
    ]
    nested = rowdeal.mix([plain, numbered(50).weighted("id")], [1, 1], rows=3000)
    assert order_of(nested, 2, seed=1)[-8:].tolist() == [
        1761,
        3287,
        3982,
        2,
        6329,
        6115,
        6357,
        6353,
    ]
    assert view_of(plain).describe() == [
        ["mix", 100000, [[0.2, 10, []], [0.5, 6000, []], [0.3, 300, []]]]
    ]


def test_unshuffled_mixtures_take_each_source_in_order_on_any_world_size():
    mixed = rowdeal.mix(sources(3000, 100), [3, 1])
    dealt = epoch_of(mixed, shuffle=False)
    assert dealt[dealt < APART].tolist() == list(range(2325))
    assert (dealt[dealt >= APART] - APART).tolist() == [i % 100 for i in range(775)]
    lanes = [epoch_of(mixed, epoch=4, shuffle=False, rank=r, world_size=3) for r in range(3)]
    assert np.concatenate(lanes).tolist() == dealt.tolist()


def test_sources_may_differ_in_format_types_and_other_columns(tmp_path):
    first = pa.table({"id": pa.array(range(50), pa.int16()), "x": ["a"] * 50, "url": [""] * 50})
    second = pa.table({"x": pa.array(["b"] * 30).dictionary_encode(), "id": range(50, 80)})
    pq.write_table(first, tmp_path / "a.parquet", row_group_size=16)
    pyarrow.feather.write_feather(second, tmp_path / "b.arrow")
    third = {"id": np.arange(80, 90), "x": np.array(["c"] * 10)}
    mixed = rowdeal.mix([tmp_path / "a.parquet", str(tmp_path / "b.arrow"), third], [5, 3, 1])
    assert_reads_as(mixed, pa.table({"id": range(90), "x": [*"a" * 50, *"b" * 30, *"c" * 10]}))
    (batch,) = rowdeal.Loader(mixed, 100)
    assert sorted(batch["id"]) == list(range(90))
    assert list(batch["x"]) == mixed.take(batch["id"])["x"].to_pylist()
    assert len(mixed.filter(pc.field("id").isin([1, 60, 85, 86]))) == 4


def test_an_error_names_the_source_and_its_own_row(tmp_path):
    pq.write_table(pa.table({"id": [1, 2, None]}), tmp_path / "bad.parquet")
    with pytest.raises(DataError, match=r"bad\.parquet, row 2: column 'id' has a null"):
        epoch_of(rowdeal.mix([numbered(10), tmp_path / "bad.parquet"], [1, 1]))


def test_parts_of_one_source_are_stored_once():
    source = numbered(1000)
    small, large = source.split(0.1, 0.9)
    mixed = pickle.loads(pickle.dumps(rowdeal.mix([small, numbered(5, APART), large], [5, 1, 4])))
    assert len(view_of(mixed).reader) == 1005
    assert view_of(rowdeal.mix([small, large], [1, 1])).reader is view_of(source).reader
    dealt = epoch_of(mixed)
    assert np.isin(dealt, small.to_numpy()["id"]).sum() in (502, 503)
    assert mixed.take(order_of(mixed))["id"].to_pylist() == dealt.tolist()
    assert mixed.to_arrow() == mixed.take(np.arange(1005))
    assert view_of(mixed).nbytes > view_of(small).nbytes + view_of(large).nbytes


def test_weighted_sources_and_mixtures_keep_their_own_draws_in_a_mixture():
    odd = numbered(100, weight=np.arange(100) % 2).weighted("weight")
    inner = rowdeal.mix([numbered(10, APART), numbered(10, 2 * APART)], [3, 1])
    dealt = epoch_of(rowdeal.mix([odd, inner], [1, 1], rows=2000))
    assert np.bincount(dealt // APART).tolist() == [1000, 750, 250]
    assert np.bincount(dealt[dealt < APART]).tolist() == [0, 20] * 50


def test_a_split_of_a_mixture_keeps_its_weights_and_its_keys_apart():
    users = [numbered(n, k * APART, user=np.arange(n) % 50) for k, n in enumerate([900, 100])]
    train, test = rowdeal.mix(users, [1, 1]).split(0.8, 0.2, by="user")
    assert not set(epoch_of(train, "user")) & set(epoch_of(test, "user"))
    assert view_of(train).reader is view_of(test).reader
    assert np.bincount(epoch_of(test) // APART).tolist() == [100, 100]
    with pytest.raises(DataError, match="the filter leaves source 1 of the mix"):
        train.filter(pc.field("id") < APART)


@pytest.mark.parametrize("count", [2, 200])
def test_the_state_is_small_and_that_of_other_weights_is_refused(count):
    def loader(last, rows=None):
        weights = [1] * (count - 1) + [last]
        return rowdeal.Loader(rowdeal.mix([numbered(10)] * count, weights, rows=rows), 4)

    state = json.loads(json.dumps(loader(1).state_dict()))
    assert len(json.dumps(state)) < 1000
    loader(1).load_state_dict(state)
    for other in (loader(2), loader(1, rows=7)):
        with pytest.raises(DataError, match="views: saved"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    ("second", "weights", "rows", "error", "message"),
    [
        ({"id": [1]}, [1, -1], None, ValueError, "not negative"),
        ({"id": [1]}, [1, np.nan], None, ValueError, "finite"),
        ({"id": [1]}, [0, 0], None, ValueError, "not all 0"),
        ({"id": [1]}, [1], None, ValueError, "2 sources and 1 weights"),
        ({"id": [1]}, 0.5, None, TypeError, "list of numbers"),
        ({"id": [1]}, [1, 1], 0, ValueError, "rows must be at least 1"),
        ({"id": [1]}, [1, 1], 10**15, ValueError, "lower `rows`"),
        ({"id": ["a"]}, [1, 1], None, DataError, "column 'id' is int64 in .* but string"),
        ({"key": [1]}, [1, 1], None, DataError, "columns in common"),
        ({"id": pa.array([], pa.int64())}, [1, 1], None, DataError, "source 1 .* has no rows"),
    ],
)
def test_a_bad_mix_is_refused_at_the_call(second, weights, rows, error, message):
    with pytest.raises(error, match=message):
        rowdeal.mix([numbered(5), pa.table(second)], weights, rows=rows)


def test_combinations_without_meaning_are_refused():
    mixed = rowdeal.mix(sources(5, 5), [1, 1])
    with pytest.raises(ValueError, match="Window has no meaning on a mixture"):
        rowdeal.Loader(mixed, 2, shuffle=rowdeal.Window(4))
    with pytest.raises(ValueError, match=r"weighted\(\) has no meaning"):
        mixed.weighted("id")
    with pytest.raises(ValueError, match="no meaning on a balanced source"):
        rowdeal.Loader(rowdeal.mix([mixed, numbered(5).balanced("id")], [1, 1]), 2, shuffle=False)
    with pytest.raises(TypeError, match="list of sources"):
        rowdeal.mix("a.parquet", [1])
