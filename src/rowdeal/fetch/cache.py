"""The cache folder: one subfolder for each store, evicted least recently used first.

Whoever uses a store holds a shared lock on its `lock` file. The system drops that lock when the
process dies, so nothing is ever left to clean up by hand.
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import xxhash

from rowdeal.host import parse_bytes

MANIFEST = "manifest"  # its presence marks a store as complete


class Damaged(Exception):
    """A cache file is not as it was written."""


def folder() -> Path:
    """This user's stores. Nothing outside it is ever deleted."""
    root = os.environ.get("ROWDEAL_CACHE")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("rowdeal")
    return Path(root).expanduser().absolute() / f"stores-{os.getuid()}"


def _made_folder() -> Path:
    path = folder()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.lstat()
    if status.st_uid != os.getuid():
        raise PermissionError(errno.EACCES, "the folder is another user's", str(path))
    if status.st_mode & 0o077:
        path.chmod(0o700)
    return path


def limit() -> int:
    """Bytes that stores may fill: ROWDEAL_CACHE_LIMIT, or a quarter of the disk."""
    if text := os.environ.get("ROWDEAL_CACHE_LIMIT"):
        return parse_bytes("ROWDEAL_CACHE_LIMIT", text)
    return (
        shutil.disk_usage(next(p for p in [folder(), *folder().parents] if p.exists())).total // 4
    )


def scratch_file() -> IO[bytes]:
    """A private file without a name, on the cache's disk if that can be written."""
    try:
        return tempfile.TemporaryFile(dir=_made_folder(), buffering=0)
    except OSError:
        return tempfile.TemporaryFile(buffering=0)


def free_bytes(descriptor: int) -> int:
    status = os.fstatvfs(descriptor)
    return status.f_bavail * status.f_frsize


class Entry:
    """One store's folder, spared from eviction while this object lives.

    Files are reached through the folder's descriptor, so a replaced folder is never mixed in.
    """

    def __init__(self, key: str) -> None:
        self.path = _made_folder() / key
        for _ in range(100):  # an eviction may take the folder away before it is locked
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
                self.path.mkdir(mode=0o700, exist_ok=True)
                self._folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, self._folder)
                lock = self.open("lock", os.O_RDONLY | os.O_CREAT)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_SH)
                if os.path.samestat(os.fstat(lock), os.stat(self.path / "lock")):
                    with contextlib.suppress(OSError):  # a read-only cache can still be read
                        os.utime(lock)
                    self.close = weakref.finalize(self, stack.pop_all().close)
                    return
        raise FileNotFoundError(errno.ENOENT, "the folder keeps disappearing", str(self.path))

    def open(self, name: str, flags: int = os.O_RDONLY, mode: int = 0o600) -> int:
        return os.open(name, flags, mode, dir_fd=self._folder)

    def names(self) -> list[str]:
        descriptor = self.open(".")  # a listing moves its descriptor, which threads share
        try:
            return os.listdir(descriptor)
        finally:
            os.close(descriptor)

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._folder)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._folder)

    def publish(self, name: str, value: Any) -> None:
        """Write JSON under a checksum, so that it appears whole or not at all."""
        text = json.dumps(value).encode()
        with open(self.open(f"{name}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.write(xxhash.xxh3_64_hexdigest(text).encode() + text)
        os.rename(f"{name}.new", name, src_dir_fd=self._folder, dst_dir_fd=self._folder)

    def load(self, name: str) -> Any:
        with open(self.open(name), "rb") as file:
            return _checked(file.read())

    @contextlib.contextmanager
    def claim(self, name: str, wait: bool) -> Iterator[bool]:
        """Whether this thread alone, of all processes, now holds `name`."""
        descriptor = self.open(f"{name}.claim", os.O_WRONLY | os.O_CREAT)
        try:
            yield _lock(descriptor, wait)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
            os.close(descriptor)

    def discard(self) -> None:
        """Remove the folder, unless it was replaced already. Open files stay readable."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._folder), os.stat(self.path)):
                _remove(self.path)


def _checked(content: bytes) -> Any:
    if xxhash.xxh3_64_hexdigest(content[16:]).encode() != content[:16]:
        raise Damaged
    return json.loads(content[16:])


def _lock(descriptor: int, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _remove(path: Path) -> None:
    # Renamed first, so that nobody opens half a store.
    shutil.rmtree(path.rename(path.with_name(f"removed-{uuid.uuid4().hex}")), ignore_errors=True)


@dataclass(frozen=True)
class Listed:
    """A store in the cache."""

    path: Path
    nbytes: int
    last_used: float
    complete: bool

    def about(self) -> dict[str, Any]:
        """The source, columns and rows that it holds; empty if that cannot be read."""
        try:
            return _checked((self.path / MANIFEST).read_bytes())["about"]
        except (OSError, Damaged):
            return {}

    @contextlib.contextmanager
    def _unused(self) -> Iterator[bool]:
        descriptor = os.open(self.path / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            yield _lock(descriptor, wait=False)
        finally:
            os.close(descriptor)

    def in_use(self) -> bool:
        with contextlib.suppress(OSError), self._unused() as unused:
            return not unused
        return False

    def evict(self) -> bool:
        """Remove it unless it is in use."""
        with contextlib.suppress(OSError), self._unused() as unused:
            if unused:
                _remove(self.path)
            return unused
        return False


def stores() -> list[Listed]:
    """The stores in the cache, least recently used first."""
    found = []
    for path in folder().glob("*/"):
        with contextlib.suppress(OSError):  # another process may be removing it
            files = {file.name: file.stat() for file in os.scandir(path)}
            used = files["lock"].st_mtime if "lock" in files else 0.0
            complete = MANIFEST in files and not path.name.startswith("removed-")
            found.append(Listed(path, sum(f.st_size for f in files.values()), used, complete))
    return sorted(found, key=lambda store: store.last_used)


def trim(incoming: int = 0, lacking: int = 0) -> None:
    """Remove abandoned stores, then unused ones until `incoming` more bytes fit the limit and
    `lacking` bytes are freed."""
    listed = [store for store in stores() if store.complete or not store.evict()]
    excess = max(sum(store.nbytes for store in listed) + incoming - limit(), lacking)
    for store in listed:
        if excess > 0 and store.evict():
            excess -= store.nbytes


def make_room(descriptor: int, nbytes: int) -> None:
    """Free `nbytes` on this file's disk by evicting stores, or fail before filling it."""
    lacking = nbytes - free_bytes(descriptor)
    if 0 < lacking <= sum(store.nbytes for store in stores()):
        trim(lacking=lacking)
    if (free := free_bytes(descriptor)) < nbytes:
        raise OSError(errno.ENOSPC, f"it needs {nbytes:,} more bytes and has {free:,} free")
