from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowdeal
from rowdeal import DataError
from rowdeal.sources.names import reach, resolve
from rowdeal.sources.reader import Reader


def test_a_source_shows_its_size_and_opens_as_itself():
    source = rowdeal.open({f"c{n}": np.ones(1200, "i1") for n in range(10)})
    assert repr(source).startswith("<rowdeal.Source of 1,200 rows; c0: int8, c1")
    assert repr(source).endswith("and 2 more>")
    assert rowdeal.open(source) is source


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        ([3], IndexError),
        ([-1], IndexError),
        ([0.5], TypeError),
        ([True], TypeError),
        (1, TypeError),
    ],
)
def test_take_refuses_what_is_not_a_row_number(rows, error):
    with pytest.raises(error):
        rowdeal.open(np.ones(3)).take(rows)


def test_an_unknown_column_suggests_the_nearest():
    with pytest.raises(DataError, match="Did you mean 'label'"):
        rowdeal.open({"label": np.ones(3)}).to_arrow(["lable"])


class CountingReader(Reader):
    schema = pa.schema([("x", pa.int64())])

    def __init__(self):
        self._set_partitions([10, 0, 10, 10])
        self.reads = []

    def read(self, partition, columns, start, stop, batch_rows):
        self.reads.append((partition, start, stop))
        for row in range(start, stop, 2):
            yield pa.record_batch(
                {"x": self.starts[partition] + np.arange(row, min(row + 2, stop))}
            )

    def name(self, partition):
        return "counted"

    def row_bytes(self, columns):
        return 8


def test_take_reads_each_needed_partition_once_and_no_further_than_it_must():
    reader = CountingReader()
    assert reader.take(np.array([17, 3, 10, 17, 2]), ["x"])["x"].to_pylist() == [17, 3, 10, 17, 2]
    assert reader.reads == [(0, 2, 4), (2, 0, 8)]


def test_dotted_names_reach_into_structs_and_exact_names_win():
    inner = pa.StructArray.from_arrays([[1, 2], [3, 4]], ["b", "c.d"], mask=pa.array([False, True]))
    schema = pa.schema([("a", inner.type), ("a.b", pa.string())])
    assert resolve(schema, "a.b") == ("a.b", (), pa.string())
    assert resolve(schema, "a.c.d") == ("a", ("c.d",), pa.int64())
    assert reach(inner, ("c.d",)).to_pylist() == [3, None]
    with pytest.raises(DataError, match=r"Did you mean 'a\.c\.d'"):
        resolve(schema, "a.c.e")


@given(
    st.lists(st.none() | st.lists(st.none() | st.text("abé", max_size=2), max_size=4), min_size=1),
    st.integers(1, 3),
    st.none() | st.integers(1, 4),
)
def test_a_vocabulary_is_most_frequent_first_with_ties_by_value(lists, min_count, max_size):
    counts = Counter(word for words in lists for word in words or [] if word is not None)
    expected = sorted((w for w in counts if counts[w] >= min_count), key=lambda w: (-counts[w], w))
    column = pa.chunked_array([lists[:2], lists[2:]], pa.list_(pa.string()))
    assert rowdeal.open({"x": column}).vocabulary("x", min_count, max_size) == expected[:max_size]


def test_vocabularies_of_dictionaries_views_floats_and_struct_fields():
    source = rowdeal.open(
        {
            "codes": pa.chunked_array([pa.array(w).dictionary_encode() for w in ("bc", "ca")]),
            "view": pa.array(["b", "b", None, "a"], pa.string_view()),
            "float": np.array([np.nan, 0.0, -0.0, -1], "f2"),
            "user": [{"id": 2**53 + 1}, None, {"id": 5}, {"id": None}],
            "nothing": pa.nulls(4),
        }
    )
    assert source.vocabulary("codes") == ["c", "a", "b"]
    assert source.vocabulary("view") == ["b", "a"]
    assert source.vocabulary("float") == [0, -1]
    assert source.vocabulary("user.id") == [5, 2**53 + 1]
    assert source.vocabulary("nothing") == []
    with pytest.raises(DataError, match=r"'user\.field'"):
        source.vocabulary("user")
    with pytest.raises(ValueError, match="min_count"):
        source.vocabulary("view", min_count=0)


def test_counts_survive_being_merged_on_the_way():
    values = np.concatenate([[7, 7], np.arange(1_100_000), [5]])
    assert rowdeal.open(values).vocabulary("data", min_count=2) == [7, 5]
