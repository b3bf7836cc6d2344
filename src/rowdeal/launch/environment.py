"""What PyTorch, TensorFlow and JAX each need in order to find their peers."""

import contextlib
import functools
import importlib.util
import inspect
import json
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Left by a launcher that started the caller, these would mislead the workers.
_INHERITED = ("TORCHELASTIC_", "ROWDEAL_LOCAL_", "JAX_COORDINATOR_", "JAX_LOCAL_DEVICE_IDS")


@dataclass(frozen=True)
class Place:
    """One worker's place in one attempt."""

    rank: int
    attempt: int
    #: Each rank's node, numbered from 0; a node's ranks are consecutive.
    nodes: Sequence[int]
    #: "host:port" for PyTorch, for JAX, and then for each rank's TensorFlow server.
    addresses: Sequence[str]
    #: How many GPUs are this worker's own.
    gpus: int

    @property
    def local_rank(self) -> int:
        return self.rank - self.nodes.index(self.nodes[self.rank])

    def enter(self) -> None:
        """Make this process that worker."""
        for name in [name for name in os.environ if name.startswith(_INHERITED)]:
            del os.environ[name]
        os.environ.update({name: str(value) for name, value in self._variables().items()})
        defaults = {
            "coordinator_address": self.addresses[1],
            "num_processes": len(self.nodes),
            "process_id": self.rank,
            "cluster_detection_method": "deactivate",
        }
        if self.addresses[1].startswith("127."):
            defaults["coordinator_bind_address"] = self.addresses[1]
        _JaxDefaults(defaults).install()

    def _variables(self) -> dict[str, Any]:
        host, _, port = self.addresses[0].rpartition(":")
        node = self.nodes[self.rank]
        local_rank, local_size = self.local_rank, self.nodes.count(node)
        variables: dict[str, Any] = {}
        if self.gpus:
            # Scripts choose their GPU by LOCAL_RANK, and a worker's own are numbered from 0: to
            # them, each worker is a node of its own.
            variables = {"ROWDEAL_LOCAL_RANK": local_rank, "ROWDEAL_LOCAL_SIZE": local_size}
            node, local_rank, local_size = self.rank, 0, 1
        task = {"type": "worker", "index": self.rank}
        return variables | {
            "RANK": self.rank,
            "WORLD_SIZE": len(self.nodes),
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": local_size,
            "NODE_RANK": node,
            "GROUP_RANK": node,
            "MASTER_ADDR": host.strip("[]"),
            "MASTER_PORT": port,
            "TF_CONFIG": json.dumps({"cluster": {"worker": self.addresses[2:]}, "task": task}),
        }


def free_addresses(host: str, count: int) -> list[str]:
    """Different ports of this machine that nothing uses now, each as host:port."""
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(family)) for _ in range(count)]
        for each in sockets:
            each.bind(("", 0))
        return [f"{shown}:{each.getsockname()[1]}" for each in sockets]


class _JaxDefaults:
    """Gives `jax.distributed.initialize` its arguments, if and when the script imports JAX.

    JAX reads a rank only from SLURM's or Open MPI's variables, and to fake those would mislead
    every other library that looks at them.
    """

    MODULE = "jax.distributed"

    def __init__(self, defaults: dict[str, Any]) -> None:
        self._defaults = defaults

    def install(self) -> None:
        if self.MODULE in sys.modules:
            self._apply(sys.modules[self.MODULE])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_apply(module: ModuleType) -> None:
            execute(module)
            self._apply(module)

        spec.loader.exec_module = execute_and_apply
        return spec

    def _apply(self, module: Any) -> None:
        initialize = module.initialize

        @functools.wraps(initialize)
        def with_defaults(*args: Any, **kwargs: Any) -> None:
            bound = inspect.signature(initialize).bind(*args, **kwargs).arguments
            given = {name: value for name, value in bound.items() if value is not None}
            initialize(**(given if "coordinator_address" in given else self._defaults | given))

        module.initialize = with_defaults
