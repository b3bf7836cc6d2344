"""Which partitions a filter can pass over, given bounds on their values."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MOST_SPLITS = 3  # columns with both values and nulls that are considered: each doubles the work


class Bounds(NamedTuple):
    """A column's values lie from `low` to `high` (None if there are none), or may be null."""

    low: pa.Scalar | None
    high: pa.Scalar | None
    nulls: bool

    @classmethod
    def of(cls, value: pa.Scalar) -> Self:
        return cls(value, value, False) if value.is_valid else cls(None, None, True)

    def cases(self, name: str) -> list[pc.Expression]:
        """Guarantees of which each row meets one. Arrow misjudges their disjunction."""
        column = pc.field(name)
        cases = [column.is_null()] if self.nulls else []
        if self.low is not None:
            same = self.low == self.high
            cases.append(
                column == self.low if same else (column >= self.low) & (column <= self.high)
            )
        return cases


def possible(
    schema: pa.Schema, expression: pc.Expression, parts: Sequence[dict[str, Bounds]]
) -> np.ndarray:
    """For each part, False if no row within its bounds can match."""
    keep = np.array([not bounds for bounds in parts], bool)
    if keep.all():
        return keep
    import pyarrow.dataset as ds
    from pyarrow.fs import LocalFileSystem

    # Arrow reasons about guarantees only for a data set's files. These are never opened.
    layout, disk = ds.IpcFileFormat(), LocalFileSystem()
    fragments = []
    for number, bounds in enumerate(parts):
        # NaN is outside any bounds, and -0.0 inside those of 0.0.
        cases = [
            b.cases(n) for n, b in bounds.items() if not pa.types.is_floating(schema.field(n).type)
        ]
        sure = [each for each in cases if len(each) == 1]
        split = [each for each in cases if len(each) == 2][:_MOST_SPLITS]
        for terms in itertools.product(*sure, *split):
            guarantee = pc.scalar(True)
            for term in terms:
                guarantee &= term
            fragments.append(layout.make_fragment(f"/{number}", disk, guarantee))
    try:
        dataset = ds.FileSystemDataset(fragments, schema, layout, disk)
        keep[[int(each.path[1:]) for each in dataset.get_fragments(expression)]] = True
    except pa.ArrowException:
        keep[:] = True  # evaluating the filter will say what is wrong with it, if anything
    return keep
