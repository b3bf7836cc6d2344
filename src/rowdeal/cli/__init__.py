"""The `rowdeal` command."""

import argparse
import importlib.metadata
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from rowdeal.cli import bench, describe, job, stores


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"{message} (see {self.prog} --help)")
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rowdeal", description="Look at data as a rowdeal loader sees it.")
    version = importlib.metadata.version("rowdeal")
    parser.add_argument("--version", action="version", version=f"rowdeal {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(group: "argparse._SubParsersAction[_Parser]", name: str, about: str) -> _Parser:
        command = group.add_parser(name, help=about, description=f"{about.capitalize()}.")
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        return command

    command = add(commands, "inspect", "show rows, columns, packed size and the likely fetcher")
    job.add_options(command)
    about = "count nulls in every row, however large the data"
    command.add_argument("--all-rows", action="store_true", help=about)
    command.set_defaults(run=describe.inspect, show=describe.show)

    command = add(commands, "bench", "time a loader on the data, and name its bottleneck")
    job.add_options(command)
    bench.add_options(command)
    command.set_defaults(run=bench.bench, show=bench.show)

    command = add(commands, "prepare", "build the store that a job will use")
    job.add_options(command)
    command.set_defaults(run=stores.prepare, show=stores.show_prepared)

    about = "list or clear the stores in the cache"
    cache = commands.add_parser("cache", help=about).add_subparsers(required=True, metavar="ACTION")
    command = add(cache, "list", "list the stores, least recently used first")
    command.set_defaults(run=stores.list_cache, show=stores.show_cache)
    command = add(cache, "clear", "remove every store that no job is using")
    command.set_defaults(run=stores.clear_cache, show=stores.show_cleared)
    return parser


def _complain(message: str) -> None:
    print("rowdeal:", *message.split(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        report = options.run(options)
        text = json.dumps(report, indent=2) if options.json else "\n".join(options.show(report))
        print(text, flush=True)
    except BrokenPipeError:  # the reader has what it wanted; Python must not flush again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130
    except Exception as error:
        worded = isinstance(error, ValueError | TypeError | OSError | ImportError)
        _complain(str(error) if worded else f"{type(error).__name__}: {error}")
        return 1
    return 0
