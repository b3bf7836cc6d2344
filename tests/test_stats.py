import json
import time

import numpy as np
import pytest

import rowdeal
from rowdeal.sources.memory import MemoryReader

DATA = {"x": np.arange(400)}


def slowly(batch, rng):
    time.sleep(0.01)
    return batch


def test_a_loader_that_has_not_run_says_so():
    loader = rowdeal.Loader(DATA, 40)
    assert (loader.stats()["waiting"], loader.stats()["advice"]) == (0, "Nothing has run yet.")
    assert repr(loader) == (
        "<rowdeal.Loader of 400 rows in batches of 40, shuffle=True, at epoch 0, step 0>"
    )


def test_the_wait_is_split_into_stages_and_a_slow_transform_is_named():
    with rowdeal.Loader(DATA, 40, transform=slowly, threads=1) as loader:
        list(rowdeal.Loader(DATA, 40))  # loads the kernels
        list(loader)
    stats = json.loads(json.dumps(loader.stats()))
    assert (stats["batches"], stats["rows"], stats["bottleneck"]) == (10, 400, "transform")
    assert list(stats["waiting_for"]) == ["read", "decode", "gather", "transform"]
    assert 0.5 < stats["waiting"] == pytest.approx(sum(stats["waiting_for"].values()))
    assert (
        stats["advice"].startswith("The transform is the bottleneck")
        and ". " not in stats["advice"]
    )
    assert f"waited {stats['waiting']:.0%} of its time (read 0%, " in repr(loader)
    assert repr(loader).endswith(stats["advice"] + ">")


def test_slow_storage_is_named(monkeypatch):
    take = MemoryReader.take_into
    monkeypatch.setattr(MemoryReader, "take_into", lambda *args: slowly(take(*args), None))
    large = np.zeros((8, 1 << 16), np.uint8)  # so each batch is read when it is needed
    list(rowdeal.Loader(large, 8))
    with rowdeal.Loader(large, 4, threads=1) as loader:
        list(loader.steps(24))
    assert loader.stats()["bottleneck"] == "read" and "faster disk" in repr(loader)


def test_a_loop_that_is_slower_than_the_loader_has_nothing_to_change():
    list(rowdeal.Loader(DATA, 400))
    with rowdeal.Loader(DATA, 200) as loader:
        for _ in loader:
            time.sleep(0.05 + 25 * loader.stats()["seconds"]["wait"])
    assert loader.stats()["waiting"] < 0.05 and loader.stats()["bottleneck"] is None
    assert "nothing to change" in repr(loader)
