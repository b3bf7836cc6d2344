"""A memory cgroup that caps a process's page cache along with its memory (cgroup v1, as root)."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Skip


@contextlib.contextmanager
def capped(limit: int) -> Iterator[Path]:
    """A new group. It lies inside this process's own, so the limits already in force remain."""
    try:
        own = re.search(r"^\d+:memory:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        if own is None:
            raise Skip("capping the page cache needs the memory controller of cgroup v1")
        group = Path("/sys/fs/cgroup/memory", own[1], f"rowdeal-bench-{os.getpid()}")
        group.mkdir()
    except OSError as error:
        raise Skip(f"cannot make a memory cgroup: {error.strerror}") from error
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit))
        yield group
    finally:
        group.rmdir()


def join(group: Path) -> None:
    """Move this process into the group. What it holds already does not count against the cap."""
    (group / "cgroup.procs").write_text(str(os.getpid()))
