import json
import os
import subprocess
import sys
from dataclasses import astuple

import pytest

from rowdeal.ranks import find_ranks

TORCHRUN = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
ALLOCATION = {"SLURM_PROCID": 0, "SLURM_NTASKS": 11, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
SRUN = ALLOCATION | {
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 11,
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_PROCID": 9,
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 2,
}
ALONE = (0, 1, 0, 1)


def tf_config(kind, index):
    cluster = {"worker": ["b:1", "a:2", "b:2"], "chief": ["a:1"], "ps": ["c:1", "c:2"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


def mpi(prefix):
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return {f"{prefix}_{name}": value for name, value in zip(names, (3, 4, 1, 2), strict=True)}


@pytest.fixture
def launched(monkeypatch):
    def find(variables, rank=None, world_size=None, group=None):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
            return astuple(find_ranks(rank, world_size, group))

    return find


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ALONE),
        (TORCHRUN, (5, 8, 1, 4)),
        (SRUN | TORCHRUN, (5, 8, 1, 4)),
        (SRUN | {"RANK": 0, "WORLD_SIZE": 1}, ALONE),
        ({"RANK": 1, "WORLD_SIZE": 2}, (1, 2, 1, 2)),
        ({"RANK": -1, "WORLD_SIZE": 1, "LOCAL_RANK": -1}, ALONE),
        ({"WORLD_SIZE": 4}, ALONE),
        (mpi("HOROVOD"), (3, 4, 1, 2)),
        (SRUN | mpi("OMPI_COMM_WORLD"), (3, 4, 1, 2)),
        (mpi("MV2_COMM_WORLD"), (3, 4, 1, 2)),
        ({"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}, (3, 4, 1, 2)),
        (SRUN, (9, 11, 1, 3)),
        (ALLOCATION, ALONE),
        (ALLOCATION | {"SLURM_STEP_ID": 4294967290}, ALONE),
        (ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_PTY_PORT": 40000}, ALONE),
        (
            ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_PTY_PORT": 1, "PMI_RANK": 0, "PMI_SIZE": 11},
            ALONE,
        ),
        (ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}, ALONE),
        (tf_config("chief", 0), (0, 4, 0, 2)),
        (tf_config("worker", 2), (3, 4, 1, 2)),
        (tf_config("evaluator", 0), ALONE),
        (tf_config("ps", 1), ALONE),
        ({"TF_CONFIG": "{}"}, ALONE),
    ],
)
def test_each_launcher_is_recognised(launched, variables, expected):
    assert launched(variables) == expected


def test_arguments_win_but_the_host_is_still_shared(launched):
    assert launched(TORCHRUN, 1, 2) == (1, 2, 1, 4)
    assert launched(TORCHRUN, world_size=1) == (0, 1, 1, 4)
    assert launched({}, 2, 4) == (2, 4, 2, 4)


def test_one_argument_is_enough_only_if_it_is_the_launchers(launched):
    assert launched(TORCHRUN, rank=5) == launched(TORCHRUN, world_size=8) == (5, 8, 1, 4)
    for variables, arguments in [(TORCHRUN, (2, None)), (TORCHRUN, (None, 4)), ({}, (None, 2))]:
        with pytest.raises(ValueError, match="give both rank and world_size"):
            launched(variables, *arguments)


def test_a_large_job_is_not_taken_to_be_on_one_host(launched):
    *_, local_rank, local_size = launched({"RANK": 99_999, "WORLD_SIZE": 100_000})
    assert local_rank < local_size <= max(os.cpu_count(), 8)


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ({}, (2, 2), "rank must be below world_size"),
        ({}, (-1, 2), "rank must be at least 0"),
        ({}, (0, 0), "world_size must be at least 1"),
        ({}, ("0", 2), "rank must be a whole number"),
        ({}, (None, None, object()), "init_process_group"),
        (TORCHRUN | {"RANK": "five"}, (), "variable RANK must be a whole number"),
        (TORCHRUN | {"WORLD_SIZE": 0}, (), "variable WORLD_SIZE must be"),
        (TORCHRUN | {"RANK": 8}, (), "RANK=8, not below WORLD_SIZE=8"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4x2"}, (), "SLURM_STEP_TASKS_PER_NODE"),
        ({"TF_CONFIG": "{'cluster': 1}"}, (), "TF_CONFIG must be JSON"),
        (tf_config("worker", 3), (), "TF_CONFIG must be JSON"),
    ],
)
def test_bad_ranks_are_clear_errors(launched, variables, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        launched(variables, *arguments)


ON_TWO_RANKS = """
import os, pickle, sys
import torch.distributed as dist
from rowdeal.agreement import Agreement
from rowdeal.ranks import Ranks, find_ranks

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
ranks = find_ranks(None, None)
assert ranks == Ranks(rank, 2, rank, 2)
alone = [dist.new_group([0]), dist.new_group([1])]
assert find_ranks(None, None, alone[rank]) == Ranks(0, 1, rank, 2)
try:
    find_ranks(None, None, alone[1 - rank])
    sys.exit("a foreign group was accepted")
except ValueError as error:
    assert "not a member" in str(error)

def make():
    return Agreement()

def complaint(agreement, data="train", seed=0, ranks=ranks):
    try:
        agreement.check(lambda: {"data": data, "seed": str(seed)}, ranks)
    except ValueError as error:
        return str(error)

def in_turn(action):
    for turn in range(2):
        if turn == rank:
            outcome = action()
        dist.barrier()
    return outcome

# Rank 0 goes first and waits for nobody; it hears of the dispute at its next pass.
loader = make()
first = in_turn(lambda: complaint(loader, seed=rank))
assert (first is None) == (rank == 0)
again = complaint(loader, seed=rank)
assert "seed + rank" in again and "0 on rank 0" in again and "1 on rank 1" in again
assert "data:" not in again
loader = make()
in_turn(lambda: complaint(loader, data=f"shard {rank}"))
assert "shard 0" in complaint(loader) and "shard 1" in complaint(loader)

# No false alarms.
if rank == 0:
    assert not complaint(make(), data="rank 0's own")
train = make()
validation = make()
for name in ["train", "validation"][:: -1 if rank else 1]:
    assert not complaint(globals()[name], data=name)
loaders = {name: make() for name in ["a", "b"][:: -1 if rank else 1]}
assert not any(in_turn(lambda: complaint(loaders[name], data=name)) for name in "ab")
for epoch in range(3):
    assert not complaint(make(), seed=epoch)
assert not complaint(make(), seed=rank, ranks=find_ranks(None, 1))
frozen = pickle.dumps(make())
for life in range(2):  # a restart that finds the last job's entries in the store
    assert not in_turn(lambda: complaint(pickle.loads(frozen), seed=life))

# Facts are computed once, and a forked child leaves its parent's connection alone.
train.check(lambda: 1 / 0, ranks)
child = make()
if not os.fork():
    child.check(lambda: os._exit(1), ranks)
    os._exit(0)
assert os.wait()[1] == 0
dist.barrier()
"""


@pytest.mark.slow
def test_two_gloo_processes_find_their_ranks_and_only_true_disputes(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-c", ON_TWO_RANKS]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "store"]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
