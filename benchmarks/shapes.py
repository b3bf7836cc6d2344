"""Shapes that nothing was tuned for.

Every loader, fetcher and source stands beside plain hand-written code in the same memory regime.
Cases are named after the loader, fetcher or source and then the shape, as in "torch_hashes".
"""

import functools
import importlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rowdeal
from benchmarks import by_hand, shape_data, shape_fetchers, shape_sources, starts
from benchmarks.harness import (
    SCALE,
    Result,
    case,
    clear_cache,
    fresh,
    peak_memory,
    rate,
    rows_in,
    side_by_side,
    sustained,
    timed,
)
from benchmarks.results import figure
from benchmarks.shape_data import SHAPES, Shape, taking

SECONDS = max(0.06 * SCALE, 0.01)  # of one turn, unless an epoch takes longer
Epoch = Callable[[], Iterable[Any]]


def add(function: Callable[..., Any], first: str, shapes: Iterable[str]) -> None:
    for name in shapes:
        case(lambda name=name: function(first, SHAPES[name]), f"{first}_{name}")


def _repeated(epoch: Epoch) -> float:
    start, rows = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        rows += sum(map(rows_in, epoch()))
    return rows / (time.perf_counter() - start)


def _beside(what: str, loader: Any, epoch: Epoch, against: str, warm: int = 1) -> Result:
    ours, theirs = side_by_side(
        lambda: sustained(loader, SECONDS), lambda: _repeated(epoch), warm=warm
    )
    return Result(what, ours, theirs, against, at_least=1)


def _map(convert: Callable[[np.ndarray], Any], take: by_hand.Take) -> by_hand.Take:
    def converted(rows: np.ndarray) -> Any:
        batch = take(rows)
        return rowdeal.Ragged(*map(convert, batch)) if isinstance(batch, tuple) else convert(batch)

    return converted


def _by_hand(kind: str, shape: Shape, table: pa.Table) -> tuple[by_hand.Take, str]:
    """The hand-written counterpart of a kind of loader, and its name."""
    if kind == "arrow":
        return table.combine_chunks().to_batches()[0].take, "`RecordBatch.take`"
    if kind == "pandas":
        return table.to_pandas().take, "`DataFrame.take`"
    held = shape.data.hold(table)
    is_list = isinstance(held, pa.Array)
    name = "Arrow `take`" if is_list else "NumPy `take`"
    if not is_list and held.dtype == object:
        return taking(held), f"{name} of ready Python strings"
    if kind == "numpy":
        return taking(held), name
    if kind == "jax":
        import jax

        return _map(jax.device_put, taking(held)), f"{name} + `device_put`"
    if kind == "tensorflow":
        import tensorflow as tf

        return functools.partial(tf.gather, tf.constant(held)), "`tf.gather`"
    import torch

    if is_list:
        return _map(torch.from_numpy, taking(held)), name
    tensor = torch.from_numpy(held)
    return lambda rows: tensor.index_select(0, torch.from_numpy(rows)), "`index_select`"


def resident(kind: str, shape: Shape) -> Result:
    """Later epochs of a kind of loader."""
    module = importlib.import_module("rowdeal" if kind == "numpy" else f"rowdeal.{kind}")
    path, size = shape.data.path(), shape.batch_size
    table = pq.read_table(path)
    rows, (take, against) = len(table), _by_hand(kind, shape, table)
    del table
    columns = None if kind in ("arrow", "pandas") else shape.data.columns
    with module.Loader(path, size, columns=columns, threads=shape.threads) as loader:
        by_hand.check(next(iter(loader)), take(loader.row_indices(0, 0)))
        what = f"{kind} loader, {shape.what}"
        return _beside(what, loader, lambda: by_hand.shuffled(take, rows, size), against)


def map_style(_: str, shape: Shape) -> Result:
    """A `DataLoader` over our data set, and over one that takes each batch in one call."""
    import torch

    import rowdeal.torch

    path, size = shape.data.path(), shape.batch_size
    tensor = torch.from_numpy(shape.data.hold(pq.read_table(path)))

    class Rows(torch.utils.data.TensorDataset):
        def __getitems__(self, rows: list[int]) -> torch.Tensor:
            return tensor[rows]

    theirs = torch.utils.data.DataLoader(Rows(tensor), size, shuffle=True, collate_fn=lambda b: b)
    dataset = rowdeal.torch.Dataset(path, shape.data.columns)
    ours = torch.utils.data.DataLoader(dataset, size, shuffle=True)
    rates = side_by_side(lambda: rate(ours, 4 * SECONDS), lambda: rate(theirs, 4 * SECONDS))
    return Result(f"map-style data set, {shape.what}", *rates, "`__getitems__`", at_least=1)


