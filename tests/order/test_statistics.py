"""The shuffle must be indistinguishable from a uniform one. Too even fails, as too uneven does."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from rowdeal.order import make_order

SIZES = [4096, 4097, 5000, 65_536, 100_003, 1_000_000]


def shuffle(size, seed=0, epoch=0, count=None):
    return make_order(True, size, None, seed, epoch, 1).rows(np.arange(count or size))


def assert_plausible(p):
    assert 1e-4 < p < 1 - 1e-4


def assert_independent(first, second):
    table = np.bincount(first * 16 + second, minlength=256).reshape(16, 16)
    assert_plausible(stats.chi2_contingency(table).pvalue)


@pytest.mark.parametrize("size", SIZES)
def test_a_position_says_nothing_of_its_row(size):
    positions, rows = np.arange(size), shuffle(size)
    for a, b in itertools.product([positions * 16 // size, positions % 16], repeat=2):
        assert_independent(a, b[rows])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("lag", [1, 2, 64, 1024])
def test_a_row_says_nothing_of_its_neighbours(size, lag):
    rows = shuffle(size, seed=1)
    assert_independent(rows[:-lag] * 16 // size, rows[lag:] * 16 // size)
    assert_independent(rows[:-lag] % 16, rows[lag:] % 16)


@pytest.mark.parametrize("size", SIZES)
def test_epochs_and_seeds_are_independent(size):
    orders = [shuffle(size, seed, epoch) for seed, epoch in [(0, 0), (0, 1), (1, 0), (1, 1)]]
    for first, second in itertools.combinations(orders, 2):
        assert_independent(first * 16 // size, second * 16 // size)
        assert_independent(first % 16, second % 16)


@pytest.mark.parametrize("size", [4097, 70_000])
def test_rows_stay_put_or_together_as_often_as_by_chance(size):
    orders = [shuffle(size, epoch=epoch) for epoch in range(200)]
    fixed = sum((rows == np.arange(size)).sum() for rows in orders)
    together = sum((np.diff(rows) == 1).sum() for rows in orders)
    for count in (fixed, together):
        assert_plausible(stats.poisson.cdf(count, len(orders)))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_permutation_of_a_few_rows_is_as_likely(size):
    counts = Counter(tuple(shuffle(size, epoch=epoch).tolist()) for epoch in range(6000))
    assert set(counts) == set(itertools.permutations(range(size)))
    assert_plausible(stats.chisquare(list(counts.values())).pvalue)


@pytest.mark.parametrize("size", [21, 4097, 2**33 + 1])
def test_the_first_rows_are_uniform_over_seeds(size):
    firsts = np.array([shuffle(size, seed, count=2) for seed in range(6000)])
    bins = 21 if size == 21 else 17
    for values in (firsts[:, 0] * bins // size, firsts[:, 1] % bins):
        assert_plausible(stats.chisquare(np.bincount(values)).pvalue)
