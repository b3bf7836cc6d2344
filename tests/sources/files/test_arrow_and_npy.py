import os

import numpy as np
import pyarrow as pa
import pytest

from file_readers import check_contract, opened, table_of
from rowdeal import DataError
from rowdeal.sources.arrays import array_to_arrow
from rowdeal.sources.files import arrow, npy

TABLE = pa.table({"n": range(300), "s": [f"s{n % 7}" for n in range(300)], "l": [[1.5]] * 300})


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(arrow, "_GROUP_BYTES", 1000)
    monkeypatch.setattr(npy, "_GROUP_BYTES", 1000)
    monkeypatch.setattr(npy, "_GAP_BYTES", 100)


def write_ipc(path, table, new, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 20)
    return path


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"use_legacy_format": True}])
@pytest.mark.parametrize("coded", [False, True])
def test_ipc_reads_in_every_form(tmp_path, new, options, coded):
    table = TABLE.set_column(1, "s", TABLE["s"].dictionary_encode()) if coded else TABLE
    reader = opened(write_ipc(tmp_path / "t.arrow", table, new, **options))
    check_contract(reader, table)
    assert len(reader.starts) > 2 or (coded and new is pa.ipc.new_stream)


def test_ipc_from_polars_reads(tmp_path):
    frame = pytest.importorskip("polars").from_arrow(TABLE)
    frame.write_ipc(tmp_path / "file", compression="lz4")
    frame.write_ipc_stream(tmp_path / "stream")
    for name in ("file", "stream"):
        reader = opened(tmp_path / name)
        assert table_of(reader).to_pydict() == TABLE.to_pydict()
        assert reader.row_bytes(["s"]) > 0


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_truncated_ipc_is_an_error(tmp_path, new):
    os.truncate(write_ipc(tmp_path / "t.arrow", TABLE, new), 5003)
    with pytest.raises(DataError, match=r"t\.arrow.*truncated"):
        opened(tmp_path)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(300),
        np.arange(300) % 3 == 0,
        np.arange(1800, dtype=">f4").reshape(300, 2, 3),
        np.asfortranarray(np.arange(1800).reshape(300, 2, 3)),
        np.arange(300).astype("U3"),
        np.arange(300).astype("M8[s]"),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_npy_files_read_as_one_array(tmp_path, array):
    np.save(tmp_path / "a.npy", array[:200].copy("K"))
    np.save(tmp_path / "b.npy", array[:0])
    np.save(tmp_path / "c.npy", array[200:].copy("K"))
    reader, expected = opened(tmp_path), pa.table({"data": array_to_arrow(array)})
    check_contract(reader, expected)
    assert reader.form == "array"
    assert reader.random_access == array.flags.c_contiguous
    for count in (0, 1, 9, 700):
        rows = np.random.default_rng(count).integers(300, size=count)
        assert reader.take(rows, ["data"]).equals(expected.take(rows))
        assert reader.take(rows, []).num_rows == count


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_structured_array_has_a_column_for_each_field(tmp_path):
    np.save(
        tmp_path / "a.npy", np.array([(1, [2, 3]), (4, [5, 6])], [("名", ">i2"), ("v", "f4", 2)])
    )
    reader = opened(tmp_path)
    assert reader.form is None
    assert reader.take(np.array([1]), ["v", "名"]).to_pydict() == {"v": [[5, 6]], "名": [4]}


def test_bad_npy_files_are_named(tmp_path):
    path = tmp_path / "a.npy"
    for array, message in [(np.array([{}]), "pickled objects"), (np.array(1), "no rows")]:
        np.save(path, array)
        with pytest.raises(DataError, match=message):
            opened(path)
    np.save(path, np.zeros((100, 2)))
    np.save(tmp_path / "b.npy", np.zeros((100, 3)))
    with pytest.raises(DataError, match=r"\[2\].* in .*a\.npy but .*\[3\].* in .*b\.npy"):
        opened(tmp_path)
    reader = opened(path)
    os.truncate(path, 500)
    with pytest.raises(DataError, match="changed or deleted"):
        reader.take(np.array([99]), ["data"])
    with pytest.raises(DataError, match="has 500 bytes"):
        opened(path)
