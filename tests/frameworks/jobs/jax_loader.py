from unittest import mock

import jax
import job_data
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from job_data import IDS, epoch, flat, lists, table

import rowdeal
from rowdeal.jax import Loader

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
MESH = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
ROWS_SPREAD = NamedSharding(MESH, PartitionSpec("data"))


def unchanged(batch, rng):
    return batch


def check_every_type_arrives_as_an_array_of_32_bits(folder):
    job_data.assert_takes_every_option(Loader, "sharding")
    columns = "id", "when", "odd", rowdeal.col("x", "float64"), rowdeal.col("x", "bfloat16"), "list"
    for transform in (None, unchanged):
        loader = Loader(table(), 3, columns=columns, shuffle=False, transform=transform)
        leaves = jax.tree.leaves(next(iter(loader)))
        assert all(isinstance(leaf, jax.Array) for leaf in leaves)
        names = " ".join(leaf.dtype.name for leaf in leaves)
        assert names == "int32 int32 bool float32 bfloat16 int32 int32"
        assert lists(leaves[:2] + leaves[-2:]) == [[0, 1, 2], [0, 1, 2], [1, 2, 2], [0, 0, 1, 3]]
    with pytest.raises(rowdeal.DataError, match=r"'word'.*JAX cannot hold.*category"):
        Loader(table(), 3)
    with pytest.raises(rowdeal.DataError, match=r"batch\['word'\].*JAX cannot hold"):
        list(Loader(table(), 3, transform=unchanged))


def check_a_metric_ignores_the_world_size(folder):
    job_data.assert_a_metric_ignores_the_world_size(Loader)


def check_a_large_id_never_wraps(folder):
    for transform in (None, unchanged):
        loader = Loader({"id": np.array([1, 1 << 40])}, 2, shuffle=False, transform=transform)
        with jax.enable_x64(True):  # which the loader's threads do not inherit
            assert [batch["id"].tolist() for batch in loader] == [[1, 1 << 40]]
        with pytest.raises(rowdeal.DataError, match=r"(?s)(?=.*'id').*1099511627776.*enable_x64"):
            list(loader)


def check_batches_that_are_kept_never_change(folder):
    data = np.arange(2_000_000, dtype=np.int32).reshape(-1, 20)
    for size in (512, 99):  # shared with the loader's memory, and copied
        loader = Loader(data, size)
        for number, batches in enumerate([list(loader) for _ in range(3)]):
            assert all(isinstance(batch, jax.Array) for batch in batches)
            rows = flat(epoch(number, size, len(data)))
            np.testing.assert_array_equal(np.concatenate(batches), data[rows])


def check_arrays_arrive_where_they_are_asked_for(folder):
    device = jax.devices()[3]
    assert next(iter(Loader(IDS, 4, sharding=device)))["id"].devices() == {device}
    with jax.default_device(device):
        assert all(batch["id"].devices() == {device} for batch in Loader(IDS, 1))
    both = NamedSharding(MESH, PartitionSpec("data", "model"))
    for on_host in (True, False):  # the second is the route to an accelerator
        with mock.patch("rowdeal.jax._Spread.on_host", return_value=on_host):
            columns = rowdeal.stack(["id", "id"]), "id"
            batches = list(Loader(IDS, 4, columns=columns, sharding=both))
        assert lists(rows for _, rows in batches) == epoch(0, 4)
        assert (batches[0][0].sharding, batches[0][1].sharding) == (both, ROWS_SPREAD)


def check_batches_that_a_sharding_cannot_cut_are_refused_at_once(folder):
    for data, size, columns, message in [
        (table(), 3, "id", "multiple of 2"),
        (table(21), 4, "id", "last='drop' or last='pad'"),
        (table(), 4, "list", "padded"),
    ]:
        with pytest.raises(ValueError, match=message):
            Loader(data, size, columns=columns, sharding=ROWS_SPREAD)
    with pytest.raises(TypeError, match="NamedSharding"):
        Loader(IDS, 4, sharding="data")
