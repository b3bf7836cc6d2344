import numpy as np
import pyarrow as pa
import pytest

import rowdeal
from rowdeal.fetch.memory import Recycler
from rowdeal.sources.source import view_of


def check(source, rng):
    reader = view_of(source).reader
    for count in (1, 300):
        rows, names = rng.integers(len(reader), size=count), reader.schema.names
        taken = reader.take_into(rows, names, Recycler(1 << 20).allocate)
        taken.validate(full=True)
        assert taken.equals(reader.take(rows, names))


def test_rows_from_sliced_chunks_are_those_of_take():
    rng = np.random.default_rng(0)
    values = rng.integers(1000, size=(50, 2, 3))
    table = pa.table(
        {
            "flat": values[:, 0, 0].astype(np.int16),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(values),
            "nested": pa.array(values.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2)),
            "null_item": pa.array([[1, None]] * 50, pa.list_(pa.int8(), 2)),
            "null": [*range(49), None],
            "flag": values[:, 0, 0] > 500,
        }
    )
    check(pa.concat_tables([table[30:], table[:0], table[3:4], table[7:25]]), rng)
    check((values, values[:, 0], values.astype(">f4")), rng)


def test_large_rows_of_npy_files_come_in_the_order_asked(tmp_path):
    values = np.random.default_rng(0).random((9, 1024))
    np.save(tmp_path / "0.npy", values[:4])
    np.save(tmp_path / "1.npy", values[4:])
    with rowdeal.Loader(tmp_path, 4) as loader:
        for step, batch in enumerate(list(loader)):
            assert np.array_equal(batch, values[loader.row_indices(0, step)])


def test_a_type_that_arrow_cannot_take_apart_is_a_data_error():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2)))
    inner = pa.StructArray.from_arrays([tensors], ["t"])
    views = pa.ListViewArray.from_arrays([0, 0], [0, 0], inner)
    source = rowdeal.open(pa.table({"x": views}))
    with pytest.raises(rowdeal.DataError, match="'x'"):
        source.vocabulary("x")
    with pytest.raises(rowdeal.DataError, match="'x'"):
        source.to_numpy()


def test_huge_rows_of_lance_are_those_of_take_with_or_without_nulls(tmp_path):
    lance = pytest.importorskip("lance")
    values = np.random.default_rng(0).random(6 << 17)
    x = pa.FixedSizeListArray.from_arrays(values, 1 << 17)
    lance.write_dataset(pa.table({"x": x, "y": range(6), "z": [*range(5), None]}), tmp_path / "d")
    reader, rows = view_of(tmp_path / "d").reader, np.array([3, 0, 3, 5, 1])
    for names in (["y", "x"], ["x", "z"]):
        assert reader.take_into(rows, names, np.empty).equals(reader.take(rows, names))


def test_a_wide_table_in_memory_is_packed_and_comes_as_a_dict():
    values = np.arange(1100 * 6).reshape(1100, 6)
    table = pa.table(list(values), names=[f"x{i}" for i in range(1100)])
    with rowdeal.Loader(table, 2) as loader:
        for step, batch in enumerate(list(loader)):
            assert np.array_equal([*batch.values()], values[:, loader.row_indices(0, step)])
        assert loader.stats()["fetcher"] == "resident"
