import pyarrow as pa
import pytest

from column_data import JAX_LIKE, batches, lists, load, same
from rowdeal import DataError, col

WORDS = ["skipped", "", None, "naïve and longer than twelve bytes", "a\0"]


def test_strings_and_bytes_in_every_form_are_objects_with_none():
    strings = [pa.array(WORDS, type) for type in (pa.string(), pa.large_string(), pa.string_view())]
    strings += [strings[0].dictionary_encode(), pa.compute.run_end_encode(strings[0])]
    for array in strings:
        same(load(array.slice(1)), WORDS[1:], object)
    raw = [word if word is None else word.encode() for word in WORDS]
    for type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        same(load(pa.array(raw, type).slice(1)), raw[1:], object)
    same(load(pa.array([b"ab", None, b"\0\0"], pa.binary(2))), [b"ab", None, b"\0\0"], object)


def test_lists_of_strings_are_ragged_or_blocks():
    rows = [["a", None], [], None, ["bc"]]
    assert [lists(b) for b in batches({"x": rows}, "x", 3)] == [[["a", None], [], []], [["bc"]]]
    same(load([["a", "b"], None], col("x", shape=2)), [["a", "b"], [None, None]], object)


def test_fill_replaces_null_strings_and_must_be_of_their_kind():
    same(load(["a", None], col("x", fill="?")), ["a", "?"], object)
    same(load([b"a", None], col("x", fill=b"\0")), [b"a", b"\0"], object)
    with pytest.raises(DataError, match="cannot hold fill=0"):
        load(["a"], col("x", fill=0))


def test_strings_where_numbers_are_needed_point_to_category():
    with pytest.raises(DataError, match=r"JAX cannot hold.*rowdeal\.category"):
        load(["a"], target=JAX_LIKE)
    with pytest.raises(DataError, match=r"rowdeal\.category"):
        load(["1"], col("x", "int64"))


def test_a_string_that_is_not_utf8_is_named():
    with pytest.raises(DataError, match=r"row 1.*column 'x'.*not UTF-8"):
        load(pa.array([b"ok", b"\xff"]).view(pa.string()))
