"""A small process that cleans up after its owner, however the owner ends.

This file is also that process's script, so it imports only the standard library.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time

GRACE_SECONDS = 3.0  # between asking a process group to stop and killing it


class Janitor:
    """Stops a process group, or deletes a folder, once released or once this process is gone."""

    def __init__(self, *, group: int = 0, folder: str = "") -> None:
        self._line, theirs = socket.socketpair()
        with theirs:
            self._starter = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(group), folder],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of Ctrl-C and of kills aimed at our group
            )

    def release(self) -> None:
        """Have it clean up now."""
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def wait(self) -> None:
        """Have it clean up, and return when it has."""
        self.release()
        with self._line:
            self._line.recv(1)
        self._starter.wait()


def _signal(kill: int, number: int) -> bool:
    try:
        os.kill(kill, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _serve(owner: int, group: int, folder: str) -> None:
    if os.fork():  # Ray kills a worker's direct children with it
        return
    # The owner's forked children keep the line open, so its end alone is not sign enough.
    while not select.select([0], [], [], 0.25)[0] and _signal(owner, 0):
        pass
    if group and _signal(-group, signal.SIGTERM):
        deadline = time.monotonic() + GRACE_SECONDS
        while _signal(-group, 0) and time.monotonic() < deadline:
            time.sleep(0.01)
        _signal(-group, signal.SIGKILL)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
