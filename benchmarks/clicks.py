"""Parquet into PyTorch, in memory."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import rowdeal.torch
from benchmarks import by_hand, others, starts, workloads
from benchmarks.harness import (
    Result,
    case,
    clear_cache,
    evict,
    fresh,
    peak_memory,
    rate,
    scaled,
    shared,
    side_by_side,
    sustained,
    timed,
)
from benchmarks.workloads import BATCH

BY_HAND = "torch `randperm` + `index_select`"


def stacked(batch_size: int) -> list[float]:
    """Our rate and the hand-written one, for a matrix and a label."""
    tensors = others.clicks_tensors()
    with rowdeal.torch.Loader(workloads.clicks(), batch_size, columns=starts.STACKED) as loader:
        return side_by_side(
            lambda: sustained(loader), lambda: rate(by_hand.index_select(tensors, batch_size))
        )


def stack(batch_size: int, target: float) -> Result:
    ours, theirs = stacked(batch_size)
    if batch_size == BATCH:
        shared("rowdeal-matrix", lambda: ours)
        shared("index-select", lambda: theirs)
    what = f"clicks, later epochs, `(stack, label)`, batches of {batch_size:,}"
    return Result(what, ours, theirs, BY_HAND, at_least=target)


@case
def stack_4096() -> Result:
    return stack(BATCH, 3)


@case
def stack_250000() -> Result:
    return stack(scaled(250_000), 3)


@case
def stack_256() -> Result:
    return stack(256, 2)


def as_dict() -> list[float]:
    """Our rate and Polars', for a tensor a column."""
    epoch = others.polars_epochs()
    with rowdeal.torch.Loader(workloads.clicks(), BATCH) as loader:
        sustained(loader)
        return side_by_side(lambda: sustained(loader), lambda: rate(epoch()), warm=0)


@case
def dict_4096() -> Result:
    ours, polars = as_dict()
    shared("rowdeal-dict", lambda: ours)
    rates = {
        "Polars `sample`": shared("polars", lambda: polars),
        "Ray Data `random_shuffle`, materialized": others.ray_materialized(),
    }
    faster = max(rates, key=rates.__getitem__)
    what = "clicks, later epochs, a dict of 21 columns, batches of 4,096"
    return Result(what, ours, rates[faster], f"{faster}, the faster peer", at_least=15)


@case
def first_batch() -> Result:
    path = workloads.clicks()
    fresh(starts.load_libraries)  # compiles the kernels, once per install

    def cold(function: Any) -> Any:
        clear_cache()
        evict(path)
        return fresh(function, path)

    ours, theirs = side_by_side(
        lambda: cold(starts.first_batch)[0], lambda: cold(starts.read_table), warm=0
    )
    what = "first batch from cold files, in a new process"
    return Result(what, ours, theirs, "`pq.read_table`", "s", at_most=1.3)


def _step(turns: int) -> None:
    total = 0
    for number in range(turns):
        total += number


@case
def beside_a_step() -> Result:
    # A fixed amount of work: a step that watched the clock would hide the time it lost the GIL for.
    turns = round(20_000 * 0.5e-3 / min(timed(_step, 20_000) for _ in range(100)))

    def train(batches: Iterable[Any]) -> None:
        for _batch in batches:
            _step(turns)

    with rowdeal.torch.Loader(workloads.clicks(), BATCH, columns=starts.STACKED) as loader:
        ready = [next(iter(loader))] * len(loader)
        ours, theirs = side_by_side(
            lambda: timed(train, loader), lambda: timed(train, ready), rounds=7
        )
    what = "an epoch beside a 0.5 ms Python step"
    return Result(what, ours, theirs, "the loop on ready-made batches", "s", at_most=1.1)


@case
def memory() -> Iterator[Result]:
    _, peak = peak_memory(starts.one_rank, (workloads.clicks(),))
    decoded = workloads.CLICKS_ROWS * 8 * (len(workloads.FEATURES) + 1)
    what = "peak PSS over an idle process, first epoch"
    yield Result(what, peak, decoded, "the decoded Arrow table", "bytes", at_most=0.75)
    ours, theirs = (peak_memory(starts.fixed_memory, (name,))[1] for name in ("rowdeal", "torch"))
    what = "Numba and the other libraries that the idle process has loaded"
    yield Result(what, ours, theirs, "`import torch`", "bytes")


def _import_seconds() -> float:
    code = "import time; t = time.perf_counter(); import rowdeal; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


@case
def import_time() -> Result:
    (seconds,) = side_by_side(_import_seconds, rounds=5)
    return Result("`import rowdeal`", seconds, 0.3, "the limit", "s", at_most=1)


@case
def compile_time() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        clicks, every, compiled, kernels = fresh(starts.compile_kernels, folder)
    what = "compiling the kernels that clicks needs, once per install"
    yield Result(what, clicks, 10, "the limit", "s", at_most=1)
    what = f"compiling those of every feature, {compiled} of {kernels}"
    yield Result(what, every, 10, "the limit", "s", at_most=1)
