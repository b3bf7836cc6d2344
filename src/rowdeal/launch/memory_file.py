"""A file with no name, which the workers of one machine inherit and map."""

import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

_ALIGNMENT = 64

#: An object in the file: its pickle, and the offset and length of each of its buffers.
Entry = tuple[bytes, list[tuple[int, int]]]


class MemoryFile:
    """The system frees it with the last process that has it open, however that process ends."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _create() if descriptor is None else descriptor
        os.set_inheritable(self.descriptor, False)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self._size = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (multiprocessing.reduction.DupFd(self.descriptor),)

    @property
    def inheritable(self) -> bool:
        """Whether a pickle made now goes to a child being spawned, which can map the file too."""
        return multiprocessing.context.get_spawning_popen() is not None

    def put(self, value: Any) -> Entry:
        """Add an object whose bulk is in buffers. Several threads may do so at once."""
        buffers: list[pickle.PickleBuffer] = []
        header = pickle.dumps(value, 5, buffer_callback=buffers.append)
        return header, [self._append(buffer.raw()) for buffer in buffers]

    def get(self, entries: Sequence[Entry]) -> list[Any]:
        """The objects, read-only and without a copy. Nothing may be added after this."""
        return [
            pickle.loads(header, buffers=[self._mapped[at : at + size] for at, size in spans])
            for header, spans in entries
        ]

    @cached_property
    def _mapped(self) -> memoryview:
        return memoryview(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ))

    def _append(self, data: memoryview) -> tuple[int, int]:
        with self._lock:
            offset = self._size
            self._size += -(-len(data) // _ALIGNMENT) * _ALIGNMENT
        done = 0
        while done < len(data):
            done += os.pwrite(self.descriptor, data[done : done + (1 << 30)], offset + done)
        return offset, len(data)


def _create() -> int:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("rowdeal-inputs")
        os.fchmod(descriptor, 0o600)
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _inherit(duplicate: Any) -> MemoryFile:
    return MemoryFile(duplicate.detach())
