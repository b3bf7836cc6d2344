"""Long runs, many loaders, killed ranks and a read-only install."""

import gc
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import rowdeal
from fetching import assert_is_rows, make_table, write_files
from rowdeal.fetch import choose

pytestmark = pytest.mark.slow

TABLE = make_table(20_000)
COLUMNS = ["id", "growing", "value", "tokens"]
FETCHERS = {
    "resident": {},
    "spill": {"memory": "900kB"},
    "stream": {"shuffle": rowdeal.Window(500), "memory": "1MiB"},
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(choose, "SMALL_BYTES", 0)
    return write_files(TABLE, tmp_path / "data")


def usage():
    process = psutil.Process()
    return (
        process.memory_info().rss,
        process.num_threads(),
        process.num_fds(),
        len(gc.get_objects()),
    )


def assert_flat(before, after):
    memory, threads, descriptors, objects = (b - a for a, b in zip(before, after, strict=True))
    print(
        f"{memory / 1e6:+.1f} MB, {threads:+} threads, {descriptors:+} files, {objects:+} objects"
    )
    assert memory < 64 << 20 and threads <= 3 and descriptors <= 3 and objects < 3000


@pytest.mark.parametrize("fetcher", FETCHERS)
def test_200_epochs_leave_memory_threads_and_files_flat(files, fetcher):
    loader = rowdeal.Loader(files, 1000, columns=COLUMNS, **FETCHERS[fetcher])
    for epoch in range(220):
        if epoch == 20:
            gc.collect()
            before = usage()
        assert sum(batch["id"].sum() for batch in loader) == sum(range(len(TABLE)))
    gc.collect()
    assert_flat(before, usage())
    assert loader.stats()["fetcher"] == fetcher


def test_1000_loaders_made_and_dropped_leave_nothing(files):
    source, options = rowdeal.open(files), list(FETCHERS.values())
    for index in range(1050):
        if index == 50:
            gc.collect()
            before = usage()
        loader = rowdeal.Loader(source, 500, columns=COLUMNS, **options[index % 3])
        assert len(next(iter(loader))["id"]) == 500
    del loader
    gc.collect()
    assert_flat(before, usage())


@pytest.mark.parametrize("fetcher", FETCHERS)
def test_no_batch_changes_while_it_is_held(files, fetcher):
    loader = rowdeal.Loader(files, 1000, **FETCHERS[fetcher])
    held = list(loader)
    for batch in loader.steps(100):
        batch["id"][:] = batch["tokens"].values[:] = -1
    for step, batch in enumerate(held):
        assert_is_rows(batch, TABLE, loader.row_indices(0, step))


TRAIN = """
import os, sys, time, torch, torch.distributed as dist, rowdeal.torch

data, work = sys.argv[1:]
torch.optim.SGD([torch.zeros(1)], 0.1)  # imports all that training needs, once for every fork
for line in sys.stdin:
    for rank in range(2):
        if pid := os.fork():
            print(pid, flush=True)
            continue
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        attempt, name = line.split()
        dist.init_process_group("gloo", f"file://{work}/{attempt}", rank=rank, world_size=2)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        columns = (rowdeal.stack(["value"]), rowdeal.col("id", "float32"), "hash")
        loader = rowdeal.torch.Loader(data, 250, columns=columns, memory="500kB")
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if os.path.exists(f"{work}/{name}"):
            for key, state in torch.load(f"{work}/{name}").items():
                parts[key].load_state_dict(state)
        for epoch in range(loader.epoch, 3):
            for x, y, _ in loader:
                optimizer.zero_grad()
                (model(x)[:, 0] - y / 20_000).square().mean().backward()
                optimizer.step()
                time.sleep(0.01)
                if rank == 0 and loader.step % 3 == 0:
                    torch.save({k: v.state_dict() for k, v in parts.items()}, f"{work}/new")
                    os.replace(f"{work}/new", f"{work}/{name}")
        dist.barrier()
        os._exit(0)
    os.wait(), os.wait()
    print("ended", flush=True)
"""


def test_ranks_killed_at_random_end_with_the_weights_of_the_unbroken_run(files, tmp_path):
    torch, rng = pytest.importorskip("torch"), random.Random(0)
    command = [sys.executable, "-W", "ignore", "-c", TRAIN, files, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    broken, stops = tmp_path / "broken", []
    with subprocess.Popen(command, **pipes) as job:
        for attempt, name in enumerate(["unbroken"] + ["broken"] * 5):
            saved = broken.exists() and broken.stat().st_mtime_ns
            print(attempt, name, file=job.stdin)
            pids = [int(job.stdout.readline()) for _ in range(2)]
            if 1 <= attempt <= 4:
                while saved == (broken.exists() and broken.stat().st_mtime_ns):
                    time.sleep(0.005)
                time.sleep(rng.uniform(0, 0.3))
                for pid in rng.sample(pids, 2):
                    os.kill(pid, signal.SIGKILL)
            assert job.stdout.readline() == "ended\n"
            state = torch.load(tmp_path / name)["loader"]
            stops.append((state["epoch"], state["position"]))
    assert len(set(stops[1:])) == 5 and stops[0] == stops[-1] == (3, 0)
    first, second = (torch.load(tmp_path / name)["model"] for name in ("unbroken", "broken"))
    assert all(torch.equal(first[key], second[key]) for key in first)


def test_a_read_only_install_compiles_into_the_users_cache(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(rowdeal.__file__).parent, tmp_path / "rowdeal", ignore=ignore)
    (package / "order" / "__pycache__").touch()  # unlike permissions, this stops root too
    code = "import rowdeal; print(rowdeal.Loader({'a': [0] * 10}, 4).row_indices(0, 0))"
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    for home in (tmp_path / "home", package / "py.typed"):  # the second cannot be written either
        environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
        output = subprocess.check_output(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment
        )
        assert output == b"[2 3 8 6]\n"
    assert list((tmp_path / "home").rglob("*permute*.nbi"))
