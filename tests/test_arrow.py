import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowdeal
from column_data import ANY_TYPE, random_table
from file_readers import assert_same_values
from rowdeal.arrow import Loader


def epoch(source, batch_size=1000, **options):
    with Loader(source, batch_size, **{"shuffle": False, **options}) as loader:
        return list(loader)


@given(st.lists(ANY_TYPE, min_size=1, max_size=3), st.integers(1, 12), st.integers(0, 99))
def test_every_batch_is_the_tables_rows_at_row_indices(types, batch_size, seed):
    table = random_table(types, np.random.default_rng(seed), nulls=0.2 * (seed % 2))
    rows = table.to_pylist()
    with Loader(table, batch_size, seed=seed) as loader:
        loaded = list(loader)
        assert sum(map(len, loaded)) == len(rows)
        for step, batch in enumerate(loaded):
            batch.validate(full=True)
            assert batch.schema == table.schema
            assert batch.to_pylist() == [rows[row] for row in loader.row_indices(0, step)]


def test_names_choose_columns_and_metadata_is_kept():
    fields = [
        pa.field("a", pa.int8(), False, {"unit": "m"}),
        ("s", pa.struct([("b", pa.string())])),
    ]
    table = pa.table([[1, 2], [{"b": "x"}, None]], pa.schema(fields, {"made": "here"}))
    assert epoch(table)[0].schema.equals(table.schema, check_metadata=True)
    assert epoch(table, columns=["s.b", "a"])[0].to_pydict() == {"s.b": ["x", None], "a": [1, 2]}
    assert epoch(table, columns="a")[0].to_pydict() == {"a": [1, 2]}


def test_specs_become_columns():
    table = pa.table({"a": [1, 2, 3], "ids": [[1], [2, 3], []], "s": ["x", None, "z"]})
    columns = {
        "renamed": "a",
        "row": rowdeal.row_index(),
        "real": rowdeal.not_padding(),
        "pair": rowdeal.stack(["a", "a"]),
        "padded": rowdeal.padded("ids"),
        "ragged": rowdeal.col("ids", "int8"),
        "text": rowdeal.col("s", fill="?"),
    }
    first, second = epoch(table, 2, columns=columns, last="pad")
    assert first.schema == second.schema
    assert second["real"].to_pylist() == [True, False]
    assert first.to_pydict() == {
        "renamed": [1, 2],
        "row": [0, 1],
        "real": [True, True],
        "pair": [[1, 1], [2, 2]],
        "padded": [[1, 0], [2, 3]],
        "ragged": [[1], [2, 3]],
        "text": ["x", "?"],
    }


def test_columns_that_make_no_table_are_refused():
    table = pa.table({"a": [1]})
    with pytest.raises(TypeError, match="a table is flat"):
        epoch(table, columns={"x": ("a", "a")})
    with pytest.raises(rowdeal.DataError, match="Arrow has no type"):
        epoch(table, columns=[rowdeal.col("a", "bfloat16")])


def test_transform_gets_the_record_batch():
    (batch,) = epoch(pa.table({"a": [1, 2]}), transform=lambda rows, _: rows.rename_columns(["b"]))
    assert batch.to_pydict() == {"b": [1, 2]}


def test_dictionaries_that_outgrow_their_indices_together_get_wider_ones():
    words = [[f"{part}-{i}" for i in range(100)] for part in range(5)]
    chunks = [pa.DictionaryArray.from_arrays(np.arange(100, dtype=np.int8), w) for w in words]
    loaded = epoch(pa.table({"x": pa.chunked_array(chunks)}), 100)
    assert [batch["x"].to_pylist() for batch in loaded] == words
    assert all(batch["x"].dictionary.to_pylist() == np.ravel(words).tolist() for batch in loaded)


def test_files_of_other_writers_equal_what_their_own_readers_give(shared_data):
    lance = pytest.importorskip("lance")
    tables = {path: pq.ParquetFile(path).read() for path in shared_data.glob("parquet-*/*.parquet")}
    int96 = shared_data / "parquet-testing" / "int96_from_spark.parquet"
    tables[int96] = rowdeal.open(int96).to_arrow()  # pyarrow wraps its dates
    spark = shared_data / "spark_partitioned" / "data"
    tables[spark] = pq.read_table(spark)
    for path in shared_data.glob("lance/*/*/"):
        tables[path] = lance.dataset(path).to_table()
    assert len(tables) > 30
    for path, expected in tables.items():
        if not expected.num_rows:
            with pytest.raises(rowdeal.DataError, match="no rows"):
                epoch(path)
            continue
        actual = pa.Table.from_batches(epoch(path, 777))
        assert actual.schema == rowdeal.open(path).schema, path
        assert_same_values(actual, expected, path)


@pytest.mark.slow
def test_over_2_gib_of_binary_in_one_column_works():
    size, count = 1 << 20, 2100
    chunk = pa.array([bytes([i]) * size for i in range(30)])
    table = pa.table({"x": pa.chunked_array([chunk] * (count // 30))})
    seen = []
    with Loader(table, 50, columns=["x", rowdeal.row_index()]) as loader:
        for batch in loader:
            rows = batch["row_index"].to_numpy()
            assert batch["x"].equals(chunk.take(rows % 30))
            seen += rows.tolist()
    assert sorted(seen) == list(range(count))


def test_a_chunk_too_large_for_one_array_is_built_batch_by_batch():
    # Lists of nulls fill 32-bit offsets without taking memory.
    row = pa.ListArray.from_arrays([0, 2**30], pa.nulls(2**30))
    table = pa.table({"x": pa.chunked_array([row] * 40)})
    lengths = [batch["x"].value_lengths().to_pylist() for batch in epoch(table, 1)]
    assert lengths == [[2**30]] * 40
    with pytest.raises(rowdeal.DataError, match=r"column 'x' has more in one batch.*batch_size"):
        epoch(table, 2)
