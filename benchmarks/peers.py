"""Other loaders on clicks.

Each delivers the tensors that suit it best, and rowdeal delivers the same. Rates that another
group has measured in this run are used again. The README's chart shows these results.
"""

import functools

from benchmarks import clicks, large, others
from benchmarks.harness import Result, case, shared
from benchmarks.results import figure

_stacked = functools.cache(lambda: clicks.stacked(clicks.BATCH))
_as_dict = functools.cache(clicks.as_dict)


def _matrix(theirs: float, against: str) -> Result:
    return Result("a matrix", shared("rowdeal-matrix", lambda: _stacked()[0]), theirs, against)


def _columns(theirs: float, against: str) -> Result:
    return Result("21 tensors", shared("rowdeal-dict", lambda: _as_dict()[0]), theirs, against)


@case
def by_hand() -> Result:
    return _matrix(shared("index-select", lambda: _stacked()[1]), "hand-written `index_select`")


@case
def data_loader() -> Result:
    return _matrix(others.data_loader(), "torch `DataLoader(TensorDataset)`")


@case
def polars() -> Result:
    return _columns(shared("polars", lambda: _as_dict()[1]), "Polars `sample`")


@case
def ray_materialized() -> Result:
    return _columns(others.ray_materialized(), "Ray Data `random_shuffle`, materialized")


@case
def ray_from_files() -> Result:
    what = f"21 tensors, in {figure(large.SMALL, 'bytes')}"
    against = "Ray Data `random_shuffle`, from files"
    return Result(what, large.spill_rate(), others.ray_from_files(), against)


@case
def hugging_face() -> Result:
    return _columns(others.hugging_face(), "Hugging Face datasets `shuffle`")


@case
def lance_take() -> Result:
    return _columns(others.lance_take(), "Lance `take`")


@case
def lance_dataset() -> Result:
    theirs = shared("lance-dataset", lambda: others.lance_dataset_epochs()())
    return _columns(theirs, "`LanceDataset` (only reorders batches)")
