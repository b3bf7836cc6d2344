import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowdeal.sources.take import take_rows

text = st.none() | st.sampled_from(["", "a", "longer than twelve bytes", "x" * 20000])
KINDS = [
    (pa.int64(), st.none() | st.integers(-(2**63), 2**63 - 1)),
    (pa.string(), text),
    (pa.string_view(), text),
    (pa.dictionary(pa.int8(), pa.string()), text),
    (pa.list_(pa.string_view()), st.none() | st.lists(text, max_size=2)),
    (pa.struct([("a", pa.string_view())]), st.none() | st.fixed_dictionaries({"a": text})),
]


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=lambda value: str(value)[:16])
@given(data=st.data())
def test_rows_come_in_the_order_asked_however_they_are_chunked(kind, values, data):
    chunks = data.draw(st.lists(st.lists(values, min_size=1, max_size=4), min_size=1, max_size=3))
    column = pa.chunked_array([pa.array([None, *chunk], kind)[1:] for chunk in chunks])
    rows = data.draw(st.lists(st.integers(0, len(column) - 1), max_size=6))
    taken = take_rows(pa.table({"x": column}), rows)["x"]
    assert taken.type == kind
    assert taken.to_pylist() == [column[row].as_py() for row in rows]


def test_a_slice_of_nested_fixed_size_lists_gives_its_own_rows():
    blocks = np.arange(60).reshape(10, 2, 3).tolist()
    table = pa.table({"x": pa.array(blocks, pa.list_(pa.list_(pa.int64(), 3), 2))})
    assert take_rows(table[2:], np.array([3, 0]))["x"].to_pylist() == [blocks[5], blocks[2]]


def test_a_few_views_keep_none_of_the_bytes_of_the_others():
    words = [None if n % 5 == 0 else f"a rather long word, number {n}" for n in range(5000)]
    batch = pa.record_batch({"x": pa.array(words, pa.string_view())}).slice(3)
    taken = take_rows(batch, [4000, 2, 1])
    assert isinstance(taken, pa.RecordBatch)
    assert taken["x"].to_pylist() == [words[4003], None, words[4]]
    assert taken.get_total_buffer_size() < 1000


def test_dictionaries_too_large_to_merge_stay_apart():
    kind = pa.dictionary(pa.int8(), pa.string())
    column = pa.chunked_array([pa.array([f"{c}{n}" for n in range(100)], kind) for c in "ab"])
    taken = take_rows(pa.table({"x": column}), [199, 0, 1, 100])
    assert taken["x"].to_pylist() == ["b99", "a0", "a1", "b0"]


def test_a_table_without_columns_keeps_its_row_count():
    assert take_rows(pa.table({"x": [1, 2]}).select([]), [1, 1, 0]).num_rows == 3


def test_chunks_are_not_joined_to_take_a_few_rows():
    chunk = pa.array([bytes([n]) * 2**20 for n in range(8)])
    table = pa.table({"x": pa.chunked_array([chunk] * 300)})  # over 2 GiB
    before = pa.total_allocated_bytes()
    taken = take_rows(table, [2399, 1])
    assert pa.total_allocated_bytes() - before < 3 * 2**20
    assert [value[0] for value in taken["x"].to_pylist()] == [7, 1]


@pytest.mark.slow
def test_over_2_gib_of_binary_can_be_taken():
    # Small on average, so that only the overflow itself tells that the result must be cut.
    table = pa.table({"x": [b"x" * 2**22] + [b""] * 2000})
    taken = take_rows(table, np.zeros(513, int))["x"]
    assert len(taken) == 513
    assert taken.nbytes > 2**31
    assert taken[512] == table["x"][0]
