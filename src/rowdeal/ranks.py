"""Which rank of how many this process is, as its launcher or its caller says."""

import json
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

from rowdeal.errors import whole_number

# Rank, world size, local rank, local size. torchrun comes first because it may run inside the rest.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
)
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell have step ids from here on


@dataclass(frozen=True)
class Ranks:
    """The data-parallel rank and world size, and this process's place among those on its host."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int


def find_ranks(rank: int | None, world_size: int | None, group: Any = None) -> Ranks:
    """This process's ranks: the arguments where given, otherwise the launcher's."""
    if rank is not None:
        rank = whole_number("rank", rank)
    if world_size is not None:
        world_size = whole_number("world_size", world_size, 1)
    if rank is None and world_size == 1:
        rank = 0
    if rank is not None and world_size is not None:
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size ({world_size}), not {rank}")
        launched = _launched(None) or _ranks(rank, world_size)
        return Ranks(rank, world_size, launched.local_rank, launched.local_size)

    launched = _launched(group) or Ranks(0, 1, 0, 1)
    # One value that is not the launcher's counts something else, such as data-parallel groups.
    if rank not in (None, launched.rank) or world_size not in (None, launched.world_size):
        given = f"world_size={world_size}" if rank is None else f"rank={rank}"
        raise ValueError(
            f"{given} was given alone, but this process was started as rank {launched.rank} of "
            f"{launched.world_size}: give both rank and world_size, or neither"
        )
    return launched


def torch_distributed() -> Any:
    """The module `torch.distributed` if this process has initialised it, otherwise None."""
    dist = sys.modules.get("torch.distributed")
    # Builds without distributed support, and a module still being imported, lack the function.
    return dist if dist and getattr(dist, "is_initialized", bool)() else None


def process_group(group: Any) -> Any:
    """The process group meant by `group`, which may be one dimension of a device mesh."""
    return group.get_group() if hasattr(group, "get_group") else group


def _launched(group: Any) -> Ranks | None:
    finders = (_ray_train, _variables, _pmi, _slurm, _tf, _jax)
    launched = next(filter(None, (find() for find in finders)), None)
    dist = torch_distributed()
    if dist is None:
        if group is not None:
            raise ValueError("group needs torch.distributed: call init_process_group() first")
        return launched
    if launched is None or launched.world_size < dist.get_world_size():
        launched = _ranks(dist.get_rank(), dist.get_world_size())  # started by hand, as by spawn
    group = process_group(group)
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"this process (global rank {dist.get_rank()}) is not a member of group")
    return Ranks(rank, dist.get_world_size(group), launched.local_rank, launched.local_size)


def _ranks(
    rank: int, world_size: int, local_rank: int | None = None, local_size: int | None = None
) -> Ranks:
    """Fill in what a launcher left unsaid."""
    if local_size is None:
        # Too high costs some speed and too low overruns memory: assume a full host.
        local_size = min(world_size, max(os.cpu_count() or 1, 8))
    if local_rank is None:
        local_rank = rank % local_size
    return Ranks(rank, world_size, local_rank, max(local_size, local_rank + 1))


def _number(name: str, minimum: int = 0) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) < minimum:
        raise ValueError(
            f"the environment variable {name} must be a whole number from {minimum} on, "
            f"not {text!r}"
        )
    return int(text)


def _from_variables(names: tuple[str, ...], local_size: int | None = None) -> Ranks | None:
    # -1 is how training scripts and Hugging Face spell "not distributed".
    if any(os.environ.get(name, "") in ("", "-1") for name in names[:2]):
        return None
    rank, size = _number(names[0]), _number(names[1], 1)
    if rank is None or size is None:
        return None
    if rank >= size:
        raise ValueError(f"the environment has {names[0]}={rank}, not below {names[1]}={size}")
    local_rank = None if os.environ.get(names[2]) == "-1" else _number(names[2])
    return _ranks(rank, size, local_rank, _number(names[3], 1) if names[3:] else local_size)


def _variables() -> Ranks | None:
    if "ROWDEAL_LOCAL_RANK" in os.environ:  # run_script's workers whose LOCAL_RANK numbers a GPU
        return _from_variables(("RANK", "WORLD_SIZE", "ROWDEAL_LOCAL_RANK", "ROWDEAL_LOCAL_SIZE"))
    return next(filter(None, map(_from_variables, _VARIABLES)), None)


def _pmi() -> Ranks | None:
    # srun sets these too, even for the lone shell of `srun --pty`; mpiexec adds the local ones.
    if "SLURM_STEP_ID" in os.environ and "MPI_LOCALRANKID" not in os.environ:
        return None
    return _from_variables(("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"))


def _ray_train() -> Ranks | None:
    train = sys.modules.get("ray.train")
    if train is None or not hasattr(train, "get_context"):
        return None
    try:
        context = train.get_context()
        found = (
            context.get_world_rank(),
            context.get_world_size(),
            context.get_local_rank(),
            context.get_local_world_size(),
        )
    except (RuntimeError, DeprecationWarning):  # outside a Train worker; inside Tune
        return None
    return None if None in found else Ranks(*found)


def _slurm() -> Ranks | None:
    # A batch script or a shell in an allocation sees the task count too, but has no peers.
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _SLURM_SPECIAL_STEPS or "SLURM_PTY_PORT" in os.environ:
        return None
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    found = _from_variables(("SLURM_PROCID", size, "SLURM_LOCALID"), _slurm_tasks_here())
    # A step of one task may well start the real workers itself.
    return found if found and found.world_size > 1 else None


def _slurm_tasks_here() -> int | None:
    """This node's entry in a list such as "4(x2),3"."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE")
    node = _number("SLURM_NODEID")
    if not text or node is None:
        return None
    for entry in text.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", entry)
        if not match:
            raise ValueError(
                f"the environment variable SLURM_STEP_TASKS_PER_NODE must look like '4(x2),3', "
                f"not {text!r}"
            )
        node -= int(match[2] or 1)
        if node < 0:
            return int(match[1])
    return None


def _tf() -> Ranks | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster, task = config.get("cluster"), config.get("task")
        if not cluster or not task:
            return None
        kind, index = task["type"], int(task.get("index", 0))
        # Evaluators are a group of their own, and a parameter server trains on nothing.
        jobs = ["chief", "master", "worker"]
        jobs = jobs if kind in jobs else [kind]
        if kind == "ps" or (kind == "evaluator" and kind not in cluster):
            return Ranks(0, 1, 0, 1)
        tasks = {
            (job, i): address.rpartition(":")[0].replace("localhost", "127.0.0.1")
            for job in jobs
            for i, address in enumerate(cluster.get(job, ()))
        }
        hosts, host = list(tasks.values()), tasks[kind, index]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            'the environment variable TF_CONFIG must be JSON with a "cluster" of address lists '
            f'and a "task" whose type and index are in it ({type(error).__name__}: {error})'
        ) from None
    rank = list(tasks).index((kind, index))
    return Ranks(rank, len(hosts), hosts[:rank].count(host), hosts.count(host))


def _jax() -> Ranks | None:
    if not getattr(sys.modules.get("jax.distributed"), "is_initialized", bool)():
        return None
    jax = sys.modules["jax"]
    return _ranks(jax.process_index(), jax.process_count())
