"""How a table's rows are packed with nothing lost, and read back."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.columns.codec import TableCodec
from rowdeal.columns.shreds import Dictionaries, TooLarge
from rowdeal.fetch.fields import Allocate, Faults, Fetched, Recipe, Runs
from rowdeal.fetch.segment import Packer, Segment
from rowdeal.fetch.store import Gatherer, Located


class Packing:
    """The same in every process that is given the same schema and dictionaries."""

    def __init__(self, schema: pa.Schema, dictionaries: Dictionaries) -> None:
        self._codec, self._dictionaries = TableCodec(schema, dictionaries), dictionaries
        self.schema = self._codec.schema
        self.recipe = Recipe([encoder for encoder in self._codec.encoders if encoder.fields])
        wanted = iter(self.recipe.wanted)
        #: For each column, which of the recipe's fields hold it.
        self.places = {
            encoder.columns[0]: list(islice(wanted, len(encoder.fields)))
            for encoder in self._codec.encoders
        }
        self._parts: dict[tuple[str, ...], tuple[Packing, Gatherer]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Packing, (self.schema, self._dictionaries)

    @cached_property
    def packer(self) -> Packer:
        return Packer(self.recipe.fields)

    def only(self, columns: Sequence[str]) -> "Packing":
        """The packing of some of the columns."""
        return self._part(columns)[0]

    def repack(self, located: Located, columns: Sequence[str], allocate: Allocate) -> Segment:
        """These rows, packed as in `only(columns)`."""
        part, gatherer = self._part(columns)
        fields = dict(zip(part.recipe.wanted, gatherer.gather(located, allocate), strict=True))
        encoded = [f if isinstance(f, Runs) else [f] for _, f in sorted(fields.items())]
        return part.packer.pack(encoded, Faults(len(located.kinds)))

    def decode(
        self, located: Located, columns: Sequence[str], allocate: Allocate = np.empty
    ) -> list[pa.RecordBatch]:
        """These rows, in one batch unless that would overflow a column's offsets."""
        (part, gatherer), count = self._part(columns), len(located.kinds)
        fields: list[Fetched] = gatherer.gather(located, allocate) if part.recipe.fields else []
        try:
            return [part._codec.decode(fields, count)]
        except TooLarge:
            if count == 1:
                raise
        del fields
        addresses, kinds, layouts = located
        return [
            batch
            for half in (slice(count // 2), slice(count // 2, None))
            for batch in self.decode(Located(addresses[half], kinds[half], layouts), columns)
        ]

    def _part(self, columns: Sequence[str]) -> "tuple[Packing, Gatherer]":
        if (key := tuple(columns)) not in self._parts:
            schema = pa.schema(map(self.schema.field, key), self.schema.metadata)
            wanted = [place for name in key for place in self.places[name]]
            self._parts[key] = (
                Packing(schema, self._dictionaries),
                Gatherer(self.recipe.fields, wanted),
            )
        return self._parts[key]
