"""The process of one local worker."""

import os
import pickle
import signal
import sys
import time
from typing import Any

from rowdeal.launch import job
from rowdeal.launch.janitor import GRACE_SECONDS
from rowdeal.launch.memory_file import MemoryFile


def main() -> None:
    # The caller writes this once a janitor watches over us.
    place, folder, file, descriptor, entry, report_descriptor = pickle.load(sys.stdin.buffer)
    os.set_inheritable(report_descriptor, False)
    sys.path.insert(0, folder)
    pid = os.getpid()

    def report(message: Any) -> None:
        data = pickle.dumps(message)
        with open(report_descriptor, "wb", closefd=False) as pipe:
            pipe.write(len(data).to_bytes(8) + data)

    store = MemoryFile(descriptor)
    failure = job.run(store.get([entry])[0], (), store, place, file, report)
    if failure and os.getpid() != pid:  # a child that the script forked
        sys.exit(failure.traceback)
    if failure:
        # Stay until all are stopped, or peers would fail too and hide the cause. Then leave in
        # good order, through the script's exit handlers.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        report(failure)
        time.sleep(GRACE_SECONDS)
        sys.exit(1)
