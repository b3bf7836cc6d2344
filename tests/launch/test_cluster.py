import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import redirect_stdout

import numpy as np
import pyarrow as pa
import pytest

import launching
import rowdeal
import rowdeal.ray
from launching import eventually, is_gone, recorded_pids, write
from ray_cluster import leftovers, start_cluster

pytestmark = pytest.mark.slow
ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(nodes=2, cpus=2) as started:
        yield started


@pytest.fixture(autouse=True)
def nothing_is_left(cluster):
    yield
    assert leftovers() == {}


def test_a_script_its_siblings_and_its_inputs_reach_every_node(tmp_path, capsys):
    write(tmp_path, "models/linear.py", "NAME = 'linear'")
    script = write(
        tmp_path,
        "train.py",
        """
        import atexit, os, sys, threading
        import ray, rowdeal
        from models import linear

        context = rowdeal.get_context()
        print("hello")
        os.write(2, b"no newline")
        log = open(f"{sys.argv[1]}/log-{context.rank}", "w")
        threading.Timer(0.2, log.write, ["thread "]).start()
        atexit.register(log.write, "exit")
        rows = context.inputs["rows"]
        context.set_result({
            "node": ray.get_runtime_context().get_node_id(), "local": context.local_rank,
            "main": __name__, "model": (linear.NAME, linear.__file__),
            "mode": os.stat(os.path.dirname(os.path.dirname(__file__))).st_mode & 0o777,
            "rows": rows.take([7, 1 << 19]).to_pydict(),
            "shared": rowdeal.sources.view_of(rows).reader.shared,
            "reference": ray.get(context.inputs["settings"]["reference"]),
        })
        """,
    )
    inputs = {"rows": {"x": np.arange(1 << 20)}, "settings": {"reference": ray.put("kept")}}
    results = rowdeal.run_script(script, 3, inputs=inputs, args=[tmp_path], backend="ray")
    del inputs
    nodes = [result["node"] for result in results]
    assert len(set(nodes)) == 2 and nodes[0] != nodes[2]
    out, err = capsys.readouterr()
    for rank, result in enumerate(results):
        assert result["local"] == nodes[:rank].count(nodes[rank])
        assert (result["main"], result["reference"], result["mode"]) == ("__main__", "kept", 0o700)
        assert result["rows"] == {"x": [7, 1 << 19]} and result["shared"]
        name, file = result["model"]
        assert name == "linear" and not os.path.exists(file)  # a copy, since deleted
        assert f"[rank {rank}] hello\n" in out and f"[rank {rank}] no newline\n" in err
        assert (tmp_path / f"log-{rank}").read_text() == "thread exit"


def test_loaders_read_the_shared_copy_wait_for_no_rank_and_resume_after_a_restart(tmp_path):
    launching.check_loaders(tmp_path, "ray")


def test_data_in_the_cluster_is_an_input_and_goes_with_its_last_reference():
    def train():
        loaders = [rowdeal.Loader(source, 100_000) for source in rowdeal.get_context().inputs]
        return np.concatenate(list(loaders[0])), next(iter(loaders[1]))["id"]

    source = rowdeal.ray.distribute(np.arange(400_000))
    dataset = ray.data.from_arrow(pa.table({"id": range(50)}))
    for index in (0, 1):
        with pytest.raises(ValueError, match='launch with backend="ray"'):
            rowdeal.run_script(train, inputs=[(source, dataset)[index]])
    results = rowdeal.run_script(train, 2, inputs=[source, dataset], backend="ray")
    for parts, count in zip(zip(*results, strict=True), (400_000, 50), strict=True):
        np.testing.assert_array_equal(np.sort(np.concatenate(parts)), np.arange(count))
    del dataset
    for named in ray.util.list_named_actors(all_namespaces=True):  # Ray Data's own, which it keeps
        ray.kill(ray.get_actor(**named))
    assert leftovers(0).keys() >= {"bytes"}
    del source
    assert leftovers() == {}


