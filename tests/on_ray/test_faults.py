import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowdeal
from ray_cluster import leftovers, start_cluster
from rowdeal.ray import distribute
from rowdeal.sources import view_of

pytestmark = pytest.mark.slow
ray = pytest.importorskip("ray")

ROWS = 400_000


def test_without_a_cluster_none_is_started(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(ConnectionError, match=r"distribute needs a running cluster.*ray\.init"):
        distribute(np.arange(10))
    assert not ray.is_initialized()


def test_lost_rows_are_rebuilt_from_files_and_otherwise_named_in_an_error(tmp_path):
    table = pa.table({"id": np.arange(ROWS), "x": np.random.default_rng(0).random(ROWS)})
    for name in ("kept", "deleted"):
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=25_000)
    expected = list(rowdeal.Loader(tmp_path / "kept.parquet", 1000))

    with start_cluster(nodes=1, cpus=1) as cluster:
        doomed = cluster.add_node(num_cpus=1, object_store_memory=150 << 20)
        kept, deleted = (distribute(tmp_path / f"{name}.parquet") for name in ("kept", "deleted"))
        from_memory = distribute(table)
        (tmp_path / "deleted.parquet").unlink()

        # Rows outlive the process that serves them, even those that could not be rebuilt.
        # Not the doomed node's: it might restart on the other one, and copy its rows to safety.
        nodes = view_of(from_memory).reader._exchange.nodes
        holders = {ray.get(node.holder.node.remote()): node.holder for node in nodes}
        del holders[doomed.node_id]
        ray.kill(holders.popitem()[1], no_restart=False)
        del nodes
        assert from_memory.take([0, ROWS - 1]).equals(table.take([0, ROWS - 1]))

        busy = ray.util.placement_group([{"CPU": 1}] * 2)  # as trainers would
        assert busy.wait(60)

        with rowdeal.Loader(kept, 1000, memory="8MB") as loader:
            batches = list(loader.steps(50))
            assert loader.stats()["ray_bytes"] < ROWS * 11 / 2, "most rows are yet to be fetched"
            cluster.remove_node(doomed, allow_graceful=False)
            batches += loader.steps(len(expected) - 50)
        for ours, theirs in zip(batches, expected, strict=True):
            assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)

        with pytest.raises(rowdeal.DataError, match="cannot be rebuilt: they came from memory"):
            list(rowdeal.Loader(from_memory, 1000))
        with pytest.raises(rowdeal.DataError, match=r"cannot be rebuilt: .*deleted\.parquet"):
            list(rowdeal.Loader(deleted, 1000))
        ray.util.remove_placement_group(busy)
        del deleted, from_memory, kept, loader
        assert leftovers() == {}

        @ray.remote(num_cpus=0)
        class Owner:
            def source(self):
                return distribute(np.arange(1000))

        owner = Owner.remote()
        orphan = ray.get(owner.source.remote())
        assert orphan.take([7]).to_pydict() == {"data": [7]}
        ray.kill(owner)
        with pytest.raises(rowdeal.DataError, match="the process that distributed it has ended"):
            for _ in range(600):  # the holder outlives its owner by a moment
                orphan.take([7])
                time.sleep(0.1)

    with pytest.raises(rowdeal.DataError, match=r"has left, by ray\.shutdown"):
        orphan.take([7])
    assert not ray.is_initialized()
