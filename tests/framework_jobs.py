"""Runs a file of checks in processes of its own, and reports each check as a test.

A framework takes seconds to start, is configured once for each process, and leaves threads that
make a later fork unsafe. A check is a function `check_...(folder)` of a file in frameworks/jobs/;
on several ranks, each runs them all in order, with the same folder.
"""

import ast
import faulthandler
import functools
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

from launching import skip_without

JOBS = Path(__file__).parent / "frameworks" / "jobs"
SECONDS = 280


def checks_of(job, *needs, ranks=1):
    """A test function with one case for each of the job's checks."""
    tree = ast.parse((JOBS / f"{job}.py").read_text())
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names = [name.removeprefix("check_") for name in functions if name.startswith("check_")]

    @functools.cache
    def run(chosen):
        with tempfile.TemporaryDirectory() as folder:
            printed = run_ranks([__file__, job, folder, *chosen], ranks, folder)
            files = [Path(folder, f"{rank}.json") for rank in range(ranks)]
            return [json.loads(f.read_text()) if f.exists() else {} for f in files], printed

    @pytest.mark.slow
    @pytest.mark.parametrize("check", names)
    def test(check, request):
        for module in needs:
            skip_without(module)
        cases = [item for item in request.session.items if getattr(item, "function", 0) is test]
        outcomes, (codes, printed) = run(tuple(item.callspec.params["check"] for item in cases))
        failures = [outcome.get(check, f"exit {codes}:\n{printed[-3000:]}") for outcome in outcomes]
        if any(failures):
            pytest.fail("\n".join(f"rank {r}: {f}" for r, f in enumerate(failures)), pytrace=False)
        if request.node is cases[-1]:
            assert codes == [0] * ranks, printed[-6000:]

    return test


def run_ranks(arguments, count, folder, variables=lambda ports, rank: {}):
    """The exit codes and the output of Python on so many ranks. PORTS has a free port for each."""
    ports = _free_ports(count)
    shared = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PORTS": json.dumps(ports),
        "PYTHONPATH": os.pathsep.join([str(JOBS), str(Path(__file__).parent)]),
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    with tempfile.TemporaryFile("w+") as output:
        processes = [
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=folder,
                env={**shared, "JOB_RANK": str(rank), **variables(ports, rank)},
                stdout=output,
                stderr=output,
            )
            for rank in range(count)
        ]
        deadline = time.monotonic() + SECONDS
        try:
            while None in (codes := [p.poll() for p in processes]) and not any(codes):
                assert time.monotonic() < deadline, "the job hangs"
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        output.seek(0)
        return codes, output.read()


def _free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


def place():
    """In a job: this process's number, and the ports of all."""
    return int(os.environ["JOB_RANK"]), json.loads(os.environ["PORTS"])


def tf_config(ports, rank):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    return {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
    }


def _main(job, folder, *names):
    faulthandler.enable()
    module, outcomes, (rank, ports) = importlib.import_module(job), {}, place()
    for name in names:
        Path(folder, name).mkdir(exist_ok=True)
        try:
            getattr(module, f"check_{name}")(Path(folder, name))
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
        if outcomes[name] and len(ports) > 1:
            sys.exit(1)  # the others would wait for this one


if __name__ == "__main__":
    _main(*sys.argv[1:])
