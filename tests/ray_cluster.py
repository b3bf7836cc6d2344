"""A real Ray cluster of several nodes on loopback, which calls no outside address.

Tests import the fixture (`from ray_cluster import cluster  # noqa: F401`); benchmarks, and tests
that need another shape, use `with start_cluster(...) as cluster`. `cluster.add_node(num_cpus=1)`
and `cluster.remove_node(node, allow_graceful=False)` add and kill nodes.
"""

import gc
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes loopback the nodes' address
    "RAY_USAGE_STATS_ENABLED": "0",
    # A reference pickled by hand would pin its object for ever; this makes that an error.
    "RAY_allow_out_of_band_object_ref_serialization": "0",
}
#: A killed actor's calls can leave objects of two bytes in a store, too small to hold any rows.
MARK_BYTES = 32
SYSTEM_CONFIG = {
    # A killed node is noticed in about five seconds, and a busy machine is not taken for one.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 5,
    # Idle workers that nobody asked for take most of the start-up time on a small machine.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


@contextmanager
def start_cluster(nodes=2, cpus=2, gpus=0, store_bytes=150 << 20, head_cpus=None):
    """Yield a `ray.cluster_utils.Cluster` of `nodes` nodes, with this process on its head.

    Child processes reach it through RAY_ADDRESS. `gpus` are only numbers to Ray.
    """
    # The folder's name is short because it holds sockets, whose paths are limited.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        # Without this file Ray asks the cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        scratch = {"HOME": home, "RAY_TMPDIR": home, "ROWDEAL_CACHE": f"{home}/cache"}
        with mock.patch.dict(os.environ, SETTINGS | scratch):
            import ray
            from ray.cluster_utils import Cluster

            started = Cluster()
            try:
                node = {"num_gpus": gpus, "object_store_memory": store_bytes}
                started.add_node(
                    num_cpus=cpus if head_cpus is None else head_cpus,
                    include_dashboard=False,
                    _system_config=SYSTEM_CONFIG,
                    **node,
                )
                os.environ["RAY_ADDRESS"] = started.address
                ray.init(address=started.address)  # before other nodes exist, to join the head
                for _ in range(nodes - 1):
                    started.add_node(num_cpus=cpus, **node)
                started.wait_for_nodes()
                yield started
            finally:
                ray.shutdown()
                started.shutdown()


@pytest.fixture(scope="module")
def cluster():
    """Two nodes of two CPUs each, for all tests of a module."""
    pytest.importorskip("ray")
    with start_cluster() as started:
        yield started


def stored_bytes():
    """The bytes in the object stores of all nodes."""
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(os.environ["RAY_ADDRESS"])
    return get_memory_info_reply(state).store_stats.object_store_bytes_used


def held_by_node():
    """The bytes in each node's object store."""
    import ray
    from ray._private.internal_api import node_stats

    nodes = [(n["NodeManagerAddress"], n["NodeManagerPort"]) for n in ray.nodes() if n["Alive"]]
    return [node_stats(*node).store_stats.object_store_bytes_used for node in nodes]


def leftovers(timeout=20):
    """What the cluster still holds, after waiting for it to empty: `{}` if nothing."""
    import ray

    deadline = time.monotonic() + timeout
    while True:
        gc.collect()
        held = {
            "bytes": used if (used := stored_bytes()) > MARK_BYTES else 0,
            "actors": [
                actor["ActorClassName"]
                for actor in ray._private.state.actors().values()
                if actor["State"] != "DEAD" and not actor["IsDetached"]  # Ray Data leaves such
            ],
            "placement groups": [
                key
                for key, group in ray.util.placement_group_table().items()
                if group["state"] != "REMOVED"
            ],
        }
        if not any(held.values()) or time.monotonic() > deadline:
            return {name: value for name, value in held.items() if value}
        time.sleep(0.2)
