"""Where files lie: what every store offers, and the local disk."""

import contextlib
import glob
import os
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.take import kernels

Range = tuple[int, int]  # offset and length
A = TypeVar("A")
B = TypeVar("B")

_CLOCK_TICK = 0.011  # the coarsest step, in seconds, of the clock that kernels date files by


class File(NamedTuple):
    path: str
    size: int
    #: Changes whenever the bytes do.
    stamp: str
    inode: int = 0


def coalesce(ranges: Sequence[Range], gap: int, longest: int) -> list[tuple[Range, list[int]]]:
    """Fewer, longer ranges that cover these, each with the numbers of those that it covers."""
    joined: list[tuple[Range, list[int]]] = []
    for number in sorted(range(len(ranges)), key=ranges.__getitem__):
        offset, size = ranges[number]
        if joined:
            (first, length), members = joined[-1]
            if offset <= first + length + gap and offset + size - first <= longest:
                members.append(number)
                joined[-1] = (first, max(length, offset + size - first)), members
                continue
        joined.append(((offset, size), [number]))
    return joined


class Handle(ABC):
    """One open file, for one thread."""

    #: What pyarrow's readers take.
    stream: pa.NativeFile

    @abstractmethod
    def ranges(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        """These bytes of the file."""

    def read_rows(self, offsets: np.ndarray, out: np.ndarray) -> bool:
        """Fill out[i] from offsets[i] by a read each, if reads are cheap. False: use `ranges`."""
        return False

    def prefetch(self, ranges: Sequence[Range], ends: Sequence[int] = ()) -> None:  # noqa: B027
        """Say which bytes `stream` is about to be asked for, and where reading on will end."""

    @abstractmethod
    def check(self) -> None:
        """Raise unless all that was read so far came from the file as it was listed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            if isinstance(error, Exception) and not isinstance(error, DataError | ConnectionError):
                self.check()  # a rewritten file looks damaged: name the true cause
        finally:
            self.stream.close()


class Store(ABC):
    """A file system. Picklable, and safe to use from several threads."""

    remote = False

    @abstractmethod
    def file(self, path: str) -> File | None:
        """The file at this path; None if there is a folder or nothing."""

    @abstractmethod
    def walk(self, folder: str) -> list[File] | None:
        """The files at any depth below it, dotted names aside; None if it is no folder."""

    @abstractmethod
    def glob(self, pattern: str) -> tuple[str, list[File]]:
        """The folder above the first wildcard, and the files that match or lie in a match."""

    @abstractmethod
    def children(self, folder: str) -> list[str]:
        """The names of the files in a folder; none if it is absent or closed to us."""

    @abstractmethod
    def pin(self, files: Sequence[File], many: bool = False) -> list[File]:
        """The files, with stamps that any later write changes. `many` spares requests."""

    @abstractmethod
    def open(self, file: File) -> Handle: ...

    def name(self, path: str) -> str:
        """The path as messages and identities show it."""
        return path

    def redact(self, text: str) -> str:
        return text

    def map(self, function: Callable[[A], B], items: Sequence[A]) -> list[B]:
        """Apply a function that mostly waits on this store."""
        return [function(item) for item in items]

    def changed(self, file: File) -> DataError:
        return DataError(
            f"{self.name(file.path)} was changed or deleted after it was opened. "
            "Leave the data as it is while a job reads it, or open it again."
        )

    @contextlib.contextmanager
    def reading(self, path: str, remedy: str = "") -> Iterator[None]:
        """Turn any failure into a `DataError` that names the path and holds no credential."""
        try:
            yield
        except (MemoryError, ImportError):
            raise
        except Exception as error:
            message = str(error).strip() or type(error).__name__
            if not isinstance(error, DataError):
                if isinstance(error, PermissionError):
                    remedy = f"Check {'your credentials' if self.remote else 'its permissions'}."
                elif isinstance(error, ConnectionError):
                    remedy = "Check the endpoint and the network."
                message = f"cannot read {self.name(path)}: {message.rstrip('.')}. {remedy}".strip()
            try:
                raise DataError(self.redact(message)) from None
            except DataError as clean:
                clean.__context__ = None  # `from None` only hides it
                raise


class LocalStore(Store):
    def file(self, path: str) -> File | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is a pipe or a device. Save the data to a file first.")
        return File(path, status.st_size, _stamp(status), status.st_ino)

    def walk(self, folder: str) -> list[File] | None:
        return list(self._walk(folder, frozenset())) if os.path.isdir(folder) else None

    def _walk(self, folder: str, above: frozenset[str]) -> Iterator[File]:
        real = os.path.realpath(folder)
        if real in above:  # a link to one of its own parents
            return
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(".")]
        for entry in entries:
            if entry.is_dir():
                yield from self._walk(entry.path, above | {real})
            else:
                yield self._listed(entry.path)

    def _listed(self, path: str) -> File:
        if file := self.file(path):
            return file
        raise DataError(f"{path} is a broken link, or was just deleted. Restore or remove it.")

    def glob(self, pattern: str) -> tuple[str, list[File]]:
        root, files = pattern, []
        while not os.path.isdir(root):  # brackets in a folder that exists are no wildcard
            root = os.path.dirname(root)
        for path in glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True):
            below = self.walk(path.rstrip("/"))
            files += [self._listed(path)] if below is None else below
        return root, files

    def children(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder)
        except OSError:
            return []

    def pin(self, files: Sequence[File], many: bool = False) -> list[File]:
        # A second write within the same tick of the clock would leave a stamp as it is.
        newest = max((int(file.stamp.rpartition(":")[2]) for file in files), default=0)
        if 0 <= (age := time.time() - newest / 1e9) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK - age)
        return list(files)

    def open(self, file: File) -> Handle:
        return _LocalHandle(self, file)


class _LocalHandle(Handle):
    def __init__(self, store: Store, file: File) -> None:
        self._store, self._file = store, file
        try:
            self.stream = pa.OSFile(os.fsencode(file.path))
        except FileNotFoundError:
            raise store.changed(file) from None
        self.check()

    def ranges(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        # Not `stream.read_at`, which spoils the stream's position.
        with open(self._file.path, "rb", buffering=0) as file:
            return [pa.py_buffer(read_exactly(file.fileno(), *each)) for each in ranges]

    def read_rows(self, offsets: np.ndarray, out: np.ndarray) -> bool:
        # The stream's position stays as it is.
        return kernels.read_rows(self.stream.fileno(), offsets, out[:1].nbytes, out.ctypes.data)

    def check(self) -> None:
        now = self._store.file(self._file.path)
        if now is None or now.stamp != self._file.stamp:
            raise self._store.changed(self._file)


def read_exactly(descriptor: int, offset: int, size: int) -> bytes:
    data = os.pread(descriptor, min(size, 1 << 30), offset)
    while len(data) < size:
        more = os.pread(descriptor, min(size - len(data), 1 << 30), offset + len(data))
        if not more:
            raise OSError("the file ends too soon")
        data += more
    return data


def _stamp(status: os.stat_result) -> str:
    # Without the inode, which differs between hosts that mount one bucket.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
