"""Workers as subprocesses of this machine."""

import contextlib
import os
import pickle
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, NoReturn

from rowdeal.host import usable_cores
from rowdeal.launch import job
from rowdeal.launch.environment import Place, free_addresses
from rowdeal.launch.failure import SETTLE_SECONDS, WorkerError, first_cause
from rowdeal.launch.janitor import Janitor
from rowdeal.launch.memory_file import MemoryFile
from rowdeal.launch.output import Output
from rowdeal.launch.script import Script

_START = "import sys; sys.path[:] = sys.argv[1:]; from rowdeal.launch.worker import main; main()"


class LocalLaunch:
    """The shared inputs of a launch, from which attempts are started."""

    def __init__(self, n_workers: int, gpus: int | None, cpus: int | None) -> None:
        devices = _visible_gpus()
        self._gpus = min(len(devices), 1) if gpus is None else gpus
        if self._gpus * n_workers > len(devices):
            raise ValueError(
                f"{n_workers} workers with {self._gpus} GPUs each need {self._gpus * n_workers}, "
                f"but this machine shows {len(devices)}: start fewer workers, or pass "
                "gpus_per_worker=0 to use none"
            )
        shared = dict(os.environ)
        if cpus is not None:
            shared["OMP_NUM_THREADS"] = str(cpus)
        shared.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // n_workers, 1)))
        # Gloo would otherwise listen on the address that the host's name resolves to.
        shared.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        self._environments = [dict(shared) for _ in range(n_workers)]
        if devices or gpus is not None:
            for rank, environment in enumerate(self._environments):
                own = devices[rank * self._gpus : (rank + 1) * self._gpus]
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        self._store = MemoryFile()

    def load(self, script: Script, folder: Path, file: str | None, inputs: job.Inputs) -> None:
        packed, references = job.pack(script, inputs, self._store, _refuse)
        if references:
            _refuse(references)
        self._entry = self._store.put(pickle.PickleBuffer(packed))
        self._folder = str(folder)
        self._file = file and str(folder / file)

    def close(self) -> None:
        self._store.close()

    def attempt(self, number: int) -> list[bytes | None]:
        """Run every worker to its end, and return their pickled results."""
        count = len(self._environments)
        addresses = free_addresses("127.0.0.1", count + 2)
        with contextlib.closing(_Workers()) as workers:
            for rank, environment in enumerate(self._environments):
                place = Place(rank, number, [0] * count, addresses, self._gpus)
                worker = workers.start(environment, self._store.descriptor)
                worker.instruct(
                    place, self._folder, self._file, self._store.descriptor, self._entry
                )
            return workers.results()


def _refuse(data: object) -> NoReturn:
    raise ValueError('an input lives in a Ray cluster: launch with backend="ray"')


def _visible_gpus() -> list[str]:
    """Names for CUDA_VISIBLE_DEVICES, found without starting CUDA in this process."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",")]
        # CUDA stops reading at the first entry that names no device.
        valid = [name.isdecimal() or name.startswith(("GPU-", "MIG-")) for name in names]
        return names[: [*valid, False].index(False)]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return listed.stdout.split() if listed.returncode == 0 else []


class _Worker:
    def __init__(self, rank: int, environment: dict[str, str], keep: int) -> None:
        self.rank = rank
        self.result: bytes | None = None
        self.failure: WorkerError | None = None
        self._received = bytearray()
        ours, self._theirs = os.pipe()
        self.reports = os.fdopen(ours, "rb", 0)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, *map(str, sys.path)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                pass_fds=(keep, self._theirs),
                start_new_session=True,  # a group that also holds whatever it starts
            )
        finally:
            os.close(self._theirs)
        self.janitor = Janitor(group=self.process.pid)

    def instruct(self, *instructions: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(pickle.dumps((*instructions, self._theirs)))

    def receive(self, data: bytes) -> None:
        """Take in part of the worker's reports, each a length and a pickle."""
        held = self._received
        held += data
        while len(held) >= (end := 8 + int.from_bytes(held[:8])):
            message = pickle.loads(held[8:end])
            del held[:end]
            if isinstance(message, WorkerError):
                self.failure = message
            else:
                self.result = message

    def note_exit(self) -> None:
        self.janitor.release()  # for what it left running
        code = self.process.returncode
        if code and not self.failure:
            self.failure = WorkerError(self.rank, _exit_reason(code))


def _exit_reason(code: int) -> str:
    if code > 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", which is how the system ends a process when memory runs out"
    return f"was killed by {name}{hint if -code == signal.SIGKILL else ''}"


class _Workers:
    """The processes of one attempt."""

    def __init__(self) -> None:
        self._all: list[_Worker] = []
        self._running: list[_Worker] = []
        self._failures: list[WorkerError] = []
        self._pipes = selectors.DefaultSelector()
        self._output = Output()

    def start(self, environment: dict[str, str], keep: int) -> _Worker:
        worker = _Worker(len(self._all), environment, keep)
        self._all.append(worker)
        self._running.append(worker)
        pipes: dict[str, IO[bytes] | None] = {
            "stdout": worker.process.stdout,
            "stderr": worker.process.stderr,
            "reports": worker.reports,
        }
        for stream, pipe in pipes.items():
            assert pipe
            self._pipes.register(pipe, selectors.EVENT_READ, (worker, stream))
        return worker

    def results(self) -> list[bytes | None]:
        while self._running and not self._failures:
            self._watch()
        if not self._failures:
            return [worker.result for worker in self._all]
        deadline = time.monotonic() + SETTLE_SECONDS
        while self._running and time.monotonic() < deadline:
            self._watch()
        raise first_cause(self._failures)

    def close(self) -> None:
        for worker in self._all:
            worker.janitor.release()
        try:
            while self._running:
                self._watch()
            self._output.finish()
        finally:
            for key in list(self._pipes.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
            self._pipes.close()
            for worker in self._all:
                worker.process.wait()
                worker.janitor.wait()

    def _watch(self) -> None:
        # An exit shows in the process, not its pipes, which its children may hold open.
        ended = [worker for worker in self._running if worker.process.poll() is not None]
        self._read(0 if ended else 0.02)
        for worker in ended:
            self._running.remove(worker)
            worker.note_exit()
        for worker in self._all:
            if worker.failure and worker.failure not in self._failures:
                self._failures.append(worker.failure)

    def _read(self, timeout: float) -> None:
        """Empty each pipe that holds anything."""
        for key, _ in self._pipes.select(timeout):
            worker, stream = key.data
            data = os.read(key.fd, 1 << 20)
            if not data:
                self._pipes.unregister(key.fileobj)
                key.fileobj.close()  # type: ignore[union-attr]
            elif stream == "reports":
                worker.receive(data)
            else:
                self._output.feed(worker.rank, stream, data)
