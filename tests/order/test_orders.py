import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowdeal import Window
from rowdeal.order import make_order


def shuffled(size, count, seed=0, epoch=0):
    return make_order(True, size, None, seed, epoch, 1).rows(np.arange(count)).tolist()


def windowed(groups, rows, lanes, seed=0, epoch=0):
    return make_order(Window(rows), groups[-1], lambda: np.array(groups), seed, epoch, lanes)


def test_orders_that_saved_states_point_into_never_change():
    assert shuffled(10, 10) == [2, 3, 8, 6, 1, 9, 5, 7, 0, 4]
    assert shuffled(10, 10, seed=7, epoch=3) == [3, 4, 1, 6, 2, 8, 7, 5, 0, 9]
    assert shuffled(4097, 6) == [2806, 606, 2807, 2844, 143, 3071]
    assert shuffled(10_000_000, 4) == [4553652, 5607040, 2629631, 107080]
    assert shuffled(2**32 + 5, 3) == [3236368747, 3742310505, 3101871429]
    assert shuffled(2**48, 2) == [22062850618533, 203180817455726]
    small = windowed([0, 3, 7, 9, 14], 4, 2).rows(np.arange(14))
    assert small.tolist() == [8, 10, 0, 9, 1, 5, 7, 6, 3, 13, 4, 11, 2, 12]
    large = windowed([0, 7000, 9000, 30000], 5000, 2, seed=1, epoch=2).rows(np.arange(6))
    assert large.tolist() == [8651, 26298, 8499, 22798, 7875, 24359]


@given(st.integers(1, 70_000), st.integers(-5, 2**70), st.integers(0, 1000))
def test_a_shuffle_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(size, size, seed, epoch)) == list(range(size))


@pytest.mark.parametrize("size", [2**31 + 1, 2**32, 2**32 + 5, 10**12, 2**62 - 1])
def test_huge_orders_need_no_table_and_reach_every_part(size):
    positions = np.concatenate([np.arange(50_000), size - 1 - np.arange(50_000)])
    rows = make_order(True, size, None, 0, 0, 1).rows(positions)
    assert len(np.unique(rows)) == len(rows)
    assert rows.min() >= 0 and rows.max() < size
    assert np.bincount(rows // -(-size // 10)).min() > 9500


@given(st.integers(1, 300), st.integers(1, 9))
def test_lanes_are_contiguous_and_equal_within_a_row(size, lanes):
    rows = make_order(False, size, None, 0, 0, lanes).rows(np.arange(size))
    assert np.concatenate([rows[lane::lanes] for lane in range(lanes)]).tolist() == [*range(size)]


@given(st.lists(st.integers(0, 40), min_size=1).filter(sum), st.integers(1, 50), st.integers(1, 5))
def test_a_window_order_is_a_permutation_however_it_is_asked_for(sizes, reach, lanes):
    order = windowed(np.cumsum([0, *sizes]).tolist(), reach, lanes)
    rows = order.rows(np.arange(order.size))
    assert sorted(rows) == list(range(order.size))
    for stride in (2, lanes):
        assert order.rows(np.arange(0, order.size, stride)).tolist() == rows[::stride].tolist()


def test_a_window_holds_few_row_groups_and_shuffles_within_them():
    groups = list(range(0, 10_001, 100))
    rows = windowed(groups, 500, 1).rows(np.arange(10_000)).reshape(-1, 500)
    assert {len(set(window // 100)) for window in rows} == {5}
    assert (np.diff(rows) == 1).mean() < 0.01
    assert set(rows[0]) != set(windowed(groups, 500, 1, epoch=1).rows(np.arange(500)))
