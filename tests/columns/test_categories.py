import datetime as dt
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import rowdeal
from column_data import INTEGERS, JAX_LIKE, batches, lists, load, same
from rowdeal import DataError, category


def forms(words):
    types = (pa.string(), pa.large_string(), pa.string_view(), pa.binary())
    return [*(pa.array(words, type) for type in types), pa.array(words).dictionary_encode()]


def test_a_vocabulary_gives_places_and_a_mapping_its_own_codes():
    for array in forms(["c", "b", "a", None, "b", "zz", ""]):
        spec = (
            category("x", ["a", "b", ""], unknown=-1),
            category("x", {"a": 7, None: 3}, unknown=0),
        )
        places, mapped = load(array.slice(1), spec)
        same(places, [1, 0, -1, 1, -1, 2], "int64")
        same(mapped, [0, 7, 3, 0, 0, 0], "int64")


def test_a_vocabulary_may_be_an_array_of_numbers_or_dates():
    for vocabulary in ([1000, 7, -1], np.array([1000, 7, -1]), pa.array([1000, 7, -1])):
        loaded = load(pa.array([7, 255, 232], pa.uint8()), category("x", vocabulary, unknown=9))
        same(loaded, [1, 9, 9], "int64")
    same(load(np.array([2**64 - 1, 0], np.uint64), category("x", [0, 2**64 - 1])), [1, 0], "int64")
    same(load(np.array([0.1, -0.0], np.float32), category("x", [0, 0.1])), [1, 0], "int64")
    same(load([True, False], category("x", [False, True])), [1, 0], "int64")
    days = [dt.date(2020, 1, 2), dt.date(2020, 1, 1)]
    same(load(days, category("x", sorted(days))), [1, 0], "int64")
    same(load([None], category("x", ["a"], unknown=5)), [5], "int64")
    same(load(["a"], category("x", [], unknown=5), JAX_LIKE), [5], "int32")


def test_a_large_vocabulary_finds_every_value_and_survives_pickling():
    words = [f"word {i}" for i in range(20_000)]
    spec = pickle.loads(pickle.dumps(category("x", words, unknown=-1)))
    (codes,) = batches({"x": [*words[::-1], "word"]}, spec, 30_000)
    same(codes, [*range(19_999, -1, -1), -1], "int64")


def test_lists_of_values_become_lists_of_codes():
    loaded = load([["b", None], None, ["a"]], category("x", ["a", "b"], unknown=2))
    assert lists(loaded) == [[1, 2], [], [0]]


def test_row_groups_with_different_dictionaries_give_one_set_of_codes(tmp_path):
    for name, words in (("0", ["a", "b", "a"]), ("1", ["c", "a", "c"])):
        table = pa.table({"x": pa.array(words).dictionary_encode()})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    vocabulary = rowdeal.open(tmp_path).vocabulary("x")
    (codes,) = batches(tmp_path, category("x", vocabulary))
    assert [vocabulary[code] for code in codes] == list("abacac")


def test_vocabularies_that_differ_do_not_share_stored_codes():
    specs = (["a", "b"], ["b", "a"], {"a": 0, "b": 5}, ["ab", "b"])
    loaded = load(["b"], tuple(category("x", spec) for spec in specs))
    assert np.ravel(loaded).tolist() == [1, 0, 5, 1]


def test_buckets_are_xxh64_of_the_bytes_in_every_form():
    words = ["".join(chr(33 + (i * n) % 200) for i in range(n)) for n in range(100)]
    expected = [xxhash.xxh64_intdigest(word.encode()) % (2**61 - 1) for word in words]
    for array in forms(words):
        same(load(array, category("x", buckets=2**61 - 1)), expected, "int64")
    for type in INTEGERS:
        numbers = [0, 100, -3 if pa.types.is_signed_integer(type) else 3]
        raw = [number.to_bytes(8, "little", signed=True) for number in numbers]
        expected = [xxhash.xxh64_intdigest(key) % 1000 for key in raw]
        same(load(pa.array(numbers, type), category("x", buckets=1000)), expected, "int64")


def test_buckets_are_pinned():
    loaded = load(["", "a", None], category("x", buckets=1000, unknown=1000))
    same(loaded, [0xEF46DB3751D8E999 % 1000, 0xD24EC4F1A98C6E5B % 1000, 1000], "int64")


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["a", "z"], {"vocabulary": ["a"]}, "'z', which is not in its vocabulary.*unknown="),
        (pa.array(["a", "z"]).dictionary_encode(), {"vocabulary": ["a"]}, "'z', which is not"),
        (["a", None], {"vocabulary": ["a"]}, "a null.*unknown="),
        ([1, None], {"buckets": 3}, "a null.*unknown="),
        ([1], {"vocabulary": ["1"], "unknown": 0}, "cannot hold its vocabulary"),
        (["1"], {"vocabulary": [1], "unknown": 0}, "cannot hold its vocabulary"),
        ([0.5], {"buckets": 3}, "floats are not hashed"),
        ([{"a": 1}], {"buckets": 3}, "a category needs"),
    ],
)
def test_a_value_with_no_code_names_file_column_and_remedy(tmp_path, values, options, message):
    pq.write_table(pa.table({"x": values}), tmp_path / "part.parquet")
    with pytest.raises(DataError, match=rf"part\.parquet.*column 'x' .*{message}"):
        batches(tmp_path, category("x", **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"vocabulary": ["a"], "buckets": 2}, "exactly one"),
        ({"vocabulary": ["a", "b", "a"]}, "'a' more than once"),
        ({"vocabulary": {"a", "b"}}, "sorted"),
        ({"vocabulary": "abc"}, "sequence or mapping"),
        ({"vocabulary": {"a": "b"}}, "int64 code"),
        ({"buckets": 0}, "at least 1"),
        ({"buckets": 2, "unknown": "other"}, "unknown must be a whole number"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        category("x", **options)


def test_a_series_is_a_list_of_values_unless_it_may_hold_codes_or_counts():
    pd = pytest.importorskip("pandas")
    same(load([10, 20], category("x", pd.Series([20, 10]))), [1, 0], "int64")
    words = pd.Series(["b", "b", "a"])
    same(load(["a", "b"], category("x", words.drop_duplicates())), [1, 0], "int64")
    for series in (
        pd.Series({10: 0, 20: 1}),
        pd.Series([10, 10, 20]).drop_duplicates(),
        pd.Series([0, 0, 1]).value_counts(),
        words.value_counts(normalize=True),
    ):
        with pytest.raises(TypeError, match=r"\.to_dict\(\).*\.index.*\.tolist\(\)"):
            category("x", series, unknown=9)


def test_nan_beside_strings_is_the_code_of_nulls():
    pd = pytest.importorskip("pandas")
    for vocabulary in (["a", np.nan, "b"], ["a", pd.NA, "b"], {"a": 0, np.nan: 1, "b": 2}):
        same(load(["b", None, "a"], category("x", vocabulary)), [2, 1, 0], "int64")
    same(load(np.array([np.nan, 0.5]), category("x", [0.5, np.nan])), [1, 0], "int64")
