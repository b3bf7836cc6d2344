"""Workers as actors of a Ray cluster."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from rowdeal.launch import actors, job
from rowdeal.launch.environment import Place
from rowdeal.launch.failure import SETTLE_SECONDS, WorkerError, first_cause
from rowdeal.launch.output import Output
from rowdeal.launch.script import Script, sibling_files
from rowdeal.ray import distribute
from rowdeal.ray.connect import connect

RESERVE_SECONDS = 120  # long enough for a lost node to be replaced
_PATIENCE_SECONDS = 5


class RayLaunch:
    """The inputs of a launch in the object store, from which attempts are started."""

    def __init__(self, n_workers: int, gpus: int | None, cpus: int | None) -> None:
        self._n_workers = n_workers
        self._held: dict[str, Any] = {}
        self._disconnect = not ray.is_initialized()
        if self._disconnect:
            connect('backend="ray"', 'backend="local" runs on this machine without one.')
        try:
            self._bundle = _bundle(n_workers, gpus, cpus)
        except BaseException:
            self.close()
            raise

    def load(self, script: Script, folder: Path, file: str | None, inputs: job.Inputs) -> None:
        self._file = file
        self._held["files"] = ray.put(sibling_files(script, folder, file))
        packed, self._held["references"] = job.pack(
            script, inputs, actors.ObjectStore(), distribute
        )
        self._held["packed"] = ray.put(packed)

    def close(self) -> None:
        # Emptied by hand, because a notebook keeps a failure's frames, and so this object, alive.
        self._held.clear()
        if self._disconnect:
            ray.shutdown()

    def attempt(self, number: int) -> list[bytes | None]:
        """Run every worker to its end, and return their pickled results."""
        with self._reserved() as group, contextlib.closing(_Actors()) as started:
            homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            ids = list(dict.fromkeys(homes[bundle] for bundle in sorted(homes)))
            bundles = sorted(homes, key=lambda bundle: (ids.index(homes[bundle]), bundle))
            nodes = [ids.index(homes[bundle]) for bundle in bundles]
            started.create(group, bundles, self._bundle, ids, nodes)
            folders, addresses = started.prepare(self._held["files"])
            for rank, node in enumerate(nodes):
                place = Place(rank, number, nodes, addresses, self._bundle.get("GPU", 0))
                started.run(place, self._held, folders[node], self._file)
            return started.results()

    @contextlib.contextmanager
    def _reserved(self) -> Iterator[Any]:
        """Room for all workers or for none, so that two launches cannot each hold half."""
        group = ray.util.placement_group([self._bundle] * self._n_workers, strategy="PACK")
        wanted = f"{self._n_workers} workers with {_amounts(self._bundle)} each"
        try:
            for waited in range(RESERVE_SECONDS):
                if group.wait(1):  # in steps, since Ctrl-C does not interrupt it
                    break
                if waited + 1 == _PATIENCE_SECONDS:
                    print(f"rowdeal: waiting for the cluster to free {wanted}", file=sys.stderr)
            else:
                raise TimeoutError(
                    f"the Ray cluster had no room for {wanted} within {RESERVE_SECONDS} s; free "
                    f"now: {_amounts(ray.available_resources())}. `ray status` shows the rest."
                )
            yield group
        finally:
            ray.util.remove_placement_group(group)


def _bundle(n_workers: int, gpus: int | None, cpus: int | None) -> dict[str, int]:
    """One worker's resources, or an error if the nodes could not hold all workers when idle."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus is None:
        gpus = int(any(node.get("GPU") for node in nodes))
    bundle = {"CPU": cpus or 1} | ({"GPU": gpus} if gpus else {})
    room = sum(min(node.get(name, 0) // need for name, need in bundle.items()) for node in nodes)
    if room < n_workers:
        raise ValueError(
            f"the Ray cluster has room for {int(room)} workers with {_amounts(bundle)} each, not "
            f"{n_workers}: it has {_amounts(ray.cluster_resources())} on {len(nodes)} nodes. Add "
            "nodes, or lower n_workers, gpus_per_worker or cpus_per_worker."
        )
    return bundle


def _amounts(resources: dict[str, Any]) -> str:
    return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"


class _Actors:
    """The actors of one attempt."""

    def __init__(self) -> None:
        self._workers: list[Any] = []
        self._relays: list[Any] = []
        self._nodes: list[int] = []
        self._runs: dict[Any, int] = {}  # a pending call -> its rank
        self._reads: dict[Any, int] = {}  # a pending call -> its node
        self._results: dict[int, bytes | None] = {}
        self._failures: list[WorkerError] = []
        self._output = Output()

    def create(
        self, group: Any, bundles: list[int], size: dict[str, int], ids: list[str], nodes: list[int]
    ) -> None:
        self._nodes = nodes
        worker = ray.remote(num_cpus=size["CPU"], num_gpus=size.get("GPU", 0))(actors.Worker)
        for bundle in bundles:
            where = PlacementGroupSchedulingStrategy(group, bundle)
            self._workers.append(worker.options(scheduling_strategy=where).remote())
        relay = ray.remote(num_cpus=0)(actors.Relay)
        for node_id in ids:
            where = NodeAffinitySchedulingStrategy(node_id, soft=False)
            self._relays.append(relay.options(scheduling_strategy=where).remote())

    def prepare(self, files: Any) -> tuple[list[str], list[str]]:
        """Each node's folder, and the addresses of `Place`."""
        count = len(self._relays)
        ranks = [[r for r, at in enumerate(self._nodes) if at == node] for node in range(count)]
        opening = [self._relays[node].open.remote(files, ranks[node]) for node in range(count)]
        del files
        # One worker finds all ports of its node, so that they differ.
        finding = [
            self._workers[own[0]].addresses.remote(len(own) + (0 if own[0] else 2)) for own in ranks
        ]
        folders, addresses = [], []
        for node in range(count):
            try:
                folders.append(ray.get(opening[node]))
                addresses += ray.get(finding[node])
            except RayError as error:
                raise WorkerError(ranks[node][0], f"could not be started: {error}") from None
        for node in range(count):
            self._listen(node)
        return folders, addresses

    def run(self, place: Place, held: dict[str, Any], folder: str, file: str | None) -> None:
        call = self._workers[place.rank].run
        self._runs[call.remote(held["packed"], held["references"], place, folder, file)] = (
            place.rank
        )

    def results(self) -> list[bytes | None]:
        while self._runs and not self._failures:
            self._watch()
        if not self._failures:
            return [self._results[rank] for rank in range(len(self._workers))]
        deadline = time.monotonic() + SETTLE_SECONDS
        while self._runs and time.monotonic() < deadline:
            self._watch()
        raise first_cause(self._failures)

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
        try:
            for call in [
                *self._reads,
                *(self._relays[n].close.remote() for n in self._reads.values()),
            ]:
                with contextlib.suppress(RayError):
                    self._show(ray.get(call, timeout=_PATIENCE_SECONDS))
            self._output.finish()
        finally:
            for relay in self._relays:
                ray.kill(relay)
            for held in (self._workers, self._relays, self._runs, self._reads):
                held.clear()

    def _listen(self, node: int) -> None:
        self._reads[self._relays[node].read.remote(0.25)] = node

    def _show(self, pieces: list[tuple[int, str, bytes]]) -> None:
        for piece in pieces:
            self._output.feed(*piece)

    def _watch(self) -> None:
        calls = [*self._runs, *self._reads]
        ray.wait(calls, timeout=0.1)
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            reading = call in self._reads
            index = (self._reads if reading else self._runs).pop(call)
            try:
                outcome = ray.get(call)
            except RayError as error:
                rank = self._nodes.index(index) if reading else index
                self._failures.append(WorkerError(rank, f"died, or its node did: {error}"))
                continue
            if reading:
                self._show(outcome)
                self._listen(index)
            elif isinstance(outcome, WorkerError):
                self._failures.append(outcome)
            else:
                self._results[index] = outcome
                ray.kill(self._workers[index])  # peers still waiting for it must not wait for ever
