"""Which rows each rank gets."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import rowdeal

shuffles = st.sampled_from([True, False, rowdeal.Window(7)])
COLUMNS = ("data", rowdeal.not_padding())


def epoch(size, batch_size, world_size, **options):
    """For each rank, its steps as (rows, real)."""
    ranks = []
    for rank in range(world_size):
        loader = rowdeal.Loader(
            np.arange(size),
            batch_size,
            columns=COLUMNS,
            rank=rank,
            world_size=world_size,
            **options,
        )
        steps = list(loader)
        assert len(steps) == len(loader)
        for step, (rows, _) in enumerate(steps):
            assert rows.tolist() == loader.row_indices(0, step).tolist()
        ranks.append(steps)
    return ranks


def dealable(size, batch_size, world_size):
    return size >= -(-size // (batch_size * world_size)) * world_size


@given(st.integers(1, 150), st.integers(1, 9), st.integers(1, 6), shuffles)
def test_keep_deals_every_row_once_in_equal_steps(size, batch_size, world_size, shuffle):
    if not dealable(size, batch_size, world_size):
        with pytest.raises(ValueError, match="last='drop' or last='pad'"):
            epoch(size, batch_size, world_size, shuffle=shuffle)
        return
    ranks = epoch(size, batch_size, world_size, shuffle=shuffle)
    assert {len(steps) for steps in ranks} == {-(-size // (batch_size * world_size))}
    assert all(0 < len(rows) <= batch_size for steps in ranks for rows, _ in steps)
    assert all(len(rows) == batch_size for steps in ranks for rows, _ in steps[:-2])
    assert sorted(row for steps in ranks for rows, _ in steps for row in rows) == [*range(size)]


@given(st.integers(1, 150), st.integers(1, 9), st.integers(1, 6), shuffles)
def test_pad_fills_every_batch_and_marks_what_it_adds(size, batch_size, world_size, shuffle):
    ranks = epoch(size, batch_size, world_size, shuffle=shuffle, last="pad")
    assert {len(steps) for steps in ranks} == {-(-size // (batch_size * world_size))}
    assert {len(rows) for steps in ranks for rows, _ in steps} == {batch_size}
    real = [row for steps in ranks for rows, real in steps for row in rows[real]]
    assert sorted(real) == [*range(size)]


@given(st.integers(1, 150), st.integers(1, 9), st.integers(1, 6), shuffles)
def test_drop_deals_full_batches_and_no_row_twice(size, batch_size, world_size, shuffle):
    assume(size >= batch_size * world_size)
    ranks = epoch(size, batch_size, world_size, shuffle=shuffle, last="drop")
    assert {len(steps) for steps in ranks} == {size // (batch_size * world_size)}
    rows = {row for steps in ranks for rows, _ in steps for row in rows}
    assert len(rows) == size - size % (batch_size * world_size)


@given(st.integers(12, 200), st.sampled_from(["keep", "drop", "pad"]), st.integers(0, 9))
def test_one_global_batch_gives_the_same_steps_on_any_world_size(size, last, seed):
    def steps(world_size):
        ranks = epoch(size, 12 // world_size, world_size, last=last, seed=seed)
        found = [
            sorted(row for rows, _ in step for row in rows) for step in zip(*ranks, strict=True)
        ]
        return found[:-2] if last == "keep" else found

    assert steps(1) == steps(2) == steps(3) == steps(6)


def test_unshuffled_ranks_concatenate_to_source_order():
    ranks = epoch(103, 8, 4, shuffle=False)
    assert [row for steps in ranks for rows, _ in steps for row in rows] == [*range(103)]


def test_rows_are_counted_past_32_bits():
    size = 2**33 + 7
    data = np.broadcast_to(np.int8(1), size)
    loader = rowdeal.Loader(data, 1000, columns=rowdeal.row_index(), rank=2, world_size=3)
    loader.seek(5, len(loader) - 2)
    first, last = loader
    assert first.max() > 2**32
    assert last.tolist() == loader.row_indices(5, len(loader) - 1).tolist()
