"""Whole rows as Arrow record batches, for the Arrow and pandas loaders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.columns import buffers
from rowdeal.columns.codec import Lossless, find_dictionaries, slice_fields
from rowdeal.columns.column import Column
from rowdeal.columns.layout import by_name
from rowdeal.columns.output import Chunk, Output, Ragged, Signature, Spec, Target
from rowdeal.columns.shreds import Dictionaries, TooLarge
from rowdeal.columns.text import Text
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Fetched
from rowdeal.sources.view import View

#: split(rows, bounds): the batches rows[bounds[i]:bounds[i + 1]], in the form that users get.
Split = Callable[[pa.RecordBatch, list[int]], list[Any]]


class Records(Spec):
    """`columns` is None, a name, a list of names, or a dict of names and specs."""

    def __init__(self, columns: Any, split: Split) -> None:
        self._columns, self._split = columns, split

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
        return _Records(named, view, target, self._split)


class _Records(Output):
    signature = Signature(np.dtype(object))

    def __init__(self, named: Mapping[str, Any], view: View, target: Target, split: Split) -> None:
        self._split = split
        stored = {key: Column(view, name) for key, name in named.items() if isinstance(name, str)}
        computed = {
            key: _Computed(key, spec.bind(view, target), view)
            for key, spec in named.items()
            if key not in stored
        }
        places = list(dict.fromkeys((column.top, column.path) for column in stored.values()))
        dictionaries = find_dictionaries(view.reader, places)
        self._parts = [
            _Stored(key, stored[key], view, dictionaries) if key in stored else computed[key]
            for key in named
        ]
        self.encoders = [encoder for part in self._parts for encoder in part.encoders]
        self.marks_padding = any(part.marks_padding for part in self._parts)
        # Metadata such as pandas's describes columns by name, so it must not reach other ones.
        names = set(view.schema.names)
        reused = any(key in names and entry != key for key, entry in named.items())
        metadata = None if reused else view.schema.metadata
        self._schema = pa.schema([part.field for part in self._parts], metadata)

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        try:
            arrays, at = [], 0
            for part in self._parts:
                start, at = at, at + part.field_count
                arrays += part.deliver(fields[start:at], chunk)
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
        return self._split(pa.RecordBatch.from_arrays(arrays, schema=self._schema), chunk.bounds)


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
    def __init__(self, key: str, column: Column, view: View, dictionaries: Dictionaries) -> None:
        encoder = Lossless(column.top, column.path, column.type, dictionaries)
        self.encoders, self._node = [encoder], encoder.node
        field = pa.field(key, column.type) if column.path else view.schema.field(column.top)
        self.field = field.with_name(key).with_type(self._node.type)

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
