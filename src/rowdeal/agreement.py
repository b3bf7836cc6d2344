"""Catches ranks whose loaders disagree, through torch.distributed's store and without waiting.

Nothing names a loader across processes, so loaders are paired by where they were made: the whole
call stack, and their turn among those made there. Loaders that do not pair are not compared, since
a false alarm is worse than a miss.
"""

import contextlib
import itertools
import json
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from rowdeal.ranks import Ranks, process_group, torch_distributed


@dataclass
class _Site:
    loaders: int = 0


_sites: defaultdict[str, _Site] = defaultdict(_Site)
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = torch_distributed() is not None


os.register_at_fork(after_in_child=_note_fork)


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


def _borrows_store() -> bool:
    """Whether the connection to the store is a parent's, which a child's calls would garble."""
    data = sys.modules.get("torch.utils.data")
    return _forked or (data is not None and data.get_worker_info() is not None)


class Agreement:
    """One loader's side of the comparison. Make it when the loader is made."""

    def __init__(self) -> None:
        stack = traceback.walk_stack(sys._getframe())
        self._stack = _digest(
            [(os.path.basename(frame.f_code.co_filename), line) for frame, line in stack]
        )
        self._site = _sites[self._stack]
        self._turn = self._site.loaders
        self._site.loaders += 1
        self._forget()

    def _forget(self) -> None:
        self._checked: Ranks | None = None
        self._key = ""
        self._mine = ""
        self._theirs = ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget()  # the copy may belong to another job

    def check(self, facts: Callable[[], dict[str, str]], ranks: Ranks, group: Any = None) -> None:
        """Raise if a rank that came earlier has other `facts`; "data" holds the fingerprint."""
        dist = torch_distributed()
        if dist is None or ranks.world_size == 1 or _borrows_store():
            return
        group = process_group(group)
        if ranks.world_size < dist.get_world_size(group):
            return  # the processes may be several independent sets of ranks
        store = dist.distributed_c10d._get_default_store()
        if self._checked != ranks:
            members = dist.get_process_group_ranks(group or dist.group.WORLD)
            self._publish(store, facts(), ranks, members, dist.get_rank())
        elif self._theirs == self._mine:
            # This rank published first and has heard from nobody.
            with contextlib.suppress(RuntimeError):
                if store.check([f"{self._key}/dissent"]):
                    self._theirs = store.get(f"{self._key}/dissent").decode()
        if self._theirs:
            _compare(json.loads(self._mine), json.loads(self._theirs))

    def _publish(
        self, store: Any, facts: dict[str, str], ranks: Ranks, members: list[int], process: int
    ) -> None:
        # Ranks may make one site's loaders in different orders, as when looping over a set.
        data = facts.get("data") if self._site.loaders > 1 else None
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        key = "rowdeal/" + _digest(
            [self._stack, self._turn, data, members, ranks.world_size, restart]
        )
        self._checked, self._theirs = ranks, ""
        self._mine = json.dumps({"rank": ranks.rank, "facts": facts})
        # The store is gone once the rank that hosts it has finished, which is no reason to fail.
        with contextlib.suppress(RuntimeError):
            # A store can outlive its job; each life of a process then uses the next key.
            self._key = f"{key}/{store.add(f'{key}/lives/{process}', 1)}"
            self._theirs = store.compare_set(self._key, "", self._mine).decode()
            if json.loads(self._theirs)["facts"] != facts:
                store.set(f"{self._key}/dissent", self._mine)


def _compare(mine: dict[str, Any], theirs: dict[str, Any]) -> None:
    ours, others = mine["facts"], theirs["facts"]
    lines = [
        f"  {name}: {ours.get(name)} on rank {mine['rank']}, "
        f"{others.get(name)} on rank {theirs['rank']}"
        for name in dict.fromkeys(itertools.chain(ours, others))
        if ours.get(name) != others.get(name)
    ]
    if lines:
        raise ValueError(
            "the ranks disagree about this loader, so rows would be repeated and lost:\n"
            + "\n".join(lines)
            + "\nGive every rank the same data and arguments (`seed`, not `seed + rank`): the "
            "loader deals each its share. For data that is this rank's alone, pass world_size=1."
        )
