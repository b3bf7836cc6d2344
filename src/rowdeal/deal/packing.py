"""The stage above the fetcher that turns pieces of documents into the fields of packed rows."""

import numpy as np

from rowdeal.columns import Layout, col
from rowdeal.columns.output import Target
from rowdeal.errors import DataError
from rowdeal.fetch.fetcher import Rows
from rowdeal.fetch.fields import Allocate, Fetched, Recipe
from rowdeal.fetch.points import as_fetched
from rowdeal.fetch.store import Cuts
from rowdeal.meter import Meter
from rowdeal.order.packing import Pieces
from rowdeal.sources.packed import Packer, packed_place


class PackingStage:
    """`wanted` is the recipe of the packed rows, and `recipe` that of their documents."""

    def __init__(self, packer: Packer, wanted: Recipe) -> None:
        self._packer, self._wanted = packer, wanted
        self._names = [name for name in packer.columns if name in wanted.columns]
        # The same fields as an unpacked loader's, so that the two share a store.
        lists = tuple(col(name, shape=(None,)) for name in self._names)
        self.recipe = Layout(lists, packer.documents, Target()).recipe if lists else Recipe([])

    def fetch(
        self,
        source: Rows,
        stored: np.ndarray,
        pieces: Pieces,
        at: int,
        allocate: Allocate,
        meter: Meter,
    ) -> list[Fetched]:
        runs = source.fetch(stored, at, allocate, Cuts(pieces.skips, pieces.counts))
        with meter.timing("gather"):
            tokens = {name: run.values for name, run in zip(self._names, runs, strict=True)}
            batch = self._packer.assemble(pieces, tokens, self._wanted.columns, allocate)
        with meter.timing("decode"):
            encoded, faults = self._wanted.encode(batch)
            if faults.first is not None:
                raise DataError(f"{self.place(pieces, faults.first)}: {faults.why}")
            return as_fetched(self._wanted, [encoded], allocate)

    def place(self, pieces: Pieces, row: int) -> str:
        document = pieces.documents[np.sum(pieces.per_row[:row])]
        return packed_place(self._packer.documents.table, int(document))
