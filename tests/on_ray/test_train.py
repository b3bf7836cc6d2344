import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rowdeal
from ray_cluster import start_cluster

pytestmark = pytest.mark.slow
ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster():
    """Two workers take every CPU."""
    with start_cluster(nodes=2, cpus=1) as started:
        yield started


def test_the_torch_example_loses_a_worker_and_still_trains_on_every_row_once_an_epoch(cluster):
    for module in ("torch", "lance", "mlxtend"):
        pytest.importorskip(module)
    example = Path(__file__).parents[2] / "examples" / "ray_train_lance.py"
    ran = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-5000:]
    # Ray Train may not have taken in the checkpoint of step 30 when the worker dies.
    assert re.search(r"started at epoch 1, step (0|30)\.", ran.stdout)
    assert "each row was trained on: [3]." in ran.stdout
    assert float(re.search(r"Loss: (.*)", ran.stdout)[1]) < 1


def test_tensorflow_workers_find_their_ranks(cluster, tmp_path):
    pytest.importorskip("tensorflow")
    from ray.train.tensorflow import TensorflowTrainer

    def train(config):
        from rowdeal.tensorflow import Loader

        loader = Loader(config["source"], 100)
        rows = np.concatenate([batch.numpy() for batch in loader.as_dataset()])
        np.save(tmp_path / f"{ray.train.get_context().get_world_rank()}.npy", rows)

    TensorflowTrainer(
        train,
        train_loop_config={"source": rowdeal.ray.distribute(np.arange(5001))},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    for rank in range(2):
        expected = rowdeal.Loader(np.arange(5001), 100, rank=rank, world_size=2)
        assert np.array_equal(np.load(tmp_path / f"{rank}.npy"), np.concatenate(list(expected)))
