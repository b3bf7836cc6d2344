import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from job_data import IDS, ROWS, epoch, flat, lists, table

import rowdeal
from framework_jobs import place
from rowdeal.jax import Loader

RANK, PORTS = place()
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(f"127.0.0.1:{PORTS[0]}", 2, RANK, cluster_detection_method="deactivate")
BY_PROCESS = np.reshape(jax.devices(), (2, 2))


def sharding(devices, *spec):
    return NamedSharding(Mesh(devices, ("data", "model")), PartitionSpec(*spec))


def whole(array):
    return multihost_utils.process_allgather(array, tiled=True)


def check_global_arrays_hold_every_row_once(folder):
    columns = "id", rowdeal.not_padding()
    spread = sharding(BY_PROCESS, ("data", "model"))
    loader = Loader(IDS, 4, columns=columns, last="pad", sharding=spread)
    epochs = []
    for _ in range(2):
        batches = list(loader)
        assert {(rows.shape, rows.sharding) for rows, _ in batches} == {((8,), spread)}
        epochs.append(flat(whole(rows)[whole(real)].tolist() for rows, real in batches))
        assert sorted(epochs[-1]) == list(range(ROWS))
    assert epochs[0] != epochs[1]


def check_a_rank_is_a_place_on_the_data_axis(folder):
    loader = Loader(IDS, 4, columns="id", sharding=sharding(BY_PROCESS[::-1], "data"))
    held = lists(rows.addressable_data(0) for rows in loader)
    assert held == epoch(0, 4, rank=1 - RANK, world_size=2)


def check_processes_that_are_replicas_get_the_same_rows(folder):
    columns = rowdeal.stack(["id", "id"]), "id"
    loader = Loader(IDS, 4, columns=columns, sharding=sharding(BY_PROCESS.T, "data", "model"))
    for (both, rows), wanted in zip(loader, epoch(0, 4), strict=True):
        assert whole(both).T.tolist() == [wanted, wanted]
        assert all(s.data.tolist() == wanted[s.index[0]] for s in rows.addressable_shards)


def check_without_a_sharding_each_process_has_its_share(folder):
    assert lists(Loader(IDS, 4, columns="id")) == epoch(0, 4, rank=RANK, world_size=2)


def check_what_could_differ_between_processes_is_refused_on_all(folder):
    spread = sharding(BY_PROCESS, "data")
    for data, options, message in [
        (table(21), {"columns": "id"}, "last='drop' or last='pad'"),
        (table(), {"columns": rowdeal.padded("list")}, "a length"),
        (IDS, {"world_size": 1}, "leave out rank and world_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            Loader(data, 4, sharding=spread, **options)
