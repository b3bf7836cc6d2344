"""`run_script`: checks its arguments, and restarts the workers of either back end."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal

from rowdeal.errors import need, whole_number
from rowdeal.launch.failure import WorkerError


def run_script(
    script: str | os.PathLike[str] | IO[Any] | Callable[..., Any],
    n_workers: int = 1,
    *,
    inputs: Mapping[Any, Any] | Sequence[Any] | None = None,
    args: Sequence[Any] | None = None,
    backend: Literal["local", "ray"] = "local",
    gpus_per_worker: int | Literal["auto"] = "auto",
    cpus_per_worker: int | None = None,
    retries: int = 0,
) -> list[Any]:
    """Run a script on `n_workers` processes, and return each rank's result.

    `script` is a path or an open file, run as `__main__` with `args`, or a function. It finds
    `inputs`, a dict or a list, in `rowdeal.get_context()`: data as sources, and other values as
    copies. When a worker fails the rest are stopped, and all are started again up to `retries`
    times; after that the failure is raised as a `WorkerError`.
    """
    from rowdeal.launch.script import read_script

    n_workers = whole_number("n_workers", n_workers, 1)
    retries = whole_number("retries", retries)
    gpus = None if gpus_per_worker == "auto" else whole_number("gpus_per_worker", gpus_per_worker)
    cpus = None if cpus_per_worker is None else whole_number("cpus_per_worker", cpus_per_worker, 1)
    if not isinstance(inputs, Mapping | list | tuple | None):
        raise TypeError(
            f"inputs must be a dict or a list, not a {type(inputs).__name__}: write "
            'inputs={"train": data}'
        )
    code, folder, file = read_script(script, args)

    with contextlib.closing(_back_end(backend)(n_workers, gpus, cpus)) as launch:
        launch.load(code, folder, file, {} if inputs is None else inputs)
        for attempt in range(retries):
            try:
                return _unpickle(launch.attempt(attempt), folder)
            except WorkerError as error:
                print(f"{error}\nrowdeal: restart {attempt + 1} of {retries}", file=sys.stderr)
        return _unpickle(launch.attempt(retries), folder)


def _back_end(name: str) -> Any:
    if name == "local":
        from rowdeal.launch.local import LocalLaunch

        return LocalLaunch
    if name == "ray":
        need("ray", "ray")
        from rowdeal.launch.cluster import RayLaunch

        return RayLaunch
    raise ValueError(f'backend must be "local" or "ray", not {name!r}')


def _unpickle(results: list[bytes | None], folder: Path) -> list[Any]:
    sys.path.append(entry := str(folder))  # a result's class may be in a module beside the script
    try:
        return [None if result is None else pickle.loads(result) for result in results]
    finally:
        del sys.path[-1 - sys.path[::-1].index(entry)]
