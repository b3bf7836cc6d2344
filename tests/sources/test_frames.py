import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rowdeal
from reading import assert_reads_as
from rowdeal import DataError
from rowdeal.sources import view_of
from rowdeal.sources.frames import to_pandas

BIG = 2**53 + 1


def frame():
    return pd.DataFrame(
        {
            "int": np.array([1, 2, 3], "i2"),
            "bool": [True, False, True],
            "float": np.array([1, np.nan, 3], "f4"),
            "nullable": pd.array([BIG, None, 3], "Int64"),
            "nullable float": pd.array([1, None, 3], "Float32"),
            "nullable bool": pd.array([True, None, False], "boolean"),
            "text": ["a", None, "c"],
            "string": pd.array(["a", None, "c"], "string"),
            "category": pd.Categorical(["b", None, "a"], ["b", "unused", "a"], ordered=True),
            "bins": pd.cut([1, 5, 9], [0, 4, 10]),
            "time": pd.to_datetime([1, None, 3]),
            "zoned": pd.to_datetime([1, None, 3], utc=True).tz_convert("Asia/Tokyo"),
            "span": pd.to_timedelta([1, None, 3]),
            "period": pd.period_range("2020-01", periods=3, freq="M"),
            "date": [datetime.date(2020, 1, 2), None, datetime.date(1, 1, 1)],
            "decimal": [decimal.Decimal("1.5"), None, decimal.Decimal("100.25")],
            "arrow": pd.array([BIG, None, 3], "int64[pyarrow]"),
            "lists": [[1, 2], None, []],
            "vectors": list(np.ones((3, 2), "f4")),
            "matrices": [np.ones((2, 2)), None, np.zeros((2, 2))],
        }
    )


def test_a_frame_comes_back_with_its_own_dtypes_in_every_batch():
    original = frame()
    source = rowdeal.open(original.set_axis([7, 7, 5]))
    pd.testing.assert_frame_equal(source.to_pandas(), original)
    for row in range(3):
        assert to_pandas(source.take([row])).dtypes.equals(original.dtypes)


def test_a_frame_reads_as_arrow_converts_it():
    original = frame().drop(columns="matrices")
    assert_reads_as(original, pa.Table.from_pandas(original))


def test_dtypes_that_pandas_recorded_in_a_table_are_restored():
    original = frame()[["int", "bool", "nullable", "nullable float", "category", "zoned", "string"]]
    pd.testing.assert_frame_equal(to_pandas(pa.Table.from_pandas(original)), original)


def test_names_become_strings_and_series_keep_theirs():
    labels = pd.Series([1, 2], name="label")
    assert rowdeal.open(pd.DataFrame(np.ones((2, 2)))).schema.names == ["0", "1"]
    assert rowdeal.open(labels).to_numpy().tolist() == [1, 2]
    data = (pd.DataFrame({"a": [1, 2]}), labels, pd.Series([3, 4]))
    assert view_of(data).reader.form == (["a"], "label", "2")


@pytest.mark.parametrize(
    "values",
    [
        ["a", 1],
        [object(), None],
        [1j, 2j],
        pd.Series([BIG, 0.5], dtype=object),
        [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 12)],
        [np.ones((2, 2)), np.ones((2, 3))],
        [np.array([BIG]), np.array([0.5])],
    ],
)
def test_a_column_that_arrow_cannot_hold_fails_only_when_asked_for(values):
    source = rowdeal.open(pd.DataFrame({"good": [1, 2], "bad": values}))
    assert source.to_arrow(["good"]).to_pydict() == {"good": [1, 2]}
    with pytest.raises(DataError, match="column 'bad' of the dataframe"):
        source.to_arrow()


TABLE = pa.table(
    {
        "int": [BIG, None],
        "bool": [True, None],
        "list": [[BIG, None], None],
        "struct": [{"a": BIG}, {"a": None}],
        "map": pa.array([[("k", BIG)], None], pa.map_(pa.string(), pa.int64())),
        "view": pa.array(["a", None], pa.string_view()),
        "bytes": [b"a", None],
        "decimal": [decimal.Decimal("0.1"), None],
        "date": [datetime.date(9999, 12, 31), None],
        "time": pa.array([1, None], pa.time64("ns")),
        "stamp": pa.array([2**37, None], pa.timestamp("s", "+01:00")),
        "fixed": pa.array([[BIG, 1], None], pa.list_(pa.int64(), 2)),
        "null": pa.nulls(2),
    }
)


def test_to_pandas_loses_no_value():
    result = rowdeal.open(TABLE).to_pandas()
    back = pa.Table.from_pandas(result)
    assert all(back[name].cast(TABLE[name].type).equals(TABLE[name]) for name in TABLE.column_names)


def test_integers_known_to_have_no_null_keep_their_numpy_type():
    table = pa.table({"a": [1], "b": [2]})
    assert rowdeal.open(table).to_pandas().dtypes.astype(str).tolist() == ["int64", "int64"]


def test_to_numpy_loses_no_value():
    arrays = rowdeal.open(TABLE).to_numpy()
    assert arrays["int"].tolist() == [BIG, None]
    assert arrays["list"][0].tolist() == [BIG, None]
    assert arrays["fixed"][0].tolist() == [BIG, 1]
    assert arrays["list"][1] is arrays["fixed"][1] is None
    assert arrays["struct"].tolist() == [{"a": BIG}, {"a": None}]
    assert arrays["time"][0] == np.timedelta64(1, "ns")


def test_a_permuted_tensor_has_its_logical_shape():
    array = np.arange(48).reshape(2, 2, 3, 4).transpose(0, 2, 3, 1)
    kind = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=(1, 2, 0))
    storage = pa.FixedSizeListArray.from_arrays(np.arange(48), 24)
    result = rowdeal.open(pa.ExtensionArray.from_storage(kind, storage)).to_numpy()
    np.testing.assert_array_equal(result, array)


def test_dictionaries_that_differ_by_chunk_give_one_categorical():
    column = pa.chunked_array([pa.array(words).dictionary_encode() for words in ("ab", "ca")])
    assert to_pandas(pa.table({"x": column}))["x"].tolist() == list("abca")
    odd = pa.DictionaryArray.from_arrays([0, 1, 2], ["a", None, "a"])
    assert to_pandas(pa.table({"x": odd}))["x"].cat.codes.tolist() == [0, -1, 0]


def test_changing_a_result_leaves_the_source_alone():
    array = np.arange(3)
    source = rowdeal.open({"x": array})
    result = source.to_pandas()
    result.loc[0, "x"] = 9
    source.to_numpy()["x"][1] = 9
    assert array.tolist() == [0, 1, 2]
