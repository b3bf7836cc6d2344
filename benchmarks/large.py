"""Larger than memory, restarts, several ranks and S3."""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import pyarrow.dataset
import pyarrow.parquet as pq

import rowdeal.torch
from benchmarks import cgroup, others, starts, workloads
from benchmarks.harness import (
    Result,
    case,
    clear_cache,
    evict,
    fresh,
    peak_memory,
    rate,
    rows_in,
    scaled,
    shared,
    side_by_side,
    timed,
)
from benchmarks.results import figure
from benchmarks.workloads import BATCH

SMALL, LARGE = scaled(128 << 20, 6 << 20), scaled(1 << 30, 16 << 20)


def spilled(path: str, memory: int, epochs: int, cap: bool) -> tuple[float, int, str]:
    """The rate of later epochs, the peak memory, and what became of the page cache."""
    limit = memory * 3 // 2 + (64 << 20)
    clear_cache()
    with cgroup.capped(limit) if cap else contextlib.nullcontext() as group:
        (rates,), peak = peak_memory(starts.spilling, (path, memory, epochs, group))
    note = f"with the page cache, capped at {figure(limit, 'bytes')}"
    return statistics.median(rates), peak, note if cap else "page cache not capped"


def spill_rate(cap: bool = False) -> float:
    return shared(f"spill-{cap}", lambda: spilled(workloads.clicks(), SMALL, 3, cap)[0])


def _memory(what: str, peak: int, memory: int, note: str) -> Result:
    what = f"{what}: peak PSS over an idle process"
    return Result(what, peak, memory, "the budget", "bytes", at_most=1.25, note=note)


@case
def spill(cap: bool = False) -> Iterator[Result]:
    ours, peak, note = spilled(workloads.clicks(), SMALL, 3, cap)
    shared(f"spill-{cap}", lambda: ours)
    what, against = f"clicks in {figure(SMALL, 'bytes')}", "Ray Data `random_shuffle`, any memory"
    theirs = others.ray_from_files()
    yield Result(f"{what}, later epochs", ours, theirs, against, at_least=6, note=note)
    yield _memory(what, peak, SMALL, note)


@case
def spill_10x(cap: bool = False) -> Iterator[Result]:
    ours, peak, note = spilled(workloads.clicks_10x(), LARGE, 3, cap)
    what, against = f"10x clicks in {figure(LARGE, 'bytes')}", "rowdeal on clicks, spilling"
    yield Result(f"{what}, later epochs", ours, spill_rate(cap), against, at_least=0.6, note=note)
    yield _memory(what, peak, LARGE, note)


if os.environ.get("ROWDEAL_BENCH_CAP"):
    case(lambda: spill(cap=True), "spill_capped")
    case(lambda: spill_10x(cap=True), "spill_10x_capped")


@case
def two_ranks() -> Iterator[Result]:
    def run(ranks: int) -> tuple[float, int]:
        clear_cache()
        calls = [(workloads.clicks(), rank, ranks) for rank in range(ranks)]
        seconds, peak = peak_memory(starts.one_rank, *calls)
        return sum(seconds), peak

    turns = [(*run(2), *run(1)) for _ in range(3)]
    two, two_peak, one, one_peak = map(statistics.median, zip(*turns, strict=True))
    what = "two ranks on one host"
    yield Result(f"{what}: CPU time of decoding", two, one, "one rank", "s", at_most=1.2)
    yield Result(f"{what}: peak PSS", two_peak, one_peak, "one rank", "bytes", at_most=1.2)


@case
def restart() -> Iterator[Result]:
    path, saved = workloads.clicks(), {}
    fresh(starts.load_libraries)  # compiles the kernels, once per install

    def cold() -> float:
        clear_cache()
        evict(path)
        seconds, saved["state"] = fresh(starts.first_batch, path)
        return seconds

    theirs, ours, loaded = side_by_side(
        cold,
        lambda: fresh(starts.first_batch, path, saved["state"])[0],
        lambda: fresh(starts.first_batch, path, saved["state"], True)[0],
        warm=0,
    )
    what = "first batch of a restart at 95% of an epoch, warm cache"
    yield Result(what, ours, theirs, "the cold start", "s", at_most=0.2)
    yield Result("the same, with Numba loaded already", loaded, theirs, "the cold start", "s")


@case
def window() -> Result:
    path, rows = workloads.clicks(), workloads.CLICKS_ROWS
    shuffle = rowdeal.Window(scaled(1_000_000))

    def one_pass() -> float:
        start = time.perf_counter()
        with rowdeal.torch.Loader(path, BATCH, shuffle=shuffle) as loader:
            found = sum(map(rows_in, loader)) / (time.perf_counter() - start)
            assert loader.stats()["fetcher"] == "stream", loader
        return found

    def scanned() -> Iterator[Any]:
        yield from pyarrow.dataset.dataset(path).to_batches()

    ours, *theirs = side_by_side(
        one_pass, lambda: rate(scanned()), lambda: rows / timed(pq.read_table, path)
    )
    what = f"clicks, `Window({scaled(1_000_000):_})`, one pass from files"
    against = "pyarrow unshuffled, the faster of a scan and `read_table`"
    return Result(what, ours, max(theirs), against, at_least=0.7)


@case
def s3() -> Result:
    from s3_server import S3Server

    with S3Server() as server:
        url = server.upload(workloads.clicks(), "clicks")
        for file in os.listdir(workloads.clicks()):
            server._ask("GET", f"/{server.bucket}/clicks/{file}")  # neither side pays for moto
        server.latency = 0.02

        def ours() -> float:
            clear_cache()
            return fresh(starts.first_epoch, url, server.options)

        rates = [ours()]
        theirs = fresh(others.ray_epoch, url, False, server.options)
        rates += [ours(), ours()]
    what = "clicks on S3, 20 ms added to each request, first epoch"
    return Result(what, statistics.median(rates), theirs, "Ray Data `random_shuffle`", at_least=3)
