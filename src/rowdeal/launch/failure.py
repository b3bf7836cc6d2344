"""How a launch fails."""

from collections.abc import Sequence
from typing import Any

SETTLE_SECONDS = 0.3  # how long after one failure to listen for its cause


class WorkerError(RuntimeError):
    """The first failure of a launch. `traceback` is empty if the worker died without one."""

    def __init__(self, rank: int, reason: str, traceback: str = "") -> None:
        super().__init__(f"rank {rank} {reason}" + (f"\n\n{traceback}" if traceback else ""))
        self.rank = rank
        self.reason = reason
        self.traceback = traceback

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerError, (self.rank, self.reason, self.traceback)


def first_cause(failures: Sequence[WorkerError]) -> WorkerError:
    """Of failures seen within a moment of each other, the one that caused the rest.

    A worker that raises stays up until it is stopped, so it disturbs no other. One that dies
    breaks its peers' connections, and their complaints can arrive before the news of its death.
    """
    return next((failure for failure in failures if not failure.traceback), failures[0])
