import gc
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import launching
import rowdeal
from launching import eventually, is_gone, recorded_pids, write

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_is_left():
    process = psutil.Process()
    gc.collect()
    children, files = set(process.children()), process.num_fds()
    yield
    assert set(process.children()) <= children
    assert process.num_fds() <= files


def test_a_script_gets_its_arguments_siblings_and_place_and_streams_its_output(tmp_path, capsys):
    write(tmp_path, "scores/kinds.py", "class Score(float): ...")
    script = write(
        tmp_path,
        "train.py",
        """
        import os, sys
        import rowdeal
        from rowdeal.ranks import find_ranks
        from scores.kinds import Score

        if __name__ == "__main__":
            context = rowdeal.get_context()
            assert "ray" not in sys.modules
            print("to", "stdout é")
            os.write(2, b"native \\xff\\nbar 1\\rbar 2")
            if context.rank != 2:
                context.set_result("replaced")
                context.set_result({
                    "argv": sys.argv, "file": __file__, "score": Score(context.rank),
                    "place": (context.rank, context.world_size, context.local_rank),
                    "found": find_ranks(None, None).rank, "inputs": context.inputs,
                    "big": bytes(300_000),
                })
            os._exit(0) if context.rank == 1 else sys.exit()
        """,
    )
    results = rowdeal.run_script(script, 3, args=["--lr", 0.1, "$(a b)"], inputs=[{"lr": 1}, "x"])
    assert results[2] is None
    for rank, result in enumerate(results[:2]):
        assert result["argv"] == [str(script), "--lr", "0.1", "$(a b)"]
        assert result["file"] == str(script)
        assert (result["place"], result["found"]) == ((rank, 3, rank), rank)
        assert (type(result["score"]).__name__, result["score"]) == ("Score", rank)
        assert (result["inputs"], len(result["big"])) == ([{"lr": 1}, "x"], 300_000)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[rank {rank}] to stdout é" for rank in range(3)]
    for line in ("native \ufffd\n", "bar 1\r", "bar 2\n"):
        assert f"[rank 1] {line}" in err


def test_an_open_file_or_a_function_is_a_script_too(tmp_path):
    write(tmp_path, "beside.py", "VALUE = 7")
    text = "import beside, rowdeal; rowdeal.get_context().set_result(beside.VALUE)"
    with write(tmp_path, "train.py", text).open("rb") as file:
        assert rowdeal.run_script(file) == [7]
    scale = 10

    def train(offset):
        return rowdeal.get_context().rank * scale + offset

    assert rowdeal.run_script(train, 2, args=[0.5]) == [0.5, 10.5]


def test_output_arrives_while_the_script_runs(tmp_path, monkeypatch):
    class Notebook(io.StringIO):
        def write(self, text):
            (tmp_path / "seen").touch()
            return super().write(text)

    monkeypatch.setattr(sys, "stdout", Notebook())
    text = "import os, sys\nprint('hello')\nwhile not os.path.exists(sys.argv[1]): pass"
    rowdeal.run_script(io.StringIO(text), args=[tmp_path / "seen"])
    assert sys.stdout.getvalue() == "[rank 0] hello\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_and_their_spawned_children_map_one_private_copy(tmp_path):
    script = write(
        tmp_path,
        "train.py",
        """
        import multiprocessing, os, pickle
        import rowdeal

        def backing(source):
            address = source.to_arrow()["data"].chunk(0).buffers()[1].address
            for line in open("/proc/self/maps"):
                span, mode, _, _, inode, *_ = line.split()
                if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
                    return mode, inode, source.take([5]).to_pydict()

        def child(source, pipe):
            pipe.send(backing(source))

        if __name__ == "__main__":
            context = rowdeal.get_context()
            source = context.inputs["a"]
            ours, theirs = multiprocessing.Pipe()
            spawn = multiprocessing.get_context("spawn")
            spawn.Process(target=child, args=(source, theirs)).start()
            store = rowdeal.sources.view_of(source).reader._store
            status = os.fstat(store.descriptor)
            context.set_result((backing(source), ours.recv(), status, source))
        """,
    )
    array = np.arange(1 << 20)
    results = rowdeal.run_script(script, 2, inputs={"a": array, "again": array})
    for own, childs, status, returned in results:
        assert own == childs == ("r--s", str(results[0][2].st_ino), {"data": [5]})
        assert (status.st_nlink, status.st_mode & 0o077) == (0, 0)
        assert status.st_size < 1.1 * array.nbytes
        np.testing.assert_array_equal(returned.to_numpy(), array)


def test_loaders_read_the_shared_copy_wait_for_no_rank_and_resume_after_a_restart(tmp_path):
    launching.check_loaders(tmp_path, "local")


