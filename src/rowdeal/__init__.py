"""Fully shuffled, exactly resumable batches for training jobs."""

from rowdeal.errors import DataError
from rowdeal.order import Window

__all__ = ["DataError", "Window"]
