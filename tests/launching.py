"""What the tests of both back ends share."""

import importlib.util
import os
import textwrap
import time

import numpy as np
import psutil
import pytest

import rowdeal


def skip_without(module):
    """Like `pytest.importorskip`, for what only the workers import."""
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def recorded_pids(folder):
    return [int(name[4:]) for name in os.listdir(folder) if name.startswith("pid-")]


# Each worker starts a child that ignores SIGTERM, records both processes, and stays.
STUBBORN = """
    import os, subprocess, sys, time
    import rowdeal

    context = rowdeal.get_context()
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; echo; sleep 300"], stdout=subprocess.PIPE)
    child.stdout.readline()
    with open(f"{sys.argv[1]}/script-{context.rank}", "w") as note:
        note.write(__file__)
    for pid in (os.getpid(), child.pid):
        open(f"{sys.argv[1]}/pid-{pid}", "w").close()
    time.sleep(300)
"""

DRIVER = """
    import signal, sys
    import numpy as np
    import rowdeal

    signal.signal(signal.SIGINT, signal.default_int_handler)
    script, folder, backend = sys.argv[1:]
    rowdeal.run_script(script, 2, inputs=[np.zeros(1 << 20)], args=[folder], backend=backend)
"""

DDP = """
    import torch
    import torch.distributed as dist
    import rowdeal
    from rowdeal.torch import Loader

    context = rowdeal.get_context()
    dist.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    columns = rowdeal.stack(["a", "b"]), "y", rowdeal.row_index()
    loader = Loader(context.inputs["frame"], 16, columns=columns)
    for epoch in range(4):
        rows = []
        for x, y, row in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x)[:, 0], y).backward()
            optimizer.step()
            rows += row.tolist()
    held_out = next(iter(Loader(context.inputs["array"], 8, shuffle=False, world_size=1)))
    context.set_result((model(held_out)[:, 0].tolist(), rows))
    dist.destroy_process_group()
"""

MULTI_WORKER_TENSORFLOW = """
    import tensorflow as tf
    import rowdeal
    from rowdeal.tensorflow import Loader

    context = rowdeal.get_context()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    assert strategy.num_replicas_in_sync == context.world_size
    with strategy.scope():
        weights = tf.Variable(tf.zeros(2), aggregation=tf.VariableAggregation.MEAN)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - y) ** 2)
        weights.assign_sub(0.2 * tape.gradient(loss, weights))

    columns = rowdeal.stack(["a", "b"]), "y", rowdeal.row_index()
    loader = Loader(context.inputs["frame"], 16, columns=columns)
    for epoch in range(4):
        rows = []
        for x, y, row in loader:
            strategy.run(step, (x, y))
            rows += row.numpy().tolist()
    held_out = next(iter(Loader(context.inputs["array"], 8, shuffle=False, world_size=1)))
    context.set_result((tf.linalg.matvec(held_out, weights).numpy().tolist(), rows))
"""

JAX = """
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather
    import rowdeal
    from rowdeal import ranks

    jax.distributed.initialize()
    context = rowdeal.get_context()
    assert ranks._jax().rank == context.rank
    context.set_result(process_allgather(np.int32(context.rank)).tolist())
"""


# Rank 0 ends a whole epoch before rank 1 starts, which then breaks early, saves and fails.
LOADERS = """
    import json, logging, pathlib, sys, time
    import rowdeal

    context, folder = rowdeal.get_context(), pathlib.Path(sys.argv[1])
    logging.basicConfig(filename=folder / f"log-{context.rank}", level=logging.INFO, force=True)
    loader = rowdeal.Loader(context.inputs[0], 50_000)
    if context.attempt:
        loader.load_state_dict(json.loads((folder / "state").read_text()))
        context.set_result(list(loader))
    elif context.rank == 0:
        assert sum(map(len, loader)) == 200_000
        (folder / "done").touch()
    else:
        while not (folder / "done").exists():
            time.sleep(0.01)
        list(loader.steps(3))
        (folder / "state").write_text(json.dumps(loader.state_dict()))
        sys.exit(1)
"""


def check_loaders(folder, backend):
    """The workers' batches are those that the caller's own array would give."""
    array = np.arange(400_000 * 11).reshape(-1, 11)  # too large for a copy in each worker
    script = write(folder, "train.py", LOADERS)
    options = {"inputs": [array], "args": [folder], "backend": backend, "retries": 1}
    for rank, batches in enumerate(rowdeal.run_script(script, 2, **options)):
        rows = rowdeal.Loader(array, 50_000, rank=rank, world_size=2).row_indices(0, 3)
        np.testing.assert_array_equal(batches, [array[rows]])
        assert "the workers share one copy" in (folder / f"log-{rank}").read_text()


def check_training(script, folder, backend):
    """Two workers learn y = 2a - b together, each from its own half of the rows."""
    import pandas as pd

    points = np.random.default_rng(0).normal(size=(264, 2)).astype(np.float32)
    frame = pd.DataFrame(points[8:], columns=["a", "b"]).eval("y = 2 * a - b").astype(np.float32)
    inputs = {"frame": frame, "array": points[:8]}
    path = write(folder, "train.py", script)
    (first, rows), (second, others) = rowdeal.run_script(path, 2, inputs=inputs, backend=backend)
    assert first == second
    np.testing.assert_allclose(first, points[:8] @ [2, -1], atol=0.01)
    assert sorted(rows + others) == list(range(256))
