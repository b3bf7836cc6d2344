"""Splits, weights, mixtures and packing."""

import glob
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.dataset
import pyarrow.parquet as pq

import rowdeal
from benchmarks import starts, workloads
from benchmarks.harness import Result, case, fresh, rate, side_by_side, sustained

LENGTH, ROWS, SEPARATOR = 2048, 32, 0
PEER_SECONDS = 4.0


def against_plain(what: str, source: rowdeal.Source, target: float | None = 0.6) -> Result:
    import rowdeal.torch

    def loader(data: Any) -> rowdeal.Loader:
        return rowdeal.torch.Loader(data, workloads.BATCH, columns=starts.STACKED)

    with loader(source) as viewed, loader(workloads.clicks()) as plain:
        ours, theirs = side_by_side(lambda: sustained(viewed, 0.5), lambda: sustained(plain, 0.5))
    return Result(f"clicks, {what}", ours, theirs, "the plain loader", at_least=target)


def clicks() -> rowdeal.Source:
    return rowdeal.open(workloads.clicks())


@case
def split() -> Result:
    return against_plain("the larger part of `split(0.9, 0.1)`", clicks().split(0.9, 0.1)[0])


@case
def balanced() -> Result:
    return against_plain("`balanced` over 1,216 classes", clicks().balanced("id9"))


@case
def weighted() -> Result:
    return against_plain("`weighted` by a float column", clicks().weighted("label"), None)


@case
def mix_of_files() -> Result:
    files = sorted(glob.glob(f"{workloads.clicks()}/*.parquet"))
    mixed = rowdeal.mix([files[:5], files[5:8], files[8:]], [0.3, 0.3, 0.4])
    return against_plain("a `mix` of three sets of files", mixed)


@case
def mix_of_parts() -> Result:
    mixed = rowdeal.mix(clicks().split(0.5, 0.3, 0.2), [0.3, 0.3, 0.4])
    return against_plain("a `mix` of the three parts of a `split`", mixed)


@workloads.stored
def tokens_flat(folder: Path) -> None:
    """The tokens as two arrays to map: the quickest source that Grain can be given."""
    lists = pq.read_table(workloads.tokens())["tokens"].combine_chunks()
    np.save(folder / "values.npy", lists.values.to_numpy())
    np.save(folder / "offsets.npy", lists.offsets.to_numpy())


@workloads.stored
def tokens_lancedb(folder: Path) -> None:
    import lancedb

    rows = pyarrow.dataset.dataset(workloads.tokens()).scanner().to_reader()
    lancedb.connect(folder).create_table("tokens", rows)


class MappedDocuments:
    """Pickled as its path, so that Grain's workers map the same files."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._values = np.asarray(np.load(f"{folder}/values.npy", mmap_mode="r"))
        self._offsets = np.load(f"{folder}/offsets.npy").tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedDocuments, (self._folder,)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        # As if the separators had been stored with the documents.
        return {"tokens": self._values[self._offsets[index] : self._offsets[index + 1]]}


def running(batches: Iterable[Any]) -> float:
    """Tokens a second, once the workers have started and their queues are drained."""
    batches = iter(batches)
    next(batches)
    rate(batches, PEER_SECONDS / 4)
    return rate(batches, PEER_SECONDS) * LENGTH


def grain_rate(workers: int) -> float:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # its workers read absl's flags
    documents = grain.MapDataset.source(MappedDocuments(tokens_flat())).shuffle(seed=0).repeat()
    # Threads only slow a source that lies in memory.
    stream = documents.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packed = grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"tokens": LENGTH})
    batches = packed.batch(ROWS)
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, 4))
    return running(batches)


def lancedb_rate(workers: int) -> float:
    import lancedb
    from lancedb.streaming import StreamingDataset
    from torch.utils.data import DataLoader

    table = lancedb.connect(tokens_lancedb()).open_table("tokens")
    splits = max(workers, 1)
    # Its iterator hangs if it ends with documents unread. So the budget has room for all, the
    # padding counts as tokens, and the epoch runs to its end.
    tokens = int(np.load(f"{tokens_flat()}/offsets.npy")[-1]) + len(table)
    dataset = StreamingDataset(
        table,
        num_splits=splits,
        columns=["tokens"],
        read_batch_size=1024,
        pack_sequences=LENGTH,
        eos_id=SEPARATOR,
        pad_id=-1,
        blocks_per_epoch=(int(tokens * 1.02) // LENGTH // splits + 8) * splits,
    )
    spawn = {"multiprocessing_context": "spawn", "persistent_workers": True} if workers else {}
    batches = iter(
        DataLoader(dataset, ROWS, num_workers=workers, timeout=60 * bool(workers), **spawn)
    )
    for _ in range(splits):  # each worker has started
        next(batches)
    return rate(batches) * LENGTH


@case
def packed() -> Iterator[Result]:
    import rowdeal.torch
    from rowdeal.host import usable_cores

    tokens_flat(), tokens_lancedb()
    peers = {
        f"{name}, {f'{workers} workers' if workers else 'no workers'}": fresh(measure, workers)
        for name, measure in (("Grain concat-and-split", grain_rate), ("LanceDB", lancedb_rate))
        for workers in (0, usable_cores())
    }
    start = time.perf_counter()
    source = rowdeal.open(workloads.tokens()).packed("tokens", LENGTH, separator=SEPARATOR)
    with rowdeal.torch.Loader(source, ROWS) as loader:
        next(iter(loader))
        note = f"first batch after {time.perf_counter() - start:.1f} s"
        (ours,) = side_by_side(lambda: sustained(loader, 0.5) * LENGTH)
    what = f"tokens, `packed` into rows of {LENGTH:,}, with segments and positions"
    for place, name in enumerate(sorted(peers, key=peers.__getitem__, reverse=True)):
        target = {} if place else {"at_least": 5, "note": note}
        yield Result(what, ours, peers[name], name, "tokens/s", **target)
