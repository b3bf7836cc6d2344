"""Batches as pandas dataframes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal import loader
from rowdeal.columns import Layout
from rowdeal.columns.alike import is_plain
from rowdeal.columns.codec import find_nulls
from rowdeal.columns.column import Column
from rowdeal.columns.output import Chunk, Target
from rowdeal.columns.records import Records, Rows
from rowdeal.errors import need
from rowdeal.fetch.fields import Fetched
from rowdeal.sources.frames import former_dtypes, is_numpy, pandas_values
from rowdeal.sources.view import View

pd = need("pandas", "pandas")

try:
    from pandas.api.internals import create_dataframe_from_blocks as _from_blocks
except ImportError:  # pandas 2, in the way that pyarrow makes its frames
    from pandas.core import internals

    def _from_blocks(blocks: Any, index: Any, columns: Any) -> Any:  # type: ignore[no-redef,misc,unused-ignore]
        made = [internals.make_block(values, places, ndim=2) for values, places in blocks]
        manager = internals.BlockManager(made, [columns, index])
        return pd.DataFrame._from_mgr(manager, manager.axes)


__all__ = ["Loader"]


class Loader(loader.Loader):
    """A `rowdeal.Loader` that yields dataframes, with the same lossless dtypes in every batch.

    `columns` is a list of names, or a dict of names and specs. `transform` gets the dataframe.
    """

    def _layout(self, columns: Any, view: View, target: Target) -> Layout:
        return Layout(Records(columns, _Frames), view, target)


class _Frames(Rows):
    """A gathered matrix is a frame's block as it is. Other columns go through Arrow."""

    matrix = True

    def __init__(self, named: Mapping[str, Any], view: View, target: Target) -> None:
        super().__init__(named, view, target)
        self._labels = pd.Index(self.schema.names)
        self._labels.get_loc(self._labels[0])  # fills the table that all batches' threads share

    def _plain(self, view: View, stored: Mapping[int, Column], schema: pa.Schema) -> list[int]:
        self._dtypes = former_dtypes(schema)
        plain = [p for p, c in stored.items() if is_plain(c.type) and is_numpy(self._dtypes[p])]
        exact = {p: stored[p] for p in plain if not pa.types.is_floating(stored[p].type)}
        found = find_nulls(view.reader, [(c.top, c.path) for c in exact.values()])
        self._masked = {p for p, c in exact.items() if (c.top, c.path) in found}
        return [p for p in plain if p not in self._masked]

    def _batches(self, fields: Sequence[Sequence[Fetched]], chunk: Chunk) -> list[Any]:
        matrices, singles = [], []
        for (places, alike), own in zip(self.groups, fields, strict=False):
            values = own[-1]
            if alike.flagged and own[0].any():  # a file's statistics denied these nulls
                masked = pd.arrays.BooleanArray if values.dtype == bool else pd.arrays.IntegerArray
                for i in np.flatnonzero(has := own[0].any(0)):
                    singles.append((masked(values[:, i], own[0][:, i]), places[i : i + 1]))
                values, places = values[:, ~has], places[~has]
            matrices += [(values, places)] if len(places) else []
        for (place, part), own in zip(self.parts, fields[len(self.groups) :], strict=True):
            (array,) = part.deliver(own, chunk)
            values = pandas_values(array, self._dtypes[place], place in self._masked)
            if isinstance(values.dtype, np.dtype) or type(values) is pd.arrays.NumpyExtensionArray:
                matrices.append((np.asarray(values).reshape(-1, 1), np.array([place])))
            else:
                singles.append((values, np.array([place])))
        return [
            _from_blocks(
                [(values[start:stop].T, places) for values, places in matrices]
                + [(values[start:stop].copy(), places) for values, places in singles],
                pd.RangeIndex(stop - start),
                self._labels.view(),
            )
            for start, stop in pairwise(chunk.bounds)
        ]
