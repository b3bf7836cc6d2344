"""Fully shuffled, exactly resumable batches for training jobs."""

from rowdeal.columns import (
    Ragged,
    category,
    col,
    mask,
    not_null,
    not_padding,
    padded,
    row_index,
    stack,
)
from rowdeal.errors import DataError
from rowdeal.launch import WorkerError, get_context, run_script
from rowdeal.order import Window
from rowdeal.sources import Source, open

__all__ = [
    "DataError",
    "Ragged",
    "Source",
    "Window",
    "WorkerError",
    "category",
    "col",
    "get_context",
    "mask",
    "not_null",
    "not_padding",
    "open",
    "padded",
    "row_index",
    "run_script",
    "stack",
]
