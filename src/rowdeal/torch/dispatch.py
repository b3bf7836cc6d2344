"""A loader inside a DataLoader that Accelerate has prepared.

Accelerate then *dispatches*: process 0 alone reads one batch for each process, joins them, and
cuts the result into equal parts. So that process must deal for all.
"""

from collections.abc import Iterator
from typing import Any

import torch

from rowdeal.columns import Layout
from rowdeal.deal.convert import map_leaves
from rowdeal.deal.plan import Place, Plan
from rowdeal.torch.callers import callers

_REMEDY = (
    "Give the rowdeal loader itself to prepare(), with device=accelerator.device, and no "
    "DataLoader around it: it deals each process its share."
)


def accelerate_wrapper() -> Any:
    """Accelerate's loader, if this call comes from one. An error if rows would be lost in it."""
    wrapper = next(callers("accelerate.data_loader"), None)
    kind = type(wrapper).__name__
    if kind == "IterableDatasetShard":
        raise ValueError(
            f"with dispatch_batches=False, Accelerate would deal the rows again. {_REMEDY}"
        )
    return wrapper if kind in ("DataLoaderDispatcher", "DataLoaderShard") else None


def processes(wrapper: Any) -> int:
    """How many processes the wrapper dispatches to."""
    if type(wrapper).__name__ != "DataLoaderDispatcher":
        return 1
    from accelerate import PartialState

    return PartialState().num_processes


def check(wrapper: Any, plan: Plan, place: Place, layout: Layout) -> None:
    """Refuse what dispatching would get wrong. Every process must, or the rest would hang."""
    count, schedule = processes(wrapper), plan.deal(place).schedule
    signatures = [output.signature for output in layout.outputs]
    faults = {
        "split_batches": wrapper.split_batches,
        "use_stateful_dataloader": wrapper.use_stateful_dataloader,
        "tensor parallelism": wrapper.submesh_tp is not None,
        "worker processes": wrapper.num_workers,
        "strings or unpadded lists": any(s.ragged or s.dtype.kind == "O" for s in signatures),
        f"a last step whose rows do not divide by {count} (last='drop' or last='pad' has none)": (
            plan.last == "keep" and (schedule.size - schedule.origin) % count
        ),
    }
    for fault, found in faults.items():
        if found:
            raise ValueError(
                f"Accelerate cannot dispatch every row once to {count} processes with {fault}. "
                + _REMEDY
            )


def pieces(batches: Iterator[Any], count: int) -> Iterator[Any]:
    """Each batch in `count` parts, which Accelerate joins again."""
    for batch in batches:
        for index in range(count):
            yield map_leaves(lambda leaf, i=index: torch.tensor_split(leaf, count)[i], batch)  # type: ignore[misc]
