"""TensorFlow, JAX and the map-style data set."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import rowdeal
from benchmarks import by_hand, workloads
from benchmarks.harness import SCALE, Result, case, fresh, rate, scaled, side_by_side, sustained
from benchmarks.workloads import BATCH

STACKED = (rowdeal.stack(workloads.FEATURES), "label")
#: How long a loader runs whose every batch costs the same, if its epoch would take minutes.
SECONDS = max(2 * SCALE, 0.3)
#: Rows and batch size of the shapes that nothing was tuned for. None is all of clicks.
SHAPES = [(1000, 32), (scaled(20_000, 1000), 1), (scaled(500_000), 32), (None, scaled(1_000_000))]

#: (source, features, labels, batch size) to our rate and the baseline's.
Compare = Callable[[Any, np.ndarray, np.ndarray, int], list[float]]


def repeated(epoch: Callable[[], Any]) -> float:
    """The rate of hand-written epochs, over as many as fill a moment."""
    start, rows = time.perf_counter(), 0
    while not rows or time.perf_counter() - start < 0.2:
        rows += sum(len(labels) for _, labels in epoch())
    return rows / (time.perf_counter() - start)


def tf_data(source: Any, features: np.ndarray, labels: np.ndarray, size: int) -> list[float]:
    import tensorflow as tf

    from rowdeal.tensorflow import Loader

    x, y, count = tf.constant(features), tf.constant(labels), len(labels)

    def epoch(_: Any) -> Any:
        order = tf.random.shuffle(tf.range(count))
        starts = tf.data.Dataset.range(0, count, size, output_type=tf.int32)

        def gather(start: Any) -> Any:
            rows = order[start : start + size]
            return tf.gather(x, rows), tf.gather(y, rows)

        return starts.map(gather, num_parallel_calls=tf.data.AUTOTUNE)

    theirs = tf.data.Dataset.range(1).flat_map(epoch).prefetch(tf.data.AUTOTUNE)
    with Loader(source, size, columns=STACKED) as loader:
        ours = loader.as_dataset()
        return side_by_side(lambda: sustained(ours, 0.2), lambda: repeated(lambda: theirs))


def tf_eager(source: Any, features: np.ndarray, labels: np.ndarray, size: int) -> list[float]:
    import tensorflow as tf

    from rowdeal.tensorflow import Loader

    return indexing(Loader(source, size, columns=STACKED), tf.constant, features, labels, size)


def jax_arrays(source: Any, features: np.ndarray, labels: np.ndarray, size: int) -> list[float]:
    import jax

    from rowdeal.jax import Loader

    arrays = features.astype(np.int32), labels.astype(np.float32)  # the types that JAX holds
    return indexing(Loader(source, size, columns=STACKED), jax.device_put, *arrays, size)


def indexing(loader: Any, put: Any, x: np.ndarray, y: np.ndarray, size: int) -> list[float]:
    def epoch() -> Iterator[Any]:
        return by_hand.shuffled(lambda rows: (put(x[rows]), put(y[rows])), len(y), size)

    with loader:
        return side_by_side(lambda: sustained(loader, 0.2), lambda: repeated(epoch))


def map_style(source: Any, features: np.ndarray, labels: np.ndarray, size: int) -> list[float]:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    from rowdeal.torch import Dataset

    def measure(dataset: Any) -> float:
        # The first batch waits for the sampler's permutation, which an epoch would spread.
        batches = map(tuple, DataLoader(dataset, size, shuffle=True))
        next(batches)
        return rate(batches, SECONDS)

    datasets = Dataset(source, STACKED), TensorDataset(*map(torch.tensor, (features, labels)))
    return side_by_side(*(functools.partial(measure, dataset) for dataset in datasets))


def on_clicks(compare: Compare, shapes: list[tuple[int | None, int]]) -> list[list[float]]:
    whole, found = pq.read_table(workloads.clicks()), []
    for rows, size in shapes:
        table = whole.slice(0, rows)
        features = by_hand.matrix(table.select(workloads.FEATURES))
        source = workloads.clicks() if rows is None else table
        found.append(compare(source, features, table["label"].to_numpy(), size))
    return found


def results(compare: Compare, what: str, against: str, target: float) -> Iterator[Result]:
    """Each framework has a process of its own, since its idle threads would slow the next."""
    shapes = [(None, BATCH), *SHAPES]
    rates = fresh(on_clicks, compare, shapes)
    for (rows, size), (ours, theirs) in zip(shapes, rates, strict=True):
        data = "clicks" if rows is None else f"{rows:,} rows of clicks"
        least = target if size == BATCH else 1
        yield Result(f"{what}, {data}, batches of {size:,}", ours, theirs, against, at_least=least)


@case
def as_dataset() -> Iterator[Result]:
    return results(tf_data, "`as_dataset()`", "a `tf.gather` pipeline in memory", 3)


@case
def tensorflow_loader() -> Iterator[Result]:
    return results(tf_eager, "TensorFlow loader", "NumPy indexing + `tf.constant`", 1)


@case
def jax_loader() -> Iterator[Result]:
    return results(jax_arrays, "JAX loader", "NumPy indexing + `device_put`", 2)


@case
def torch_dataset() -> Iterator[Result]:
    return results(map_style, "`DataLoader(Dataset)`, shuffled", "`DataLoader(TensorDataset)`", 5)
