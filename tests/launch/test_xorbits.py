import numpy as np
import pytest

import rowdeal
from launching import write

pytestmark = pytest.mark.slow


def test_an_xorbits_tensor_reaches_a_torch_dataset_in_a_launched_script(tmp_path):
    xorbits = pytest.importorskip("xorbits")
    import xorbits.numpy as xnp

    script = write(
        tmp_path,
        "train.py",
        """
        import sys
        import rowdeal
        from rowdeal.torch import Dataset
        from torch.utils.data import DataLoader, DistributedSampler

        context = rowdeal.get_context()
        dataset = Dataset(context.inputs["tensor"])
        sampler = DistributedSampler(dataset, context.world_size, context.rank)
        batches = DataLoader(dataset, 8, sampler=sampler)
        context.set_result([row for batch in batches for row in batch.tolist()])
        assert "xorbits" not in sys.modules
        """,
    )
    values = np.arange(120.0).reshape(40, 3)
    xorbits.init(n_cpu=1, web=False)
    try:
        first, second = rowdeal.run_script(script, 2, inputs={"tensor": xnp.array(values) + 1})
    finally:
        xorbits.shutdown()
    assert sorted(first + second) == (values + 1).tolist()
