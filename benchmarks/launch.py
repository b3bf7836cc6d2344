"""Launching two local workers with a dataframe of 1 GB."""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import rowdeal
from benchmarks import workloads
from benchmarks.harness import FOLDER, Result, case, idle, peak_memory, scaled, side_by_side

ROWS, WORKERS = scaled(6_000_000, 10_000), 2
PICKLED = "a pickle that each worker loads"

# Both scripts report when their first shuffled batch was ready, and their rate over `epochs`.
OURS = """
import sys, time
import rowdeal

context, epochs = rowdeal.get_context(), int(sys.argv[1])
source = context.inputs["frame"]
loader = rowdeal.Loader(source, 4096, columns=(rowdeal.stack(source.schema.names[:-1]), "label"))
next(iter(loader))
first = time.time()
rows = sum(len(label) for _ in range(epochs) for _, label in loader)
context.set_result((first, rows / (time.time() - first)))
time.sleep(epochs)  # for the memory to be sampled
"""
THEIRS = """
import sys, time
import numpy as np, pandas as pd

path, rank, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
frame = pd.read_pickle(path)

def batches():
    rows = np.random.default_rng(0).permutation(len(frame))[rank::2]
    for start in range(0, len(rows), 4096):
        batch = frame.take(rows[start : start + 4096])
        yield batch.iloc[:, :-1].to_numpy(), batch["label"].to_numpy()

next(batches())
first = time.time()
rows = sum(len(label) for _ in range(epochs) for _, label in batches())
print(first, rows / (time.time() - first))
time.sleep(epochs)
"""


def make_frame(rows: int) -> Any:
    return workloads.clicks_part(np.random.default_rng(0), 0, rows).to_pandas()


def launch(frame: Any, epochs: int) -> list[Any]:
    script, inputs = io.StringIO(OURS), {"frame": frame}
    return rowdeal.run_script(script, WORKERS, inputs=inputs, args=[epochs], gpus_per_worker=0)


def by_pickle(frame: Any, epochs: int) -> list[Any]:
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        frame.to_pickle(path := f"{folder}/frame.pickle")
        commands = [
            [sys.executable, "-c", THEIRS, path, str(r), str(epochs)] for r in range(WORKERS)
        ]
        workers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        return [list(map(float, worker.communicate()[0].split())) for worker in workers]


@case
def first_batch() -> Result:
    frame = make_frame(ROWS)

    def seconds(start_workers: Any) -> float:
        start = time.time()
        return max(first for first, _ in start_workers(frame, 0)) - start

    ours, theirs = side_by_side(lambda: seconds(launch), lambda: seconds(by_pickle))
    what = "run_script, 2 workers, a 1 GB frame, to the first batch"
    return Result(what, ours, theirs, PICKLED, "s", at_most=1)


def one_epoch(start_workers: Any, rows: int) -> tuple[float, int]:
    """The workers' rows a second, and the frame's bytes."""
    frame = make_frame(rows)
    time.sleep(2)  # Arrow's allocator gives the table's memory back late
    idle()
    return sum(rate for _, rate in start_workers(frame, 1)), frame.memory_usage().sum()


@case
def copies() -> Iterator[Result]:
    def measure(start_workers: Any) -> tuple[float, int, int]:
        _, interpreters = peak_memory(one_epoch, (start_workers, 100))
        [(rate, size)], peak = peak_memory(one_epoch, (start_workers, ROWS))
        return rate, size, peak - interpreters

    (our_rate, size, ours), (their_rate, _, theirs) = measure(launch), measure(by_pickle)
    what = "the workers' memory over an epoch"
    note = "PSS, above the same launch with 100 rows"
    yield Result(what, ours, size, "one copy of the frame", "bytes", at_most=1.25, note=note)
    yield Result(what, ours, theirs, PICKLED, "bytes", note=note)
    yield Result("the workers' first epoch", our_rate, their_rate, f"{PICKLED}, and pandas take")
