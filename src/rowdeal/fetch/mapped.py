"""A store on disk, mapped into memory that every process on the host shares."""

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rowdeal.fetch.cache import Damaged
from rowdeal.fetch.disk import DiskStore, Record, checksum
from rowdeal.fetch.fetcher import Job
from rowdeal.fetch.memory import advise_huge_pages
from rowdeal.fetch.segment import Segment
from rowdeal.fetch.store import Store
from rowdeal.threads import Stop, run_all

# Unlike the fcntl module this keeps the GIL, which is slow to get back from a busy loop.
_fcntl = ctypes.PyDLL(None, use_errno=True).fcntl


class MappedStore(Store):
    """Reading a mapping past a truncated file's end kills the process, so reads are guarded.

    During a read, Linux leases make anyone who would write to the files wait. Where there are no
    leases, the files are only checked for changes.
    """

    def __init__(self, disk: DiskStore, job: Job) -> None:
        self.disk = disk
        self._leased = False
        self._reset()
        buffers: dict[str, np.ndarray] = {}

        def check(records: Sequence[Record], stop: Stop) -> list[Segment]:
            segments = []
            for record in records:
                stop.check()
                buffer = buffers[record.file][record.offset : record.offset + record.nbytes]
                if record.file != disk.ours and checksum(buffer) != record.checksum:
                    raise Damaged
                segments.append(Segment(buffer))
            return segments

        count = -(-len(disk.records) // job.threads)
        parts = [disk.records[i : i + count] for i in range(0, len(disk.records), count)]
        with self.guard(), job.meter.timing("read"):
            for name, file in disk.files.items():
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                advise_huge_pages(mapping, len(mapping))
                buffers[name] = np.frombuffer(mapping, np.uint8)
            checked = run_all(check, parts, job.threads, job.stop)
            super().__init__([segment for part in checked for segment in part])

    def _reset(self) -> None:
        self._pid, self._lock, self._readers = os.getpid(), threading.Lock(), 0

    @contextmanager
    def guard(self) -> Iterator[None]:
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            self._readers += 1
        try:
            leased = self.disk.named and self._lease(fcntl.F_RDLCK)
            self.disk.check()
            yield
            if not leased:
                self.disk.check()
        finally:
            with self._lock:
                self._readers -= 1
                if self.disk.named and not self._readers:
                    self._lease(fcntl.F_UNLCK)

    def _lease(self, kind: int) -> bool:
        if sys.platform != "linux":
            return False
        held = True
        for file in self.disk.files.values():
            _fcntl(file.fileno(), fcntl.F_SETSIG, int(signal.SIGURG))  # ignored, unlike SIGIO
            if _fcntl(file.fileno(), fcntl.F_SETLEASE, kind):
                # Network file systems refuse every lease in the same words as a writer causes.
                if kind == fcntl.F_RDLCK and self._leased and ctypes.get_errno() == errno.EAGAIN:
                    raise Damaged
                held = False
        self._leased |= held and kind == fcntl.F_RDLCK
        return held
