"""Batches as PyTorch tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rowdeal import loader
from rowdeal.columns.output import Target
from rowdeal.deal.batches import Converter
from rowdeal.deal.plan import Plan
from rowdeal.errors import need
from rowdeal.ranks import Ranks, find_ranks

torch: Any = need("torch", "torch")

__all__ = ["Loader"]


class Loader(loader.Loader):
    """A `rowdeal.Loader` that yields tensors. `group` is the data-parallel process group."""

    def __init__(self, source: Any, batch_size: int, *, group: Any = None, **options: Any) -> None:
        self._group = group
        super().__init__(source, batch_size, **options)

    def _target(self) -> Target:
        return Target("PyTorch", times=False)

    def _converter(self) -> Converter:
        return _converter

    def _ranks(self) -> Ranks:
        return find_ranks(self._rank, self._world_size, self._group)

    def _check_agreement(self, plan: Plan, group: Any = None) -> None:
        super()._check_agreement(plan, self._group)


def _converter(dtype: np.dtype) -> Callable[[np.ndarray], Any]:
    if dtype.name == "bfloat16":
        return lambda array: torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if dtype.kind in "mM":
        return lambda array: torch.from_numpy(array.view(np.int64))
    return torch.from_numpy if dtype.kind in "biufc" else np.ndarray.tolist
