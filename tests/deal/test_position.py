"""Epochs, peeks and `steps`."""

import copy
import pickle

import numpy as np
import pytest

import rowdeal


def make(size=20, batch_size=4, **options):
    return rowdeal.Loader(np.arange(size), batch_size, **options)


def rows(batches):
    return [batch.tolist() for batch in batches]


def expected(epoch, start=0, stop=5):
    return rows(make().row_indices(epoch, step) for step in range(start, stop))


def test_each_pass_is_a_new_epoch_that_its_last_batch_ends():
    loader = make()
    for epoch in range(3):
        seen = [(batch.tolist(), loader.epoch, loader.step) for batch in loader]
        assert [batch for batch, _, _ in seen] == expected(epoch)
        assert [tuple(at) for _, *at in seen] == [(epoch, s) for s in range(1, 5)] + [
            (epoch + 1, 0)
        ]
    assert expected(0) != expected(1)


@pytest.mark.parametrize("batch_size", [4, 20])
def test_a_peek_changes_nothing(batch_size):
    loader = make(batch_size=batch_size)
    before = loader.state_dict()
    peeked = next(iter(loader))
    assert loader.state_dict() == before
    kept = iter(loader)
    assert next(kept).tolist() == peeked.tolist()
    assert rows(loader) == rows(make(batch_size=batch_size))
    del kept
    assert loader.epoch == 1


def test_a_peek_within_a_pass_leaves_that_pass_alone():
    loader, seen = make(), []
    for batch in loader:
        before = loader.state_dict()
        next(iter(loader))
        assert loader.state_dict() == before
        seen.append(batch)
    assert rows(seen) == expected(0)
    assert rows(loader) == expected(1)


def test_a_hundred_peeks_in_a_row_are_an_error_that_names_steps():
    loader = make()
    for _ in range(99):
        next(iter(loader))
    with pytest.raises(RuntimeError, match=r"loader\.steps\(n\)"):
        next(iter(loader))
    for _ in range(120):
        next(iter(loader))
        list(loader)
    assert loader.epoch == 120


def test_a_pass_left_early_keeps_its_state_and_the_next_is_a_new_epoch():
    loader = make()
    for step, _ in enumerate(loader):
        if step == 1:
            break
    assert (loader.epoch, loader.step, loader.state_dict()["position"]) == (0, 2, 8)
    assert rows(loader) == expected(1)


def test_steps_carries_on_across_epochs_and_calls():
    loader = make()
    seen = [batch for n in (0, 1, 1, 2, 7, 4) for batch in loader.steps(n)]
    assert rows(seen) == expected(0) + expected(1) + expected(2)
    assert (loader.epoch, loader.step) == (3, 0)


def test_steps_follows_a_state_loaded_under_way():
    loader = make()
    steps = loader.steps(4)
    next(steps)
    saved = loader.state_dict()
    next(steps)
    loader.load_state_dict(saved)
    assert rows(steps) == expected(0, 1, 3)


def test_set_epoch_and_seek_choose_the_next_pass():
    loader = make()
    for epoch in (4, 4, 1):
        loader.set_epoch(epoch)
        assert rows(loader) == expected(epoch)
    loader.seek(7, 3)
    assert (loader.epoch, loader.step) == (7, 3)
    assert rows(loader) == expected(7, 3)
    loader.seek(2, 5)
    assert rows(loader) == expected(3)
    with pytest.raises(IndexError, match="has 5 steps"):
        loader.seek(0, 6)
    with pytest.raises(IndexError, match="has 5 steps"):
        loader.row_indices(0, 5)


def test_set_epoch_keeps_a_loaded_position_and_refuses_to_go_back():
    first, loader = make(), make()
    first.seek(2, 3)
    loader.load_state_dict(first.state_dict())
    next(iter(loader))
    with pytest.raises(ValueError, match=r"range\(loader\.epoch"):
        loader.set_epoch(0)
    loader.set_epoch(2)
    assert rows(loader) == expected(2, 3)
    loader.set_epoch(0)
    assert rows(loader) == expected(0)


def test_passes_that_run_at_once_are_each_whole():
    loader = make()
    older = iter(loader)
    seen = [next(older), next(older)]
    loader.set_epoch(6)
    newer = iter(loader)
    pairs = list(zip(older, newer, strict=False))
    assert rows(seen + [a for a, _ in pairs]) == expected(0)
    assert rows([b for _, b in pairs] + list(newer)) == expected(6)
    assert loader.epoch == 7


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_carries_on_alone(clone):
    loader = make()
    list(loader.steps(7))
    assert rows(clone(loader).steps(3)) == expected(1, 2)
    assert rows(loader.steps(3)) == expected(1, 2)


def test_short_epochs_are_right_however_they_are_left():
    loader = make()
    for epoch in range(0, 60, 2):
        assert rows(loader) == expected(epoch)
        next(iter(loader))
        assert rows(loader.steps(2)) == expected(epoch + 1, 0, 2)
        if epoch % 3:
            assert rows(loader.steps(3)) == expected(epoch + 1, 2)
