"""Batches as Arrow record batches."""

from itertools import pairwise
from typing import Any

import pyarrow as pa

from rowdeal import loader
from rowdeal.columns import Layout
from rowdeal.columns.output import Target
from rowdeal.columns.records import Records
from rowdeal.sources.view import View

__all__ = ["Loader"]


class Loader(loader.Loader):
    """A `rowdeal.Loader` that yields `pyarrow.RecordBatch`es, with every type unchanged.

    `columns` is a list of names, or a dict of names and specs. `transform` gets the record batch.
    """

    def _layout(self, columns: Any, view: View, target: Target) -> Layout:
        return Layout(Records(columns, _split), view, target)


def _split(rows: pa.RecordBatch, bounds: list[int]) -> list[pa.RecordBatch]:
    return [rows.slice(start, stop - start) for start, stop in pairwise(bounds)]
