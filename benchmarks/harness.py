"""What a benchmark is written with.

Running, from the repository's root:

    python -m benchmarks                      # every group; this is `make bench`
    python -m benchmarks clicks columns:tokens shapes:'one_*'
    python -m benchmarks clicks --scale 0.02  # a fiftieth of the rows, to see that it works
    python -m benchmarks.report               # the tables in docs/benchmarks.md, and the chart

Results merge into .bench/results.json (another file at another scale), case by case.

A *group* is a module of this folder that has cases; its docstring's first line is its title. It
runs in a process of its own, with telemetry off. A *case* is a function without arguments that
returns or yields `Result`s. Each starts with an empty ROWDEAL_CACHE. A case that fails is reported
and the rest go on; one that raises `Skip`, or lacks a library, is skipped.

    from benchmarks import workloads
    from benchmarks.harness import Result, case, rate, side_by_side

    @case
    def later_epochs():
        loader = rowdeal.Loader(workloads.clicks(), 4096)
        ours, theirs = side_by_side(lambda: rate(loader), lambda: rate(by_hand()))
        return Result("clicks, later epochs", ours, theirs, "NumPy take", at_least=3)

- `scaled(n)` is a size under `--scale`; `workloads` has the data sets and makes new ones.
- `rate(batches)` is rows a second; `timed(function)` is seconds.
- `sustained(loader)` is the rate of a loader that prefetches into its next epoch.
- `side_by_side(a, b, ...)` calls them in turn, several times, and gives each one's median.
- `fresh(function, *args)` calls a module-level function in a new process. `peak_memory` does so in
  one or several, and gives their peak PSS above the moment at which they called `idle()`.
- `shared(name, measure)` takes a slow measurement once for all the groups of a run.
- tests/ is on the path, for `ray_cluster.start_cluster` and `s3_server.S3Server`.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
#: Data sets, results and scratch files. It should be on a disk, not in memory.
FOLDER = Path(os.environ.get("ROWDEAL_BENCH_FOLDER", ROOT / ".bench"))
SCALE = float(os.environ.get("ROWDEAL_BENCH_SCALE", 1))

#: The cases of each module, by name.
CASES: dict[str, dict[str, Callable[[], Any]]] = {}

_spawn = multiprocessing.get_context("spawn")
_barrier: Any = None


@dataclass
class Result:
    """One row of a table. The target bounds `ours / baseline`; with none, the row only informs."""

    what: str
    ours: float
    baseline: float
    #: The baseline's name.
    against: str
    #: "rows/s" or another rate, "s", "bytes", or any other word.
    unit: str = "rows/s"
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline if self.baseline else float("inf")

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.ratio >= self.at_least
        return None if self.at_most is None else self.ratio <= self.at_most


class Skip(Exception):
    """This case cannot run here; the message says why."""


def case(function: Callable[[], Any], name: str | None = None) -> Callable[[], Any]:
    """Add a case to the group of the module that defines the function."""
    CASES.setdefault(function.__module__, {})[name or function.__name__] = function
    return function


def scaled(size: float, least: int = 1) -> int:
    return max(round(size * SCALE), least)


def rows_in(batch: Any) -> int:
    """The length of a batch's first array."""
    if type(batch) is list and hasattr(batch[0], "shape"):  # a DataLoader's tuple, not strings
        batch = batch[0]
    while isinstance(batch, (dict, tuple)):
        if hasattr(batch, "offsets"):
            return len(batch.offsets) - 1
        batch = batch[0] if isinstance(batch, tuple) else next(iter(batch.values()))
    return len(batch)


def rate(
    batches: Iterable[Any], seconds: float | None = None, rows: Callable[[Any], int] = rows_in
) -> float:
    """Rows a second over one pass, or over as much of it as `seconds` allow."""
    clock, total = time.perf_counter, 0
    start = clock()
    for batch in batches:
        total += rows(batch)
        if seconds is not None and clock() - start > seconds:
            break
    return total / (clock() - start)


