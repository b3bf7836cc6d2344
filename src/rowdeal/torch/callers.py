"""Which wrapper is calling.

DataLoader and Accelerate tell a data set nothing about how they will treat it, though that decides
whether its rows arrive once. The call stack is the only place to learn it.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_DEPTH = 40  # starting a worker process takes about a dozen calls


def callers(*modules: str) -> Iterator[Any]:
    """The objects whose methods, defined in these modules, led to this call; nearest first."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEPTH):
        if frame is None:
            return
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back


def worker_starter() -> Any:
    """The DataLoader iterator that is starting a worker process in this call, if one is."""
    modules = "torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader"
    return next((caller for caller in callers(*modules) if hasattr(caller, "_workers")), None)


def fetcher(frame: FrameType | None) -> Any:
    """DataLoader's fetcher if this is its frame, or that of a `Subset` that it called."""
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "torch.utils.data._utils.fetch":
            return frame.f_locals.get("self")
        if module != "torch.utils.data.dataset" or frame.f_code.co_qualname != _SUBSET:
            break
        frame = frame.f_back
    return None


_SUBSET = "Subset.__getitems__"
