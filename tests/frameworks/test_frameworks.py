"""The checks themselves are in jobs/."""

import importlib
import sys

import pytest

from framework_jobs import checks_of

test_torch = checks_of("torch_loader", "torch", "torchdata", "lance")
test_torch_dataset = checks_of("torch_dataset", "torch", "lance", "transformers", "accelerate")
test_torch_on_two_ranks = checks_of("torch_ranks", "torch", "lightning", "accelerate", ranks=2)
test_tensorflow = checks_of("tensorflow_loader", "tensorflow", "keras")
test_tensorflow_on_two_workers = checks_of("tensorflow_ranks", "tensorflow", ranks=2)
test_jax = checks_of("jax_loader", "jax")
test_jax_on_two_processes = checks_of("jax_ranks", "jax", ranks=2)


@pytest.mark.parametrize("name", ["torch", "tensorflow", "jax"])
def test_a_missing_framework_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"rowdeal.{name}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"rowdeal\[{name}\]"):
        importlib.import_module(f"rowdeal.{name}")
