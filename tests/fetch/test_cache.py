"""The cache, and what may go wrong with it."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowdeal
from fetching import assert_deals, make_table, write_files
from rowdeal.fetch import cache, choose
from s3_server import SECRET, S3Server

TABLE = make_table()
budgets = pytest.mark.parametrize("memory", [None, "1MiB"], ids=["mapped", "spill"])


@pytest.fixture(autouse=True)
def cache_small_data(monkeypatch):
    monkeypatch.setattr(choose, "SMALL_BYTES", 0)


@pytest.fixture
def files(tmp_path):
    return write_files(TABLE, tmp_path / "data")


def decoded(source, table=TABLE, **options):
    """Check an epoch, and say how many rows had to be decoded for it."""
    with rowdeal.Loader(source, 1000, **options) as loader:
        assert_deals(loader, table)
        return loader.stats().get("decoded_rows", 0)


def stored(pattern="*.rows"):
    return sorted(cache.folder().glob(f"*/{pattern}"))


def flip_a_bit(path):
    with open(path, "r+b") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)  # a loader may have removed the path by now
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


DAMAGE = {
    "flipped": flip_a_bit,
    "truncated": lambda path: os.truncate(path, 100),
    "deleted": os.unlink,
    "folder deleted": lambda path: shutil.rmtree(path.parents[1]),
}


def test_a_store_is_built_once_for_its_columns_and_is_private(files):
    before = {path: path.read_bytes() for path in files.iterdir()}
    assert [decoded(files), decoded(files, seed=1), decoded(files, memory="1MiB")] == [30_000, 0, 0]
    assert decoded(files, columns=["id"]) == 30_000
    assert len(cache.stores()) == 2
    assert not any(p.stat().st_mode & 0o077 for p in [cache.folder(), *cache.folder().rglob("*")])
    assert {path: path.read_bytes() for path in files.iterdir()} == before


def test_a_file_rewritten_at_the_same_size_and_date_is_not_served_stale(tmp_path):
    path, times = tmp_path / "a.parquet", (10**18, 10**18)
    sizes = set()
    for values in (np.arange(5000), np.arange(5000)[::-1]):
        pq.write_table(pa.table({"id": values}), path, compression=None, use_dictionary=False)
        os.utime(path, ns=times)
        sizes.add(path.stat().st_size)
        assert decoded(path, pa.table({"id": values})) == 5000
    assert len(sizes) == 1


def test_eviction_takes_the_least_recently_used_and_spares_stores_in_use(tmp_path, monkeypatch):
    folders = [write_files(TABLE, tmp_path / name) for name in "abcd"]
    held = rowdeal.Loader(folders[0], 1000)
    held.prepare()
    monkeypatch.setenv("ROWDEAL_CACHE_LIMIT", str(int(cache.stores()[0].nbytes * 3.5)))
    for index in (1, 2, 1, 3):
        time.sleep(0.02)
        decoded(folders[index])
    assert {Path(store.about()["source"]).parent.name for store in cache.stores()} == {*"abd"}
    assert_deals(held, TABLE)


@budgets
def test_a_store_past_the_limit_serves_its_job_and_then_goes(files, monkeypatch, memory):
    monkeypatch.setenv("ROWDEAL_CACHE_LIMIT", "10kB")
    assert decoded(files, memory=memory) == len(TABLE)
    assert cache.stores() == []


@budgets
@pytest.mark.parametrize("pattern", ["*.rows", "manifest"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_store_is_rebuilt(files, memory, pattern, damage):
    decoded(files)
    DAMAGE[damage](stored(pattern)[0])
    assert decoded(files, memory=memory) == len(TABLE)
    assert decoded(files, memory=memory) == 0


@budgets
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_during_a_run_changes_no_batch(files, memory, damage):
    loader = rowdeal.Loader(files, 1000, memory=memory)
    assert_deals(loader, TABLE, 7)
    DAMAGE[damage](stored()[0])
    assert_deals(loader, TABLE, 90)


@budgets
def test_a_cache_that_cannot_be_written_is_done_without(files, tmp_path, monkeypatch, memory):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("ROWDEAL_CACHE", str(tmp_path / "file" / "cache"))
    assert decoded(files, memory=memory) == len(TABLE)


@pytest.mark.parametrize("known_ahead", [True, False])
def test_a_full_disk_means_memory_or_a_clear_error(files, monkeypatch, known_ahead):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    if known_ahead:
        monkeypatch.setattr(cache, "free_bytes", lambda descriptor: 1000)
    else:
        monkeypatch.setattr(os, "pwrite", full)
    assert decoded(files) >= len(TABLE)
    with pytest.raises(rowdeal.DataError, match=r"ROWDEAL_CACHE.*Window.*Ray"):
        next(iter(rowdeal.Loader(files, 1000, memory="1MiB")))
    assert stored() == []


def test_no_room_to_spill_is_an_error_before_the_first_batch(files, monkeypatch):
    decoded(files)
    monkeypatch.setattr(cache, "free_bytes", lambda descriptor: 1000)
    with pytest.raises(rowdeal.DataError, match=r"Window.*Ray"):
        next(iter(rowdeal.Loader(files, 1000, memory="1MiB")))


@pytest.mark.parametrize(
    "options", [{}, {"memory": "1MiB"}, {"shuffle": False, "memory": "1MiB"}], ids=str
)
def test_a_source_changed_mid_run_gives_the_old_rows_or_an_error(files, options):
    loader = rowdeal.Loader(files, 1000, **options)
    assert_deals(loader, TABLE, 2)
    write_files(make_table(seed=1), files)
    if "shuffle" in options:
        with pytest.raises(rowdeal.DataError, match=r"part-\d\.parquet.*changed"):
            assert_deals(loader, TABLE, 70)
    else:
        assert_deals(loader, TABLE, 70)


def test_a_lance_version_cleaned_up_mid_run_is_a_clear_error(tmp_path):
    lance = pytest.importorskip("lance")
    from datetime import timedelta

    lance.write_dataset(TABLE, tmp_path / "a.lance", max_rows_per_file=3000)
    loader = rowdeal.Loader(tmp_path / "a.lance", 1000, shuffle=False, memory="1MiB")
    assert_deals(loader, TABLE, 2)
    newer = lance.write_dataset(make_table(seed=1), tmp_path / "a.lance", mode="overwrite")
    newer.cleanup_old_versions(timedelta(0), delete_unverified=True)
    with pytest.raises(rowdeal.DataError, match=r"a\.lance.*version"):
        assert_deals(loader, TABLE, 70)


@pytest.mark.slow
@budgets
def test_an_object_store_is_read_once_through_faults_and_leaves_no_secret(files, memory):
    with S3Server() as server:
        url = server.upload(files, "data")
        source = rowdeal.open(url, storage_options=server.options)
        server.reset()
        server.fail_next, server.cut_next = 2, 2
        assert decoded(source, memory=memory) == len(TABLE)
        size = sum(path.stat().st_size for path in files.iterdir())
        assert server.bytes_sent < 1.5 * size
        again = rowdeal.open(url, storage_options=server.options)
        server.reset()
        assert decoded(again, memory=memory) == 0
        assert server.bytes_sent < size / 3  # samples, to size the rows
        state = json.dumps(rowdeal.Loader(again, 10).state_dict()).encode()
        with pytest.raises(rowdeal.DataError, match="credentials") as refused:
            rowdeal.open(url, storage_options={**server.options, "key": "WRONG"})
    written = [path.read_bytes() for path in stored("*")]
    assert not any(
        SECRET.encode() in text for text in [*written, state, str(refused.value).encode()]
    )


JOB = """
import os, sys, time
import rowdeal, fetching
from rowdeal.fetch import choose, disk_build