def test_a_crash_is_retried_and_the_last_failure_raised(capsys):
    def train():
        context = rowdeal.get_context()
        if context.rank == 0:
            threading.Event().wait()
        if context.attempt == 0:
            print("last words")
            os.kill(os.getpid(), signal.SIGKILL)
        raise LookupError(len(context.inputs[0]))

    with pytest.raises(rowdeal.WorkerError, match="rank 1 raised LookupError: 200000") as caught:
        rowdeal.run_script(train, 2, inputs=[np.ones(200_000)], backend="ray", retries=1)
    assert "raise LookupError" in caught.value.traceback
    out, err = capsys.readouterr()
    assert "[rank 1] last words" in out and "rank 1 died" in err
    assert leftovers() == {}  # although the error, and so its frames, are still held


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_interrupted_or_killed_driver(tmp_path, number):
    script = write(tmp_path, "train.py", launching.STUBBORN)
    command = [sys.executable, write(tmp_path, "driver.py", launching.DRIVER), script, tmp_path]
    with subprocess.Popen([*command, "ray"]) as driver:  # it connects through RAY_ADDRESS
        try:
            assert eventually(lambda: len(recorded_pids(tmp_path)) == 4, 120)
        finally:
            driver.send_signal(number)
    assert eventually(lambda: all(map(is_gone, recorded_pids(tmp_path))))
    assert eventually(lambda: not os.path.exists((tmp_path / "script-0").read_text()))


def test_what_the_cluster_cannot_run_is_refused_at_once():
    for arguments, error, message in [
        ({"n_workers": 5}, ValueError, "room for 4 workers"),
        ({"cpus_per_worker": 3}, ValueError, "room for 0 workers with 3 CPUs"),
        ({"gpus_per_worker": 1}, ValueError, "it has 4 CPUs and 0 GPUs"),
        ({"inputs": [np.ones(200_000), threading.Lock()]}, TypeError, "input 1 cannot be pickled"),
        ({"inputs": [ray.put(1)], "backend": "local"}, ValueError, 'launch with backend="ray"'),
    ]:
        with pytest.raises(error, match=message):
            rowdeal.run_script(lambda: None, **({"backend": "ray"} | arguments))


def test_a_busy_cluster_is_not_awaited_for_ever(monkeypatch):
    monkeypatch.setattr("rowdeal.launch.cluster.RESERVE_SECONDS", 1)
    taken = ray.util.placement_group([{"CPU": 1}])
    assert taken.wait(30)
    with pytest.raises(TimeoutError, match="no room for 4 workers"):
        rowdeal.run_script(lambda: None, 4, backend="ray")
    ray.util.remove_placement_group(taken)


def test_no_cluster_is_an_error_and_none_is_started(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        for address in ("", "local", f"127.0.0.1:{closed.getsockname()[1]}"):
            patch.setenv("RAY_ADDRESS", address)
            with pytest.raises(ConnectionError, match="RAY_ADDRESS"):
                rowdeal.run_script(lambda: None, backend="ray")
    monkeypatch.undo()


def test_distributed_data_parallel_trains(tmp_path):
    launching.skip_without("torch")
    launching.check_training(launching.DDP, tmp_path, "ray")


def test_multi_worker_tensorflow_trains(tmp_path):
    launching.skip_without("tensorflow")
    launching.check_training(launching.MULTI_WORKER_TENSORFLOW, tmp_path, "ray")


def test_gpus_are_reserved_and_a_lost_node_fails_the_launch(cluster):
    node = cluster.add_node(num_cpus=2, num_gpus=2)

    def train():
        print(f"GPU {os.environ['CUDA_VISIBLE_DEVICES']}")
        threading.Event().wait()

    class Watcher(list):
        def write(self, text):
            if not text.startswith("[rank"):
                return
            self += text.splitlines()
            if len(self) == 2:
                cluster.remove_node(node, allow_graceful=False)

        def flush(self):
            pass

    with redirect_stdout(Watcher()) as lines, pytest.raises(rowdeal.WorkerError, match="node"):
        rowdeal.run_script(train, 2, backend="ray")
    assert sorted(line[-5:] for line in lines) == ["GPU 0", "GPU 1"]
