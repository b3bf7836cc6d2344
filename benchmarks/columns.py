"""Lists, categories, wide rows and Lance."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import rowdeal.torch
from benchmarks import by_hand, others, workloads
from benchmarks.harness import Result, case, rate, shared, side_by_side, sustained
from benchmarks.workloads import BATCH, CATEGORIES, DENSE, HISTORIES


def _beside(loader: Any, rows: int, batch_size: int, *takes: by_hand.Take) -> list[float]:
    """The loader's rate, and that of an epoch of each `take`, which must give the same batches."""
    with loader:
        for take in takes:
            by_hand.check(next(iter(loader)), take(loader.row_indices(0, 0)))
        epochs = [lambda t=take: rate(by_hand.shuffled(t, rows, batch_size), 1.0) for take in takes]
        return side_by_side(lambda: sustained(loader), *epochs)


@case
def tokens() -> Result:
    lists = pq.read_table(workloads.tokens())["tokens"].combine_chunks()

    def take(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        taken = lists.take(rows)
        lengths = np.diff(taken.offsets.to_numpy())
        mask = np.arange(lengths.max(), dtype=np.int32) < lengths[:, None]
        padded = np.zeros(mask.shape, np.int32)
        padded[mask] = taken.values.to_numpy()
        return torch.from_numpy(padded), torch.from_numpy(mask)

    columns = rowdeal.padded("tokens"), rowdeal.mask("tokens")
    loader = rowdeal.torch.Loader(workloads.tokens(), 256, columns=columns)
    ours, theirs = _beside(loader, len(lists), 256, take)
    what = "tokens, padded, with their mask, batches of 256"
    return Result(what, ours, theirs, "Arrow `take` + NumPy mask", at_least=3)


@case
def recommender() -> Iterator[Result]:
    import polars

    table = pq.read_table(workloads.recommender()).combine_chunks()
    vocabularies = {name: pc.unique(table[name]) for name in CATEGORIES}
    for name, words in vocabularies.items():
        codes = pc.index_in(table[name], words).cast(pa.int64())
        table = table.set_column(table.schema.get_field_index(name), name, codes)
    (records,), frame = table.to_batches(), polars.from_arrow(table)

    def tensors(arrays: list[np.ndarray], histories: list[pa.ListArray]) -> tuple[Any, ...]:
        lists = (tuple(map(torch.from_numpy, by_hand.ragged(column))) for column in histories)
        return (*map(torch.from_numpy, arrays), *lists)

    def matrices(batch: pa.RecordBatch) -> list[np.ndarray]:
        dense = batch.select(DENSE).to_tensor(null_to_nan=True).to_numpy()
        return [dense, batch.select(CATEGORIES).to_tensor().to_numpy(), batch["label"].to_numpy()]

    def with_arrow(rows: np.ndarray) -> tuple[Any, ...]:
        batch = records.take(rows)
        return tensors(matrices(batch), [batch[name] for name in HISTORIES])

    def with_polars(rows: np.ndarray) -> tuple[Any, ...]:
        batch = frame[rows]
        arrays = [batch[names].to_numpy(order="c") for names in (DENSE, CATEGORIES)]
        histories = [batch[name].to_arrow() for name in HISTORIES]
        return tensors([*arrays, batch["label"].to_numpy()], histories)

    stacked = matrices(records)

    def row_major(rows: np.ndarray) -> tuple[Any, ...]:
        arrays = [array.take(rows, axis=0) for array in stacked]
        return tensors(arrays, [records[name].take(rows) for name in HISTORIES])

    codes = [rowdeal.category(name, words.to_pylist()) for name, words in vocabularies.items()]
    columns = (rowdeal.stack(DENSE), rowdeal.stack(codes), "label", *HISTORIES)
    loader = rowdeal.torch.Loader(workloads.recommender(), BATCH, columns=columns)
    ours, arrow, polar, best = _beside(
        loader, len(table), BATCH, with_arrow, with_polars, row_major
    )
    what = "recommender rows: 13 floats with nulls, 26 categories, 3 lists"
    faster = "Arrow `take`" if arrow > polar else "Polars `gather`"
    yield Result(what, ours, max(arrow, polar), f"{faster}, the faster peer, on codes", at_least=3)
    yield Result("the same", ours, best, "NumPy `take` on ready matrices, Arrow `take` on lists")


def _matrix(what: str, path: str, columns: Any, matrix: np.ndarray) -> Result:
    tensors = (torch.from_numpy(matrix),)
    with rowdeal.torch.Loader(path, 1024, columns=columns) as loader:
        by_hand.check(next(iter(loader)), matrix[loader.row_indices(0, 0)])
        ours, theirs = side_by_side(
            lambda: sustained(loader, 0.4),
            lambda: rate(by_hand.index_select(tensors, 1024)),
            rounds=5,
        )
    return Result(f"{what}, batches of 1,024", ours, theirs, "torch `index_select`", at_least=1.3)


@case
def wide() -> Result:
    path, columns = workloads.wide(), rowdeal.stack(workloads.WIDE)
    matrix = by_hand.matrix(pq.read_table(path))
    return _matrix("1,000 float32 columns, stacked", path, columns, matrix)


@case
def embedding() -> Result:
    path = workloads.embeddings()
    matrix = by_hand.vectors(pq.read_table(path)["embedding"])
    return _matrix("a 768-wide embedding", path, "embedding", matrix)


@case
def lance() -> Result:
    with rowdeal.torch.Loader(workloads.clicks_lance(), BATCH) as loader:
        ours, theirs = side_by_side(lambda: sustained(loader), others.lance_dataset_epochs())
    shared("lance-dataset", lambda: theirs)
    what = "clicks from Lance, later epochs, a dict of 21 columns"
    return Result(what, ours, theirs, "`LanceDataset`, which only reorders batches", at_least=8)
