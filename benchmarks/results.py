"""The JSON file of results, and how a result reads in a table."""

import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import FOLDER, Result

HEADINGS = ("case", "rowdeal", "baseline", "against", "ratio", "target", "result")
LIBRARIES = ("rowdeal", "numpy", "pyarrow", "numba", "torch", "tensorflow_cpu", "tensorflow", "jax",
             "pandas", "polars", "pylance", "ray", "datasets")  # fmt: skip


def default_file(scale: float = 1) -> Path:
    return FOLDER / ("results.json" if scale == 1 else f"results-{scale:g}.json")


def load(file: Path) -> dict[str, Any]:
    """Records by "group:case"."""
    return json.loads(file.read_text()) if file.exists() else {}


def merge(file: Path, key: str, record: dict[str, Any]) -> None:
    draft = file.with_name(f"{file.name}.{os.getpid()}")
    draft.write_text(json.dumps(load(file) | {key: record}, indent=1))
    draft.replace(file)


def describe_machine() -> str:
    """The hardware and the versions, as two sentences."""
    cpu_info = Path("/proc/cpuinfo")
    model = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = [f"Python {platform.python_version()}"]
    for name in LIBRARIES:
        versions += [f"{name} {d.version}" for d in importlib.metadata.distributions(name=name)][:1]
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{figure(memory, 'bytes')} of memory, {platform.system()}. {', '.join(versions)}."
    )


def figure(value: float, unit: str) -> str:
    """About three significant digits, in a unit that suits them."""
    steps = [(1e6, f"M {unit}"), (1e3, f"k {unit}"), (1, unit)]
    if unit == "s":
        steps = [(1, "s"), (1e-3, "ms")]
    elif unit == "bytes":
        steps = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]
    size, name = next((step for step in steps if value >= step[0]), steps[-1])
    return f"{digits(value / size)} {name}"


def digits(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def rows(key: str, record: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """The cells of a case's rows, under `HEADINGS`."""
    for fields in record["results"]:
        result = Result(**fields)
        bounds = (("≥", result.at_least), ("≤", result.at_most))
        yield (
            result.what + (f" ({result.note})" if result.note else ""),
            figure(result.ours, result.unit),
            figure(result.baseline, result.unit),
            result.against,
            digits(result.ratio) + "x",
            "".join(f"{sign} {bound:g}x" for sign, bound in bounds if bound is not None),
            {True: "met", False: "missed", None: ""}[result.met],
        )
    for outcome in ("skipped", "failed"):
        if outcome in record:
            yield (f"{key}: {record[outcome]}", "", "", "", "", "", outcome)
