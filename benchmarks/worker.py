"""The process that runs one group's cases, and writes their records to a pipe."""

import dataclasses
import faulthandler
import fnmatch
import gc
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from benchmarks import harness
from benchmarks.results import describe_machine

CASE_SECONDS = 900  # a case that takes longer is taken to hang


def outcome(error: Exception) -> dict[str, str]:
    """A library that is not installed skips a case; a missing module of ours fails it."""
    missing = isinstance(error, ModuleNotFoundError) and "." not in (error.name or ".")
    if missing or isinstance(error, harness.Skip):
        return {"skipped": str(error)}
    traceback.print_exception(error)
    return {"failed": f"{type(error).__name__}: {error}".splitlines()[0][:200]}


def run(function: Callable[[], Any]) -> dict[str, Any]:
    record: dict[str, Any] = {"results": []}
    start = time.monotonic()
    faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
    try:
        found = function()
        for result in [found] if isinstance(found, harness.Result) else found:
            figures = {"ours": float(result.ours), "baseline": float(result.baseline)}
            record["results"].append(dataclasses.asdict(result) | figures)
    except Exception as error:
        record |= outcome(error)
    return record | {"seconds": round(time.monotonic() - start, 1)}


def main(group: str, patterns: list[str], done: list[str], pipe: int) -> None:
    os.set_inheritable(pipe, False)

    def send(name: str, record: dict[str, Any] | None) -> None:
        """A name without a record says that the case has started; "" is the group itself."""
        os.write(pipe, json.dumps([name, record]).encode() + b"\n")

    send("", None)
    try:
        module = importlib.import_module(f"benchmarks.{group}")
    except Exception as error:
        return send("", {"results": [], **outcome(error)})
    cases = harness.CASES[module.__name__]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(cases, pattern)]:
        return send("", {"results": [], "failed": f"no {unknown[0]} among {', '.join(cases)}"})
    send("", {"results": []})
    machine = describe_machine()
    title = (module.__doc__ or group).splitlines()[0].rstrip(".")
    for place, (name, function) in enumerate(cases.items()):
        if name not in done and any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            send(name, None)
            harness.clear_cache()
            send(name, run(function) | {"title": title, "place": place, "machine": machine})
            gc.collect()


if __name__ == "__main__":
    faulthandler.enable()
    main(*json.loads(sys.argv[1]))