def out_of_memory(fetcher: str, shape: Shape) -> Result:
    """Later epochs that never hold all the rows."""
    data, parts = shape.data, 8
    if fetcher == "spill":
        options = {"memory": max(pq.read_table(data.path()).nbytes // 3, 2 << 20)}
        epoch, against = shape_fetchers.through_buckets, "two passes through Arrow files"
    else:
        # With more memory than this, later epochs would not read again.
        memory = max(pq.read_table(data.path()).nbytes * 3 // 2, 8 << 20)
        options = {"shuffle": rowdeal.Window(data.rows // parts), "memory": memory}
        epoch, against = shape_fetchers.through_windows, "row groups read and shuffled"
    with rowdeal.Loader(data.path(), shape.batch_size, columns=data.columns, **options) as loader:
        what = f"{fetcher} fetcher, {shape.what}"
        return _by(fetcher, loader, _beside(what, loader, lambda: epoch(shape, parts), against))


def points(first: str, shape: Shape) -> Result:
    kind, size = first.removeprefix("points_"), shape.batch_size
    path = shape_sources.source(kind, shape.data)
    take = shape_fetchers.point_reads(kind, path)
    against = "`take` on a mapped file" if kind == "npy" else "Lance `take`"
    with rowdeal.Loader(path, size, columns=None if kind == "npy" else "x") as loader:
        epoch = functools.partial(by_hand.shuffled, take, len(rowdeal.open(path)), size)
        what = f"point reads from {kind}, {shape.what}"
        return _by("points", loader, _beside(what, loader, epoch, against))


def _by(fetcher: str, loader: rowdeal.Loader, result: Result) -> Result:
    if (chosen := loader.stats()["fetcher"]) != fetcher:
        result.note = f"the {chosen} fetcher was chosen"
    return result


def from_source(first: str, shape: Shape) -> Result:
    """Later epochs, as the target sets start-up aside. The note has the first, from the opening."""
    name, data, size = first.removeprefix("source_"), shape.data, shape.batch_size
    kind = shape_sources.KINDS[name]
    source = data.path() if name == "parquet" else shape_sources.source(name, data)
    latest: dict[str, Any] = {}

    def ours() -> None:
        latest["loader"] = rowdeal.Loader(
            source, size, columns=None if kind.is_array else data.columns
        )
        rate(latest["loader"])

    def theirs() -> None:
        held = kind.read(source) if kind.is_array else data.hold(kind.read(source))
        latest["take"] = taking(held)
        latest["epoch"] = functools.partial(by_hand.shuffled, latest["take"], len(held), size)
        rate(latest["epoch"]())

    def cold() -> float:
        if latest:
            latest.pop("loader").close()
            latest.clear()
        clear_cache()
        return timed(ours)

    slow = data in (shape_data.HUGE_GROUP, shape_data.TINY_FILES)
    starting = side_by_side(cold, lambda: timed(theirs), rounds=1 if slow else 3, warm=0)
    with latest["loader"] as loader:
        by_hand.check(next(iter(loader)), latest["take"](loader.row_indices(loader.epoch, 0)))
        what = f"{name} source, {shape.what}"
        result = _beside(what, loader, latest["epoch"], "NumPy `take`, once read whole", warm=0)
    result.note = "first epoch {} against {}".format(*(figure(s, "s") for s in starting))
    return result


_SEVERAL = ["hashes", "5000_columns", "batch_32"]
_BOTH = [*_SEVERAL, "1000_rows", "one_column", "heavy_tail", "1mb_rows", "batch_1", "batch_million"]
add(resident, "numpy", [*_BOTH, "long_strings", "one_thread"])
add(resident, "torch", _BOTH)
add(resident, "arrow", [*_SEVERAL, "long_strings", "heavy_tail"])
add(resident, "pandas", [*_SEVERAL, "long_strings"])
add(map_style, "map_style", ["hashes", "5000_columns", "batch_32"])
for _fetcher in ("spill", "stream"):
    add(out_of_memory, _fetcher, ["hashes", "long_strings", "heavy_tail", "1mb_rows"])
for _kind in ("lance", "npy"):
    add(points, f"points_{_kind}", ["16kb_rows", "1mb_rows"])
add(from_source, "source_parquet", ["5000_columns", "tiny_files", "huge_group"])
for _kind in shape_sources.KINDS:
    _text = _kind in ("csv", "jsonl")
    add(from_source, f"source_{_kind}", ["few_hashes" if _text else "hashes", "short_column"])


@case
def start_up() -> Iterator[Result]:
    for what, path in (("a Parquet file", shape_data.TINY.path()), ("an array", None)):
        (seconds,) = side_by_side(functools.partial(starts.start_up, path))
        what = f"import and first batch of 1,000 rows from {what}, in a new process"
        yield Result(what, seconds, 1, "the limit", "s", at_most=1)


def growth(_: str, shape: Shape) -> Iterator[Result]:
    """Opening and two epochs, in a new process. "About tenfold" is taken as 12 times."""
    found = []
    fresh(starts.load_libraries)  # compiles the kernels, once per install
    for data in (shape.data.times(10), shape.data):
        clear_cache()
        call = data.path(), shape.batch_size, data.columns
        (seconds,), peak = peak_memory(starts.two_epochs, call)
        found.append((seconds, peak))
    for (what, unit), *pair in zip([("time", "s"), ("peak PSS", "bytes")], *found, strict=True):
        what = f"{what} at ten times the rows, {shape.what}"
        yield Result(what, *pair, "a tenth of the rows", unit, at_most=12)


add(growth, "growth", ["hashes", "one_column", "heavy_tail", "long_strings"])
# These frameworks leave threads behind, so they come last.
add(resident, "jax", ["one_column", "5000_columns", "batch_32"])
add(resident, "tensorflow", _SEVERAL)
