import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rowdeal
from reading import assert_reads_as
from rowdeal import DataError

X = np.arange(1800, dtype="f4").reshape(600, 3)
WORDS = [f"é{n}" for n in range(600)]
TABLE = pa.table({"meta/word": WORDS, "x": X.tolist()})


def test_zarr_arrays_and_groups(tmp_path):
    group = pytest.importorskip("zarr").open_group(tmp_path, mode="w")
    group.create_array("x", data=X, chunks=(70, 2))
    group.create_array("meta/word", shape=600, dtype=str, chunks=250)[:] = WORDS
    group.create_array("version", shape=(), dtype="i4")
    reader = assert_reads_as(group["x"], pa.table({"data": TABLE["x"]}))
    assert not reader.in_memory
    assert not (reader.starts[:-1] % 70).any()
    assert_reads_as(group, TABLE)


def test_hdf5_data_sets_and_groups_outlive_the_callers_file(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data/x", data=X, chunks=(70, 2), compression="gzip")
        file["data/meta/word"], file["data/version"] = WORDS, 1
        file["records"] = np.array([(1, b"a"), (2, b"b")], [("id", "i2"), ("tag", "S1")])
        file.create_dataset("ragged", 2, h5py.vlen_dtype("i4"))[:] = [np.arange(1), np.arange(3)]
        sources = [rowdeal.open(file[name]) for name in ("data", "records", "ragged")]
    assert_reads_as(sources[0], TABLE)
    assert_reads_as(sources[1], pa.table({"id": [1, 2], "tag": [b"a", b"b"]}))
    assert_reads_as(sources[2], pa.table({"data": [[0], [0, 1, 2]]}))
    with pytest.raises(DataError, match="closed"):
        rowdeal.open(file)


def test_an_hdf5_file_that_changed_is_an_error(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = X
    with h5py.File(tmp_path / "a.h5") as file:
        source = rowdeal.open(file["x"])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["more"] = -X, X
    with pytest.raises(DataError, match=r"a\.h5 changed"):
        source.take([1])


def test_dask_arrays_are_computed_chunk_by_chunk():
    da = pytest.importorskip("dask.array")
    computed = []
    array = da.from_array(X, chunks=(250, 3))
    spied = array.map_blocks(lambda block: computed.append(len(block)) or block, meta=X[:0])
    source = rowdeal.open((spied, np.arange(600)))
    assert computed == []
    assert source.take([599]).to_pydict() == {"0": [X[599].tolist()], "1": [599]}
    assert computed == [100]
    reader = assert_reads_as(source, pa.table({"0": X.tolist(), "1": np.arange(600)}))
    assert reader.starts.tolist() == [0, 250, 500, 600]
    assert_reads_as(array[array[:, 0] > 900], pa.table({"data": X[301:].tolist()}))


@pytest.fixture
def frame():
    ids = np.arange(60)
    lists = [None] * 25 + [[n] for n in range(35)]
    return pd.DataFrame({"id": ids, "word": WORDS[:60], "kind": ids // 7, "list": lists})


@pytest.fixture
def lazy(frame):
    dd = pytest.importorskip("dask.dataframe")
    with pytest.importorskip("dask").config.set({"dataframe.convert-string": False}):
        yield dd.from_pandas(frame, npartitions=3)


def test_dask_frames_and_series(frame, lazy):
    table = pa.Table.from_pandas(frame)
    assert assert_reads_as(lazy.astype({"kind": "category"}), table).repeatable
    assert assert_reads_as(lazy[lazy.id >= 30].id, table.select(["id"])[30:]).form == "array"
    pair = (lazy[["word"]].repartition(npartitions=1), lazy.id.map(lambda n: n, meta=("id", "i8")))
    assert_reads_as(pair, table.select(["word", "id"]))


def test_a_shuffled_dask_frame_runs_once(lazy):
    source = rowdeal.open(lazy[["id", "kind"]].shuffle("kind"))
    table = source.to_arrow()
    assert sorted(table["id"].to_pylist()) == list(range(60))
    assert not assert_reads_as(source, table).repeatable


def test_a_dask_partition_that_changes_its_length_is_an_error(lazy):
    keep = [10]
    source = rowdeal.open(lazy[["id"]].map_partitions(lambda part: part[: keep[0]]))
    keep[0] = 11
    with pytest.raises(DataError, match="had 10 rows and now has 11"):
        source.to_arrow()
