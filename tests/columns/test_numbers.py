import datetime as dt
from decimal import Decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from column_data import JAX_LIKE, NUMBERS, TORCH_LIKE, batches, lists, load, same
from rowdeal import DataError, col, not_null

BIG = 2**53 + 1


def test_every_number_type_arrives_as_stored():
    arrays = {str(type): np.array([0, 1, 1, 0, 1], type.to_pandas_dtype()) for type in NUMBERS}
    (batch,) = batches(pa.table(arrays).slice(1), None)
    for name, values in arrays.items():
        same(batch[name], values[1:], values.dtype)
        assert batch[name].flags.writeable and batch[name].flags.c_contiguous


def test_a_large_integer_beside_a_null_is_exact_flat_and_in_a_list():
    same(load([BIG, None], col("x", fill=-1)), [BIG, -1], "int64")
    assert lists(load([[BIG, None], [3]], col("x", fill=-1))) == [[BIG, -1], [3]]


def test_the_dtype_is_the_same_in_batches_with_and_without_nulls():
    loaded = batches({"x": pa.array([1, 2, None, 4], pa.int16())}, col("x", fill=0), 2)
    assert [batch.dtype for batch in loaded] == [np.int16, np.int16]


def test_a_null_float_is_nan_and_fill_leaves_stored_nans():
    same(load([None, 1.5]), [np.nan, 1.5], "float64")
    same(load([None, np.nan], col("x", fill=7)), [7, np.nan], "float64")


@pytest.mark.parametrize("values", [[1, None], [True, None]])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_null_integer_or_boolean_needs_fill(tmp_path, values, dtype):
    pq.write_table(pa.table({"x": values}), tmp_path / "part.parquet")
    with pytest.raises(DataError, match=r"part\.parquet.*column 'x' has a null.*fill="):
        batches(tmp_path, col("x", dtype))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 300], "uint8"),
        ([1, -1], "uint64"),
        (np.array([1, 2**63], np.uint64), "int64"),
        ([1.0, 1e300], "float32"),
        ([1.0, 1e300], "bfloat16"),
        ([1, 70_000], "float16"),
        ([1.0, 0.5], "int32"),
        ([1.0, np.nan], "int32"),
        ([1.0, 2.0**63], "int64"),
        ([1, 2], "bool"),
        ([Decimal(1), Decimal("0.5")], "int32"),
        ([Decimal(1), Decimal(2**64)], "int64"),
        (np.array([0, 1], "M8[ms]"), "M8[s]"),
        (np.array([0, 10**11], "M8[s]"), "M8[ns]"),
    ],
)
def test_a_cast_that_changes_a_value_is_refused(values, dtype):
    assert load(values[:1], col("x", dtype)).dtype == dtype
    with pytest.raises(DataError, match=r"column 'x' holds .* which does not fit"):
        load(values, col("x", dtype))


def test_casts_keep_infinities_and_ignore_what_lies_under_nulls():
    same(load([np.inf, 0.1], col("x", "float32")), [np.inf, 0.1], "float32")
    hidden = pa.array(np.array([1, 999]), mask=np.array([False, True]))
    same(load(hidden, col("x", "uint8", fill=255)), [1, 255], "uint8")


@pytest.mark.parametrize("fill", [-1, 0.5, np.nan, "0", [0], 2**70])
def test_a_fill_must_fit(fill):
    with pytest.raises(DataError, match="cannot hold fill"):
        load(pa.array([1], pa.uint8()), col("x", fill=fill))


def test_a_dtype_may_be_a_string_or_a_python_or_numpy_type():
    given = ("float32", float, np.int8, np.dtype(">i4"), bool, "bfloat16", ml_dtypes.bfloat16)
    loaded = load([1], tuple(col("x", dtype) for dtype in given))
    names = ["float32", "float64", "int8", "int32", "bool", "bfloat16", "bfloat16"]
    assert [array.dtype for array in loaded] == names
    assert [array[0] for array in loaded] == [1] * 7


@pytest.mark.slow
def test_a_dtype_may_be_a_frameworks_own():
    for module in map(pytest.importorskip, ("torch", "jax.numpy", "tensorflow")):
        for name in ("float32", "bfloat16", "int8", "bool"):
            assert col("x", getattr(module, name)) == col("x", name)


@pytest.mark.parametrize("dtype", ["flaot32", str, object, "complex64", "datetime64", 3])
def test_a_dtype_that_is_no_number_type_is_refused(dtype):
    with pytest.raises(TypeError, match="dtype must be"):
        col("x", dtype)


