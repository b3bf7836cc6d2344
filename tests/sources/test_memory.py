import subprocess
import sys

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

import rowdeal
from reading import assert_reads_as
from rowdeal import DataError
from rowdeal.sources import view_of
from rowdeal.sources.arrays import array_to_arrow, arrow_type

block = np.arange(24).reshape(4, 3, 2)
ARRAYS = {
    "cube": block.astype("f4"),
    "strided": block[::2, ::-1, 0],
    "fortran": np.asfortranarray(block),
    "big-endian": block.astype(">i4"),
    "bool": block % 2 == 0,
    "half": np.array([0.5, 65504], "f2"),
    "bfloat16": np.array([0.5, 3e38], ml_dtypes.bfloat16),
    "uint64": np.array([2**64 - 1, 0], "u8"),
    "text": np.array(["a\0b", "", "é"]),
    "text matrix": np.array([["a", "b"], ["c", "d"]]),
    "new text": np.array(["a", "bc"], np.dtypes.StringDType()),
    "bytes": np.array([b"a\0b", b""]),
    "objects": np.array(["a", None], object),
    "object matrix": np.array([[1, 2], [3, 4]], object),
    "days": np.array(["2020-01-02", "NaT"], "M8[D]"),
    "minutes": np.array(["2020-01-02T03:04", "NaT"], "M8[m]"),
    "nanoseconds": np.array([1, 2**60 + 1], "M8[ns]"),
    "hours": np.array([1, "NaT"], "m8[h]"),
    "no width": np.zeros((3, 0)),
    "no rows": np.zeros((0, 3)),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_an_array_comes_back_with_its_values_and_shape(array):
    source = rowdeal.open(array)
    result = source.to_numpy()
    assert result.shape == array.shape
    assert result.flags.writeable
    np.testing.assert_array_equal(result, array.astype(result.dtype))
    assert_reads_as(source, source.to_arrow())


def test_a_contiguous_array_is_not_copied():
    array = np.ones((8, 3, 2), "f4")
    converted = array_to_arrow(array)
    assert converted.type == arrow_type(array.dtype, (3, 2))
    assert converted.type == pa.fixed_shape_tensor(pa.float32(), (3, 2))
    assert converted.storage.values.buffers()[1].address == array.ctypes.data


def test_masked_values_are_null():
    flat = np.ma.array([2**53 + 1, 2], mask=[False, True])
    matrix = np.ma.array([[1, 2], [3, 4]], mask=[[False, True], [False, False]])
    expected = pa.table({"a": [2**53 + 1, None], "b": [[1, None], [3, 4]]})
    assert_reads_as({"a": flat, "b": matrix}, expected)


def test_the_fields_of_a_structured_array_are_columns():
    dtype = [("id", ">i2"), ("xy", "f4", 2), ("tag", [("name", "U2")])]
    array = np.array([(1, (2, 3), ("a",)), (4, (5, 6), ("b",))], dtype)
    expected = {"id": [1, 4], "xy": [[2, 3], [5, 6]], "tag": [{"name": "a"}, {"name": "b"}]}
    assert_reads_as(array, pa.table(expected))


def test_a_memory_map_is_read(tmp_path):
    np.save(tmp_path / "a.npy", block)
    assert_reads_as(
        np.load(tmp_path / "a.npy", "r"), pa.table({"data": block.reshape(4, 6).tolist()})
    )


def test_partitions_depend_on_the_row_count_alone():
    table = pa.table({"x": np.arange(3000), "y": np.arange(3000).astype(str)})
    chunked = pa.Table.from_batches(table.to_batches(700))
    mixed = {"x": np.arange(3000), "y": chunked["y"]}
    readers = [assert_reads_as(data, table) for data in (table.to_batches()[0], chunked, mixed)]
    assert len(readers[0].starts) > 2
    assert all(np.array_equal(reader.starts, readers[0].starts) for reader in readers)
    assert all(reader.in_memory and reader.random_access for reader in readers)


def test_tuples_and_dicts_keep_their_shape():
    x, table = np.arange(2), pa.table({"a": [1, 2], "b": [3, 4]})
    assert view_of(x).reader.form == "array"
    assert view_of(table).reader.form is None
    assert view_of({"x": x, 7: [5, 6]}).reader.form is None
    assert view_of((x, table, x)).reader.form == ("0", ["a", "b"], "2")
    form = view_of({"l": table, "r": table.select(["b"]), "y": x}).reader.form
    assert form == {"l": {"a": "a", "b": "l.b"}, "r": {"b": "r.b"}, "y": "y"}
    first, second = rowdeal.open((x, table)).to_numpy()
    assert (first.tolist(), second["b"].tolist()) == ([0, 1], [3, 4])


def test_tables_with_a_common_column_keep_their_own_names_in_a_batch():
    q, d = pa.table({"a": [1], "b": [2]}), pa.table({"a": [3]})
    source = rowdeal.open({"q": q, "d": d})
    assert view_of(source).schema.names == ["q.a", "b", "d.a"]
    for batch in (*rowdeal.Loader(source, 1), source.to_numpy()):
        assert batch == {"q": {"a": [1], "b": [2]}, "d": {"a": [3]}}
    assert list(rowdeal.Loader((q, d), 1)) == [({"a": [1], "b": [2]}, {"a": [3]})]


def nested(depth):
    return pa.list_(nested(depth - 1)) if depth else pa.int8()


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ((np.ones(3), np.ones(4)), DataError, "entry 0 has 3 rows and entry 1 has 4"),
        ({"z": np.ones(3, complex)}, DataError, "entry 'z'.*complex128"),
        ({"z": "a.parquet"}, TypeError, "entry 'z' is a path"),
        (np.array(3), DataError, "single value"),
        ({}, DataError, "empty"),
        ((), DataError, "empty"),
        ([], DataError, "empty"),
        ([np.ones(3)], TypeError, "as a tuple"),
        (None, TypeError, "cannot read a NoneType"),
        (pa.table({}), DataError, "no columns"),
        (pa.table([[1], [2]], names=["a", "a"]), DataError, "several columns named 'a'"),
        (pa.table({"a": pa.nulls(1, nested(33))}), DataError, "'a'.*more than 32 deep"),
        (dict.fromkeys(range(100_001)), DataError, "limit is 100,000"),
    ],
)
def test_bad_data_is_refused_at_open(data, error, message):
    with pytest.raises(error, match=message):
        rowdeal.open(data)


def test_nesting_up_to_the_limit_is_read():
    assert len(rowdeal.open(pa.table({"a": pa.nulls(1, nested(32))})).take([0, 0])) == 2


def test_options_for_paths_are_refused_elsewhere():
    with pytest.raises(TypeError, match="version applies to paths"):
        rowdeal.open(np.ones(3), version=1)


@pytest.mark.slow
def test_torch_tensors_are_read():
    torch = pytest.importorskip("torch")
    x = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    expected = pa.table({"0": [[0, 3], [1, 4], [2, 5]], "1": [0.5, 1, 2]})
    assert_reads_as((x, torch.tensor([0.5, 1, 2], dtype=torch.bfloat16)), expected)
    with pytest.raises(DataError, match=r"tensor\.cpu"):
        rowdeal.open(torch.ones(2, device="meta"))


@pytest.mark.slow
def test_reading_arrays_imports_no_other_library():
    script = (
        "import sys, numpy, rowdeal; rowdeal.open({'x': numpy.ones((3, 2))}).take([1, 0]);"
        "print({'pandas', 'polars', 'torch', 'lance', 'dask', 'pyarrow.dataset'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
