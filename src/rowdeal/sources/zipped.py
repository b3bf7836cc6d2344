"""A dict or tuple of arrays, series and dataframes of one length, side by side."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import Allocate, no_columns, table_of


class ZipReader(Reader):
    def __init__(self, members: Mapping[Any, Reader], is_tuple: bool) -> None:
        self._members = list(members.values())
        _check_lengths(members)
        names = _names(members, is_tuple)
        fields = []
        self._origin: dict[str, tuple[int, str]] = {}  # column -> its member, and its name there
        for index, member in enumerate(self._members):
            for field, name in zip(member.schema, names[index], strict=True):
                fields.append(field.with_name(name))
                self._origin[name] = index, field.name
        self.schema = pa.schema(fields)

        entries = list(map(_entry, self._members, names))
        if is_tuple:
            self.form = tuple(entries)
        elif not all(isinstance(entry, str) for entry in entries):
            self.form = dict(zip(members, entries, strict=True))

        for flag in ("random_access", "in_memory", "repeatable", "fork_safe"):
            setattr(self, flag, all(getattr(member, flag) for member in self._members))
        self.remote = any(member.remote for member in self._members)
        # Follow the partitions of the member that it costs most to read in other pieces.
        stored = [member for member in self._members if not member.in_memory] or self._members[:1]
        self._lead = max(stored, key=lambda m: (not m.random_access, m.row_bytes(m.schema.names)))
        self.starts = self._lead.starts

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        first = int(self.starts[partition])
        streams = {
            index: self._members[index].scan(names, first + start, first + stop, batch_rows)
            for index, names in self._by_member(columns).items()
        }
        schema = self.schema_of(columns)
        held = dict.fromkeys(streams, no_columns(0))
        while start < stop:
            for index, stream in streams.items():
                while not held[index].num_rows:
                    held[index] = next(stream)
            count = min(stop - start, batch_rows, *(batch.num_rows for batch in held.values()))
            arrays = [array.slice(0, count) for array in self._arrange(held, columns)]
            yield pa.RecordBatch.from_arrays(arrays, schema=schema) if arrays else no_columns(count)
            held = {index: batch.slice(count) for index, batch in held.items()}
            start += count

    def known_nulls(self, columns: Sequence[str]) -> dict[str, bool]:
        known = {
            i: self._members[i].known_nulls(own) for i, own in self._by_member(columns).items()
        }
        origins = {name: self._origin[name] for name in columns}
        return {name: known[i][own] for name, (i, own) in origins.items() if own in known[i]}

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        wanted = self._by_member(columns)
        taken = {index: self._members[index].take(rows, names) for index, names in wanted.items()}
        return table_of(self._arrange(taken, columns), self.schema_of(columns), len(rows))

    def take_into(self, rows: np.ndarray, columns: Sequence[str], allocate: Allocate) -> pa.Table:
        wanted = self._by_member(columns)
        taken = {i: self._members[i].take_into(rows, own, allocate) for i, own in wanted.items()}
        return table_of(self._arrange(taken, columns), self.schema_of(columns), len(rows))

    def name(self, partition: int) -> str:
        return "the data in memory" if self.in_memory else self._lead.name(partition)

    def row_bytes(self, columns: Sequence[str]) -> float:
        wanted = self._by_member(columns)
        return sum(self._members[index].row_bytes(names) for index, names in wanted.items())

    def identity(self) -> str | None:
        parts = [member.identity() for member in self._members]
        if None in parts:
            return None
        return hashlib.sha256(json.dumps([parts, self.schema.names]).encode()).hexdigest()

    def _by_member(self, columns: Sequence[str]) -> dict[int, list[str]]:
        wanted: dict[int, list[str]] = {}
        for column in dict.fromkeys(columns):
            index, name = self._origin[column]
            wanted.setdefault(index, []).append(name)
        return wanted

    def _arrange(self, parts: Mapping[int, Any], columns: Sequence[str]) -> list[Any]:
        return [parts[index].column(name) for index, name in map(self._origin.__getitem__, columns)]


def _check_lengths(members: Mapping[Any, Reader]) -> None:
    if not members:
        raise DataError("the dict or tuple is empty: put in at least one array")
    (first_key, first), *others = members.items()
    for key, member in others:
        if len(member) != len(first):
            raise DataError(
                f"arrays must have one length, but entry {first_key!r} has {len(first):,} rows "
                f"and entry {key!r} has {len(member):,}"
            )


def _entry(member: Reader, names: list[str]) -> str | list[str] | dict[str, str]:
    """A member's part of the form. Its part of a batch is its alone, so needs no prefixes."""
    if member.form == "array":
        return names[0]
    own = member.schema.names
    return names if names == own else dict(zip(own, names, strict=True))


def _names(members: Mapping[Any, Reader], is_tuple: bool) -> list[list[str]]:
    """The names of each member's columns; `Reader.form` states the rules."""
    wishes = [
        [str(key)]
        if member.form == "array" and (not is_tuple or member.schema.names == ["data"])
        else member.schema.names
        for key, member in members.items()
    ]
    count = Counter(name for names in wishes for name in names)
    return [
        [
            name if count[name] == 1 else str(key) if member.form == "array" else f"{key}.{name}"
            for name in names
        ]
        for (key, member), names in zip(members.items(), wishes, strict=True)
    ]