def test_bfloat16_of_lance_is_read_with_or_without_its_package():
    values = np.array([1.5, -2, 0, 8], ml_dtypes.bfloat16)
    storage = pa.Array.from_buffers(pa.binary(2), 4, [None, pa.py_buffer(values.tobytes())])
    item = pa.field("item", storage.type, metadata={"ARROW:extension:name": "lance.bfloat16"})
    pairs = pa.FixedSizeListArray.from_arrays(storage, type=pa.list_(item, 2))
    assert load(pairs).tobytes() == values.tobytes()
    same(load(pairs, col("x", "float32")), [[1.5, -2], [0, 8]], "float32")

    loaded = load(pytest.importorskip("lance.arrow").BFloat16Type().wrap_array(storage))
    assert (loaded.dtype, loaded.tobytes()) == (values.dtype, values.tobytes())


def test_decimals_need_a_dtype():
    values = [Decimal("1.25"), None]
    same(load(values, col("x", "float32")), [1.25, np.nan], "float32")
    same(load([Decimal(BIG), None], col("x", "int64", fill=0)), [BIG, 0], "int64")
    with pytest.raises(DataError, match=r"column 'x' has type decimal.*dtype="):
        load(values)


@pytest.mark.parametrize(
    ("type", "dtype"),
    [
        (pa.date32(), "M8[D]"),
        (pa.date64(), "M8[ms]"),
        (pa.timestamp("ns", "Asia/Tokyo"), "M8[ns]"),
        (pa.time32("ms"), "m8[ms]"),
        (pa.time64("us"), "m8[us]"),
        (pa.duration("s"), "m8[s]"),
    ],
)
def test_times_are_numpys_own_or_integers_in_the_stored_unit(type, dtype):
    values = pa.array([7, None], type)
    same(load(values), [7, "NaT"], dtype)
    same(load(values, col("x", fill=-1), TORCH_LIKE), [7, -1], "int64")
    same(load(values, col("x", "float32", fill=0)), [7, 0], "float32")
    with pytest.raises(DataError, match="has a null"):
        load(values, target=TORCH_LIKE)


def test_times_take_another_unit_and_a_date_as_fill():
    days = [dt.date(1970, 1, 2), None]
    same(load(days, col("x", "M8[h]", fill=dt.date(1970, 1, 3))), [24, 48], "M8[h]")
    same(load(days, col("x", "int16", fill=dt.date(1970, 1, 3))), [1, 2], "int16")


def test_a_column_of_only_nulls_is_nan_or_its_fill():
    same(load([None, None]), [np.nan, np.nan], "float32")
    same(load([None], col("x", "int8", fill=3)), [3], "int8")
    same(load([None], col("x", fill="")), [""], object)
    assert lists(load([[], None])) == [[], []]


def test_a_framework_without_64_bits_gets_32_and_integers_are_checked():
    same(load([1, -(2**31)], target=JAX_LIKE), [1, -(2**31)], "int32")
    same(load([0.1, None], target=JAX_LIKE), [0.1, np.nan], "float32")
    with pytest.raises(DataError, match=r"2147483648.*jax_enable_x64"):
        load([2**31], target=JAX_LIKE)
    with pytest.raises(DataError, match=r"fill=.*jax_enable_x64"):
        load([1], col("x", fill=2**40), JAX_LIKE)


def test_dictionaries_and_run_ends_of_numbers_are_decoded():
    values = pa.array([5, 5, None, 7])
    for array in (values.dictionary_encode(), pa.compute.run_end_encode(values)):
        filled, present = load(array.slice(1), (col("x", fill=0), not_null("x")))
        same(filled, [5, 0, 7], "int64")
        same(present, [True, False, True], bool)


def test_a_struct_field_is_null_where_its_struct_is():
    values = [{"a": {"b": 1.0}}, None, {"a": None}]
    same(load(values, "x.a.b"), [1, np.nan, np.nan], "float64")
    same(load(values, not_null("x.a")), [True, False, False], bool)


@pytest.mark.parametrize(
    ("values", "remedy"),
    [
        ([{"a": 1}], "'x.a'"),
        ([[{"a": 1}]], "rowdeal.arrow.Loader"),
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), "rowdeal.arrow.Loader"),
        ([[[1], [2, 3]]], "shape="),
    ],
)
def test_a_type_with_no_tensor_form_names_file_column_and_remedy(tmp_path, values, remedy):
    pq.write_table(pa.table({"x": values}), tmp_path / "part.parquet")
    with pytest.raises(DataError, match=rf"part\.parquet.*column 'x' has type .*{remedy}"):
        batches(tmp_path, None)
