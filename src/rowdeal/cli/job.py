"""From a command line to the loader that a job would make."""

import argparse
import contextlib
import importlib
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import rowdeal
from rowdeal.deal import budget
from rowdeal.fetch.choose import Access, propose
from rowdeal.fetch.fetcher import Job
from rowdeal.meter import Meter

_LOADERS = ("numpy", "torch", "tensorflow", "jax", "arrow", "pandas")
_OBJECT = re.compile(r"(.+\.py):(\w+)")
#: Options that describe a loader, which one from a Python file has already.
_OWN = ("columns", "framework", "batch_size", "memory", "threads", "window", "no_shuffle")


def add_options(parser: argparse.ArgumentParser) -> None:
    about = (
        "a file, folder, glob or URL, or several; or FILE.py:NAME, which is a source or a loader, "
        "or a function that returns one"
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help=about)
    add = parser.add_argument_group("the data").add_argument
    add("--format", help="the files' format, where their names do not say")
    add("--version", help="a version or tag of a Lance or Delta data set")
    about = "how to reach an object store; may be repeated"
    add("--storage-option", action="append", metavar="KEY=VALUE", help=about)
    parser_group = parser.add_argument_group("the loader")
    add = parser_group.add_argument
    about = "names, as in a,b; or FILE.py:NAME, which is the job's `columns` (default: all)"
    add("--columns", help=about)
    add("--framework", choices=_LOADERS, help="whose loader the job uses (default: numpy)")
    add("--batch-size", type=int, metavar="ROWS", help="(default: 256)")
    add("--memory", metavar="SIZE", help="such as 2GiB (default: a share of this machine's)")
    add("--threads", type=int, metavar="N", help="(default: one for each core)")
    add = parser_group.add_mutually_exclusive_group().add_argument
    add("--window", type=int, metavar="ROWS", help="shuffle with rowdeal.Window(ROWS)")
    add("--no-shuffle", action="store_true", default=None, help="keep source order")


def names_object(text: str) -> bool:
    """Whether this is FILE.py:NAME."""
    return _OBJECT.fullmatch(text) is not None


def _load(text: str) -> Any:
    """What FILE.py:NAME names; None for other text."""
    if not (match := _OBJECT.fullmatch(text)):
        return None
    file, name = match.groups()
    sys.path.insert(0, str(Path(file).absolute().parent))  # as when Python runs it
    arguments, sys.argv = sys.argv, [file]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # the report is all that goes to stdout
            found = runpy.run_path(file).get(name)
            found = found() if callable(found) else found
    finally:
        sys.argv = arguments
    if found is None:
        raise ValueError(f"{file} gives nothing as {name!r}: define it at the top of the file")
    return found


def open_data(options: argparse.Namespace) -> "rowdeal.Source | rowdeal.Loader":
    data = _load(options.paths[0]) if len(options.paths) == 1 else None
    if isinstance(data, rowdeal.Loader):
        if given := [name for name in _OWN if getattr(options, name) is not None]:
            flag = "--" + given[0].replace("_", "-")
            raise ValueError(f"{options.paths[0]} is a loader with options of its own: drop {flag}")
        return data
    pairs = [text.partition("=") for text in options.storage_option or ()]
    if not all(key and sign for key, sign, _ in pairs):
        raise ValueError("--storage-option takes KEY=VALUE")  # the text may be a secret
    version = options.version
    return rowdeal.open(
        options.paths if data is None else data,
        format=options.format,
        version=int(version) if version and version.isdecimal() else version,
        storage_options={key: value for key, _, value in pairs} or None,
    )


def make_loader(options: argparse.Namespace, data: Any, columns: Any = None) -> rowdeal.Loader:
    """`columns` are those to take if the command line names none."""
    if isinstance(data, rowdeal.Loader):
        return data
    if options.columns is not None:
        columns = _load(options.columns) or options.columns.split(",")
    framework = options.framework or "numpy"
    module = importlib.import_module("rowdeal" if framework == "numpy" else f"rowdeal.{framework}")
    return module.Loader(
        data,
        256 if options.batch_size is None else options.batch_size,
        columns=columns,
        shuffle=not options.no_shuffle
        if options.window is None
        else rowdeal.Window(options.window),
        rank=0,
        world_size=1,
        memory=options.memory,
        threads=options.threads,
    )


def job_of(loader: rowdeal.Loader) -> Job:
    shares = budget.divide(loader._plan(), loader._bound, loader._memory, loader._threads, Meter())
    return shares.job


def likely_fetcher(loader: rowdeal.Loader, job: Job) -> tuple[str, str]:
    return propose(job, Access(loader._deal_with(0, 0).reach))