def sustained(loader: Iterable[Any], seconds: float = 0.4 * SCALE) -> float:
    """A loader's rows a second over whole epochs: one, or enough to fill `seconds`.

    It starts with batches made ahead, so the time to make as many again is charged to it.
    """
    start, total = time.perf_counter(), 0
    while not total or time.perf_counter() - start < seconds:
        total += sum(map(rows_in, loader))
    return total / (time.perf_counter() - start + settle())


def timed(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def side_by_side(*measures: Callable[[], float], rounds: int = 3, warm: int = 1) -> list[float]:
    """Each measure's median over `rounds` turns, after `warm` turns that do not count."""
    found: list[list[float]] = [[] for _ in measures]
    gc.collect()
    for _ in range(warm + rounds):
        for values, measure in zip(found, measures, strict=True):
            values.append(measure())
            settle()
    return [statistics.median(values[warm:]) for values in found]


def settle(limit: float = 1.0) -> float:
    """Wait for this process's threads to rest, and give the seconds for which they still worked.

    One side's prefetching must not slow the other.
    """
    worked, pause = 0.0, 0.012  # the CPU time of running threads advances in ticks of up to 10 ms
    while worked < limit:
        before = time.process_time()
        time.sleep(pause)
        used = time.process_time() - before
        worked += min(used, pause)
        if used < pause / 4:
            break
    return worked


def shared(name: str, measure: Callable[[], float]) -> float:
    """The measurement of this name, taken now unless a case of this run has taken it."""
    file = Path(os.environ["ROWDEAL_BENCH_RUN"], f"{name}.json")
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return float(json.loads(file.read_text()))


def clear_cache() -> None:
    """Empty this group's ROWDEAL_CACHE, which the runner made."""
    shutil.rmtree(Path(os.environ["ROWDEAL_BENCH_RUN"], "cache"), ignore_errors=True)


def evict(folder: str | Path) -> None:
    """Drop the files under a folder from the page cache, where the system can."""
    for file in Path(folder).rglob("*"):
        if file.is_file() and hasattr(os, "posix_fadvise"):
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
                os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result in a new interpreter. It times what it wants to itself."""
    with ProcessPoolExecutor(1, _spawn) as pool:
        return pool.submit(function, *args).result()


def idle() -> None:
    """Under `peak_memory`: this process has its imports, and memory counts from here."""
    if _barrier is not None:
        _barrier.wait()
        _barrier.wait()


def peak_memory(function: Callable[..., Any], *calls: Sequence[Any]) -> tuple[list[Any], int]:
    """Call the function at once in a new process for each tuple of arguments.

    Gives the results, and the peak PSS of these processes and their children, summed, above what
    they held when all had called `idle()`. Mapped pages count, and shared ones once.
    """
    import psutil

    if not hasattr(psutil.Process().memory_full_info(), "pss"):
        raise Skip("this system does not report PSS")
    barrier = _spawn.Barrier(len(calls) + 1)
    with contextlib.ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, _spawn, _keep, (barrier,))) for _ in calls
        ]
        pids = [pool.submit(os.getpid) for pool in pools]
        runs = [pool.submit(function, *args) for pool, args in zip(pools, calls, strict=True)]
        roots = [psutil.Process(pid.result()) for pid in pids]
        while barrier.n_waiting < len(calls):
            if ended := [run for run in runs if run.done()]:
                barrier.abort()
                ended[0].result()
                raise RuntimeError(f"{function.__name__} must call idle()")
            time.sleep(0.01)
        barrier.wait()
        base = peak = sum(_pss(roots))
        barrier.wait()
        while not all(run.done() for run in runs):
            start = time.thread_time()
            peak = max(peak, sum(_pss(roots)))
            # Reading PSS walks the page tables: spend a twentieth of a core on it.
            time.sleep(max(0.01, 20 * (time.thread_time() - start)))
        return [run.result() for run in runs], peak - base


def _keep(barrier: Any) -> None:
    global _barrier
    _barrier = barrier


def _pss(roots: list[Any]) -> Iterator[int]:
    import psutil

    for root in roots:
        with contextlib.suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                yield process.memory_full_info().pss
