import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from column_data import JAX_LIKE, batches, lists, load, random_array, same
from rowdeal import DataError, category, col, mask, not_null, padded

ROWS = [[0, 1], [], None, [2]]
KINDS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]


@pytest.mark.parametrize("kind", KINDS)
def test_empty_and_null_lists_survive(kind):
    ragged, present = load(pa.array(ROWS, kind(pa.int8())), ("x", not_null("x")))
    same(ragged.values, [0, 1, 2], "int8")
    same(ragged.offsets, [0, 2, 2, 2, 3], "int64")
    same(present, [True, True, False, True], bool)


def test_each_batchs_offsets_start_at_zero_in_the_frameworks_width():
    first, second = batches({"x": ROWS}, "x", 3, JAX_LIKE)
    same(first.offsets, [0, 2, 2, 2], "int32")
    same(second.offsets, [0, 1], "int32")
    same(second.values, [2], "int32")


def test_lists_of_fixed_size_lists_have_values_with_axes():
    boxes = [[[1, 2], [3, 4]], [], [[5, 6]]]
    stored = pa.array(boxes, pa.list_(pa.list_(pa.int64(), 2)))
    assert lists(load(stored)) == boxes
    assert lists(load(boxes, col("x", shape=(None, 2)))) == boxes
    blank = [-1, -1]
    expected = [[[1, 2], [3, 4]], [blank, blank], [[5, 6], blank]]
    same(load(stored, padded("x", value=-1)), expected, "int64")
    same(load(stored, padded("x", 1, -1)), [row[:1] for row in expected], "int64")


@given(
    kind=st.sampled_from([*KINDS, lambda type: pa.list_(type, 3)]),
    dtype=st.sampled_from(["int8", "uint16", "float32", "int64"]),
    length=st.none() | st.integers(1, 4),
    side=st.sampled_from(["left", "right"]),
    batch_size=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_padding_and_masks_equal_plain_python(kind, dtype, length, side, batch_size, seed):
    array = random_array(kind(pa.from_numpy_dtype(dtype)), 20, np.random.default_rng(seed))
    rows = [[9 if item is None else item for item in row or []] for row in array.to_pylist()]
    columns = (padded(col("x", fill=9), length, 77, side), mask("x", length, side))
    for step, (values, real) in enumerate(batches({"x": array}, columns, batch_size)):
        own = rows[step * batch_size : (step + 1) * batch_size]
        width = length or max(map(len, own))

        def pad(row, value, width=width):
            rest = [value] * (width - len(row))
            return rest + row[:width] if side == "left" else row[:width] + rest

        same(values, [pad(row, 77) for row in own], dtype)
        same(real, [pad([True] * len(row), False) for row in own], bool)
        assert values.flags.writeable and values.flags.c_contiguous


def test_padded_takes_a_dtype_or_codes_and_mask_any_list():
    same(load(ROWS[:2], padded(col("x", "int16"), value=-100)), [[0, 1], [-100, -100]], "int16")
    words = [["b", "a"], ["a"]]
    codes, real = load(words, (padded(category("x", ["a", "b"]), value=-1), mask("x")))
    same(codes, [[1, 0], [0, -1]], "int64")
    same(real, [[True, True], [True, False]], bool)


@pytest.mark.parametrize(
    ("values", "spec", "message"),
    [
        ([1], padded("x"), "no list"),
        ([1], mask("x"), "no list"),
        ([["a"]], padded("x"), "rowdeal.category"),
        (pa.array([[1]], pa.list_(pa.uint16())), padded("x", value=-100), "padding value=-100"),
        ([[1], [], [2, None]], padded("x"), "row 2.*has a null"),
        ([[1], [], [2, 300]], col("x", "int8"), "row 2.*holds 300"),
        ([[1, 2], [3]], col("x", shape=2), "row 1.*a list of 1 items.*needs 2"),
        ([[1, 2], []], col("x", shape=2), "row 1.*a list of 0 items"),
        ([[[1], [2]], [[3], [4, 5]]], col("x", shape=(2, 1)), "row 1.*a list of 2 items"),
        ([[1, 2], None], col("x", shape=2), "row 1.*has a null"),
        ([[1, 2]], col("x", shape=-1), "must give every axis"),
        ([1], col("x", shape=2), "does not match shape"),
    ],
)
def test_a_list_that_does_not_suit_its_spec_is_refused(values, spec, message):
    with pytest.raises(DataError, match=message):
        load(values, spec)


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="side"):
        padded("x", side="pre")
    with pytest.raises(ValueError, match="length"):
        mask("x", 0)
    with pytest.raises(TypeError, match="shape"):
        col("x", shape=(2, None))
    with pytest.raises(TypeError, match="name must be"):
        padded(mask("x"))


def test_fixed_size_lists_are_blocks_and_a_null_one_is_all_nulls():
    type = pa.list_(pa.list_(pa.float32(), 2), 2)
    array = pa.array([[[9, 9], [9, 9]], [[1, 2], None], None, [[3, None], [5, 6]]], type).slice(1)
    expected = np.array([[[1, 2], [0, 0]], [[0, 0], [0, 0]], [[3, 0], [5, 6]]])
    same(load(array), np.where(expected, expected, np.nan), "float32")
    same(load(array, col("x", shape=-1, fill=0)), expected.reshape(3, 4), "float32")


def test_shape_makes_blocks_of_lists_of_one_length():
    block = np.arange(24).reshape(2, 3, 4)
    for rows in (block.tolist(), block.reshape(2, 12).tolist()):
        same(load(rows, col("x", shape=(3, 4))), block, "int64")
        same(load(rows, col("x", shape=(3, 2, 2))), block.reshape(2, 3, 2, 2), "int64")
    same(load([[1.0, 2.0], None], col("x", shape=2)), [[1, 2], [np.nan, np.nan]], "float64")
    same(load([1, 2], col("x", shape=1)), [[1], [2]], "int64")
    same(load([[1], [2]], col("x", shape=())), [1, 2], "int64")


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_tensors_arrive_with_their_axes_in_logical_order(order):
    stored = np.arange(48, dtype=np.int16).reshape(2, 2, 3, 4)
    type = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=order)
    array = type.wrap_array(pa.array(stored.reshape(2, -1).tolist(), type.storage_type))
    expected = stored.transpose(0, *(axis + 1 for axis in order))
    same(load(array), expected, "int16")
    same(load(pa.ListArray.from_arrays([0, 2], array)).values, expected, "int16")


def test_an_extension_type_that_declares_its_shape_is_a_block():
    features = pytest.importorskip("datasets.features.features")
    type, rows = features.Array2DExtensionType((2, 1), "int32"), [[[1], [2]], [[3], [4]]]
    same(load(type.wrap_array(pa.array(rows, type.storage_type))), rows, "int32")