folder, memory, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
choose.SMALL_BYTES = 0
table, write = fetching.make_table(90_000), disk_build.write_at
list(rowdeal.Loader(table, 9).steps(2))  # loads the kernels, so that forks start at once
disk_build.write_at = lambda *args: (time.sleep(0.02), write(*args))
for line in sys.stdin:
    if pid := os.fork():
        os.write(1, b"%d\\n" % pid)
        continue
    loader = rowdeal.Loader(folder, 1000, memory=memory, threads=1, seed=int(line))
    fetching.assert_deals(loader, table, count)
    os.write(1, b"decoded %d\\n" % loader.stats().get("decoded_rows", 0))
    os._exit(0)
"""


def job_server(folder, memory, steps):
    """A process that forks a checked job for each line that it is sent."""
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", JOB, folder, str(memory), str(steps)],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    )


@pytest.mark.slow
@pytest.mark.parametrize("memory", [1 << 30, 3 << 20], ids=["mapped", "spill"])
def test_jobs_that_start_together_share_the_work_and_one_store(tmp_path, memory):
    folder = write_files(make_table(90_000), tmp_path / "data")
    with job_server(folder, memory, 120) as server:
        lines = server.communicate("1\n2\n3\n")[0].splitlines()
    counts = [int(line.split()[1]) for line in lines if line.startswith("decoded")]
    assert len(counts) == 3 and sum(counts) == 90_000 and max(counts) < 90_000
    assert len(cache.stores()) == 1


@pytest.mark.slow
def test_after_kill_9_at_any_moment_the_next_run_is_right_and_reclaims_the_rest(tmp_path):
    table, rng = make_table(90_000), random.Random(0)
    folder = write_files(table, tmp_path / "data")
    decoded(folder, table, memory=3 << 20)
    clean = cache.stores()[0].nbytes
    with job_server(folder, 3 << 20, 10**6) as server:
        for _ in range(5):
            shutil.rmtree(cache.folder())
            for _ in range(2):
                print(0, file=server.stdin)
                pid = int(server.stdout.readline())
                time.sleep(rng.uniform(0, 1))
                os.kill(pid, 9)
            decoded(folder, table, memory=3 << 20)
            (store,) = cache.stores()
            assert store.complete and store.nbytes < 1.3 * clean
