"""Dask and Xorbits arrays, frames and series: computed by their library, chunk by chunk."""

import os
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowdeal.errors import DataError
from rowdeal.sources.blocks import BlockReader, fixed_row_bytes
from rowdeal.sources.memory import MemoryReader, open_array
from rowdeal.sources.reader import partitions_of

_XORBITS_LOCK = threading.Lock()  # building its graphs sets state that all threads share


class DaskReader(BlockReader):
    def __init__(self, data: Any) -> None:
        from dask.base import get_scheduler

        self.label = f"the Dask {type(data).__name__}"
        self._is_array = not hasattr(data, "map_partitions")
        self.fork_safe = get_scheduler() is None  # else there may be a connection to a cluster
        if self._is_array:
            self._data = data.copy()
            if np.isnan(data.size):
                self._data.compute_chunk_sizes()
            fixed_row_bytes(self._data)
            self._set_partitions(self._data.chunks[0])
            empty = np.empty((0, *self._data.shape[1:]), data.dtype)
        else:
            # A shuffle orders a partition's rows anew each time that it runs, so it runs once.
            steps = data.optimize(fuse=False).expr.walk()
            self.repeatable = not any(_is_shuffle(step) for step in steps)
            self._data = data.copy() if self.repeatable else data.persist()
            self._set_partitions(np.atleast_1d(self._data.map_partitions(len).compute()))
            empty = _empty_like(self._data._meta)
        self._describe(_open_block(empty))

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle  # graphs hold lambdas

        return {**vars(self), "_data": cloudpickle.dumps(self._data)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _data=pickle.loads(state["_data"]), _process=os.getpid())

    def _block(self, start: int, stop: int, columns: Sequence[str] | None) -> MemoryReader:
        from dask.base import get_scheduler

        # The loader's threads are the parallelism, and Dask's own pool hangs in a forked child.
        scheduler = get_scheduler() or "synchronous"
        if self._is_array:
            return open_array(self._data[start:stop].compute(scheduler=scheduler))
        partition = self.partition_of(start)
        first, end = self.starts[partition : partition + 2].tolist()
        block = _only(self._data, columns).partitions[partition].compute(scheduler=scheduler)
        if len(block) != end - first:
            raise DataError(
                f"partition {partition} of {self.label} had {end - first:,} rows and now has "
                f"{len(block):,}: if it is random, pass its persist(); else open it again"
            )
        return _open_block(block.iloc[start - first : stop - first])


class XorbitsReader(BlockReader):
    repeatable = False
    fork_safe = False

    def __init__(self, data: Any) -> None:
        import xorbits

        self.label = "the Xorbits data"
        if not hasattr(data, "shape") or not data.ndim:
            raise DataError("Xorbits data must be a tensor, frame or series with an axis of rows")
        xorbits.run(data)  # its chunks stay in the cluster
        self._data = data
        self._is_array = not hasattr(data, "iloc")
        rows = int(data.shape[0])
        empty = self._open(0, 0, None)
        size = self._open(0, min(rows, 16), None).row_bytes(empty.schema.names)
        step = int(min(max((32 << 20) // max(size, 1), 1), 1 << 20))
        self._set_partitions(partitions_of(rows, step))
        self._describe(empty)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("Xorbits data belongs to this process's session and cannot be pickled")

    def _block(self, start: int, stop: int, columns: Sequence[str] | None) -> MemoryReader:
        return self._open(start, stop, columns)

    def _open(self, start: int, stop: int, columns: Sequence[str] | None) -> MemoryReader:
        with _XORBITS_LOCK:
            if self._is_array:
                return open_array(self._data[start:stop].to_numpy())
            return _open_block(self._data.iloc[start:stop].to_pandas())


def _is_shuffle(step: Any) -> bool:
    return any(word in type(step).__name__ for word in ("Shuffle", "P2P"))


def _only(frame: Any, columns: Sequence[str] | None) -> Any:
    if columns is None or frame.ndim == 1:
        return frame
    wanted = set(columns)
    return frame[[name for name in frame.columns if str(name) in wanted]]


def _empty_like(meta: Any) -> Any:
    """Dask's empty frame or series, less the placeholder that it has for unknown categories."""
    import pandas as pd
    from dask.dataframe.utils import UNKNOWN_CATEGORIES

    def known(dtype: Any) -> Any:
        unknown = UNKNOWN_CATEGORIES in getattr(dtype, "categories", ())
        return pd.CategoricalDtype(pd.Index([], object), dtype.ordered) if unknown else dtype

    if meta.ndim == 1:
        return meta.astype(known(meta.dtype))
    return meta.astype({name: known(dtype) for name, dtype in meta.dtypes.items()})


def _open_block(block: Any) -> MemoryReader:
    if isinstance(block, np.ndarray):
        return open_array(block)
    from rowdeal.sources.frames import open_frame, open_series

    return open_frame(block) if block.ndim == 2 else open_series(block)
