"""What every fetcher implements, and what it is given to work with."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from rowdeal.errors import DataError
from rowdeal.fetch.fields import Allocate, Encoder, Fetched, Recipe
from rowdeal.fetch.segment import Packer
from rowdeal.fetch.store import Cuts, Gatherer, Located, first_fault
from rowdeal.meter import Meter
from rowdeal.sources.reader import Reader
from rowdeal.threads import Stop


@dataclass
class Job:
    """The fields to fetch from a reader, and the means to do so."""

    reader: Reader
    recipe: Recipe
    #: Every stored row will be dealt, so a rejected one is an error as soon as it is seen.
    strict: bool
    #: Bytes that this process may hold, apart from batches.
    memory: int
    threads: int
    #: Processes on this host with such a job. What they all map may use the memory of all.
    processes: int = 1
    #: This process may show a progress bar.
    leader: bool = True
    meter: Meter = field(default_factory=Meter)
    stop: Stop = field(default_factory=Stop)

    @cached_property
    def packer(self) -> Packer:
        return Packer(self.recipe.fields)

    @cached_property
    def gatherer(self) -> Gatherer:
        return Gatherer(self.recipe.fields, self.recipe.wanted)

    @cached_property
    def row_bytes(self) -> float:
        """About the size of a row as read, or as fields if that is more."""
        fixed = sum(f.dtype.itemsize * sum(f.widths or (1,)) for f in self.recipe.fields)
        return max(self.reader.row_bytes(self.recipe.columns), fixed, 1)

    @property
    def readers(self) -> int:
        """How many reads to have in flight."""
        return max(self.threads, 16) if self.reader.remote else self.threads

    def wanting(self, encoders: Sequence[Encoder]) -> "Job":
        """This job, gathering the fields of only some of its encoders."""
        job = copy.copy(self)
        job.gatherer = Gatherer(self.recipe.fields, self.recipe.indexes(encoders))
        return job

    def gather(
        self, located: Located, rows: np.ndarray, allocate: Allocate, cuts: Cuts | None
    ) -> list[Fetched]:
        """The wanted fields of these stored rows, from where they lie."""
        if not self.strict and (bad := first_fault(located)) is not None:
            raise self.explain(int(rows[bad]))
        return self.gatherer.gather(located, allocate, cuts)

    def rejected(self, row: int, why: str) -> DataError:
        return DataError(f"{self.reader.place(row)}: {why}")

    def explain(self, row: int) -> DataError:
        """The error for a stored row that was rejected when it was packed."""
        table = self.reader.take(np.array([row]), self.recipe.columns)
        (batch,) = [batch for batch in table.to_batches() if batch.num_rows]
        return self.rejected(row, self.recipe.encode(batch)[1].why)


class Wants(Protocol):
    """The stored rows that one rank needs in one epoch, step by step."""

    steps: range
    #: On average.
    rows_per_step: float

    def stored(self, steps: range) -> np.ndarray:
        """The stored rows of some of `steps`, one step after the other. Rows may repeat."""

    def count(self, steps: range) -> int:
        """How many rows `stored` gives."""


def pieces(wants: Wants, steps: range, rows: int) -> Iterator[np.ndarray]:
    """The stored rows of these steps, about `rows` at a time."""
    count = max(int(rows / wants.rows_per_step), 1)
    for start in range(0, len(steps), count):
        yield wants.stored(steps[start : start + count])


class Rows(ABC):
    """Stored rows that are at hand. Safe on several threads."""

    @abstractmethod
    def fetch(
        self, rows: np.ndarray, at: int, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        """The recipe's wanted fields of `rows`, which follow `at` others in their window."""


class Feed(ABC):
    """One epoch's rows for one rank, a window of steps at a time. Two windows are held at once."""

    window_steps: int = sys.maxsize

    def prepare(self, stop: Stop) -> None:  # noqa: B027
        """Long work before the first `load`. It runs during the previous epoch."""

    @abstractmethod
    def load(self, steps: range, stop: Stop) -> Rows:
        """The rows of one window, `wants.steps[k * window_steps : (k + 1) * window_steps]`.

        Windows are loaded on one thread, mostly in order.
        """


class Fetcher(ABC):
    """Turns stored-row numbers into fields, and knows nothing of how they were chosen."""

    name: str

    def __init__(self, job: Job) -> None:
        self.job = job
        #: How many calls of `Rows.fetch` to run at once.
        self.threads = job.threads

    @abstractmethod
    def feed(self, wants: Wants) -> Feed | Rows:
        """An epoch's feed, or the rows themselves if all are at hand. It must return at once."""


class Direct(Fetcher, Rows):
    """A fetcher that has any row at hand at any time."""

    def feed(self, wants: Wants) -> Rows:
        return self
