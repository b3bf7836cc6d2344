"""NumPy arrays into eager tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from rowdeal.columns.output import Target
from rowdeal.deal.convert import Converter
from rowdeal.fetch.memory import address

TARGET = Target("TensorFlow", times=False, null_strings=False)

_ALIGNMENT = 64  # TensorFlow's kernels abort on memory that is less aligned


class Tensors(Converter):
    def __init__(self) -> None:
        super().__init__(TARGET)

    def arrays(self, arrays: list[np.ndarray]) -> list[Any]:
        if arrays[0].dtype.kind in "biuf":
            return list(map(_shared, arrays))
        return [tf.constant(array, as_tf_dtype(array.dtype)) for array in arrays]

    def lists(self, values: list[np.ndarray], offsets: list[np.ndarray]) -> list[Any]:
        return list(map(ragged, self.arrays(values), self.arrays(offsets)))


def _shared(array: np.ndarray) -> Any:
    """A tensor on the array's memory where that is safe; `tf.constant` always copies."""
    if address(array) % _ALIGNMENT or not array.size:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def ragged(values: Any, offsets: Any) -> Any:
    return tf.RaggedTensor.from_row_splits(values, offsets, validate=False)


def as_tf_dtype(dtype: np.dtype) -> Any:
    return tf.string if dtype.kind in "OUST" else tf.as_dtype(dtype)
