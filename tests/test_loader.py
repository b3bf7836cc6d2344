import gc
import json
import logging
import os
import pty
import signal
import subprocess
import sys
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowdeal

DATA = {"id": np.arange(1000), "label": np.arange(1000) % 3}


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "rowdeal"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 10**30}, "batch_size must be below"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size"),
        ({"rank": -1, "world_size": 2}, "rank must be at least 0"),
        ({"world_size": 4}, "give both rank and world_size"),
        ({"last": "wrap"}, "'keep', 'drop' or 'pad'"),
        ({"last": "pad"}, "not_padding"),
        ({"last": "drop", "batch_size": 1001}, "leaves no batch"),
        ({"shuffle": 10_000}, "Window"),
        ({"seed": None}, "seed must be a whole number"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"memory": "lots"}, "memory"),
        ({"memory": 500}, "raise memory to at least"),
        ({"transform": "flip"}, "transform must be a function"),
        ({"columns": ["lable"]}, "Did you mean 'label'"),
        ({"source": np.arange(0)}, "no rows"),
        ({"source": (np.arange(3), np.arange(4))}, "3.*4"),
        ({"source": "no/such/folder"}, "no/such/folder"),
    ],
)
def test_bad_arguments_are_an_error_before_the_first_batch(options, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        next(iter(rowdeal.Loader(**{"source": DATA, "batch_size": 10, **options})))


def test_ranks_are_looked_up_at_each_pass(monkeypatch):
    loader = rowdeal.Loader(DATA, 10, columns="id", shuffle=False)
    assert len(list(loader)) == 100
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert np.concatenate(list(loader)).tolist() == [*range(500, 1000)]
    assert len(list(rowdeal.Loader(DATA, 10, world_size=1))) == 100


def test_a_stream_is_refused_on_several_ranks():
    table = pa.table(DATA)
    stream = pa.RecordBatchReader.from_batches(table.schema, table.to_batches())
    with pytest.raises(rowdeal.DataError, match="run_script"):
        list(rowdeal.Loader(stream, 10, rank=0, world_size=2))


def test_one_line_is_logged_and_stats_are_json(caplog):
    loader = rowdeal.Loader(DATA, 10, rank=1, world_size=4)
    with caplog.at_level(logging.INFO, "rowdeal"):
        list(loader.steps(60))
        list(loader)
    (line,) = caplog.messages
    assert "resident" in line and "rank 1 of 4" in line and "250 of 1000 rows" in line
    stats = json.loads(json.dumps(loader.stats()))
    assert (stats["fetcher"], stats["batches"], stats["rows"]) == ("resident", 85, 850)


def test_a_transform_gets_randomness_fixed_by_seed_epoch_step_and_rank():
    def draws(rank=0, threads=1, start=0, **options):
        loader = rowdeal.Loader(
            DATA,
            100,
            rank=rank,
            world_size=2,
            threads=threads,
            transform=lambda batch, rng: {"x": (rng.random(len(batch["id"])),)},
            **options,
        )
        loader.seek(0, start)
        return [batch["x"][0][0] for batch in loader.steps(10 - start)]

    assert draws()[3:] == draws(threads=3, start=3)
    assert len({*draws(), *draws(rank=1), *draws(seed=1)}) == 30


@pytest.mark.parametrize(
    ("transform", "message"),
    [(lambda batch, rng: None, "must return"), (lambda b, rng: {"x": b["id"][1:]}, r"\['x'\]")],
)
def test_a_transform_must_return_as_many_rows(transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(rowdeal.Loader(DATA, 10, transform=transform))


def test_an_error_on_a_thread_is_raised_in_the_loop_at_its_step():
    broken = [True]

    def transform(batch, rng):
        if batch[0] == 570 and broken[0]:
            raise KeyError("boom")
        return batch

    loader, seen = rowdeal.Loader(DATA, 10, columns="id", shuffle=False, transform=transform), []
    with pytest.raises(KeyError, match="boom"):
        for batch in loader:
            seen.append(batch)
    assert (len(seen), loader.step) == (57, 57)
    broken[0] = False
    assert np.concatenate(seen + list(loader.steps(43))).tolist() == [*range(1000)]


def test_batches_are_the_callers_to_keep_and_change():
    data = np.arange(400_000).reshape(-1, 4)
    loader = rowdeal.Loader(data, 1000, memory="8MiB")
    kept = list(loader)
    for batch in loader.steps(300):
        assert batch.flags.c_contiguous and batch.flags.writeable
        batch[:] = -1
    assert all((b == data[loader.row_indices(0, step)]).all() for step, b in enumerate(kept))
    assert data.min() == 0


def test_the_next_epoch_is_made_before_it_is_asked_for():
    made = threading.Semaphore(0)
    loader = rowdeal.Loader(DATA, 100, transform=lambda batch, rng: made.release() or batch)
    list(loader)
    assert all(made.acquire(timeout=10) for _ in range(11))


def test_closing_or_dropping_a_loader_ends_its_threads():
    gc.collect()
    before = set(our_threads())
    with rowdeal.Loader(DATA, 10) as loader:
        left = iter(loader)
        next(left)
    assert set(our_threads()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        list(left)
    assert len(list(loader)) == 100
    gc.disable()
    try:
        del loader, left
        assert set(our_threads()) <= before
    finally:
        gc.enable()


@pytest.mark.slow
def test_threads_that_start_one_loader_together_each_finish_their_pass(tmp_path):
    pq.write_table(pa.table(DATA), tmp_path / "rows.parquet")

    def run(loader):
        together.wait()
        return sorted(np.concatenate(list(loader)))

    for _ in range(5):
        together, loader = threading.Barrier(4), rowdeal.Loader(tmp_path, 10, columns="id")
        with loader, ThreadPoolExecutor(4) as pool:
            assert list(pool.map(run, [loader] * 4)) == [list(range(1000))] * 4


@pytest.mark.slow
def test_a_pass_from_before_a_fork_is_an_error_and_steps_carry_on():
    code = """
import os, signal, numpy as np, rowdeal
loader = rowdeal.Loader(np.arange(10_000), 10)
batches = iter(loader)
seen = [next(batches), next(batches)]
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(20)
try:
    for batch in batches:
        seen.append(batch)
except RuntimeError as error:
    print(error)
seen += loader.steps(len(loader) - loader.step)
assert sorted(np.concatenate(seen)) == list(range(10_000))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "before the process forked" in done.stdout


def test_importing_rowdeal_imports_no_heavy_library():
    heavy = "numba torch tensorflow jax lance ray pandas polars duckdb PIL"
    code = f"import sys, rowdeal; print(sorted(set({heavy!r}.split()) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [True, False])
def test_ctrl_c_and_exit_return_promptly(interrupt):
    code = f"""
import signal, time, numpy, rowdeal
signal.signal(signal.SIGINT, signal.default_int_handler)
def slow(batch, rng):
    time.sleep(0.2)
    return batch
batches = iter(rowdeal.Loader(numpy.arange(10_000), 1, transform=slow))
print(next(batches), flush=True)
if {interrupt}:
    list(batches)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        start = time.monotonic()
        if interrupt:
            process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=30)[1]
    assert time.monotonic() - start < 10
    assert errors.strip().endswith("KeyboardInterrupt") if interrupt else errors == ""


@pytest.mark.parametrize(
    ("terminal", "local_rank", "shown"), [(True, 0, True), (True, 1, False), (False, 0, False)]
)
def test_long_preparation_shows_a_bar_on_local_rank_0_of_a_terminal(
    tmp_path, monkeypatch, terminal, local_rank, shown
):
    pq.write_table(pa.table(DATA), tmp_path / "a.parquet")
    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, str(local_rank))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("rowdeal.fetch.build._BAR_DELAY", 0)
    screen, end = pty.openpty() if terminal else os.pipe()
    if terminal:
        termios.tcsetwinsize(end, (24, 80))
    with open(end, "w") as stderr, open(screen, "rb", buffering=0) as output:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stderr)
            rowdeal.Loader(tmp_path, 10).prepare()
        print("end", file=stderr, flush=True)
        text = b""
        while b"end" not in text:
            text += output.read(4096)
    assert (b"packing" in text) == shown
