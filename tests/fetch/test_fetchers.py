"""Every fetcher gives the same batches."""

import itertools
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowdeal
from fetching import assert_deals, assert_is_rows, make_table, write_files
from rowdeal.fetch import cache, choose

TABLE = make_table()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(TABLE, tmp_path_factory.mktemp("files"))


@pytest.fixture
def force(monkeypatch):
    """force(name): make the next loaders use that fetcher, whatever would suit their data."""

    def force(name):
        monkeypatch.setattr(choose, "SMALL_BYTES", 0 if name == "mapped" else 1 << 30)
        name = "resident" if name == "mapped" else name
        monkeypatch.setattr(choose, "propose", lambda job, access: (name, "a test says so"))
        return name, {"memory": "1MiB"} if name in ("spill", "stream") else {}

    return force


@pytest.mark.parametrize("last", ["keep", "drop"])
@pytest.mark.parametrize("shuffle", [True, False, rowdeal.Window(900)])
def test_all_fetchers_give_identical_batches_and_resume_from_each_other(
    files, force, shuffle, last
):
    names = ["resident", "spill", "mapped", "points"] + ["stream"] * (shuffle is not True)
    options = {"shuffle": shuffle, "last": last, "rank": 1, "world_size": 3}
    unbroken = list(rowdeal.Loader(files, 700, **options).steps(18 * len(names)))
    state = None
    for turn, name in enumerate(names):
        fetcher, memory = force(name)
        with rowdeal.Loader(files, 700, **options, **memory) as loader:
            if state:
                loader.load_state_dict(state)
            for batch, same in zip(loader.steps(18), unbroken[18 * turn :], strict=False):
                assert_is_rows(batch, TABLE, same["id"])
            assert loader.stats()["fetcher"] == fetcher
            state = loader.state_dict()


@settings(max_examples=15)
@given(
    st.integers(20, 900),
    st.integers(1, 4),
    st.sampled_from([True, False, rowdeal.Window(300), rowdeal.Window(100, lanes=3)]),
    st.integers(400_000, 2_500_000),
    st.integers(1, 3),
    st.integers(0, 7),
)
def test_no_budget_or_thread_count_changes_a_batch(
    files, batch, ranks, shuffle, memory, threads, at
):
    options = {"shuffle": shuffle, "memory": memory * ranks, "threads": threads}
    loader = rowdeal.Loader(files, batch, rank=ranks - 1, world_size=ranks, **options)
    loader.seek(2, len(loader) - at)
    assert_deals(loader, TABLE, 15)
    loader.seek(2, at)
    assert_deals(loader, TABLE, 5)


@pytest.mark.parametrize(
    ("options", "fetcher"),
    [
        ({}, "resident"),
        ({"memory": "1MiB"}, "spill"),
        ({"shuffle": False}, "stream"),
        ({"shuffle": rowdeal.Window(500), "memory": "1MiB"}, "stream"),
    ],
)
def test_the_fetcher_follows_from_order_and_budget(files, cache_folder, options, fetcher):
    loader = rowdeal.Loader(files, 500, **options)
    assert_deals(loader, TABLE, 130)
    assert loader.stats()["fetcher"] == fetcher
    assert any(cache_folder.iterdir()) == (fetcher == "spill")


def test_data_in_memory_is_not_copied_past_the_budget(cache_folder):
    loader = rowdeal.Loader(TABLE, 500, memory="1MiB")
    assert_deals(loader, TABLE)
    assert loader.stats()["fetcher"] == "points"
    assert not any(cache_folder.iterdir())


@pytest.mark.parametrize("kind", ["npy", "lance", "files"])
def test_large_rows_are_read_one_by_one_and_never_copied(tmp_path, cache_folder, kind):
    rows = np.random.default_rng(0).integers(0, 256, (200, 20_000), np.uint8)
    if kind == "npy":
        np.save(tmp_path / "a.npy", rows)
        source = rowdeal.open(tmp_path / "a.npy")
    elif kind == "lance":
        lance = pytest.importorskip("lance")
        source = lance.write_dataset(pa.table({"bytes": [*map(bytes, rows)]}), tmp_path / "a")
    else:
        for index, row in enumerate(rows):
            (tmp_path / f"{index:03}.bin").write_bytes(row)
        source = rowdeal.open(tmp_path, format="files")
    loader = rowdeal.Loader(source, 16, columns="data" if kind == "npy" else "bytes")
    for step, batch in enumerate(loader):
        assert [*map(bytes, batch)] == [*map(bytes, rows[loader.row_indices(0, step)])]
    assert loader.stats()["fetcher"] == "points"
    assert "decoded_rows" not in loader.stats() and not any(cache_folder.iterdir())


