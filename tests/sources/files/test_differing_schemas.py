from decimal import Decimal

import pyarrow as pa
import pytest

from file_readers import opened, table_of, values, write
from rowdeal import DataError


def pair(folder, a, b):
    write(folder / "a.parquet", {"x": a})
    write(folder / "b.parquet", {"x": b})
    return folder


def test_columns_match_by_name_and_absent_ones_are_null(tmp_path):
    required = pa.schema([pa.field("a", pa.int32(), False), pa.field("b", pa.string(), False)])
    write(tmp_path / "1.parquet", pa.table({"a": [1], "b": ["x"]}, required))
    write(tmp_path / "2.parquet", {"c": [0.5], "a": [2**53 + 1]})
    write(tmp_path / "3.parquet", {"a": pa.array([], pa.string())})
    assert values(tmp_path) == {"a": [1, 2**53 + 1], "b": ["x", None], "c": [None, 0.5]}
    reader = opened(tmp_path)
    assert table_of(reader, ["c"]).to_pydict() == {"c": [None, 0.5]}
    assert reader.schema.field("b").nullable


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([None], [[1, 2]]),
        (["x"], [None]),
        (pa.array([2**31 - 1], pa.int32()), pa.array([0.1], pa.float32())),
        (pa.array([255], pa.uint8()), pa.array([-1], pa.int8())),
        (pa.array(["x"]).dictionary_encode(), pa.array(["y"], pa.large_string())),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), [[3], None, []]),
        ([[]], [["x"]]),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us"))),
        ([Decimal("1.5")], [Decimal("100.25")]),
        ([2**63 - 1], [Decimal("0.25")]),
        ([[{"p": 1, "q": None}], None], [None, [None, {"q": "x", "p": 0.5}]]),
    ],
)
def test_types_that_differ_are_widened_without_changing_a_value(tmp_path, a, b):
    expected = [*pa.array(a).to_pylist(), *pa.array(b).to_pylist()]
    reader = opened(pair(tmp_path, a, b))
    assert table_of(reader)["x"].to_pylist() == expected
    assert table_of(reader, batch_rows=1)["x"].to_pylist() == expected


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([1], ["x"]),
        ([[1]], [1]),
        ([{"p": 1}], [{"p": "x"}]),
        ([Decimal("0.1")], [0.5]),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("ms", "UTC"))),
    ],
)
def test_types_that_nothing_holds_are_an_error_naming_both_files(tmp_path, a, b):
    with pytest.raises(DataError, match=r"'x' is .* in .*a\.parquet but .* in .*b\.parquet"):
        opened(pair(tmp_path, a, b))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([2**53 + 1], [0.5]),
        ([[{"p": 2**53 + 1}]], [[{"p": 0.5}]]),
        (pa.array([2**63], pa.uint64()), [-1]),
        (pa.array([10**14], pa.timestamp("ms")), pa.array([1], pa.timestamp("ns"))),
    ],
)
def test_a_value_that_the_common_type_would_change_is_an_error(tmp_path, a, b):
    with pytest.raises(DataError, match=r"'x' of .*a\.parquet does not fit"):
        values(pair(tmp_path, a, b))


@pytest.mark.parametrize("value", ["x", [1], {"p": 1}, Decimal("0.5")])
def test_a_column_of_only_nulls_gives_up_a_type_that_clashes(tmp_path, value):
    nulls = pa.array([None], pa.float64())  # as pandas stores a column of NaN
    write(tmp_path / "a.parquet", {"x": nulls, "n": nulls})
    write(tmp_path / "b.parquet", {"x": [value], "n": [1]})
    assert values(tmp_path) == {"x": [None, value], "n": [None, 1]}
    assert opened(tmp_path).schema.field("n").type == pa.float64()
    write(tmp_path / "c.parquet", {"x": [None, 0.5], "n": [None, 0.5]})
    with pytest.raises(DataError, match=r"b\.parquet but double in .*c\.parquet"):
        opened(tmp_path)
