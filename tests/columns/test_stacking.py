import numpy as np
import pyarrow as pa
import pytest

from column_data import JAX_LIKE, TORCH_LIKE, batches, same
from rowdeal import DataError, category, col, mask, not_null, not_padding, padded, row_index, stack

TABLE = pa.table(
    {
        "small": pa.array([1, 2], pa.int8()),
        "single": pa.array([0.5, None], pa.float32()),
        "gaps": pa.array([None, 4], pa.int16()),
        "big": [2**53, 2**53 + 1],
        "mid": [0, 2**24 + 1],
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)),
        "word": ["b", "a"],
        "ids": [[7], [8, 9, 10]],
        "day": pa.array([3, 4], pa.date32()),
    }
)


def load(spec, target=None):
    return batches(TABLE, spec, target=target)[0]


def test_without_a_dtype_a_stack_has_the_common_type():
    same(load(stack(["small", "pair"])), [[1, 1, 2], [2, 3, 4]], "int16")
    same(load(stack(["small", "single"])), [[1, 0.5], [2, np.nan]], "float32")
    same(load(stack(["small", "big"])), [[1, 2**53], [2, 2**53 + 1]], "int64")
    same(load(stack([col("small", "bfloat16"), "single"])), [[1, 0.5], [2, np.nan]], "float32")
    same(load(stack("small")), [[1], [2]], "int8")


def test_a_value_that_the_common_type_would_round_is_refused_unless_a_dtype_is_given():
    with pytest.raises(DataError, match=rf"'big' holds {2**53 + 1}.*give stack a dtype"):
        load(stack(["single", "big"]))
    with pytest.raises(DataError, match=r"'mid' holds .*float32"):
        load(stack(["single", "mid"]), JAX_LIKE)
    same(load(stack(["big"], "float32"), JAX_LIKE), [[2**53], [2**53]], "float32")


def test_the_stacks_fill_serves_columns_without_their_own_and_need_only_fit_the_stack():
    same(load(stack(["gaps", col("single", fill=9)], fill=0.25)), [[0.25, 0.5], [4, 9]], "float32")
    with pytest.raises(DataError, match="'gaps' has a null"):
        load(stack(["gaps", "single"]))


def test_codes_masks_and_blocks_are_pieces_of_one_field():
    spec = stack([category("word", ["a", "b"]), not_null("gaps"), "pair"], "float32")
    same(load(spec), [[1, 0, 1, 2], [0, 1, 3, 4]], "float32")


def test_other_specs_of_a_fixed_width_are_joined():
    spec = stack(["small", padded("ids", 2), mask("ids", 2), row_index(), not_padding()])
    first, second = batches(TABLE, spec, 1, last="pad")
    same(np.vstack([first, second]), [[1, 7, 0, 1, 0, 0, 1], [2, 8, 9, 1, 1, 1, 1]], "int64")
    with pytest.raises(DataError, match="gives 7, which does not fit"):
        load(stack([padded("ids", 2)], bool))


def test_times_stack_with_numbers_only_as_counts():
    same(load(stack(["day", "small"], "int32")), [[3, 1], [4, 2]], "int32")
    same(load(stack(["day", "day"]), TORCH_LIKE), [[3, 3], [4, 4]], "int64")
    with pytest.raises(DataError, match="no common type"):
        load(stack(["day", "small"]))


@pytest.mark.parametrize(
    ("part", "remedy"), [("ids", "shape="), (padded("ids"), "length"), ("word", "category")]
)
def test_what_has_no_fixed_width_of_numbers_cannot_be_stacked(part, remedy):
    with pytest.raises(DataError, match=remedy):
        load(stack(["small", part]))


def test_bad_arguments_are_refused_at_once():
    for specs, message in (([], "at least one"), ({"a"}, "sorted"), ([1], "names and specs")):
        with pytest.raises((TypeError, ValueError), match=message):
            stack(specs)


def test_five_thousand_columns_stack():
    matrix = np.arange(15_000, dtype=np.float32).reshape(3, -1)
    table = pa.table({f"f{i}": column for i, column in enumerate(matrix.T.copy())})
    same(batches(table, stack(table.column_names))[0], matrix, "float32")
