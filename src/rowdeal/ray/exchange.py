"""Getting packed rows from the nodes that hold them: one call to each, for any number of rows."""

import contextlib
import multiprocessing.context
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from rowdeal import jit
from rowdeal.errors import DataError
from rowdeal.fetch.memory import address
from rowdeal.fetch.slots import STRIDE
from rowdeal.fetch.store import Finder, Layouts, Located
from rowdeal.ray.holder import Reply
from rowdeal.sources.reader import Reader
from rowdeal.threads import Stop

kernels = jit.lazy("rowdeal.fetch.spill_kernels")

#: How often a task is tried again. Tries are used up, seconds apart, until Ray notices a lost node.
RETRIES = 64
_INLINE_BYTES = 64 << 10  # Ray sends smaller arguments with the call
_POLL_SECONDS = 0.1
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

    def pull(self, rows: np.ndarray, columns: Sequence[str] | None, stop: Stop) -> Pulled:
        """Some stored rows (at least one), whole or packed with only `columns`."""
        fresh = rows[1:] != rows[:-1]
        if not fresh.all():  # a long document comes in many pieces, but need travel only once
            fresh = np.append(True, fresh)
            (addresses, kinds, table), memory = self.pull(rows[fresh], columns, stop)
            back = np.cumsum(fresh) - 1
            return Pulled(Located(addresses[back], kinds[back], table), memory)
        asked = self._by_node(rows)
        narrow = rows.astype(np.min_scalar_type(self._bounds[-1]))
        replies = self._ask({node: narrow[at] for node, at in asked.items()}, columns, stop)
        addresses, kinds = np.empty(len(rows), np.int64), np.empty(len(rows), np.int32)
        layouts = Layouts()
        for at, reply in zip(asked.values(), replies, strict=True):
            addresses[at], kinds[at] = _place(reply, len(at), layouts)
        return Pulled(Located(addresses, kinds, layouts.table()), [reply.data for reply in replies])

    def _by_node(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """For each node that holds some of the rows, their places in `rows`."""
        count = len(self.nodes)
        owners = self._owners[self._finder.find(rows)]
        cuts, places = np.empty(count + 1, np.int64), np.empty(len(rows) + count, np.int64)
        kernels.group(np.arange(len(rows)), owners, np.zeros(count, np.int64), 0, cuts, places)
        used = np.flatnonzero(np.diff(cuts)).tolist()
        return {node: places[cuts[node] + 1 : cuts[node + 1]] for node in used}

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
        futures, held = [], []
        for node, rows in requests.items():
            holder, manifest = self.nodes[node]
            with _SHUTDOWN:
                check()
                request = ray.put(rows) if rows.nbytes > _INLINE_BYTES else rows
                call = holder.serve.remote([manifest], request, columns)
                futures.append(call.future())
            held.append((request, call))
        return _wait(futures, self._label, check)

    def _other_process(self) -> DataError:
        return DataError(
            f"{self._label} lies in a Ray cluster, which a child process cannot reach: use no "
            "DataLoader workers (num_workers=0), as the rows are fetched on other processes anyway"
        )


def _place(reply: Reply, count: int, layouts: Layouts) -> tuple[np.ndarray, np.ndarray]:
    """The addresses of a reply's rows, and the numbers of their layouts."""
    forms = np.array([(0, layouts.number(layout), layout[STRIDE]) for layout in reply.layouts])
    kinds = np.zeros(count, np.int32) if reply.kinds is None else reply.kinds.astype(np.int32)
    addresses = np.empty(count, np.int64)
    kernels.place(kinds, forms, 1, address(reply.data), addresses)
    return addresses, kinds
