import subprocess
import sys
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowdeal
from column_data import NUMBERS, TEXTS, batches, lists, random_table, same
from rowdeal import DataError, Ragged, col, mask, not_padding, padded, row_index, stack

DATA = {"a": [1], "b": [2], "ids": [[3]]}


def test_a_batch_has_the_shape_of_columns():
    pair = namedtuple("Pair", "left right")
    (batch,) = batches(DATA, {"x": (["b", "a"], pair("a", col("b"))), 7: "a"})
    assert batch == {"x": ({"b": 2, "a": 1}, (1, 2)), 7: 1}
    assert list(batch["x"][0]) == ["b", "a"] and type(batch["x"][1]) is pair
    assert not np.shares_memory(batch[7], batch["x"][0]["a"])


def test_without_columns_a_batch_has_the_shape_of_the_data():
    x, y = np.ones((1, 2)), np.zeros(1)
    assert list(batches(DATA, None)[0]) == ["a", "b", "ids"]
    same(batches(x, None)[0], x, x.dtype)
    ((first, second),) = batches((x, y), None)
    assert (first.shape, second.shape) == ((1, 2), (1,))


def test_specs_in_a_list_go_by_their_obvious_names():
    (batch,) = batches(DATA, [col("a", "int8"), padded("ids"), row_index(), not_padding()])
    assert list(batch) == ["a", "ids", "row_index", "not_padding"]


def test_rows_are_numbered_and_padding_is_marked():
    loaded = batches({"a": [5, 6, 7]}, (row_index(), not_padding()), 2, last="pad")
    rows, real = map(np.concatenate, zip(*loaded, strict=True))
    same(real, [True, True, True, False], bool)
    same(rows[real], [0, 1, 2], "int64")


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ([stack(["a"]), "b"], TypeError, "use a tuple, or a dict"),
        ([padded("ids"), mask("ids")], TypeError, "use a tuple, or a dict"),
        (["a", col("a", "int8")], ValueError, "'a' 2 times"),
        ([], ValueError, "empty"),
        ({"a", "b"}, TypeError, "sorted"),
        (("a", 1), TypeError, "columns must be"),
        ("IDs", DataError, "Did you mean 'ids'"),
    ],
)
def test_bad_columns_are_refused(columns, error, message):
    with pytest.raises(error, match=message):
        batches(DATA, columns)


def test_columns_that_contain_themselves_are_refused():
    columns = {}
    columns["again"] = columns
    with pytest.raises(ValueError, match="nested more than"):
        batches(DATA, columns)


LEAF = st.sampled_from([*NUMBERS, *TEXTS])
TYPE = st.one_of(LEAF, LEAF.map(pa.list_), st.sampled_from(NUMBERS).map(lambda t: pa.list_(t, 2)))


def _filled(value, type):
    """What a stored value arrives as, with 1 as the fill of numbers."""
    if pa.types.is_fixed_size_list(type):
        value = value or [None] * type.list_size
    if type.num_fields:
        return [_filled(item, type.value_type) for item in value or []]
    return 1 if value is None and type in NUMBERS else value


@settings(max_examples=25)
@given(types=st.lists(TYPE, min_size=1, max_size=5), seed=st.integers(0, 99))
def test_memory_parquet_and_lance_all_give_the_rows_of_row_indices(tmp_path_factory, types, seed):
    lance = pytest.importorskip("lance")
    table = random_table(types, np.random.default_rng(seed))
    table = pa.Table.from_pylist(table.to_pylist(), table.schema)  # Parquet has no hidden items
    folder = tmp_path_factory.mktemp("data")
    pq.write_table(table, folder / "t.parquet", row_group_size=8)
    lance.write_dataset(table, folder / "t.lance", max_rows_per_file=12)
    leaves = [getattr(type, "value_type", type) for type in types]
    specs = [col(f"c{i}", fill=1 if leaf in NUMBERS else None) for i, leaf in enumerate(leaves)]

    for source in (table, folder / "t.parquet", folder / "t.lance"):
        with rowdeal.Loader(source, 7, columns=specs, seed=seed) as loader:
            loaded = list(loader)
            assert len(loaded) == 5
            for step, batch in enumerate(loaded):
                expected = table.take(loader.row_indices(0, step))
                for (name, value), type, leaf in zip(batch.items(), types, leaves, strict=True):
                    ragged = isinstance(value, Ragged)
                    rows = lists(value) if ragged else value.tolist()
                    assert rows == [_filled(row, type) for row in expected[name].to_pylist()]
                    assert (value.values if ragged else value).dtype == leaf.to_pandas_dtype()


@pytest.mark.slow
def test_numbers_and_lists_load_without_importing_pandas(tmp_path):
    table = pa.table({"a": [1, None], "f": [0.5, None], "ids": [[1], None]})
    pq.write_table(table, tmp_path / "t.parquet")
    script = """
import sys, rowdeal
columns = (rowdeal.stack(["a", "f"], fill=0), "ids", rowdeal.padded("ids"), rowdeal.mask("ids"))
assert len(list(rowdeal.Loader(sys.argv[1], 1, columns=columns))) == 2
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
