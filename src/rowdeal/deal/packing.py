"""The stage above the fetcher that turns pieces of documents into the fields of packed rows."""

from rowdeal.columns import Layout, col
from rowdeal.columns.output import Target
from rowdeal.deal.plan import Picked
from rowdeal.errors import DataError
from rowdeal.fetch.fetcher import Rows
from rowdeal.fetch.fields import Allocate, Fetched, Recipe
from rowdeal.fetch.points import as_fetched
from rowdeal.fetch.store import Cuts
from rowdeal.meter import Meter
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
        self, source: Rows, picked: Picked, at: int, allocate: Allocate, meter: Meter
    ) -> list[Fetched]:
        pieces, columns = picked.pieces, self._wanted.columns
        assert pieces is not None
        runs = source.fetch(picked.stored, at, allocate, Cuts(pieces.skips, pieces.counts))
        with meter.timing("gather"):
            tokens = {name: run.values for name, run in zip(self._names, runs, strict=True)}
            batch = self._packer.assemble(pieces, tokens, columns, allocate, picked.back)
        with meter.timing("decode"):
            encoded, faults = self._wanted.encode(batch)
            if faults.first is not None:
                raise DataError(f"{self.place(picked, faults.first)}: {faults.why}")
            return as_fetched(self._wanted, [encoded], allocate)

    def place(self, picked: Picked, row: int) -> str:
        assert picked.pieces is not None
        before = picked.pieces.per_row[: row if picked.back is None else picked.back[row]]
        return packed_place(self._packer.documents.reader, int(picked.stored[before.sum()]))
