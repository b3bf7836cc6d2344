"""Background threads that stop promptly, and never hold up the interpreter's exit."""

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Stop(threading.Event):
    """Asks long work to give up at its next `check`."""

    def __init__(self, parent: "Stop | None" = None) -> None:
        super().__init__()
        self._parent = parent

    def check(self) -> None:
        if self.is_set():
            raise CancelledError
        if self._parent is not None:
            self._parent.check()


class Pool:
    """Runs tasks in order on up to `size` threads, started when first needed.

    The standard executor would finish every queued task before Python could exit.
    """

    def __init__(self, size: int, stop: Stop) -> None:
        self._size, self._stop, self._pid = size, stop, os.getpid()
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        _pools.add(self)

    def submit(self, task: Callable[..., T], *args: Any) -> "Future[T]":
        self._stop.check()
        future: Future[T] = Future()
        self._tasks.put((future, task, args))
        if len(self._threads) < self._size:
            thread = threading.Thread(target=self._work, name="rowdeal", daemon=True)
            self._threads.append(thread)
            thread.start()
        if self._stop.is_set():  # closed meanwhile: the threads may have left without the task
            self._tasks.put(None)
            raise CancelledError
        return future

    def run_all(self, task: Callable[[Any, Stop], T], items: Sequence[Any], stop: Stop) -> list[T]:
        return [future.result() for future in [self.submit(task, item, stop) for item in items]]

    def _work(self) -> None:
        while self._run(self._tasks.get()):
            pass

    def _run(self, item: Any) -> bool:
        if item is None:
            return False
        future, task, args = item
        if future.set_running_or_notify_cancel():
            try:
                self._stop.check()
                future.set_result(task(*args))
            except BaseException as error:
                future.set_exception(error)
                del item, future, args  # the traceback holds this frame: leave no cycle
        return True

    def close(self, patience: float = 2.0) -> None:
        """Drop what is queued, and give what is running `patience` seconds to end."""
        if os.getpid() != self._pid:  # a forked child has no threads, but may have their locks
            return
        self._stop.set()
        for _ in self._threads:
            self._tasks.put(None)
        deadline = time.monotonic() + patience
        for thread in self._threads:
            if thread is not threading.current_thread() and thread.ident is not None:
                thread.join(max(deadline - time.monotonic(), 0))


@atexit.register
def _close_all() -> None:
    # A thread that is still inside a library when Python shuts down can crash the process.
    for pool in list(_pools):
        pool.close()


def run_all(
    task: Callable[[Any, Stop], T], items: Sequence[Any], threads: int, stop: Stop
) -> list[T]:
    """task(item, stop) for every item, in parallel. An error or Ctrl-C stops the rest."""
    stop = Stop(stop)
    if len(items) == 1:
        return [task(items[0], stop)]
    pool = Pool(threads, stop)
    try:
        return pool.run_all(task, items, stop)
    finally:
        pool.close()
