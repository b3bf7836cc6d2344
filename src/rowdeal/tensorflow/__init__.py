"""Batches as TensorFlow tensors, and as `tf.data` data sets."""

from rowdeal.errors import need

need("tensorflow", "tensorflow")

from rowdeal.tensorflow.loader import Loader  # noqa: E402

__all__ = ["Loader"]