def test_changing_a_point_read_batch_leaves_the_users_array_alone():
    data = np.ones((4, 5000))
    loader = rowdeal.Loader(data, 4, shuffle=False, columns=("data", "data"))
    for first, second in loader.steps(3):
        first[:] = 0
        assert second.all()
    assert data.all() and loader.stats()["fetcher"] == "points"


@pytest.mark.parametrize("shuffle", [False, rowdeal.Window(500)])
def test_a_streaming_rank_starts_after_one_window_and_reads_only_its_lane(files, shuffle):
    loader = rowdeal.Loader(files, 100, shuffle=shuffle, rank=1, world_size=4, memory="1MiB")
    batches = iter(loader)
    next(batches)
    assert loader.stats()["decoded_rows"] < len(TABLE) / 6
    list(itertools.islice(batches, len(loader) - 10))
    assert loader.stats()["decoded_rows"] < len(TABLE) / 2


@pytest.mark.parametrize("shuffle", [True, False])
def test_one_huge_row_group_stays_within_the_budget(tmp_path, shuffle):
    rows, budget = 1_500_000, 16 << 20
    rng = np.random.default_rng(0)
    table = pa.table({"id": np.arange(rows), **{c: rng.random(rows) for c in "abcde"}})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=rows, use_dictionary=False)
    list(rowdeal.Loader(TABLE, 9).steps(2))  # loads the kernels
    before, most, total = pa.total_allocated_bytes(), 0, 0
    tracemalloc.start()
    try:
        for batch in rowdeal.Loader(tmp_path, 4096, memory=budget, shuffle=shuffle):
            most = max(
                most, pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0]
            )
            total += batch["id"].sum()
    finally:
        tracemalloc.stop()
    assert total == rows * (rows - 1) // 2
    assert most < 1.25 * budget < table.nbytes / 3


@pytest.mark.parametrize("filtered", [False, True])
def test_a_spill_stays_within_the_budget_where_large_rows_come_together(tmp_path, force, filtered):
    small, large, budget = 20_000, 2000, 4 << 20
    rng = np.random.default_rng(0)
    blobs = [b"ab"] * small + [rng.bytes(5000) for _ in range(large)]
    table = pa.table({"id": np.arange(small + large), "blob": blobs})
    pq.write_table(table[:small], tmp_path / "a.parquet")
    pq.write_table(table[small:], tmp_path / "b.parquet", row_group_size=200)
    source = rowdeal.open(tmp_path)
    source = source.filter(pc.field("id") >= small) if filtered else source
    force("spill")
    with rowdeal.Loader(source, 64, memory=budget, shuffle=filtered) as loader:
        sizes = np.array([len(blob) for batch in loader for blob in batch["blob"]])
        assert loader.stats()["fetcher"] == "spill" and (sizes == 5000).sum() == large
        window = loader._prefetcher._epochs[0].window_steps * 64
    assert 2 * window * 5000 < budget


def test_a_spilling_rank_writes_only_its_own_rows(files, monkeypatch):
    written = []
    append = choose.Spill.take_file
    monkeypatch.setattr(
        choose.Spill, "take_file", lambda self, n: written.append(n) or append(self, n)
    )
    assert_deals(rowdeal.Loader(files, 100, memory="1MiB", rank=0, world_size=8), TABLE)
    assert max(written) < cache.stores()[0].nbytes / 7


@pytest.mark.parametrize("memory", [None, "1MiB"])
def test_a_bad_value_is_an_error_that_names_its_file_and_row(tmp_path, memory):
    holed = pa.array(np.arange(len(TABLE)), mask=np.arange(len(TABLE)) == 25_001)
    folder = write_files(TABLE.set_column(0, "id", holed), tmp_path)
    with pytest.raises(rowdeal.DataError, match=r"part-2\.parquet, row 25001.*'id'.*fill"):
        next(iter(rowdeal.Loader(folder, 100, memory=memory)))
