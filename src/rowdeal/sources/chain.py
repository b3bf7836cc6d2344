"""The rows of several readers, one after another."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError
from rowdeal.sources.reader import Reader, merged_nulls
from rowdeal.sources.take import group_rows, no_columns, take_rows
from rowdeal.sources.unify import conform, unify


class ChainReader(Reader):
    """It has `columns`, or else those that all members have, in types that hold them all."""

    def __init__(self, members: Sequence[Reader], columns: Sequence[str] | None = None) -> None:
        self.members = list(members)
        if columns is None:
            columns = _shared_names(self.members)
        self.schema = unify((m.name(0), m.schema_of(columns)) for m in self.members)
        first = self.members[0]
        if all(m.form == first.form and set(m.schema.names) == set(columns) for m in self.members):
            self.form = first.form
        for flag in ("random_access", "in_memory", "repeatable", "fork_safe"):
            setattr(self, flag, all(getattr(member, flag) for member in self.members))
        self.remote = any(member.remote for member in self.members)
        sizes = [np.diff(member.starts) for member in self.members]
        self._set_partitions(np.concatenate(sizes))
        self._partitions = np.cumsum([0, *map(len, sizes)])
        #: Member k has the rows firsts[k]:firsts[k + 1].
        self.firsts = self.starts[self._partitions]

    @property
    def make_fetcher(self) -> Any:
        """It exists only if a member lies in a Ray cluster, and the others are as easy to take."""
        held = [member for member in self.members if hasattr(member, "make_fetcher")]
        if not (held and self.random_access):
            raise AttributeError("make_fetcher")
        return held[0].make_fetcher

    def known_nulls(self, columns: Sequence[str]) -> dict[str, bool]:
        return merged_nulls([member.known_nulls(columns) for member in self.members])

    def _member(self, partition: int) -> tuple[Reader, int]:
        k = int(np.searchsorted(self._partitions, partition, "right")) - 1
        return self.members[k], partition - int(self._partitions[k])

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        member, within = self._member(partition)
        schema, where = self.schema_of(columns), member.name(within)
        for batch in member.read(within, columns, start, stop, batch_rows):
            yield conform(batch, schema, where)

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        if not columns:
            return pa.Table.from_batches([no_columns(len(rows))])
        wanted, back = np.unique(rows, return_inverse=True)
        schema = self.schema_of(columns)
        batches = [
            conform(batch, schema, self.members[k].name(0))
            for k, within in group_rows(self.firsts, wanted)
            for batch in self.members[k].take(within, columns).to_batches()
        ]
        return take_rows(pa.Table.from_batches(batches, schema), back)

    def name(self, partition: int) -> str:
        member, within = self._member(partition)
        return member.name(within)

    def place(self, row: int) -> str:
        k = int(np.searchsorted(self.firsts, row, "right")) - 1
        return self.members[k].place(row - int(self.firsts[k]))

    def row_bytes(self, columns: Sequence[str]) -> float:
        return sum(m.row_bytes(columns) * len(m) for m in self.members) / len(self)

    def identity(self) -> str | None:
        parts = [member.identity() for member in self.members]
        if None in parts:
            return None
        return hashlib.sha256(json.dumps(["chain", parts]).encode()).hexdigest()

    def may_match(self, expression: pc.Expression) -> np.ndarray:
        # A member's statistics answer for its own types, which the expression may not fit.
        schema = self.schema
        return np.concatenate(
            [
                member.may_match(expression)
                if member.schema_of(schema.names).types == schema.types
                else Reader.may_match(member, expression)
                for member in self.members
            ]
        )


class LinkReader(Reader):
    """One member's rows, start:stop, of a reader that took the place of a chain."""

    def __init__(self, parent: Reader, start: int, stop: int) -> None:
        self.parent, self._start = parent, start
        self.schema, self.form = parent.schema, parent.form
        for flag in ("random_access", "in_memory", "remote", "repeatable", "fork_safe"):
            setattr(self, flag, getattr(parent, flag))
        self._first = parent.partition_of(start)
        self.starts = parent.starts[self._first : parent.partition_of(stop - 1) + 2] - start

    @property
    def make_fetcher(self) -> Any:
        return self.parent.make_fetcher  # type: ignore[attr-defined]

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        return self.parent.read(self._first + partition, columns, start, stop, batch_rows)

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return self.parent.take(rows + self._start, columns)

    def name(self, partition: int) -> str:
        return self.parent.name(self._first + partition)

    def place(self, row: int) -> str:
        return self.parent.place(row + self._start)

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self.parent.row_bytes(columns)


def _shared_names(members: Sequence[Reader]) -> list[str]:
    names = members[0].schema.names
    for member in members[1:]:
        own = set(member.schema.names)
        if own.isdisjoint(names):
            raise DataError(
                f"mixed sources need columns in common, but {member.name(0)} has "
                f"{member.schema.names!r:.200} and those before it have {names!r:.200}: give the "
                "columns the same names"
            )
        names = [name for name in names if name in own]
    return names
