"""Batches as Arrow record batches."""

from typing import Any

from rowdeal import loader
from rowdeal.columns import Layout
from rowdeal.columns.output import Target
from rowdeal.columns.records import Records, Rows
from rowdeal.sources.view import View

__all__ = ["Loader"]


class Loader(loader.Loader):
    """A `rowdeal.Loader` that yields `pyarrow.RecordBatch`es, with every type unchanged.

    `columns` is a list of names, or a dict of names and specs. `transform` gets the record batch.
    """

    def _layout(self, columns: Any, view: View, target: Target) -> Layout:
        return Layout(Records(columns, Rows), view, target)
