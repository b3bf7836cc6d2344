"""`rowdeal bench`."""

import argparse
import math
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rowdeal.cli import job, plot, text
from rowdeal.errors import need, whole_number
from rowdeal.meter import STAGES


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=float, default=5.0, help="to run for, after the first batch (default: 5)")
    about = "draw source row against position, beside a buffer shuffle, as .png, .svg or .pdf"
    add("--plot", type=Path, metavar="FILE", help=about)
    about = "of that buffer (default: 10000, or a tenth of the rows if that is less)"
    add("--buffer", type=int, metavar="ROWS", help=about)


def _check(options: argparse.Namespace) -> None:
    if not 0 < options.seconds < math.inf:
        raise ValueError(f"--seconds must be above 0, not {options.seconds}")
    if options.buffer is not None:
        whole_number("--buffer", options.buffer, 1)
    if (file := options.plot) is not None:
        if file.suffix.lower() not in (".png", ".svg", ".pdf") or not file.parent.is_dir():
            raise ValueError(f"--plot needs a .png, .svg or .pdf in a folder that exists: {file}")
        need("matplotlib", "plot")


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 * (sys.platform != "darwin")


def bench(options: argparse.Namespace) -> dict[str, Any]:
    _check(options)
    clock = time.perf_counter
    start = clock()
    with job.make_loader(options, job.open_data(options)) as loader:
        batches = loader.steps(sys.maxsize)
        next(batches)
        first, before = clock(), loader.stats()
        for _ in batches:
            if clock() - first >= options.seconds:
                break
        seconds, stats = clock() - first, loader.stats()
        epochs = loader.epoch + loader.step / len(loader)
    work = {s: stats["seconds"][s] - before["seconds"][s] for s in STAGES}
    report = {
        "fetcher": stats["fetcher"],
        "reason": stats["reason"],
        "threads": stats["threads"],
        "first_batch_seconds": first - start,
        "rows_per_second": (stats["rows"] - before["rows"]) / seconds,
        "batches_per_second": (stats["batches"] - before["batches"]) / seconds,
        "epochs": epochs,
        "peak_memory": _peak_memory(),
        "work": {stage: spent / (sum(work.values()) or 1) for stage, spent in work.items()},
        "bottleneck": stats["bottleneck"] or "loop",
        "advice": stats["advice"] if stats["bottleneck"] else _LOOP,
        "plot": options.plot and str(options.plot),
    }
    if options.plot is not None:
        plot.draw(loader._plan(), options.buffer, options.plot)
    return report


_LOOP = "Batches come faster than an empty Python loop takes them: only larger ones would gain."


def show(report: dict[str, Any]) -> Iterator[str]:
    rates = (
        f"{report['rows_per_second']:,.0f} rows/s, {report['batches_per_second']:,.0f} batches/s"
    )
    threads = text.counted(report["threads"], "thread")
    yield from text.table(
        [
            ("Fetcher", f"{report['fetcher']} on {threads}, as {report['reason']}"),
            ("First batch", f"{report['first_batch_seconds']:.2f} s"),
            ("After that", f"{rates}, over {report['epochs']:,.2f} epochs"),
            ("Peak memory", f"{text.size(report['peak_memory'])}, for the whole process"),
            ("Work", ", ".join(f"{stage} {share:.0%}" for stage, share in report["work"].items())),
            ("Bottleneck", f"{report['bottleneck']}. {report['advice']}"),
            *([("Plot", report["plot"])] if report["plot"] else []),
        ]
    )
