import re
from pathlib import Path

import pytest

from framework_jobs import run_ranks, tf_config
from launching import skip_without

EXAMPLES = Path(__file__).parents[2] / "examples"


def two_devices(ports, rank):
    return {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "framework", "ranks", "variables", "says"),
    [
        ("keras_fit", "keras", 1, lambda *_: {}, "training from epoch 1, step 20"),
        ("tensorflow_workers", "tensorflow", 2, tf_config, "on 500 digits"),
        ("jax_sharded", "jax", 1, two_devices, "on 500 digits"),
        ("lightning_ddp", "lightning", 1, lambda *_: {}, "Starting with 2 processes"),
    ],
    ids=["keras", "tensorflow", "jax", "lightning"],
)
def test_the_example_learns_digits(tmp_path, script, framework, ranks, variables, says):
    skip_without(framework)
    skip_without("mlxtend")
    codes, printed = run_ranks([EXAMPLES / f"{script}.py"], ranks, tmp_path, variables)
    assert codes == [0] * ranks, printed
    assert says in printed
    assert float(re.findall(r"held-out accuracy ([\d.]+)%", printed)[-1]) > 85
    assert not list(tmp_path.iterdir())
