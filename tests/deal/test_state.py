import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowdeal

DATA = {"a": np.arange(100), "b": np.arange(100) / 4}
FORMAT_1 = {
    "format": 1,
    "epoch": 1,
    "position": 32,
    "seed": 3,
    "shuffle": True,
    "lanes": 1,
    "data": {
        "rows": 100,
        "columns": ["a", "b"],
        "views": [],
        "sampled_rows": [0, 6, 13, 19, 26, 33, 39, 46, 52, 59, 66, 72, 79, 85, 92, 99],
        "values": {"a": "ef88ab3ae266", "b": "ebc9f7bac56e"},
    },
}


def run(size, world_size, batch_size, steps, state=None, **options):
    """The real rows of each step over all ranks, and the state after them."""
    dealt, states = [], []
    for rank in range(world_size):
        loader = rowdeal.Loader(
            np.arange(size),
            batch_size,
            columns=("data", rowdeal.not_padding()),
            rank=rank,
            world_size=world_size,
            **options,
        )
        if state:
            loader.load_state_dict(json.loads(state))
        batches = loader if steps is None else loader.steps(steps)
        dealt.append([rows[real].tolist() for rows, real in batches])
        states.append(json.dumps(loader.state_dict()))
    assert len(set(states)) == 1
    return [
        sorted(row for rows in step for row in rows) for step in zip(*dealt, strict=True)
    ], states[0]


def test_a_state_of_format_1_opens_at_its_row():
    loader = rowdeal.Loader(DATA, 8, seed=3)
    loader.load_state_dict(FORMAT_1)
    assert loader.state_dict() == FORMAT_1
    assert next(iter(loader))["a"].tolist() == [81, 14, 26, 56, 34, 82, 91, 21]


@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize("shuffle", [True, False, rowdeal.Window(9)])
def test_stopping_at_every_step_and_resuming_twice_equals_the_unbroken_run(shuffle, last):
    options = {"shuffle": shuffle, "last": last}
    unbroken, end = run(41, 2, 6, 10, **options)
    for stop in range(9):
        first, state = run(41, 2, 6, stop, **options)
        second, state = run(41, 3, 4, 2, state, **options)
        third, state = run(41, 1, 12, 8 - stop, state, **options)
        assert first + second + third == unbroken
        assert state == end


@settings(max_examples=40)
@given(st.integers(30, 120), st.data(), st.sampled_from([True, False, rowdeal.Window(9)]))
def test_an_epoch_resumed_with_any_batches_deals_the_rest_once(size, data, shuffle):
    world_size, batch_size = data.draw(st.integers(1, 4)), data.draw(st.integers(2, 6))
    stop = data.draw(st.integers(0, (size - 1) // (world_size * batch_size)))
    first, state = run(size, world_size, batch_size, stop, shuffle=shuffle)
    world_size, batch_size = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 9))
    rest, state = run(size, world_size, batch_size, None, state, shuffle=shuffle, last="pad")
    assert sorted(row for step in first + rest for row in step) == [*range(size)]
    assert json.loads(state)["epoch"] == 1


def test_the_last_two_steps_share_their_rows_after_a_resume_too():
    unbroken, _ = run(25, 3, 4, 6)
    for stop in range(6):
        first, state = run(25, 3, 4, stop)
        assert first + run(25, 3, 4, 6 - stop, state)[0] == unbroken


def test_row_indices_follows_a_run_resumed_with_another_batch_size():
    loader = rowdeal.Loader(DATA, 7, seed=3)
    loader.load_state_dict(FORMAT_1)
    start = loader.step
    for step, batch in enumerate(loader, start):
        assert batch["a"].tolist() == loader.row_indices(1, step).tolist()
    assert step + 1 == len(loader)


def test_a_resumed_rest_that_drop_leaves_out_moves_on_to_the_next_epoch():
    loader = rowdeal.Loader(DATA, 80, seed=3, last="drop")
    loader.load_state_dict(FORMAT_1)
    assert (loader.epoch, loader.step) == (2, 0)
    assert [batch["a"].tolist() for batch in loader] == [loader.row_indices(2, 0).tolist()]


def test_a_state_follows_its_data_to_another_place(tmp_path):
    pq.write_table(pa.table(DATA), tmp_path / "here.parquet", row_group_size=30)
    loader = rowdeal.Loader(tmp_path / "here.parquet", 8, shuffle=rowdeal.Window(20))
    list(loader.steps(3))
    state = loader.state_dict()
    moved = rowdeal.Loader(
        shutil.copy(tmp_path / "here.parquet", tmp_path / "there"), 8, shuffle=rowdeal.Window(20)
    )
    moved.load_state_dict(state)
    assert next(iter(moved))["a"].tolist() == loader.row_indices(0, 3).tolist()
    assert str(tmp_path) not in json.dumps(state)
    with pytest.raises(ValueError, match=r"saved .*'row_groups': 4.* current .*'row_groups': 1"):
        rowdeal.Loader(DATA, 8, shuffle=rowdeal.Window(20)).load_state_dict(state)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {"seed": 4}, "seed: saved 3, current 4"),
        (DATA, {"seed": 3, "shuffle": False}, "shuffle: saved True, current False"),
        ({k: v[:99] for k, v in DATA.items()}, {"seed": 3}, "rows: saved 100, current 99"),
        ({k: v[::-1] for k, v in DATA.items()}, {"seed": 3}, "other data"),
    ],
)
def test_a_state_of_other_data_or_another_order_is_refused(data, options, message):
    loader = rowdeal.Loader(data, 8, **options)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(FORMAT_1)
    assert (loader.epoch, loader.step) == (0, 0)


@pytest.mark.parametrize("key", FORMAT_1)
@pytest.mark.parametrize("value", [..., None, -1, "1", 1.5, [], 2**70])
def test_a_damaged_state_is_refused(key, value):
    state = {k: v for k, v in {**FORMAT_1, key: value}.items() if v is not ...}
    with pytest.raises(ValueError, match="the state"):
        rowdeal.Loader(DATA, 8, seed=3).load_state_dict(state)


def test_a_state_from_a_later_release_or_past_the_end_is_refused():
    loader = rowdeal.Loader(DATA, 8, seed=3)
    with pytest.raises(ValueError, match="upgrade rowdeal"):
        loader.load_state_dict({**FORMAT_1, "format": 2})
    with pytest.raises(ValueError, match="position is 100"):
        loader.load_state_dict({**FORMAT_1, "position": 100})
    with pytest.raises(TypeError, match="state_dict"):
        loader.load_state_dict("{}")


@pytest.mark.parametrize(("rows", "batch_size", "padded_steps"), [(103, 5, 1), (108, 1, 2)])
def test_a_rest_too_short_for_the_ranks_names_remedies_that_work(rows, batch_size, padded_steps):
    saved = rowdeal.Loader(np.arange(rows), 101).state_at(0, 1)

    def resumed(last):
        columns = ("data", rowdeal.not_padding())
        loader = rowdeal.Loader(
            np.arange(rows), batch_size, columns=columns, rank=3, world_size=4, last=last
        )
        loader.load_state_dict(saved)
        return loader

    loader = resumed("keep")
    with pytest.raises(ValueError, match=r"resumes at position 101 .*last='pad'.*seek"):
        list(loader)
    loader.seek(saved["epoch"] + 1)
    assert loader.epoch == 1 and len(list(loader)) == len(loader)
    assert len(list(resumed("pad"))) == padded_steps
    assert list(resumed("drop"))
