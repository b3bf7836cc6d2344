"""Fully shuffled, exactly resumable batches for training jobs."""

from rowdeal.errors import DataError
from rowdeal.order import Window
from rowdeal.sources import Source, open

__all__ = ["DataError", "Source", "Window", "open"]
