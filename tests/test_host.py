import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowdeal import host

PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lays out a host of 64 cores with these cgroup lines, mounts and files."""

    def lay_out(lines, mounts, files):
        (tmp_path / "cgroup").write_text(lines)
        (tmp_path / "mountinfo").write_text(
            "".join(
                f"30 24 0:26 {root} {tmp_path / folder} rw shared:4 - {system}\n"
                for root, folder, system in mounts
            )
        )
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    return lay_out


def test_this_host_has_sensible_limits():
    assert 1 << 20 < host.memory_limit() <= PHYSICAL
    assert 1 <= host.usable_cores() <= os.cpu_count()


def test_without_cgroups_the_hardware_is_the_limit(cgroups):
    assert (host.memory_limit(), host.usable_cores()) == (PHYSICAL, 64)


def test_an_ancestor_limits_a_version_2_group(cgroups):
    files = {
        "v2/job/memory.max": 1 << 28,
        "v2/job/cpu.max": "250000 100000",
        "v2/job/step/memory.max": "max",
        "v2/job/step/cpu.max": "max 100000",
        "v2/other/memory.max": 1,
    }
    cgroups("0::/job/step\n", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    assert (host.memory_limit(), host.usable_cores()) == (1 << 28, 3)


def test_a_version_1_container_sees_its_group_at_the_mount(cgroups):
    mounts = [
        ("/docker/abc", "memory", "cgroup cgroup rw,memory"),
        ("/docker/abc", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
    ]
    files = {
        "memory/memory.limit_in_bytes": 1 << 27,
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
    }
    cgroups("5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/\n", mounts, files)
    assert (host.memory_limit(), host.usable_cores()) == (1 << 27, 1)


def test_unlimited_version_1_groups_limit_nothing(cgroups):
    files = {
        "v1/memory.limit_in_bytes": 9223372036854771712,
        "v1/cpu.cfs_quota_us": -1,
        "v1/cpu.cfs_period_us": 100000,
    }
    cgroups("4:cpu,memory:/\n", [("/", "v1", "cgroup cgroup rw,cpu,memory")], files)
    assert (host.memory_limit(), host.usable_cores()) == (PHYSICAL, 64)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1234, 1234),
        (np.int64(7), 7),
        (2e9, 2_000_000_000),
        ("1234", 1234),
        ("12 B", 12),
        ("2GiB", 2 << 30),
        ("2Gi", 2 << 30),
        (" 500 MB ", 500_000_000),
        ("1.5g", 3 << 29),
        ("0.1kb", 100),
    ],
)
def test_sizes_are_read_as_people_write_them(value, expected):
    assert host.parse_bytes("memory", value) == expected


@given(st.integers(1, 1 << 40), st.sampled_from(range(5)))
def test_binary_sizes_are_exact(count, power):
    assert host.parse_bytes("memory", f"{count}{'KMGTP'[power]}iB") == count << 10 * (power + 1)


@pytest.mark.parametrize(
    "value", ["", "lots", "2 GiBs", "-1G", "1,5GB", "50%", 0, -5, 0.5, float("inf"), True, None]
)
def test_a_bad_size_names_the_argument(value):
    with pytest.raises((TypeError, ValueError), match=r"^memory must be"):
        host.parse_bytes("memory", value)
