"""The last few results of a costly function."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Each is computed once, however many threads ask. A pickled copy is empty."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._found: dict[Hashable, T] = {}
        #: By process: a forked child may inherit a lock that is held.
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self.size,)

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        if (found := self._found.get(key)) is not None:
            return found
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if key not in self._found:
                if len(self._found) == self.size:
                    del self._found[next(iter(self._found))]
                self._found[key] = compute()
            return self._found[key]
