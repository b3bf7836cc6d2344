"""How much memory and how many cores this process may use."""

import math
import numbers
import os
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any

_PROC = Path("/proc/self")
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?(b?)")


def memory_limit() -> int:
    """Bytes: the smallest of the physical memory and the limits of this process's cgroups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits)


def usable_cores() -> int:
    """The cores that this process may run on, or its cgroups' quota if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(cores, 1)


def parse_bytes(name: str, value: Any) -> int:
    """The argument `name` in bytes. "GB" counts in thousands; "GiB" and a bare "G" in 1024s."""
    wanted = f'{name} must be a number of bytes or a size such as "2GiB" or "500MB", not {value!r}'
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip().lower())
        if not match:
            raise ValueError(wanted)
        number, prefix, binary, suffix = match.groups()
        base = 1000 if suffix and not binary else 1024
        size = Fraction(number) * base ** ("kmgtp".index(prefix) + 1 if prefix else 0)
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(wanted)
    elif math.isfinite(value):
        size = Fraction(float(value))
    else:
        raise ValueError(wanted)
    if size < 1:
        raise ValueError(f"{name} must be at least one byte, not {value!r}")
    return int(size)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup file, less "max" and -1, which mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its visible ancestors, in either version."""
    paths = {}
    for line in _read(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(_PROC / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.partition(" ")[0], system.rpartition(" ")[2].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            root, folder = mount.split()[3:5]
            # In a container the mount starts at the container's own group.
            inside = paths[kind].relative_to(root).parts if paths[kind].is_relative_to(root) else ()
            yield from (Path(folder, *inside[:depth]) for depth in range(len(inside) + 1))
