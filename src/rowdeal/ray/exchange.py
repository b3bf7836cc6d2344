"""Getting packed rows from the nodes that hold them: one call to each, for any number of rows."""

import contextlib
import multiprocessing.context
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from rowdeal import jit
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Allocate
from rowdeal.fetch.memory import address
from rowdeal.fetch.store import Finder, Layouts, Located
from rowdeal.ray.holder import Reply
from rowdeal.sources.reader import Reader
from rowdeal.threads import Stop

kernels = jit.lazy("rowdeal.ray.kernels")
spill_kernels = jit.lazy("rowdeal.fetch.spill_kernels")

#: How often a task is tried again. Tries are used up, seconds apart, until Ray notices a lost node.
RETRIES = 64
_INLINE_BYTES = 64 << 10  # Ray sends smaller arguments with the call
_POLL_SECONDS = 0.1
_INT32, _INT64, _UINT32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint32)
# ray.shutdown() holds it. A loader's thread that calls Ray meanwhile would crash the process.
_SHUTDOWN = getattr(ray._private.worker, "_connect_or_shutdown_lock", contextlib.nullcontext())


class Node(NamedTuple):
    holder: Any
    manifest: Any


class Pulled(NamedTuple):
    located: Located
    #: What the addresses point into.
    memory: list[np.ndarray]


def results(references: Sequence[Any], label: str, stop: Stop) -> list[Any]:
    """Like `ray.get`, but it can be stopped, and its errors are about the data."""
    return _wait([reference.future() for reference in references], label, stop.check)


def _wait(futures: "list[Future[Any]]", label: str, check: Callable[[], None]) -> list[Any]:
    while True:
        check()
        done, pending = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
        error = next(filter(None, (future.exception() for future in done)), None)
        if isinstance(error, RayTaskError) and isinstance(error.cause, DataError):
            raise DataError(str(error.cause))
        if isinstance(error, RayError) and not isinstance(error, RayTaskError):
            raise DataError(
                f"the Ray cluster no longer holds {label}: the process that distributed it has "
                f"ended, or nodes keep failing. Distribute it again. Ray says: {error}"
            )
        if error is not None:
            raise error
        if not pending:
            return [future.result() for future in futures]


def _hold(*_: object) -> None:
    """A callback that only keeps its arguments alive."""


def _connection() -> tuple[Any, ...] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


class Exchange:
    """Share i, the rows bounds[i]:bounds[i + 1], lies on nodes[owners[i]]."""

    def __init__(
        self,
        nodes: list[Node],
        bounds: np.ndarray,
        owners: np.ndarray,
        label: str,
        inputs: list[Any],
    ) -> None:
        self.nodes, self._bounds, self._owners, self._label = nodes, bounds, owners, label
        #: What the packing tasks need again to rebuild a share, if they can: first the reader.
        self._inputs = inputs
        self._pid, self._connection = os.getpid(), _connection()

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is not None:
            raise self._other_process()
        return Exchange, (self.nodes, self._bounds, self._owners, self._label, self._inputs)

    def __deepcopy__(self, memo: object) -> "Exchange":
        return self  # Ray would never let go of references that were copied by pickling

    def origin(self) -> Reader | None:
        """The reader that the nodes read the rows from, if they did."""
        return results(self._inputs[:1], self._label, Stop())[0] if self._inputs else None

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._bounds[:-1], int(self._bounds[-1]))

    def pull(
        self,
        rows: np.ndarray,
        columns: Sequence[str] | None,
        stop: Stop,
        allocate: Allocate = np.empty,
    ) -> Pulled:
        """Some stored rows (at least one), whole or packed with only `columns`."""
        fresh = rows[1:] != rows[:-1]
        if not fresh.all():  # a long document comes in many pieces, but need travel only once
            fresh = np.append(True, fresh)
            (addresses, kinds, table), memory = self.pull(rows[fresh], columns, stop, allocate)
            back = np.cumsum(fresh) - 1
            return Pulled(Located(addresses[back], kinds[back], table), memory)
        owners = self._finder.find(rows, allocate)
        kernels.look_up(self._owners, owners)
        requests = self._by_node(rows, owners, allocate)
        replies = dict(zip(requests, self._ask(requests, columns, stop), strict=True))
        return Pulled(_place(replies, owners, allocate), [reply.data for reply in replies.values()])

    def _by_node(
        self, rows: np.ndarray, owners: np.ndarray, allocate: Allocate
    ) -> dict[int, np.ndarray]:
        """For each node that holds some of the rows, which."""
        count = len(self.nodes)
        cuts = np.empty(count + 1, np.int64)
        grouped = allocate((len(rows) + count,), _UINT32 if self._bounds[-1] < 1 << 32 else _INT64)
        spill_kernels.group(rows, owners, np.zeros(count, np.int64), 0, cuts, grouped)
        used = np.flatnonzero(np.diff(cuts)).tolist()
        return {node: grouped[cuts[node] + 1 : cuts[node + 1]] for node in used}

    def _ask(
        self, requests: dict[int, np.ndarray], columns: Sequence[str] | None, stop: Stop
    ) -> list[Reply]:
        if os.getpid() != self._pid:
            raise self._other_process()

        def check() -> None:
            stop.check()
            with _SHUTDOWN:
                if _connection() != self._connection:  # a call would start a new, empty cluster
                    raise DataError(
                        f"{self._label} lay in a Ray cluster that this process has left, by "
                        "ray.shutdown(): distribute it again"
                    )

        # Requests are put by hand and held, so that Ray can repeat a call whose reply is lost.
        futures = []
        for node, rows in requests.items():
            holder, manifest = self.nodes[node]
            with _SHUTDOWN:
                check()
                request = ray.put(rows) if rows.nbytes > _INLINE_BYTES else rows
                call = holder.serve.remote([manifest], request, columns)
                futures.append(call.future())
            # Also if the wait ends early: Ray may leak what a dropped, running call refers to.
            futures[-1].add_done_callback(partial(_hold, request, call))
        return _wait(futures, self._label, check)

    def _other_process(self) -> DataError:
        return DataError(
            f"{self._label} lies in a Ray cluster, which a child process cannot reach: use no "
            "DataLoader workers (num_workers=0), as the rows are fetched on other processes anyway"
        )


def _place(replies: dict[int, Reply], owners: np.ndarray, allocate: Allocate) -> Located:
    """Where the rows lie that were asked of these `owners`, an array that it uses up."""
    layouts, cursors = Layouts(), np.zeros((max(replies) + 1, 4), np.int64)
    numbers: list[int] = []
    for node, (data, forms, kinds) in replies.items():
        listed = (0, 0) if kinds is None else (address(kinds), kinds.itemsize)
        cursors[node] = address(data), *listed, len(numbers)
        numbers += map(layouts.number, forms)
    addresses, table = allocate((len(owners),), _INT64), layouts.table()
    kernels.follow(owners, cursors, np.array(numbers), table, addresses)
    return Located(addresses, owners, table)
