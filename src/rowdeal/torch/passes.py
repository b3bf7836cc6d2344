"""The iterators that DataLoader gets. `StatefulDataLoader` saves their state with the loader's."""

from collections.abc import Callable, Iterator
from typing import Any

from rowdeal import loader
from rowdeal.deal.plan import Place


class OwnPass(Iterator[Any]):
    """A pass without workers. The loader's state has the place, but not whether a pass is over."""

    def __init__(self, owner: loader.Loader, batches: Iterator[Any]) -> None:
        self._owner, self._batches, self._begun = owner, batches, False

    def __next__(self) -> Any:
        self._begun = True
        return next(self._batches)

    def state_dict(self) -> dict[str, Any]:
        return {"ended": self._begun and not self._owner.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["ended"]:
            self._batches, self._begun = iter(()), True


class WorkerPass(Iterator[Any]):
    """A worker's share of a pass. The state of its loader stays at the start of the pass."""

    def __init__(self, owner: loader.Loader, start: Place, end: Callable[[], None]) -> None:
        plan = owner._plan()
        self._shape = [plan.batch_size, plan.ranks.world_size, plan.turns]
        self._parts, self._taken = (owner, start, end), 0
        self._batches = lent_batches(*self._parts)

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._taken += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken, "shape": self._shape}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["shape"] != self._shape:
            raise ValueError(
                "a StatefulDataLoader with workers resumes only with the same batch size, world "
                f"size and workers: saved {state['shape']}, current {self._shape}. To change them, "
                "save loader.state_at(epoch, step) and load that into the loader."
            )
        self._taken = state["taken"]
        self._batches = lent_batches(*self._parts, self._taken)


def lent_batches(
    owner: loader.Loader, start: Place, end: Callable[[], None], skip: int = 0
) -> Iterator[Any]:
    """This process's batches from `start` on. `end` is called with the epoch's last."""
    prefetcher = owner._start()
    deal, first = prefetcher.find(start)
    with owner._meter.looping():
        for step in range(first, deal.steps.stop, deal.steps.step)[skip:]:
            if step == deal.steps.stop - 1:
                end()
            yield prefetcher.take(deal, step)
