"""What a column spec must provide: the fields that it needs, and how they become batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rowdeal.fetch.fields import Allocate, Encoder, Fetched
from rowdeal.sources.view import View


class Ragged(NamedTuple):
    """A batch of lists: row i is values[offsets[i]:offsets[i + 1]]."""

    values: Any
    offsets: Any


@dataclass(frozen=True)
class Target:
    """What the framework that receives the batches can hold."""

    name: str = "NumPy"
    #: It has date and duration types; otherwise those arrive as integers.
    times: bool = True
    #: It can hold strings and bytes.
    strings: bool = True
    #: One of those can be None.
    null_strings: bool = True
    #: It has 64-bit numbers; otherwise they arrive in 32 bits, and integers are checked.
    x64: bool = True

    def holder(self, dtype: np.dtype) -> np.dtype:
        """The type in which values of `dtype` arrive."""
        if dtype.kind in "mM" and not self.times:
            dtype = np.dtype(np.int64)
        if dtype.kind in "iuf" and dtype.itemsize == 8 and not self.x64:
            return np.dtype(f"{dtype.kind}4")
        return dtype


@dataclass(frozen=True)
class Signature:
    """The form of an output's batches, known before any data is read."""

    #: `object` for strings and bytes.
    dtype: np.dtype
    #: The shape of one row, with None where batches differ; if `ragged`, of one item of a list.
    shape: tuple[int | None, ...] = ()
    ragged: bool = False


@dataclass(frozen=True)
class Chunk:
    """Consecutive batches of one rank, made together so that they share the calls into Python."""

    #: Row numbers in the loader's source.
    rows: np.ndarray
    #: Batch i is rows[bounds[i]:bounds[i + 1]].
    bounds: list[int]
    #: The rows from this one on are padding.
    real: int
    seed: int
    epoch: int
    allocate: Allocate
    #: place(i): the file and row number of the chunk's row i, for messages.
    place: Callable[[int], str]
    #: count(name, n): add to a counter that `stats()` shows.
    count: Callable[[str, int], None]

    def split(self, array: np.ndarray) -> list[np.ndarray]:
        """The batches of an array with an entry for each row."""
        bounds, even = self.bounds, max(len(self.bounds) - 3, 0)  # the last two may be shorter
        if even < 4:
            return [array[start:stop] for start, stop in pairwise(bounds)]
        first = array[: bounds[even]].reshape(even, bounds[1], *array.shape[1:])
        return [*first, array[bounds[-3] : bounds[-2]], array[bounds[-2] : bounds[-1]]]


class Output(ABC):
    """One value of each batch."""

    encoders: Sequence[Encoder] = ()
    signature: Signature
    #: It tells real rows from padding.
    marks_padding = False
    #: It draws on the chunk's seed.
    random = False
    #: Its values are the only column of its only field as they are, so `deliver` may be skipped.
    bare = False

    @cached_property
    def field_count(self) -> int:
        return sum(len(encoder.fields) for encoder in self.encoders)

    @abstractmethod
    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        """This value for each batch of the chunk, from the fields of `encoders` in their order.

        It runs on several threads at once. Arrays must be writable and contiguous.
        """


class Spec(ABC):
    """A description of one value of each batch, as users write it in `columns`."""

    @property
    def label(self) -> str | None:
        """Its key in the batch where `columns` is a list, if it has an obvious one."""
        return getattr(self, "name", None)

    @abstractmethod
    def bind(self, view: View, target: Target) -> Output:
        """Check the spec against the view's schema; a mismatch is a `DataError`."""
