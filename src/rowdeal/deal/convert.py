"""What a framework's loader supplies to turn NumPy arrays into its own."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rowdeal.columns.dtypes import cast, kind
from rowdeal.columns.output import Ragged, Target
from rowdeal.errors import DataError


class Converter:
    """It runs on the loader's threads and must not refer to the loader. This one keeps NumPy's."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def arrays(self, arrays: list[np.ndarray]) -> list[Any]:
        """The framework's arrays for these, which all have one type that the target holds."""
        return arrays

    def lists(self, values: list[np.ndarray], offsets: list[np.ndarray]) -> list[Any]:
        return list(map(Ragged, self.arrays(values), self.arrays(offsets)))

    def convert(self, leaves: list[Any]) -> list[Any]:
        """One output's value in each of several batches."""
        if isinstance(leaves[0], Ragged):
            return self.lists(*map(list, zip(*leaves, strict=True)))
        return self.arrays(list(leaves))  # JAX tells a tuple from a list

    def convert_lazily(self, leaves: list[Any]) -> Iterable[Any]:
        """As `convert`, but work that is all Python may be left to the loop's thread.

        It needs the GIL wherever it runs, and there it neither contends nor piles up objects.
        """
        return self.convert(leaves)

    def hold(self, array: np.ndarray, path: str) -> np.ndarray:
        """An array from a transform, in the type in which the target receives such values."""
        target, dtype = self.target, array.dtype
        if dtype.kind in "OUST" and target.strings:
            if not target.null_strings and any(value is None for value in array.flat):
                raise DataError(
                    f"transform returned a null string in batch{path}, which {target.name} cannot "
                    "hold; give the column a fill, as in rowdeal.col(name, fill='')"
                )
            return array
        if kind(dtype) not in "biufcmM":
            raise DataError(
                f"transform returned {dtype} values in batch{path}, which {target.name} cannot "
                "hold; turn them into numbers, or leave them out"
            )
        held, bad = cast(array, target.holder(dtype.newbyteorder("=")))
        if bad is not None:
            raise DataError(
                f"transform returned {array[bad][0]} in batch{path}, which does not fit "
                f"{held.dtype}, and {target.name} has 64-bit types switched off; set jax_enable_x64"
            )
        return held


def map_leaves(function: Callable[[Any], Any], batch: Any, whole: Any = ()) -> Any:
    """The batch with `function` applied to what is no mapping or tuple, or is of type `whole`."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, value, whole) for key, value in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch, whole):
        parts = [map_leaves(function, value, whole) for value in batch]
        return batch._make(parts) if hasattr(batch, "_make") else tuple(parts)
    return function(batch)
