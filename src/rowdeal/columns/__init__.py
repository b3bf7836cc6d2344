"""Column specs, and how each becomes a value of a batch."""

from rowdeal.columns.categories import category
from rowdeal.columns.images import image
from rowdeal.columns.layout import Layout
from rowdeal.columns.output import Ragged
from rowdeal.columns.rows import not_padding, row_index
from rowdeal.columns.specs import col, mask, not_null, padded
from rowdeal.columns.stacking import stack

__all__ = [
    "Layout",
    "Ragged",
    "category",
    "col",
    "image",
    "mask",
    "not_null",
    "not_padding",
    "padded",
    "row_index",
    "stack",
]
