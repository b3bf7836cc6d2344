import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowdeal
from rowdeal import DataError
from rowdeal.sources import view_of
from viewing import epoch_of, numbered


def drawn(source, epoch=0, seed=0):
    order = view_of(source).order(True, seed, epoch, 1)
    return order.rows(np.arange(order.size))


def assert_rounded(source, expected, epoch=0):
    counts = np.bincount(drawn(source, epoch), minlength=len(source))
    assert counts.sum() == len(counts) == len(source)
    assert (np.floor(expected + 1e-9) <= counts).all() and (
        counts <= np.ceil(expected - 1e-9)
    ).all()


WEIGHT = st.sampled_from([0.0, 0.0, 0.1, 1.0, 3.0, 1e-30]) | st.floats(0, 1000)


@given(st.lists(WEIGHT, min_size=1, max_size=100).filter(any), st.integers(0, 99))
def test_a_row_comes_its_expected_number_of_times_rounded(weights, epoch):
    weights = np.array(weights)
    source = numbered(len(weights), weight=weights).weighted("weight")
    assert_rounded(source, weights / weights.sum() * len(weights), epoch)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=200), st.integers(0, 99))
def test_balanced_draws_each_class_and_each_of_its_rows_equally_often(labels, epoch):
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    source = numbered(len(labels), label=np.array(labels)).balanced("label")
    assert_rounded(source, len(labels) / len(sizes) / sizes[classes], epoch)
    assert np.ptp(np.bincount(classes[drawn(source, epoch)])) <= 1


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_large_sources_with_long_stretches_of_zeros_are_drawn_exactly(scale):
    weights = np.random.default_rng(0).pareto(1.0, 100_000) * (np.arange(100_000) % 9000 > 5000)
    source = numbered(100_000, weight=weights * scale).weighted("weight")
    assert_rounded(source, weights / weights.mean())
    assert 8 * len(source) < view_of(source).nbytes < 9 * len(source)


@pytest.mark.parametrize("kind", ["weighted", "balanced"])
def test_each_epoch_is_a_fresh_and_unbiased_draw_in_a_random_order(kind):
    label = np.arange(600) >= 500
    weight = np.where(label, 3, 0.6)
    source = numbered(600, label=label, weight=weight)
    source = source.weighted("weight") if kind == "weighted" else source.balanced("label")
    epochs = np.array([drawn(source, epoch) for epoch in range(300)])
    counts = np.array([np.bincount(rows, minlength=600) for rows in epochs])
    assert len(np.unique(counts, axis=0)) > 295
    assert np.abs(counts.mean(0) - weight).max() < 0.12  # 4.2 standard deviations
    assert np.abs(label[epochs].mean(0) - 0.5).max() < 0.13
    assert abs(np.mean(label[epochs[:, 1:]] == label[epochs[:, :-1]]) - 0.5) < 0.01
    assert drawn(source, 0, seed=1).tolist() != epochs[1].tolist()


def test_draws_never_change():
    source = numbered(10_000, weight=np.arange(10_000) % 10 / 3, label=np.arange(10_000) ** 2 % 7)
    assert drawn(source.weighted("weight"), 2, seed=1)[:6].tolist() == [
        4478,
        7167,
        537,
        2975,
        489,
        1094,
    ]
    assert drawn(source.balanced("label"), 2, seed=1)[:6].tolist() == [
        2417,
        1739,
        7013,
        5999,
        1994,
        1848,
    ]
    assert view_of(source.weighted("weight")).describe() == [
        ["weighted", "weight", "db740e89e7f8abb3"]
    ]
    assert view_of(source.balanced("label")).describe() == [
        ["balanced", "label", "d674c2e214355f97"]
    ]


def test_draws_compose_with_filters_and_splits_in_either_order():
    words = pa.array(["rare" if i % 10 == 0 else "common" for i in range(2000)])
    source, early = rowdeal.open(pa.table({"id": range(2000), "w": words})), pc.field("id") < 1000
    after = source.filter(early).split(0.8, 0.2)[0].balanced("w")
    before = pickle.loads(pickle.dumps(source.balanced("w").filter(early).split(0.8, 0.2)[0]))
    dealt = epoch_of(after)
    assert dealt.tolist() == epoch_of(before).tolist()
    assert len(dealt) == 800 and np.sum(dealt % 10 == 0) == 400
    rows = rowdeal.Loader(after, 4096).row_indices(0, 0)
    assert after.take(rows)["id"].to_pylist() == dealt.tolist()


def test_a_row_of_no_weight_may_hold_a_bad_value():
    source = rowdeal.open(pa.table({"id": [1, None, 3, 4], "keep": [True, False, False, True]}))
    assert sorted(epoch_of(source.weighted("keep"))) == [1, 1, 4, 4]


def test_the_state_of_other_weights_is_refused():
    weights = np.ones((2, 5000))
    weights[1, 1234] = 2
    first, second = (rowdeal.Loader(numbered(5000, w=w).weighted("w"), 4) for w in weights)
    with pytest.raises(DataError, match="views: saved"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("values", "call", "message"),
    [
        ([1, -2], "weighted", "row 1: the weight in column 'x' is -2"),
        ([1, np.nan], "weighted", "row 1: .* is nan"),
        ([np.inf, 1], "weighted", "row 0: .* is inf"),
        ([1, None], "weighted", "row 1: .* is null"),
        ([0, 0], "weighted", "every weight in column 'x' is 0"),
        (["a", "b"], "weighted", r"must be numbers.*balanced\('x'\)"),
        (["a", None], "balanced", "row 1: column 'x' is null"),
        ([[1], [2]], "balanced", "cannot group rows"),
    ],
)
def test_bad_weights_and_classes_are_refused_at_the_call(values, call, message):
    with pytest.raises(DataError, match=message):
        getattr(rowdeal.open(pa.table({"x": values})), call)("x")


def test_combinations_without_meaning_are_refused():
    source = numbered(10).weighted("id")
    for shuffle in (False, rowdeal.Window(4)):
        with pytest.raises(ValueError, match="no meaning on a weighted source"):
            rowdeal.Loader(source, 2, shuffle=shuffle)
    with pytest.raises(ValueError, match=r"balanced\(\) has no meaning"):
        source.balanced("id")
    with pytest.raises(ValueError, match="would ignore this source's weights"):
        view_of(source).indexed()
