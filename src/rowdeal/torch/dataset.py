"""Random access to any source, for PyTorch's samplers and for trainers that ask for rows."""

import math
import operator
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

from rowdeal.columns import Layout, Ragged
from rowdeal.columns.output import Chunk, Target
from rowdeal.deal import budget
from rowdeal.deal.batches import Transform, finish
from rowdeal.deal.plan import Plan
from rowdeal.errors import DataError
from rowdeal.fetch.choose import Access, choose
from rowdeal.fetch.fetcher import Direct
from rowdeal.meter import Meter
from rowdeal.ranks import find_ranks
from rowdeal.sources.source import view_of
from rowdeal.torch import callers
from rowdeal.torch.sharing import SharedView
from rowdeal.torch.tensors import TARGET, Tensors

_TENSORS = Tensors()
#: Up to this size the rows are also kept as they are delivered: a fetcher takes longer to start
#: than NumPy takes to index a few rows.
_SMALL_BYTES = 32 << 20


class Dataset(data.Dataset):
    """A map-style data set. An item has the shape of `columns`, and a list in it is a 1-D tensor.

    Args:
        source: a `Source`, or anything that `rowdeal.open` takes.
        columns: as for a loader.
        transform: `transform(batch, rng)` gets the rows that are asked for together, as a NumPy
            batch, and returns the batch. `rng` is seeded from PyTorch's generator.
    """

    _arrays: list[np.ndarray] | None

    def __init__(self, source: Any, columns: Any = None, transform: Transform | None = None):
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of (batch, rng), not {transform!r}")
        self._view, self._columns, self._transform = view_of(source).indexed(), columns, transform
        self._length = len(self._view)
        if not self._length:
            raise DataError(f"{self._view.reader.name(0)} has no rows")
        self._shared: SharedView | None = None
        self._bind()
        self._open()  # now, so that forked workers share the store
        if self._is_small():
            self._arrays = [values[0] for values in self._deliver(np.arange(self._length), 0)]

    def _bind(self) -> None:
        target = TARGET if self._transform is None else Target()
        self._layout = layout = Layout(self._columns, self._view, target)
        self._random = self._transform is not None or any(o.random for o in layout.outputs)
        self._fetcher: Direct | None = None
        self._arrays = None

    def _is_small(self) -> bool:
        signatures = [output.signature for output in self._layout.outputs]
        if any(s.ragged or None in s.shape or s.dtype.kind == "O" for s in signatures):
            return False
        row_bytes = sum(s.dtype.itemsize * math.prod(n or 1 for n in s.shape) for s in signatures)
        steady = not any(output.random for output in self._layout.outputs)
        return steady and self._length * row_bytes <= _SMALL_BYTES

    def _open(self) -> Direct:
        worker = data.get_worker_info()
        turn, turns = (worker.id, worker.num_workers) if worker else (0, 1)
        plan = Plan(self._view, 1, False, 0, "keep", find_ranks(0, 1), None, turn, turns)
        job = budget.divide(plan, self._layout, None, None, Meter()).job
        fetcher, _ = choose(job, Access(unplanned=True))
        assert isinstance(fetcher, Direct)
        self._fetcher = fetcher
        return fetcher

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        """One item; for a slice or a sequence of indices, their batch."""
        if isinstance(index, slice):
            return self._batch(self._rows(np.arange(*index.indices(self._length))))
        if np.ndim(index):
            return self._batch(self._rows(index))
        if not -self._length <= (row := operator.index(index)) < self._length:
            raise self._outside(row)
        return _items(self._batch(np.array([row % self._length], np.int64)), 1)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """These items, read together."""
        if not len(indices):
            return []
        batch = self._batch(self._rows(indices))
        # Taking the batch apart for the default collate function to join is most of the work.
        fetcher = callers.fetcher(sys._getframe(1))
        if fetcher is not None and fetcher.collate_fn is data.default_collate:
            try:
                return [_Collated(batch)]
            except _NotCollated:
                pass
        return _items(batch, len(indices))

    def _rows(self, indices: Any) -> np.ndarray:
        rows = np.asarray(indices)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not rows.size:
            raise TypeError(f"indices must be one or more whole numbers, not {indices!r:.100}")
        few = len(rows) < 64  # NumPy takes microseconds to start
        low, high = (min(f := rows.tolist()), max(f)) if few else (int(rows.min()), int(rows.max()))
        if low < -self._length or high >= self._length:
            raise self._outside(low if low < -self._length else high)
        rows = np.ascontiguousarray(rows, np.int64)
        return rows % self._length if low < 0 else rows

    def _outside(self, row: int) -> IndexError:
        return IndexError(f"there is no row {row}: the source has {self._length:,} rows")

    def _deliver(self, rows: np.ndarray, seed: int) -> list[list[Any]]:
        if self._arrays is not None:
            return [[array.take(rows, 0)] for array in self._arrays]
        fetcher, count = self._fetcher or self._open(), len(rows)
        stored, job = self._view.locate(rows), fetcher.job

        def place(index: int) -> str:
            return job.reader.place(int(stored[index]))

        chunk = Chunk(rows, [0, count], count, seed, 0, np.empty, place, job.meter.count)
        return self._layout.deliver(fetcher.fetch(stored, 0, np.empty), chunk)

    def _batch(self, rows: np.ndarray) -> Any:
        # DataLoader seeds this generator in each worker and epoch, and trainers save its state.
        seed = int(torch.randint(1 << 62, (), device="cpu")) if self._random else 0
        layout, values = self._layout, self._deliver(rows, seed)
        if self._transform is None:
            return layout.assemble(list(map(_TENSORS.convert, values)))[0]
        batch = self._transform(layout.assemble(values)[0], np.random.default_rng(seed))
        return finish(batch, len(rows), _TENSORS)

    def __repr__(self) -> str:
        return f"<rowdeal.torch.Dataset of {self._length:,} rows>"

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | dict.fromkeys(["_layout", "_fetcher", "_arrays", "_shared"])
        if callers.worker_starter() is not None:
            state["_view"] = self._shared = self._shared or SharedView(self._view)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._bind()


