"""Input past the stated limits is refused before it fills memory or the stack."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowdeal

WIDE, DEEP = 100_001, 50_000


def saved(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def sparse_npy(folder, shape):
    np.lib.format.open_memmap(folder / "t.npy", "w+", np.uint8, shape)
    return folder / "t.npy"


def parquet(folder, table):
    pq.write_table(table, folder / "t.parquet", store_schema=False)
    return folder / "t.parquet"


def zarr_array(shape):
    import zarr

    return zarr.zeros(shape, chunks=(1,) * len(shape), dtype="u1")


#: What makes the data, and a word of the error.
CASES = {
    "rows of an array": (lambda _: np.broadcast_to(0, 2**55), "rows"),
    "rows of Zarr": (lambda _: zarr_array((2**55,)), "rows"),
    "row of an array": (lambda _: np.broadcast_to(0.0, (2, 2**40)), "2 GiB"),
    "row of Zarr": (lambda _: zarr_array((2, 2**20, 2**20)), "2 GiB"),
    "row of .npy": (lambda f: sparse_npy(f, (2, 2**31)), "2 GiB"),
    "columns of a dict": (lambda _: dict.fromkeys(range(WIDE), np.ones(1)), "columns"),
    "columns of CSV": (lambda f: saved(f, "t.csv", ("1," * WIDE + "1\n") * 2), "columns"),
    "columns of JSON": (
        lambda f: saved(f, "t.jsonl", json.dumps(dict.fromkeys(range(WIDE), 1))),
        "columns",
    ),
    "line of CSV": (
        lambda f: saved(f, "t.csv", "a,b\n0,y\n1," + "x" * (40 << 20) + "\n2,z\n"),
        "16 MiB",
    ),
    "nesting of a table": (lambda _: pa.table({"x": [nested(1, 33)]}), "nested"),
    "nesting of Parquet": (lambda f: parquet(f, pa.table({"x": [nested(1, 40)]})), "nested"),
    "nesting of JSON": (
        lambda f: saved(f, "t.jsonl", '{"x":' + "[" * DEEP + "]" * DEEP + "}"),
        "nested",
    ),
    "nesting of Python lists": (lambda _: {"x": [nested(1, DEEP)]}, "nested"),
    "open quote of CSV": (
        lambda f: saved(f, "t.csv", 'a,b\n1,"x\n' + "word,word\n" * 2**22),
        "quote",
    ),
}


@pytest.mark.slow
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    pytest.importorskip("zarr")
    command = [sys.executable, __file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.stdout.splitlines()) == len(CASES)


if __name__ == "__main__":
    if sys.platform == "linux":  # macOS ignores the cap
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    for case in sys.argv[2:] or CASES:
        make, word = CASES[case]
        data, start = make(Path(sys.argv[1])), time.process_time()
        with pytest.raises(rowdeal.DataError, match=word):
            next(iter(rowdeal.Loader(data, 1)))
        print(f"{case}: {time.process_time() - start:.2f} s", flush=True)
