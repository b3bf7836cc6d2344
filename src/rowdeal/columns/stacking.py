"""`stack`: many columns as one matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np

from rowdeal.columns.column import Block
from rowdeal.columns.dense import Dense, Joined, Piece
from rowdeal.columns.dtypes import as_dtype, kind
from rowdeal.columns.items import Items, Numbers, held, number_dtype, stacked
from rowdeal.columns.output import Output, Spec, Target
from rowdeal.columns.specs import Col, Values
from rowdeal.errors import DataError
from rowdeal.sources.view import View


@dataclass(frozen=True)
class Stack(Spec):
    specs: tuple[Spec, ...]
    dtype: np.dtype | None
    fill: Any

    def bind(self, view: View, target: Target) -> Output:
        wide = replace(target, x64=True)  # only the finished matrix must fit the target
        parts = [self._part(spec, view, wide) for spec in self.specs]
        dtype = self.dtype
        if dtype is None:
            dtype = _common({part.dtype for part in parts}, view)
        exact = self.dtype is None

        outputs: list[tuple[str, Output]] = []
        for plain, group in groupby(parts, lambda part: part.block is not None):
            if plain:
                pieces = [self._piece(part, dtype, target) for part in group]
                outputs.append(("", Dense(pieces, (sum(block.width for block, _ in pieces),))))
            else:
                outputs += [(repr(part.spec), part.output) for part in group if part.output]
        if len(outputs) == 1 and parts[0].block is not None:
            return outputs[0][1]
        return Joined(outputs, target.holder(dtype), exact)

    def _part(self, spec: Spec, view: View, target: Target) -> "_Part":
        if isinstance(spec, Col) and spec.fill is None and self.fill is not None:
            spec = replace(spec, fill=self.fill)
        if not isinstance(spec, Values):
            output = spec.bind(view, target)
            signature = output.signature
            if signature.ragged or None in signature.shape or signature.dtype.kind == "O":
                raise DataError(
                    f"{view.reader.name(0)}: {spec!r} has no fixed width of numbers, so it cannot "
                    "be stacked; give it a length or size, or load it apart"
                )
            return _Part(spec, signature.dtype, output=output)
        block = spec.block(view)
        if block.ragged:
            raise block.column.error(
                "has lists of any length, so it cannot be stacked; give their length, as in "
                f"rowdeal.col({spec.name!r}, shape=8) or rowdeal.padded({spec.name!r}, 8)"
            )
        if isinstance(spec, Col) and spec.dtype is None:
            dtype = number_dtype(block.column) if self.dtype is None else self.dtype
            return _Part(spec, dtype, block)
        items = spec.items(block.column, target)
        return _Part(spec, items.dtype, block, items)

    def _piece(self, part: "_Part", dtype: np.dtype, target: Target) -> Piece:
        assert part.block is not None
        column, exact = part.block.column, self.dtype is None
        if kind(dtype) == "f":  # integers must be exact in the float that arrives
            dtype = target.holder(dtype)
        if part.items is not None:
            items = stacked(column, part.items, dtype, exact)
        else:  # straight to the stack's type, which is also all that its fill must fit
            assert isinstance(part.spec, Col)
            items = Numbers(column, target, dtype, part.spec.fill, exact)
        return part.block, held(column, items, target)


@dataclass(frozen=True)
class _Part:
    """A column's `block`, with `items` if it has a type of its own; or another spec's `output`."""

    spec: Spec
    dtype: np.dtype
    block: Block | None = None
    items: Items | None = None
    output: Output | None = None


def _common(dtypes: set[np.dtype], view: View) -> np.dtype:
    if len({dtype.kind if dtype.kind in "mM" else "" for dtype in dtypes}) > 1:
        raise DataError(
            f"{view.reader.name(0)}: a stack of {', '.join(sorted(map(str, dtypes)))} has no "
            "common type; give stack a dtype, in which times count their stored units"
        )
    if len(dtypes) > 1:  # NumPy cannot promote bfloat16
        dtypes = {np.dtype(np.float32) if dtype.kind == "V" else dtype for dtype in dtypes}
    return reduce(
        np.promote_types, sorted(dtypes, key=lambda dtype: (dtype.kind != "f", dtype.str))
    )


def stack(specs: Iterable[str | Spec], dtype: Any = None, fill: Any = None) -> Spec:
    """Columns side by side in one `(batch, width)` matrix; blocks are flattened.

    Without `dtype` it has the columns' common type, and a value which that type would round is an
    error. `fill` stands for nulls in each column that has no fill of its own.
    """
    if isinstance(specs, set | frozenset):
        raise TypeError("stack needs its columns in order, and a set has none; pass sorted(...)")
    given: Sequence[Any] = [specs] if isinstance(specs, str | Spec) else list(specs)
    if not given:
        raise ValueError("stack needs at least one column")
    for spec in given:
        if not isinstance(spec, str | Spec):
            raise TypeError(f"stack takes column names and specs, not {spec!r}")
    parts = tuple(Col(str(spec)) if isinstance(spec, str) else spec for spec in given)
    return Stack(parts, as_dtype(dtype), fill)
