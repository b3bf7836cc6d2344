"""Batches as pandas dataframes."""

from itertools import pairwise
from typing import Any

import pyarrow as pa

from rowdeal import loader
from rowdeal.columns import Layout
from rowdeal.columns.output import Target
from rowdeal.columns.records import Records
from rowdeal.errors import need
from rowdeal.sources.frames import to_pandas
from rowdeal.sources.view import View

need("pandas", "pandas")

__all__ = ["Loader"]


class Loader(loader.Loader):
    """A `rowdeal.Loader` that yields dataframes, with the same lossless dtypes in every batch.

    `columns` is a list of names, or a dict of names and specs. `transform` gets the dataframe.
    """

    def _layout(self, columns: Any, view: View, target: Target) -> Layout:
        return Layout(Records(columns, _split), view, target)


def _split(rows: pa.RecordBatch, bounds: list[int]) -> list[Any]:
    frame = to_pandas(rows)
    if len(bounds) == 2:
        return [frame]
    frame = frame.copy()  # joins the columns of each dtype, so that a slice has few parts
    return [frame.iloc[start:stop].reset_index(drop=True) for start, stop in pairwise(bounds)]
