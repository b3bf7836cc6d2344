"""What stores behind a network share: retries, joined ranges and checks of each file's version."""

import bisect
import fnmatch
import io
import itertools
import os
import random
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.files.storage import Options, public, redact
from rowdeal.sources.files.store import A, B, File, Handle, Range, Store, coalesce

#: Seconds between attempts. An endpoint that has never answered gets only the first.
PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)
_REQUESTS = 32  # in flight for one caller
_GAP_BYTES = 256 << 10  # fetching this much costs less than another request
_REQUEST_BYTES = 8 << 20
_HELD_BYTES = 64 << 20

_REFUSED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|InvalidAccessKeyId|ExpiredToken|InvalidToken|HTTP status 40[013]|^40[13],"
)
_ABSENT = re.compile(r"NO_SUCH_BUCKET|NO_SUCH_KEY|RESOURCE_NOT_FOUND|HTTP status 404|^404,")
_FINAL = re.compile(r"InvalidRange|PermanentRedirect|HTTP status (?:301|416)|^4(?!08|29)\d\d,")
_UNREACHABLE = re.compile(r"curlCode: (?:6|7|28|35|60)\b|(?:not|n't) (?:connect|resolve)", re.I)


class RemoteStore(Store):
    """Paths are URLs. Subclasses make single requests; this class repeats them."""

    remote = True

    def __init__(self, options: Options) -> None:
        self._options = options
        self._answered = False
        self._clients: dict[int, Any] = {}  # by process: connections do not survive a fork
        self._walked: set[str] = set()
        self._tree: dict[str, set[str]] = {}  # what `walk` saw, to spare `children` its requests

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_clients": {}, "_walked": set(), "_tree": {}}

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def _head(self, path: str) -> File:
        """The file with its version as stamp, or `FileNotFoundError`."""

    @abstractmethod
    def _get(self, file: File, offset: int, size: int) -> bytes: ...

    @abstractmethod
    def _list(self, folder: str, recursive: bool) -> list[File]:
        """The files in a folder, with stamps that start with "@" until `pin` looks them up."""

    @property
    def client(self) -> Any:
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self._connect()
        return self._clients[os.getpid()]

    def _request(self, call: Callable[..., A], *args: Any) -> A:
        for attempt in itertools.count():
            try:
                result = call(*args)
            except (FileNotFoundError, IsADirectoryError):
                self._answered = True
                raise FileNotFoundError("it does not exist") from None
            except (DataError, ImportError, MemoryError, TypeError, ValueError):
                raise
            except Exception as error:
                text = str(error) or type(error).__name__
                if _ABSENT.search(text):
                    raise FileNotFoundError(text) from None
                if isinstance(error, PermissionError) or _REFUSED.search(text):
                    raise PermissionError(text) from None
                dead = not self._answered and _UNREACHABLE.search(text)
                if _FINAL.search(text):
                    raise OSError(text) from None
                if attempt >= (1 if dead else len(PAUSES)):
                    raise ConnectionError(text) from None
                time.sleep(PAUSES[attempt] * random.SystemRandom().uniform(0.5, 1))
            else:
                self._answered = True
                break
        return result

    def file(self, path: str) -> File | None:
        try:
            return self._request(self._head, path)
        except FileNotFoundError:
            return None

    def _listing(self, folder: str, recursive: bool) -> list[File]:
        try:
            return self._request(self._list, folder, recursive)
        except FileNotFoundError:
            return []

    def walk(self, folder: str) -> list[File] | None:
        files = self._listing(folder, True)
        for file in files:
            parent, _, name = file.path.rpartition("/")
            self._tree.setdefault(parent, set()).add(name)
        self._walked.add(folder + "/")
        return [file for file in files if "/." not in file.path[len(folder) :]] if files else None

    def glob(self, pattern: str) -> tuple[str, list[File]]:
        root = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        skip, files = len(root) + 1, self.walk(root) or []
        parts = pattern[skip:].split("/")
        return root, [file for file in files if _matches(parts, file.path[skip:].split("/"))]

    def children(self, folder: str) -> list[str]:
        if any(folder[: slash.end()] in self._walked for slash in re.finditer("/", folder)):
            return sorted(self._tree.get(folder, ()))
        try:
            return [file.path.rpartition("/")[2] for file in self._listing(folder, False)]
        except PermissionError:
            return []

    def pin(self, files: Sequence[File], many: bool = False) -> list[File]:
        self._walked, self._tree = set(), {}

        def pinned(file: File) -> File:
            with self.reading(file.path):
                found = self.file(file.path) if file.stamp.startswith("@") else file
            if found is None:
                raise self.changed(file)
            return found

        return self.map(pinned, files)

    def unchanged(self, file: File) -> bool:
        return self.file(file.path) == file

    def fetch(self, file: File, ranges: Sequence[Range]) -> list[pa.Buffer]:
        """These bytes, in few requests that run side by side."""

        def get(offset: int, size: int) -> bytes:
            data = self._get(file, offset, size) if size else b""
            if len(data) != size:
                if not self.unchanged(file):
                    raise self.changed(file)
                raise ConnectionError(f"the server sent {len(data)} of {size} bytes")
            return data

        joined = coalesce(ranges, _GAP_BYTES, _REQUEST_BYTES)
        answers = self.map(lambda each: self._request(get, *each[0]), joined)
        found: dict[int, pa.Buffer] = {}
        for ((first, _), members), data in zip(joined, map(pa.py_buffer, answers), strict=True):
            found |= {n: data.slice(ranges[n][0] - first, ranges[n][1]) for n in members}
        return [found[number] for number in range(len(ranges))]

    def open(self, file: File) -> Handle:
        return _RemoteHandle(self, file)

    def name(self, path: str) -> str:
        return public(path)

    def redact(self, text: str) -> str:
        return redact(text, self._options)

    def map(self, function: Callable[[A], B], items: Sequence[A]) -> list[B]:
        if len(items) < 2:
            return [function(item) for item in items]
        pool = ThreadPoolExecutor(_REQUESTS, "rowdeal-request")
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _matches(pattern: list[str], names: list[str]) -> bool:
    """Whether the pattern matches the path or a folder above it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], names) or _matches(pattern, names[1:])
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(pattern[1:], names[1:])


class _Spans(io.RawIOBase):
    """A remote file that reads from the spans it holds, and fetches ahead where it has none."""

    def __init__(self, store: RemoteStore, file: File) -> None:
        self.store, self.file = store, file
        self.unchecked = False
        self.ahead = _GAP_BYTES
        self.ends = [file.size]  # fetching ahead stops at these
        self._position = 0
        self._spans: dict[int, pa.Buffer] = {}  # by offset, oldest first
        self._offsets: list[int] = []
        self._held = 0

    def fetch(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        self.unchecked = True
        return self.store.fetch(self.file, ranges)

    def hold(self, ranges: Sequence[Range]) -> None:
        ranges = [(at, min(size, self.file.size - at)) for at, size in ranges]
        ranges = [(at, size) for at, size in ranges if size > len(self._from(at))]
        while self._held > _HELD_BYTES:
            self._drop(next(iter(self._spans)))
        for (offset, _), data in zip(ranges, self.fetch(ranges) if ranges else [], strict=True):
            if offset in self._spans:
                self._drop(offset)
            bisect.insort(self._offsets, offset)
            self._spans[offset] = data
            self._held += len(data)

    def _drop(self, offset: int) -> None:
        self._held -= len(self._spans.pop(offset))
        del self._offsets[bisect.bisect_left(self._offsets, offset)]

    def _from(self, offset: int) -> memoryview:
        """The bytes at hand from this offset on."""
        if place := bisect.bisect_right(self._offsets, offset):
            first = self._offsets[place - 1]
            return memoryview(self._spans[first])[offset - first :]
        return memoryview(b"")

    def read(self, size: int | None = -1) -> Any:
        end = self.file.size if size is None or size < 0 else self._position + size
        end, pieces = min(end, self.file.size), []
        while (at := self._position) < end:
            if not self._from(at):
                place = bisect.bisect_right(self._offsets, at)
                limit = self._offsets[place] if place < len(self._offsets) else self.file.size
                if place and (last := self._offsets[place - 1]) + len(self._spans[last]) == at:
                    self._drop(last)  # read to its end
                ahead = min(self.ahead, self.ends[bisect.bisect_right(self.ends, at)] - at)
                self.hold([(at, min(max(end - at, ahead), limit - at))])
            pieces.append(self._from(at)[: end - at])
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class _RemoteHandle(Handle):
    def __init__(self, store: RemoteStore, file: File) -> None:
        self._spans = _Spans(store, file)
        self.stream = pa.PythonFile(self._spans, "r")

    def ranges(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        return self._spans.fetch(ranges)

    def prefetch(self, ranges: Sequence[Range], ends: Sequence[int] = ()) -> None:
        self._spans.ends = sorted({*ends, self._spans.file.size})
        share = _HELD_BYTES // 2 // max(len(ranges), 1)
        self._spans.ahead = min(share, _REQUEST_BYTES)
        self._spans.hold(ranges)

    def check(self) -> None:
        # The clients cannot make a request depend on the version, so it is asked for afterwards.
        spans = self._spans
        if spans.unchecked and not spans.store.unchanged(spans.file):
            raise spans.store.changed(spans.file)
        spans.unchecked = False