def _items(batch: Any, count: int) -> list[Any]:
    """The batch's rows, each in the shape of the batch."""
    if isinstance(batch, Ragged):
        return [batch.values[start:stop] for start, stop in pairwise(batch.offsets.tolist())]
    if isinstance(batch, Mapping):
        rows = _items(tuple(batch.values()), count)
        return list(map(dict, map(zip, repeat(tuple(batch)), rows)))
    if isinstance(batch, tuple) and batch:
        parts = zip(*(_items(part, count) for part in batch), strict=True)
        return list(map(batch._make, parts) if hasattr(batch, "_make") else parts)
    if isinstance(batch, list):
        return batch
    return list(batch.unbind()) if torch.is_tensor(batch) and batch.ndim else [batch] * count


class _NotCollated(Exception):
    """The default collate function would make something else of these items."""


class _Collated:
    """A batch as the default collate function would make it, which that function passes on."""

    def __init__(self, batch: Any) -> None:
        self.batch = _as_collated(batch)


def _as_collated(value: Any, strings: type = list) -> Any:
    if isinstance(value, torch.Tensor) and value.ndim:
        return value
    if isinstance(value, dict):
        return {key: _as_collated(part) for key, part in value.items()}
    if isinstance(value, tuple) and not isinstance(value, Ragged):
        parts = [_as_collated(part, tuple) for part in value]
        return value._make(parts) if hasattr(value, "_make") else parts
    if isinstance(value, list) and isinstance(value[0], str | bytes):
        return strings(value)
    raise _NotCollated


default_collate_fn_map[_Collated] = lambda items, *, collate_fn_map: items[0].batch
