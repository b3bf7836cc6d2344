"""The hand-written code that rowdeal is set beside."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal import Ragged

#: Row numbers to a batch.
Take = Callable[[Any], Any]

_rng = np.random.default_rng(0)


def matrix(table: pa.Table) -> np.ndarray:
    """Columns of one type as a row-major matrix, filled in pieces that stay in the CPU's cache."""
    dtype = table.field(0).type.to_pandas_dtype()
    whole, start = np.empty(table.shape, dtype), 0
    for batch in table.to_batches(max((1 << 17) // table.num_columns, 256)):
        whole[start : start + len(batch)] = batch.to_tensor()
        start += len(batch)
    return whole


def vectors(column: pa.ChunkedArray) -> np.ndarray:
    """A column of fixed-size lists as a matrix."""
    values = np.concatenate([chunk.flatten().to_numpy() for chunk in column.chunks])
    return values.reshape(len(column), -1)


def ragged(lists: pa.ListArray) -> Ragged:
    """The values and int64 offsets of lists that `take` has just made."""
    return Ragged(lists.values.to_numpy(), lists.offsets.to_numpy().astype(np.int64))


def shuffled(take: Take, rows: int, batch_size: int) -> Iterator[Any]:
    """One epoch."""
    order = _rng.permutation(rows)
    for start in range(0, rows, batch_size):
        yield take(order[start : start + batch_size])


def index_select(tensors: Sequence[Any], batch_size: int) -> Iterator[tuple[Any, ...]]:
    """One epoch of PyTorch tensors."""
    import torch

    for rows in torch.randperm(len(tensors[0])).split(batch_size):
        yield tuple([tensor.index_select(0, rows) for tensor in tensors])


def check(ours: Any, theirs: Any) -> None:
    """Raise unless both batches hold the same values in the same types."""
    if isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            check(*pair)
    elif isinstance(ours, pa.RecordBatch):
        assert ours.equals(theirs), "the record batches differ"
    elif hasattr(ours, "iloc"):  # our integers are nullable wherever the schema allows nulls
        assert ours.astype(theirs.dtypes).equals(theirs.reset_index(drop=True)), "the frames differ"
    elif isinstance(ours, list):
        assert list(ours) == list(theirs), "the strings differ"
    else:
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)
