"""Run benchmarks, each group in a process of its own, and print their table."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.harness import FOLDER, ROOT

#: Ray, S3 clients, Hugging Face and JAX call outside addresses unless told not to.
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NO_GCE_CHECK": "true",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TPU_SKIP_MDS_QUERY": "1",
}
WIDTHS = (56, 16, 16, 36, 8, 8, 7)


def find_groups() -> list[str]:
    """The modules that have cases, found without importing their libraries."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    has_cases = re.compile(r"^\s*@?(harness\.)?case(\(|$)", re.MULTILINE)
    return [f.stem for f in files if f.stem != "harness" and has_cases.search(f.read_text())]


def environment(run: Path, scale: float, cap: bool) -> dict[str, str]:
    # Without this file in HOME, Ray asks the cloud metadata addresses where it is.
    (run / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    path = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **os.environ,
        **QUIET,
        "HOME": str(run),
        "PYTHONDONTWRITEBYTECODE": "",  # an installed package has its bytecode
        "PYTHONPATH": os.pathsep.join(path),
        # Baselines make tensors over Arrow's read-only memory, and never write to them. Lance's
        # sampler warns of an argument that its own data set passes.
        "PYTHONWARNINGS": "ignore:The given NumPy array is not writable,ignore:with_row_id",
        "ROWDEAL_BENCH_CAP": "1" if cap else "",
        "ROWDEAL_BENCH_RUN": str(run),
        "ROWDEAL_BENCH_SCALE": str(scale),
        "ROWDEAL_CACHE": str(run / "cache"),
    }


def run_group(
    group: str, patterns: list[str], env: dict[str, str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each case's record. If a case kills the process, another takes the cases that remain."""
    done: list[str] = []
    while True:
        reading, writing = os.pipe()
        job = json.dumps([group, patterns, done, writing])
        command = [sys.executable, "-m", "benchmarks.worker", job]
        with subprocess.Popen(command, env=env, pass_fds=[writing]) as worker:
            os.close(writing)
            started = None
            with open(reading) as lines:
                for line in lines:
                    name, record = json.loads(line)
                    started = name if record is None else None
                    if record is not None:
                        done.append(name)
                        yield name, record
        if started is None:
            return
        done.append(started)
        yield started, {"results": [], "failed": f"its process ended with {worker.returncode}"}
        if not started:  # the import of the group
            return


def show(cells: Sequence[str]) -> None:
    wrapped = [textwrap.wrap(cell, width) for cell, width in zip(cells, WIDTHS, strict=True)]
    for line in zip_longest(*wrapped, fillvalue=""):
        print("  ".join(map(str.ljust, line, WIDTHS)).rstrip(), flush=True)


def main() -> int:
    groups = find_groups()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    about = f"of {', '.join(groups)}; CASE may hold * and ?; by default, all"
    parser.add_argument("cases", nargs="*", metavar="GROUP[:CASE]", help=about)
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge the results into this")
    about = "cap the page cache of the out-of-memory cases with a memory cgroup (needs root)"
    parser.add_argument("--cap-page-cache", action="store_true", help=about)
    options = parser.parse_args()
    if not options.scale > 0:
        parser.error("--scale must be above 0")
    chosen: dict[str, list[str]] = {}
    for group, _, pattern in (name.partition(":") for name in options.cases or groups):
        if group not in groups:
            parser.error(f"there is no group {group!r}: choose from {', '.join(groups)}")
        chosen.setdefault(group, []).append(pattern or "*")

    file = options.json or results.default_file(options.scale)
    for folder in (FOLDER, file.parent):
        folder.mkdir(parents=True, exist_ok=True)
    outcomes: Counter[str] = Counter()
    show(results.HEADINGS)
    with tempfile.TemporaryDirectory(prefix="run-", dir=FOLDER) as run:
        env = environment(Path(run).resolve(), options.scale, options.cap_page_cache)
        for group, patterns in chosen.items():
            start = time.monotonic()
            print(f"\n== {group}", flush=True)
            for name, record in run_group(group, patterns, env):
                if name:
                    results.merge(file, f"{group}:{name}", record | {"scale": options.scale})
                for cells in results.rows(f"{group}:{name}", record):
                    outcomes[cells[-1] or "without a target"] += 1
                    show((f"[{name}] {cells[0]}" if cells[1] else cells[0], *cells[1:]))
            print(f"-- {time.monotonic() - start:.0f} s", flush=True)
    print(f"\n{', '.join(f'{n} {word}' for word, n in outcomes.items())}; results are in {file}")
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
