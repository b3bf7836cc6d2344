"""The Ray actors of a launch: a worker for each rank, and a relay on each of their nodes."""

import atexit
import contextlib
import gc
import os
import selectors
import signal
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from rowdeal.launch import job
from rowdeal.launch.environment import Place, free_addresses
from rowdeal.launch.failure import WorkerError
from rowdeal.launch.janitor import Janitor
from rowdeal.launch.output import STREAMS


class ObjectStore:
    """Ray's object store, as the store of a launch's rows."""

    inheritable = False

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def get(self, entries: Sequence[Any]) -> list[Any]:
        return ray.get(list(entries))


class Relay:
    """Holds a node's copy of the code, and passes on its workers' output.

    It is a process apart so that the last words of a worker that crashes still arrive.
    """

    def open(self, files: Mapping[str, bytes], ranks: Sequence[int]) -> str:
        """Make the private folder that holds the code and a pipe for each stream."""
        folder = tempfile.mkdtemp(prefix="rowdeal-launch-")
        self._janitor = Janitor(folder=folder)
        for name, code in files.items():
            path = Path(folder, "code", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(code)
        self._pipes = selectors.DefaultSelector()
        for rank in ranks:
            for stream in STREAMS:
                os.mkfifo(pipe := f"{folder}/{rank}.{stream}", 0o600)
                # Opened for writing too, so that it neither waits for a writer nor ever ends.
                self._pipes.register(os.open(pipe, os.O_RDWR), selectors.EVENT_READ, (rank, stream))
        return folder

    def read(self, timeout: float) -> list[tuple[int, str, bytes]]:
        """Rank, stream and bytes for each pipe that holds any."""
        ready = [(key.data, key.fd) for key, _ in self._pipes.select(timeout)]
        return [(rank, stream, os.read(pipe, 1 << 20)) for (rank, stream), pipe in ready]

    def close(self) -> list[tuple[int, str, bytes]]:
        self._janitor.wait()
        return self.read(0)


class Worker:
    """Runs the script in the actor's own process, where references to Ray's objects work."""

    def addresses(self, count: int) -> list[str]:
        return free_addresses(ray.util.get_node_ip_address(), count)

    def run(
        self, packed: bytes, references: list[Any], place: Place, folder: str, file: str | None
    ) -> bytes | WorkerError | None:
        """The pickled result, or the failure."""
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        self._janitor = Janitor(group=os.getpid())
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would look like sys.exit
        for descriptor, stream in enumerate(STREAMS, 1):
            pipe = os.open(f"{folder}/{place.rank}.{stream}", os.O_WRONLY)
            os.dup2(pipe, descriptor)
            os.close(pipe)
        if not place.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the node's GPUs are others' to reserve
        sys.path.insert(0, f"{folder}/code")

        results: list[bytes | None] = [None]

        def report(result: bytes) -> None:
            results[0] = result

        file = file and f"{folder}/code/{file}"
        failure = job.run(packed, references, ObjectStore(), place, file, report)
        if failure is None:
            _wind_up()
        return failure or results[0]


def _wind_up() -> None:
    """Do for the script what Python does at exit, since Ray ends an actor abruptly."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit.unregister(ray._private.worker.shutdown)
    atexit._run_exitfuncs()
    vars(sys.modules["__main__"]).clear()  # which flushes the files that it left open
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError):  # the script closed it
            stream.flush()
