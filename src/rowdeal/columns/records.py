"""Whole rows as Arrow record batches, for the Arrow and pandas loaders."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.columns import buffers
from rowdeal.columns.alike import Alike, is_plain
from rowdeal.columns.codec import Lossless, find_dictionaries, slice_fields
from rowdeal.columns.column import Column
from rowdeal.columns.layout import by_name
from rowdeal.columns.output import Chunk, Output, Ragged, Signature, Spec, Target
from rowdeal.columns.shreds import Dictionaries, TooLarge
from rowdeal.columns.text import Text
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Fetched
from rowdeal.sources.view import View


class Records(Spec):
    """`columns` is None, a name, a list of names, or a dict of names and specs."""

    def __init__(self, columns: Any, form: "type[Rows]") -> None:
        self._columns, self._form = columns, form

    def bind(self, view: View, target: Target) -> Output:
        columns = view.schema.names if self._columns is None else self._columns
        named = by_name([columns] if isinstance(columns, str | Spec) else columns)
        if not named:
            raise ValueError("columns is empty")
        for key, entry in named.items():
            if not isinstance(key, str) or not isinstance(entry, str | Spec):
                raise TypeError(
                    "a table is flat: columns must be a list of names, or a dict from strings to "
                    f"names and specs, and cannot hold {key!r}: {entry!r}"
                )
        return self._form(named, view, target)


class Rows(Output):
    """Record batches. Plain columns of one type are a group, and each other column is a part."""

    signature = Signature(np.dtype(object))
    #: Each group arrives as one matrix.
    matrix = False

    def __init__(self, named: Mapping[str, Any], view: View, target: Target) -> None:
        stored: dict[int, Column] = {}
        parts: dict[int, _Part] = {}
        fields = []
        for place, (key, entry) in enumerate(named.items()):
            if isinstance(entry, str):
                column = stored[place] = Column(view, entry)
                field = pa.field(key, column.type) if column.path else view.schema.field(column.top)
                fields.append(field.with_name(key))
            else:
                parts[place] = _Computed(key, entry.bind(view, target), view)
                fields.append(parts[place].field)
        # Metadata such as pandas's describes columns by name, so it must not reach other ones.
        names = set(view.schema.names)
        reused = any(key in names and entry != key for key, entry in named.items())
        metadata = None if reused else view.schema.metadata

        groups: dict[int, dict[int, Column]] = {}
        for place in self._plain(view, stored, pa.schema(fields, metadata)):
            if not stored[place].path:
                groups.setdefault(stored[place].type.id, {})[place] = stored[place]
        #: The places of each group's columns in the batch, and its encoder.
        self.groups: list[tuple[np.ndarray, Alike]] = []
        for group in groups.values():
            columns = list(map(stored.pop, group))
            alike = Alike([column.top for column in columns], columns[0].type, self.matrix)
            self.groups.append((np.array(list(group)), alike))
        places = list(dict.fromkeys((column.top, column.path) for column in stored.values()))
        dictionaries = find_dictionaries(view.reader, places)
        for place, column in stored.items():
            parts[place] = _Stored(fields[place], column, dictionaries)
            fields[place] = parts[place].field
        self.parts, self.schema = list(parts.items()), pa.schema(fields, metadata)

        alikes = [alike for _, alike in self.groups]
        counts = [len(alike.fields) for alike in alikes] + [p.field_count for p in parts.values()]
        self.encoders = [*alikes, *(each for part in parts.values() for each in part.encoders)]
        self.marks_padding = any(part.marks_padding for part in parts.values())
        self._spans = list(pairwise(accumulate(counts, initial=0)))
        made = [place for group in groups.values() for place in group] + list(parts)
        self._order = np.argsort(made).tolist()

    def _plain(self, view: View, stored: Mapping[int, Column], schema: pa.Schema) -> list[int]:
        """The places of the columns that may join a group."""
        return [place for place, column in stored.items() if is_plain(column.type)]

    def _batches(self, fields: Sequence[Sequence[Fetched]], chunk: Chunk) -> list[Any]:
        """The chunk's batches, from the fields of each group and then of each part."""
        arrays = []
        for (_, alike), own in zip(self.groups, fields, strict=False):
            arrays += alike.arrays(own)
        for (_, part), own in zip(self.parts, fields[len(self.groups) :], strict=True):
            arrays += part.deliver(own, chunk)
        rows = pa.RecordBatch.from_arrays([arrays[i] for i in self._order], schema=self.schema)
        if len(chunk.bounds) == 2:
            return [rows]
        return [rows.slice(start, stop - start) for start, stop in pairwise(chunk.bounds)]

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        try:
            return self._batches([fields[start:stop] for start, stop in self._spans], chunk)
        except TooLarge as error:
            if len(chunk.bounds) == 2:
                raise DataError(f"{chunk.place(0)}: {error}") from None
            return [
                batch
                for start, stop in pairwise(chunk.bounds)
                for batch in self.deliver(
                    slice_fields(fields, start, stop), _cut(chunk, start, stop)
                )
            ]


def _cut(chunk: Chunk, start: int, stop: int) -> Chunk:
    return replace(
        chunk,
        rows=chunk.rows[start:stop],
        bounds=[0, stop - start],
        real=max(chunk.real - start, 0),
        place=lambda row: chunk.place(start + row),
    )


class _Part(Output):
    """One column. It delivers a single Arrow array, for the whole chunk."""

    field: pa.Field


class _Stored(_Part):
    def __init__(self, field: pa.Field, column: Column, dictionaries: Dictionaries) -> None:
        encoder = Lossless(column.top, column.path, column.type, dictionaries)
        self.encoders, self._node = [encoder], encoder.node
        self.field = field.with_type(self._node.type)

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        return [self._node.build(iter(fields), len(chunk.rows))]


class _Computed(_Part):
    """What a spec gives: fixed axes become fixed-size lists, and those that vary large lists."""

    def __init__(self, key: str, output: Output, view: View) -> None:
        self._output, signature = output, output.signature
        self.encoders, self.marks_padding = output.encoders, output.marks_padding
        try:
            type = output.type if isinstance(output, Text) else pa.from_numpy_dtype(signature.dtype)
        except pa.ArrowNotImplementedError:
            raise DataError(
                f"{view.reader.name(0)}: column {key!r} would be {signature.dtype}, for which "
                "Arrow has no type; ask for another dtype"
            ) from None
        for size in reversed(signature.shape):
            type = pa.large_list(type) if size is None else pa.list_(type, size)
        type = pa.large_list(type) if signature.ragged else type
        self.field = pa.field(key, type, nullable=signature.dtype.kind in "mMO")

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        if None not in self._output.signature.shape:
            chunk = replace(chunk, bounds=[0, len(chunk.rows)])
        arrays = [self._array(v, self.field.type) for v in self._output.deliver(fields, chunk)]
        return arrays if len(arrays) == 1 else [pa.concat_arrays(arrays)]

    def _array(self, value: Any, type: pa.DataType) -> pa.Array:
        if isinstance(value, Ragged):
            items, count, parts = value.values, len(value.offsets) - 1, [value.offsets]
        elif value.ndim > 1:
            count, size = value.shape[:2]
            items = value.reshape(count * size, *value.shape[2:])
            parts = [np.arange(count + 1) * size] if pa.types.is_large_list(type) else []
        else:
            return pa.array(value, type) if value.dtype.kind in "mMO" else buffers.wrap(value)
        children = [self._array(items, type.value_type)]
        return pa.Array.from_buffers(
            type, count, [None, *map(pa.py_buffer, parts)], children=children
        )
