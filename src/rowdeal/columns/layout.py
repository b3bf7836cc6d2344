"""A loader's `columns` argument, bound to its data: the outputs, and the batch that holds them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from rowdeal.columns.output import Chunk, Output, Spec, Target
from rowdeal.columns.specs import Col
from rowdeal.fetch.fields import Fetched, Recipe
from rowdeal.sources.view import View

MAX_DEPTH = 32
_MANY = 256

#: Takes the per-batch values of its outputs from an iterator, and gives its part of each batch.
_Builder = Callable[[Iterator[Iterable[Any]]], Iterable[Any]]


class Layout:
    def __init__(self, columns: Any, view: View, target: Target) -> None:
        if columns is None:
            form = view.reader.form
            columns = view.schema.names[0] if form == "array" else form or view.schema.names
        #: The leaves of a batch, in order.
        self.outputs: list[Output] = []
        self._build = self._bind(columns, view, target, 0)
        self.recipe = Recipe([encoder for output in self.outputs for encoder in output.encoders])
        self.marks_padding = any(output.marks_padding for output in self.outputs)

    def _bind(self, columns: Any, view: View, target: Target, depth: int) -> _Builder:
        if isinstance(columns, str | Spec):
            spec = Col(str(columns)) if isinstance(columns, str) else columns
            self.outputs.append(spec.bind(view, target))
            return next
        if depth == MAX_DEPTH:
            raise ValueError(f"columns is nested more than {MAX_DEPTH} deep")
        if not isinstance(columns, tuple):
            columns = by_name(columns)
        if not columns:
            raise ValueError("columns is empty, or holds an empty list, tuple or dict")
        entries = columns if isinstance(columns, tuple) else columns.values()
        parts = [self._bind(entry, view, target, depth + 1) for entry in entries]
        wide = len(parts) > _MANY and all(part is next for part in parts)

        def rows(leaves: Iterator[Any]) -> Iterable[tuple[Any, ...]]:
            if not wide:
                return zip(*[part(leaves) for part in parts], strict=True)
            # An iterator for each output, as `zip` makes, would set off full collections.
            own = list(islice(leaves, len(parts)))
            return [tuple(map(itemgetter(batch), own)) for batch in range(len(own[0]))]

        if not isinstance(columns, tuple):
            keys = tuple(columns)
            return lambda leaves: map(dict, map(zip, repeat(keys), rows(leaves)))
        if hasattr(columns, "_make"):
            return lambda leaves: map(columns._make, rows(leaves))
        return rows

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        """For each output, its value in each batch. `fields` are as in `recipe.wanted`."""
        values: list[Any] = []
        at = 0
        wide = len(self.outputs) > _MANY
        cuts = [(slice(*ends), 0) for ends in pairwise(chunk.bounds)] if wide else []
        for output in self.outputs:
            if wide and output.bare:  # the garbage collector soon ignores a tuple of arrays
                values.append(tuple(map(fields[at].__getitem__, cuts)))
                at += 1
                continue
            start, at = at, at + output.field_count
            values.append(output.deliver(fields[start:at], chunk))
        return values

    def assemble(self, per_output: Sequence[Sequence[Any]]) -> list[Any]:
        """The batches, from what `deliver` gives."""
        return list(self.assemble_lazily(per_output))

    def assemble_lazily(self, per_output: Sequence[Iterable[Any]]) -> Iterator[Any]:
        if len(per_output) > _MANY:
            per_output = list(map(tuple, per_output))
        return iter(self._build(iter(per_output)))

    def structure(self, values: Sequence[Any]) -> Any:
        """One batch, from one value for each output."""
        return self.assemble([[value] for value in values])[0]


def by_name(columns: Any) -> Mapping[Any, Any]:
    """A mapping as it is, and a list of names as a dict of them."""
    if isinstance(columns, Mapping):
        return columns
    if isinstance(columns, set | frozenset):
        raise TypeError("columns needs an order, and a set has none; pass sorted(...)")
    if not np.iterable(columns) or isinstance(columns, bytes):
        raise TypeError(
            "columns must be a name, a spec, a list of names, or a dict or tuple of these, "
            f"not {columns!r}"
        )
    entries = list(columns)
    names = [_label(entry) for entry in entries]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(
                f"columns lists {name!r} {count} times; use a dict to give each its own name"
            )
    return dict(zip(names, entries, strict=True))


def _label(entry: Any) -> str:
    label = entry.label if isinstance(entry, Spec) else entry
    if not isinstance(label, str):
        raise TypeError(
            f"a list in columns gives a dict by name, and {entry!r:.80} has no name; use a tuple, "
            "or a dict that names it"
        )
    return str(label)
