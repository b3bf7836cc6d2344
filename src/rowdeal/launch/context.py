"""What a launched script knows about its launch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Context:
    """This worker's place in the launch, and its inputs."""

    rank: int
    world_size: int
    local_rank: int
    #: 0 at first, and one more after each restart.
    attempt: int
    #: A dict or a list, as given to `run_script`.
    inputs: Any = field(repr=False)
    _report: Callable[[bytes], None] = field(repr=False)
    _pid: int = field(repr=False, default_factory=os.getpid)

    def set_result(self, value: Any) -> None:
        """Make `value`, as it is now, this rank's item of the list that `run_script` returns."""
        import cloudpickle

        if os.getpid() != self._pid:
            raise RuntimeError("set_result works in the worker itself, not in its child processes")
        try:
            pickled = cloudpickle.dumps(value)
        except Exception as error:
            raise TypeError(f"the result cannot be pickled: {error}") from error
        self._report(pickled)


_current: Context | None = None


def get_context() -> Context:
    """The context of the script that `run_script` started in this process."""
    if _current is None:
        raise RuntimeError(
            "get_context() works only in a script that rowdeal.run_script started. If this is a "
            "process that such a script spawned, call it under `if __name__ == '__main__':` and "
            "hand the process the inputs that it needs."
        )
    return _current


def set_context(context: Context) -> None:
    global _current
    _current = context
