import multiprocessing
import pickle
import shutil
import threading
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import rowdeal
from reading import assert_reads_as
from rowdeal import DataError
from rowdeal.sources import view_of
from rowdeal.sources.fingerprint import fingerprint, mismatch

lance = pytest.importorskip("lance")

ids = np.arange(100)
TABLE = pa.table(
    {
        "id": ids,
        "an odd-Name": [None if n % 9 == 0 else f"w{n}" for n in ids],
        "tokens": [list(range(n % 4)) for n in ids],
        "vector": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(400.0).reshape(-1, 2, 2)),
        "user": [{"age": n} for n in range(100)],
    }
)


@pytest.fixture
def dataset(tmp_path):
    return lance.write_dataset(TABLE, tmp_path / "data.lance", max_rows_per_file=40)


def test_deleted_rows_are_skipped_by_path_and_by_object(dataset):
    dataset.delete("id % 10 = 3 or (id >= 40 and id < 80)")
    kept = TABLE.filter((ids % 10 != 3) & ((ids < 40) | (ids >= 80)))
    assert assert_reads_as(dataset.uri, kept).random_access
    assert_reads_as(dataset, kept)
    assert_reads_as(rowdeal.open(dataset).filter(pc.field("id") > 9), kept[9:])
    assert mismatch(view_of(dataset), fingerprint(view_of(kept))) is None


def test_a_source_stays_on_the_version_that_was_opened(dataset):
    sources = [rowdeal.open(dataset), rowdeal.open(dataset.uri)]
    dataset.tags.create("first", 1)
    dataset.delete("id < 50")
    sources += [rowdeal.open(dataset.uri, version=version) for version in (1, "first")]
    for source in sources:
        assert_reads_as(source, TABLE)
    assert len(rowdeal.open(dataset.uri)) == 50
    for version in (9, "nope", -1):
        with pytest.raises(DataError, match=f"version {version!r} of .*data.lance"):
            rowdeal.open(dataset.uri, version=version)


def test_a_version_that_was_cleaned_up_is_an_error(dataset):
    source = rowdeal.open(dataset.uri)
    lance.write_dataset(TABLE[:5], dataset.uri, mode="overwrite").cleanup_old_versions(timedelta())
    for read in (source.to_arrow, lambda: source.take([3])):
        with pytest.raises(DataError, match=r"data.lance \(version 1\).*cleaned up"):
            read()


def test_the_identity_changes_when_the_data_set_is_rewritten(dataset):
    first = view_of(dataset).reader.identity()
    assert view_of(dataset.uri).reader.identity() == first
    shutil.rmtree(dataset.uri)
    lance.write_dataset(TABLE, dataset.uri, max_rows_per_file=40)
    assert view_of(dataset.uri).reader.identity() != first


def test_a_large_fragment_is_cut_into_partitions(tmp_path):
    dataset = lance.write_dataset(pa.table({"id": np.arange(600_000)}), tmp_path)
    dataset.delete("id % 1000 = 0")
    source = rowdeal.open(dataset)
    assert np.diff(view_of(source).reader.starts).tolist() == [199_800] * 3
    assert source.to_arrow().equals(dataset.to_table())


@pytest.mark.parametrize("storage", ["2.1", "2.2"])
def test_blobs_are_bytes(tmp_path, storage):
    blobs = [b"a" * 100_000, None, b"", b"bc", b"d"]
    if storage == "2.1":
        field = pa.field("blob", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
        table = pa.table([ids[:5], blobs], pa.schema([("id", pa.int64()), field]))
    else:
        table = pa.table({"id": ids[:5], "blob": lance.blob_array(blobs)})
    dataset = lance.write_dataset(table, tmp_path, data_storage_version=storage)
    dataset.delete("id = 3")
    reader = assert_reads_as(dataset, pa.table({"id": ids[:5], "blob": blobs}).take([0, 1, 2, 4]))
    assert reader.schema.field("blob").type == pa.large_binary()
    assert reader.row_bytes(["blob"]) > 10_000


def test_blobs_inside_structs_are_bytes(tmp_path):
    table = pa.table({"s": pa.StructArray.from_arrays([lance.blob_array([b"a", b"b"])], ["b"])})
    expected = pa.table({"s": [{"b": b"a"}, {"b": b"b"}]})
    assert_reads_as(lance.write_dataset(table, tmp_path), expected)


def test_json_is_the_same_by_scan_and_by_take(tmp_path):
    if not hasattr(pa, "json_"):
        pytest.skip("this pyarrow has no JSON type")
    table = pa.table({"j": pa.array(['{"a":1}', None], pa.json_())})
    assert_reads_as(lance.write_dataset(table, tmp_path), table)


def test_a_default_filter_is_refused(dataset):
    with pytest.raises(DataError, match=r"default scan filter.*Source\.filter"):
        rowdeal.open(lance.dataset(dataset.uri, default_scan_options={"filter": "id < 5"}))
    assert_reads_as(lance.dataset(dataset.uri, default_scan_options={"with_row_id": True}), TABLE)


def test_a_relative_path_survives_a_change_of_folder(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = rowdeal.open(lance.dataset("data.lance"))
    monkeypatch.chdir(tmp_path.parent)
    assert_reads_as(source, TABLE)


def test_data_sets_of_old_releases_equal_what_lance_reads(shared_data):
    paths = [versions.parent for versions in (shared_data / "lance").rglob("_versions")]
    assert paths
    for path in paths:
        assert_reads_as(path, lance.dataset(path).to_table())


@pytest.mark.slow
def test_a_lancedb_table_is_read(tmp_path):
    table = TABLE.select(["id", "tokens"])
    stored = pytest.importorskip("lancedb").connect(tmp_path).create_table("t", table)
    stored.delete("id < 10")
    assert_reads_as(stored, table[10:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_and_spawned_children_read_while_the_parent_does(dataset):
    source, done = rowdeal.open(dataset), threading.Event()

    def keep_reading():
        while not done.is_set():
            source.take([5, 70])
            source.to_arrow()

    thread = threading.Thread(target=keep_reading)
    thread.start()
    try:
        for method in ["fork"] * 5 + ["spawn"]:
            child = multiprocessing.get_context(method).Process(target=source.to_arrow, daemon=True)
            child.start()
            child.join(30)
            child.kill()
            assert child.exitcode == 0
    finally:
        done.set()
        thread.join()
    assert pickle.loads(pickle.dumps(source)).take([70])["id"].to_pylist() == [70]
