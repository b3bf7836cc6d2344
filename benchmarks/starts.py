"""What runs in fresh processes. They use the NumPy loader, so that no framework's import counts."""

import importlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rowdeal
from benchmarks import cgroup, workloads
from benchmarks.harness import evict, idle, rate, rows_in
from benchmarks.workloads import BATCH

STACKED = (rowdeal.stack(workloads.FEATURES), "label")


def load_libraries() -> None:
    """Run a loader on 2,000 rows, so that Numba and the kernels are part of the idle process."""
    with rowdeal.Loader(workloads.clicks_sample(), 100, columns=STACKED, world_size=1) as loader:
        rate(loader)


def first_batch(path: str, state: Any = None, loaded: bool = False) -> tuple[float, Any]:
    """The seconds from the call to the first batch, and the state at 95% of an epoch."""
    if loaded:
        load_libraries()
    start = time.perf_counter()
    with rowdeal.Loader(path, BATCH, columns=STACKED) as loader:
        if state is not None:
            loader.load_state_dict(state)
        next(iter(loader))
        seconds = time.perf_counter() - start
        loader.seek(0, int(len(loader) * 0.95))
        return seconds, loader.state_dict()


def read_table(path: str) -> float:
    start = time.perf_counter()
    table = pq.read_table(path)
    seconds = time.perf_counter() - start
    del table
    return seconds


def one_rank(path: str, rank: int = 0, ranks: int = 1) -> float:
    """Run an epoch as a rank on this host, and give the CPU seconds of building the store."""
    load_libraries()
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)))
    idle()
    start = time.process_time()
    with rowdeal.Loader(path, BATCH, columns=STACKED) as loader:
        loader.prepare()
        seconds = time.process_time() - start
        rate(loader)
        time.sleep(1)  # the epoch could fall between two samples of its memory
    return seconds


def spilling(path: str, memory: int, epochs: int, group: Path | None) -> list[float]:
    """The rates of the epochs after the first. They follow one another with no pause to work in."""
    load_libraries()
    if group is not None:
        evict(path)  # pages that are cached already would count against another group
        cgroup.join(group)
    idle()
    with rowdeal.Loader(path, BATCH, memory=memory) as loader:
        rates = [rate(loader) for _ in range(epochs + 1)]
        assert loader.stats()["fetcher"] == "spill", loader
    return rates[1:]


def first_epoch(url: str, storage_options: dict[str, str]) -> float:
    """Rows a second, from opening the data to the end of the epoch."""
    start = time.perf_counter()
    with rowdeal.Loader(rowdeal.open(url, storage_options=storage_options), BATCH) as loader:
        return sum(map(rows_in, loader)) / (time.perf_counter() - start)


def two_epochs(path: str, batch_size: int, columns: Any) -> float:
    load_libraries()
    idle()
    start = time.perf_counter()
    with rowdeal.Loader(path, batch_size, columns=columns) as loader:
        rate(loader)
        rate(loader)
        seconds = time.perf_counter() - start
        time.sleep(0.2)  # a short run could fall between two samples of its memory
    return seconds


def start_up(path: str | None) -> float:
    """The seconds from before the first import to the first batch, of a file or of an array."""
    code = (
        "import sys, time; start = time.perf_counter(); import numpy, rowdeal\n"
        "next(iter(rowdeal.Loader(sys.argv[1] or numpy.ones((1000, 16)), 100)))\n"
        "print(time.perf_counter() - start)"
    )
    return float(subprocess.check_output([sys.executable, "-c", code, path or ""]))


def fixed_memory(library: str) -> None:
    idle()
    load_libraries() if library == "rowdeal" else importlib.import_module(library)
    time.sleep(0.1)


def compile_kernels(folder: str) -> tuple[float, float, int, int]:
    """The seconds that Numba compiles for from an empty cache, for clicks and for every feature;
    the kernels compiled by then, and all."""
    os.environ["NUMBA_CACHE_DIR"] = folder
    from numba.core import event
    from numba.core.dispatcher import Dispatcher

    compiling = event.TimingListener()
    with event.install_listener("numba:compile", compiling):
        load_libraries()
        clicks = compiling.duration
        _use_every_kernel()
    package = Path(rowdeal.__file__).parent
    kernels = set()
    for file in package.rglob("*kernels.py"):
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        members = vars(importlib.import_module(name)).values()
        kernels |= {member for member in members if isinstance(member, Dispatcher)}
    kernels = {kernel for kernel in kernels if kernel.targetoptions.get("inline") != "always"}
    compiled = sum(bool(kernel.signatures) for kernel in kernels)
    return clicks, compiling.duration, compiled, len(kernels)


def _use_every_kernel() -> None:
    rng, rows = np.random.default_rng(0), 200_000
    lengths = rng.integers(4, size=rows)
    table = pa.table(
        {
            "id": rng.integers(1 << 40, size=rows),
            "small": pa.array(rng.integers(9, size=rows), mask=rng.random(rows) < 0.1),
            "value": rng.random(rows),
            "vector": workloads.vectors(rng.random((rows, 8), np.float32)),
            "word": pa.array(["a", "b"]).take(rng.integers(2, size=rows)),
            "items": workloads.lists(np.arange(lengths.sum()), lengths),
        }
    )
    columns = (
        rowdeal.stack(["id", "small"], fill=0),
        *("value", "vector", "word", "items"),
        *(rowdeal.padded("items"), rowdeal.mask("items")),
        *(rowdeal.category("word", ["a", "b"]), rowdeal.category("id", buckets=9)),
        rowdeal.category("word", buckets=9),
    )
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, Path(folder, "rows.parquet"), row_group_size=10_000)
        for options in ({"shuffle": rowdeal.Window(10_000)}, {"memory": "8MiB"}, {}):
            with rowdeal.Loader(folder, 1000, columns=columns, threads=1, **options) as loader:
                rate(loader)
    source = rowdeal.open(table.slice(0, 100))
    views = [source, source.split(0.5, 0.5, by="id")[0], source.weighted("value")]
    views += [source.balanced("word"), rowdeal.mix([source, source], [1, 1])]
    for view in views:
        rate(rowdeal.Loader(view, 10, columns="id"))
    rate(rowdeal.Loader(source.packed("items", 8, separator=0), 2))
    rate(rowdeal.Loader(source, 10, columns="id", shuffle=False, rank=0, world_size=2))
    photo = io.BytesIO()
    importlib.import_module("PIL.Image").new("RGB", (64, 48)).save(photo, "JPEG")
    photos = pa.table({"photo": [photo.getvalue()]})
    rate(rowdeal.Loader(photos, 1, columns=rowdeal.image("photo", 20)))
