"""A loader's epochs across DataLoader's worker processes.

Each worker has a copy of the loader, and makes every n-th batch. The copies and the original keep
one position on a *board*: the original writes what the user chooses, and the first worker to begin
a pass takes an epoch for all of that pass's workers.
"""

import fcntl
import itertools
import os
import pickle
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rowdeal.deal.position import Lent, Position
from rowdeal.launch.memory_file import MemoryFile
from rowdeal.ranks import Ranks

_PASSES_KEPT = 16

_numbers: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_count = itertools.count()


@dataclass
class Notes:
    position: Position = field(default_factory=Position)
    saved_lanes: int | None = None
    #: Recent passes, by their iterator's number and their turn among its passes.
    passes: dict[tuple[int, int], Lent] = field(default_factory=dict)
    #: Workers have changed the position since the original last saw it.
    news: bool = False

    def remember(self, key: tuple[int, int], lent: Lent) -> None:
        self.passes = dict([*self.passes.items(), (key, lent)][-_PASSES_KEPT:])
        self.news = True


class Board:
    def __init__(self) -> None:
        self.owner, self._file = os.getpid(), MemoryFile()

    @contextmanager
    def notes(self) -> Iterator[Notes]:
        """The notes, locked against other processes; changes to them are kept."""
        descriptor = self._file.descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        try:
            data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            notes = pickle.loads(data) if data else Notes()
            yield notes
            os.pwrite(descriptor, pickle.dumps(notes), 0)
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)


class Ticket(NamedTuple):
    """What a worker is told as it starts, and could not find out itself."""

    #: The same for all workers of one DataLoader iterator.
    iterator: int
    #: Or the error that finding and checking them raised.
    ranks: Ranks | Exception
    #: The workers persist, and another data set decides whether a pass reaches the loader.
    indirect: bool = False


def number_of(iterator: Any) -> int:
    return _numbers.setdefault(iterator, next(_count))
