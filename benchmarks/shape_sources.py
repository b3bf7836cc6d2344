"""Each kind of source: how a table gets there, and how its own library reads the rows back."""

import json
from collections.abc import Callable
from importlib import import_module as library
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.shape_data import Data


class Kind(NamedTuple):
    #: The rows from what the user holds, as a table or, if `is_array`, as one array.
    read: Callable[[Any], Any]
    #: Writes the rows to a file of this name. Without it the source lies in memory.
    file: tuple[str, Callable[[Any, str], object]] | None = None
    #: What the user holds, from the file's path or the rows.
    open: Callable[[Any], Any] = lambda source: source
    is_array: bool = False


def _write_json(table: pa.Table, path: str) -> None:
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


def _write_hdf5(array: np.ndarray, path: str) -> None:
    with library("h5py").File(path, "w") as file:
        file["x"] = array


def _write_zarr(array: np.ndarray, path: str) -> None:
    library("zarr").create_array(path, data=array, chunks=(-(-len(array) // 16), *array.shape[1:]))


def _whole(array: Any) -> np.ndarray:
    return np.asarray(array[:])


def _duckdb(table: pa.Table) -> Any:
    connection = library("duckdb").connect()
    connection.from_arrow(table).create("rows")
    return connection.table("rows")


KINDS = {
    "parquet": Kind(pq.read_table, ("x.parquet", pq.write_table)),
    "ipc": Kind(pyarrow.feather.read_table, ("x.arrow", pyarrow.feather.write_feather)),
    "csv": Kind(pyarrow.csv.read_csv, ("x.csv", pyarrow.csv.write_csv)),
    "jsonl": Kind(pyarrow.json.read_json, ("x.jsonl", _write_json)),
    "lance": Kind(
        lambda path: library("lance").dataset(path).to_table(),
        ("x.lance", lambda table, path: library("lance").write_dataset(table, path)),
    ),
    "delta": Kind(
        lambda path: library("deltalake").DeltaTable(path).to_pyarrow_table(),
        ("x", lambda table, path: library("deltalake").write_deltalake(path, table)),
    ),
    "npy": Kind(np.load, ("x.npy", lambda array, path: np.save(path, array)), is_array=True),
    "zarr": Kind(_whole, ("x.zarr", _write_zarr), lambda p: library("zarr").open_array(p), True),
    "hdf5": Kind(_whole, ("x.h5", _write_hdf5), lambda p: library("h5py").File(p)["x"], True),
    "numpy": Kind(_whole, is_array=True),
    "dask": Kind(_whole, None, lambda a: library("dask.array").from_array(a, {0: "4MiB"}), True),
    "table": Kind(lambda table: table),
    "pandas": Kind(pa.Table.from_pandas, open=pa.Table.to_pandas),
    "polars": Kind(lambda frame: frame.to_arrow(), open=lambda t: library("polars").from_arrow(t)),
    "duckdb": Kind(lambda relation: relation.to_arrow_table(), open=_duckdb),
    "hugging_face": Kind(
        lambda dataset: dataset.data.table,
        open=lambda table: library("datasets").Dataset(table, fingerprint="rows"),
    ),
}


def source(name: str, data: Data) -> Any:
    """The data as a user of this kind of source holds it."""
    kind = KINDS[name]

    def rows() -> Any:
        table = pq.read_table(data.path())
        return data.hold(table) if kind.is_array else table

    if kind.file is None:
        return kind.open(rows())
    file, write = kind.file
    folder = workloads.stored(lambda at: write(rows(), f"{at}/{file}"), f"shape_{data.name}_{name}")
    return kind.open(f"{folder()}/{file}")