def test_the_first_failure_stops_the_rest_and_comes_with_its_traceback(tmp_path):
    text = launching.STUBBORN.replace(
        "    time.sleep(300)\n",
        """
    import atexit
    atexit.register(lambda: open(f"{sys.argv[1]}/wound-up-{context.rank}", "w").close())
    while context.rank != 1 or sum(name[:4] == "pid-" for name in os.listdir(sys.argv[1])) < 4:
        time.sleep(0.01)
    {}["missing"]
""",
    )
    with pytest.raises(rowdeal.WorkerError, match="rank 1 raised KeyError: 'missing'") as caught:
        rowdeal.run_script(write(tmp_path, "train.py", text), 2, args=[tmp_path])
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.rank == 1
    assert '{}["missing"]' in error.traceback and "job.py" not in error.traceback
    assert eventually(lambda: all(map(is_gone, recorded_pids(tmp_path))), 2)
    assert (tmp_path / "wound-up-1").exists()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("sys.exit(3)", r"rank 0 called sys.exit\(3\)"),
        ("os._exit(4)", "rank 0 exited with status 4"),
        ("rowdeal.get_context().set_result(sys.stdin)", "the result cannot be pickled"),
    ],
)
def test_every_way_to_fail_is_reported(statement, message):
    with pytest.raises(rowdeal.WorkerError, match=message):
        rowdeal.run_script(io.StringIO(f"import os, sys, rowdeal\n{statement}"))


def test_a_killed_worker_is_blamed_rather_than_the_peer_that_lost_it(tmp_path):
    os.mkfifo(link := tmp_path / "link")

    def train():
        rank = rowdeal.get_context().rank
        with open(link, "w" if rank else "r") as peer:
            if not rank:
                peer.read()
                raise ConnectionResetError
        time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(rowdeal.WorkerError, match="rank 1 was killed by SIGKILL"):
        rowdeal.run_script(train, 2)


def test_retries_restart_every_worker_until_they_run_out(capsys):
    def train(needed):
        context = rowdeal.get_context()
        if context.attempt < needed:
            context.set_result("stale")
            assert context.rank, f"attempt {context.attempt}"
        elif not context.rank:
            return context.attempt, len(context.inputs[0])

    assert rowdeal.run_script(train, 2, args=[1], inputs=[np.ones(3)], retries=5) == [(1, 3), None]
    assert "restart 1 of 5" in capsys.readouterr().err
    with pytest.raises(rowdeal.WorkerError, match="attempt 1"):
        rowdeal.run_script(train, args=[2], retries=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_interrupted_or_killed_driver(tmp_path, number):
    script = write(tmp_path, "train.py", launching.STUBBORN)
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, write(tmp_path, "driver.py", launching.DRIVER), script, tmp_path]
    with subprocess.Popen([*command, "local"], env={**os.environ, "TMPDIR": scratch}) as driver:
        try:
            assert eventually(lambda: len(recorded_pids(tmp_path)) == 4)
            family = [psutil.Process(driver.pid), *map(psutil.Process, recorded_pids(tmp_path))]
            assert not any(process.net_connections() for process in family)
        finally:
            driver.send_signal(number)
    assert driver.returncode == -number
    assert eventually(lambda: all(map(is_gone, recorded_pids(tmp_path))), 20)
    assert not os.listdir(scratch)


def test_each_worker_has_its_own_gpus(monkeypatch):
    def train():
        from rowdeal.ranks import find_ranks

        ranks = find_ranks(None, None)
        assert (ranks.local_rank, ranks.local_size) == (rowdeal.get_context().local_rank, 2)
        assert "TORCHELASTIC_USE_AGENT_STORE" not in os.environ
        assert len(set(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"])) == 2
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LOCAL_RANK"]

    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert rowdeal.run_script(train, 2) == [("4", "0"), ("5", "0")]
    assert rowdeal.run_script(train, 2, gpus_per_worker=2) == [("4,5", "0"), ("6,7", "0")]
    assert rowdeal.run_script(train, 2, gpus_per_worker=0) == [("", "0"), ("", "1")]


def test_more_gpus_than_exist_are_refused(tmp_path, monkeypatch):
    write(tmp_path, "nvidia-smi", "#!/bin/sh\necho 0; echo 1").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ValueError, match="need 3, but this machine shows 2"):
        rowdeal.run_script(lambda: None, 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(ValueError, match="need 1, but this machine shows 0"):
        rowdeal.run_script(lambda: None, gpus_per_worker=1)


def test_the_local_back_end_needs_no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert rowdeal.run_script(
        lambda: len(rowdeal.get_context().inputs[0]), inputs=[np.ones(3)]
    ) == [3]
    with pytest.raises(ModuleNotFoundError, match=r"rowdeal\[ray\]"):
        rowdeal.run_script(lambda: None, backend="ray")


def test_an_input_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match="input 'lock' cannot be pickled"):
        rowdeal.run_script(lambda: None, inputs={"x": np.ones(3), "lock": threading.Lock()})


def test_distributed_data_parallel_trains(tmp_path):
    launching.skip_without("torch")
    launching.check_training(launching.DDP, tmp_path, "local")


def test_multi_worker_tensorflow_trains(tmp_path):
    launching.skip_without("tensorflow")
    launching.check_training(launching.MULTI_WORKER_TENSORFLOW, tmp_path, "local")


def test_jax_initializes_without_arguments(tmp_path):
    launching.skip_without("jax")
    assert rowdeal.run_script(write(tmp_path, "train.py", launching.JAX), 2) == [[0, 1], [0, 1]]
