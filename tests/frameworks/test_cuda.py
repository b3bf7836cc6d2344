import os
import shutil

import numpy as np
import pytest

import rowdeal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("nvidia-smi") or os.path.exists("/dev/kfd")), reason="there is no GPU"
    ),
]


def test_batches_arrive_on_the_gpu_and_stay_right_beside_a_slow_step():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    from rowdeal.torch import Loader

    values = np.arange(4_000_000).reshape(-1, 100)
    loader = Loader({"x": values}, 1000, columns=("x", rowdeal.row_index()), device="cuda")
    busy, sums = torch.ones(2048, 2048, device="cuda"), []
    for x, rows in loader:
        assert x.is_cuda and rows.is_cuda
        busy = busy @ busy / 2048  # the batch is dropped long before the GPU comes to read it
        sums.append(x.sum(1))
    for step, found in enumerate(sums):
        np.testing.assert_array_equal(found.cpu(), values[loader.row_indices(0, step)].sum(1))
