"""Fully shuffled, exactly resumable batches for training jobs."""

from rowdeal import ray as ray
from rowdeal.columns import (
    Ragged,
    category,
    col,
    image,
    mask,
    not_null,
    not_padding,
    padded,
    row_index,
    stack,
)
from rowdeal.errors import DataError
from rowdeal.launch import WorkerError, get_context, run_script
from rowdeal.loader import Loader
from rowdeal.order import Window
from rowdeal.sources import Source, open
from rowdeal.sources.source import mix

__all__ = [
    "DataError",
    "Loader",
    "Ragged",
    "Source",
    "Window",
    "WorkerError",
    "category",
    "col",
    "get_context",
    "image",
    "mask",
    "mix",
    "not_null",
    "not_padding",
    "open",
    "padded",
    "row_index",
    "run_script",
    "stack",
]
