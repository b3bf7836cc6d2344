"""Spreading a source over a cluster: who holds which share, and packing them all."""

import heapq
import threading
import time
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rowdeal.errors import DataError
from rowdeal.fetch.build import Share
from rowdeal.ray.connect import connect
from rowdeal.ray.exchange import RETRIES, Exchange, Node, results
from rowdeal.ray.holder import PACKING, Holder, Manifest
from rowdeal.ray.origins import Blocks, Origin, is_dataset, origin_of
from rowdeal.ray.reader import RayReader
from rowdeal.sources import Source, view_of
from rowdeal.sources.reader import Reader
from rowdeal.sources.view import View
from rowdeal.threads import Stop, run_all

_FULL = 0.8  # of a node's object store; the windows need the rest
_MOST_THREADS = 16  # of a holder for each purpose: more would only wait for its GIL
_MOST_AT_ONCE = 1024
_PAUSES = (0, 0.5, 1, 2, 4, 8)  # seconds before each new try to place a holder

NodeInfo = dict[str, Any]


def spread(data: Any) -> Source:
    view = None if is_dataset(data) else view_of(data)
    if not ray.is_initialized():
        connect("rowdeal.ray.distribute", "Loaders on one machine need no cluster.")
    if view is None:
        return Source(View(_hold(Blocks(data))))
    return Source(view.moved(_move))


def _move(reader: Reader) -> Reader:
    return reader if hasattr(reader, "make_fetcher") else _hold(origin_of(reader))


def _hold(origin: Origin) -> RayReader:
    alive = [node for node in ray.nodes() if node["Alive"]]
    # A head without CPUs is how a cluster says that no work belongs there.
    nodes = [node for node in alive if node["Resources"].get("CPU")] or alive
    used, owners = np.unique(assign(origin.shares, list(map(_store, nodes))), return_inverse=True)
    nodes = [nodes[index] for index in used]
    holders = list(map(_start, nodes))
    try:
        _settle(holders, nodes, origin.label)
        outline, packing = origin.describe([holders[owner] for owner in owners])
        packed, sizes = _pack(origin, nodes, holders, owners)
        bounds = np.array([0, *(stop for _, stop in origin.shares)], np.int64)
        held = []
        for index, holder in enumerate(holders):
            own = np.flatnonzero(owners == index)
            found = bounds[own].tolist(), [packed[share] for share in own]
            manifest = Manifest(packing, *found, origin.label, origin.rebuildable)
            held.append(Node(holder, holder.publish.remote(manifest)))
        results([holder.open.remote([manifest]) for holder, manifest in held], origin.label, Stop())
    except BaseException:
        for holder in holders:
            ray.kill(holder)
        raise
    exchange = Exchange(held, bounds, owners.astype(np.int32), origin.label, origin.inputs())
    spare = min(_store(node) - size for node, size in zip(nodes, sizes, strict=True))
    return RayReader(outline, packing, exchange, sum(sizes), spare)


def assign(shares: list[Share], stores: list[int]) -> list[int]:
    """A node for each share, so that all stores fill alike.

    Neighbours go to different nodes, which spreads the load of local orders too.
    """
    loads = [(0.0, node) for node in range(len(stores))]
    owners = []
    for start, stop in shares:
        load, node = loads[0]
        heapq.heapreplace(loads, (load + (stop - start) / stores[node], node))
        owners.append(node)
    return owners


def _store(node: NodeInfo) -> int:
    return int(node["Resources"]["object_store_memory"])


def _threads(node: NodeInfo) -> int:
    return int(min(max(node["Resources"].get("CPU", 1), 1), _MOST_THREADS))


def _start(node: NodeInfo) -> Any:
    """It asks for no CPU, since trainers may hold them all, and moves if its node is lost."""
    return ray.remote(
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=RETRIES,
        max_concurrency=_threads(node) + 1,
        concurrency_groups={PACKING: _threads(node)},
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
    )(Holder).remote()


def _settle(holders: list[Any], nodes: list[NodeInfo], label: str) -> None:
    """Start anew the holders that are on the wrong node.

    Ray's scheduler hears of a new node a little after `ray.nodes()` lists it, and until then takes
    it for lost.
    """
    for pause in _PAUSES:
        homes = results([holder.node.remote() for holder in holders], label, Stop())
        strays = [index for index, home in enumerate(homes) if home != nodes[index]["NodeID"]]
        if not strays:
            return
        time.sleep(pause)
        for index in strays:
            ray.kill(holders[index])
            holders[index] = _start(nodes[index])


def _pack(
    origin: Origin, nodes: list[NodeInfo], holders: list[Any], owners: np.ndarray
) -> tuple[list[Any], list[int]]:
    """A reference to each packed share, and the bytes that each node holds."""
    sizes, rows, lock = [0] * len(nodes), [0], threading.Lock()

    def pack(index: int, stop: Stop) -> Any:
        owner, (start, end) = owners[index], origin.shares[index]
        buffers, size = origin.pack(index, holders[owner])
        (nbytes,) = results([size], origin.label, stop)
        with lock:
            sizes[owner] += nbytes
            rows[0] += end - start
            if sizes[owner] > _FULL * _store(nodes[owner]):
                raise _no_room(origin, nodes, sum(sizes) * origin.shares[-1][1] / rows[0])
        return buffers

    at_once = origin.at_once or min(2 * sum(map(_threads, nodes)), _MOST_AT_ONCE)
    # Last first: keys and times tend to grow, and the widest values settle one layout for all.
    return run_all(pack, range(len(owners))[::-1], at_once, Stop())[::-1], sizes


def _no_room(origin: Origin, nodes: list[NodeInfo], needed: float) -> DataError:
    return DataError(
        f"{origin.label} does not fit the Ray cluster: its packed rows take about {needed:,.0f} "
        f"bytes, and may fill {_FULL:.0%} of each object store, which have "
        f"{sum(map(_store, nodes)):,} bytes on {len(nodes)} nodes. Add nodes, raise "
        "`ray start --object-store-memory`, or distribute fewer rows."
    )
