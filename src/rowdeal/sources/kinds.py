"""Which reader opens which kind of data. Libraries are recognised without importing them."""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources import memory
from rowdeal.sources.limits import check_schema, check_width
from rowdeal.sources.reader import Reader
from rowdeal.sources.zipped import ZipReader

# (module, class, the function under rowdeal.sources that opens it); the first match wins.
_LIBRARIES = [
    ("pandas", "DataFrame", "frames.open_frame"),
    ("pandas", "Series", "frames.open_series"),
    ("torch", "Tensor", "memory.open_tensor"),
    ("lance", "LanceDataset", "lance.open_dataset"),
    ("lancedb.table", "Table", "lance.open_lancedb"),
    ("polars", "DataFrame", "libraries.open_polars_frame"),
    ("polars", "Series", "libraries.open_polars_series"),
    ("polars", "LazyFrame", "libraries.open_polars_query"),
    ("duckdb", "DuckDBPyConnection", "libraries.open_duckdb_result"),
    ("datasets", "Dataset", "libraries.HuggingFaceReader"),
    ("pyarrow.dataset", "Dataset", "libraries.open_arrow_dataset"),
    ("pyarrow.dataset", "Scanner", "libraries.open_scanner"),
    ("dask.array", "Array", "graphs.DaskReader"),
    ("dask.dataframe", "DataFrame", "graphs.DaskReader"),
    ("dask.dataframe", "Series", "graphs.DaskReader"),
    ("xorbits.core.data", "DataRef", "graphs.XorbitsReader"),
    ("zarr", "Array", "chunked.ZarrReader"),
    ("zarr", "Group", "chunked.open_zarr_group"),
    ("h5py", "Dataset", "chunked.Hdf5Reader"),
    ("h5py", "Group", "chunked.open_hdf5_group"),
]
_PICK_A_SPLIT = 'pick one split of the Hugging Face data set, such as data["train"]'
_REFUSED = [
    ("datasets", "DatasetDict", _PICK_A_SPLIT),
    ("datasets", "IterableDatasetDict", _PICK_A_SPLIT + ", and load it without streaming=True"),
    ("datasets", "IterableDataset", "it has no row numbers: load it without streaming=True"),
    ("ray.data", "Dataset", "pass rowdeal.ray.distribute(dataset)"),
    (
        "builtins",
        "list",
        "a list holds paths; pass arrays as a tuple, or rows as one array or table",
    ),
]


def open_reader(
    data: Any, format: str | None, version: Any, storage_options: Mapping[str, Any] | None
) -> Reader:
    if paths := _paths(data):
        from rowdeal.sources.files import open_paths

        reader = open_paths(paths, format, version, storage_options)
    else:
        refuse_options(data, format=format, version=version, storage_options=storage_options)
        reader = _open_object(data)
    check_schema(reader.schema, reader.name(0))
    return reader


def refuse_options(data: Any, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise TypeError(f"{name} applies to paths, not to a {type(data).__name__}")


def _is_a(data: Any, module: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _paths(data: Any) -> list[str] | None:
    items = data if isinstance(data, list | tuple) else [data]
    if isinstance(data, list) and not data:
        raise DataError("the list of paths is empty")
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [os.fsdecode(item) for item in items]
    return None


def _open_object(data: Any) -> Reader:
    if isinstance(data, np.ndarray):
        return memory.open_array(data)
    if isinstance(data, pa.Table):
        return memory.open_table(data)
    if isinstance(data, pa.RecordBatch):
        return memory.open_table(pa.Table.from_batches([data]))
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return memory.open_arrow_array(data)
    for module, name, opener in _LIBRARIES:
        if _is_a(data, module, name):
            ours, function = opener.split(".")
            return getattr(import_module(f"rowdeal.sources.{ours}"), function)(data)
    for module, name, remedy in _REFUSED:
        if _is_a(data, module, name):
            raise TypeError(f"cannot read this {name}: {remedy}")
    if _is_a(data, "deltalake", "DeltaTable"):
        return open_reader(data.table_uri, "delta", data.version(), data._storage_options)
    if isinstance(data, Mapping | tuple):
        check_width(len(data))
        items = enumerate(data) if isinstance(data, tuple) else data.items()
        members = {key: _open_member(key, value) for key, value in items}
        return ZipReader(members, isinstance(data, tuple))
    if hasattr(data, "__arrow_c_stream__"):
        from rowdeal.sources.libraries import open_stream

        return open_stream(data)
    if hasattr(data, "__arrow_c_array__"):
        array = pa.array(data)
        is_batch = pa.types.is_struct(array.type)
        return _open_object(pa.RecordBatch.from_struct_array(array) if is_batch else array)
    if hasattr(data, "__array__"):
        return memory.open_array(np.asarray(data))
    raise TypeError(
        f"cannot read a {type(data).__name__}: pass a path, a table, a dataframe, an array, or a "
        "dict or tuple of arrays"
    )


def _open_member(key: Any, value: Any) -> Reader:
    if isinstance(value, str | os.PathLike):
        raise TypeError(f"entry {key!r} is a path or text: a dict or tuple holds arrays and tables")
    if isinstance(value, list | range):
        return memory.open_array(np.fromiter(value, object, len(value)))
    try:
        return _open_object(value)
    except (DataError, TypeError) as error:
        raise type(error)(f"entry {key!r}: {error}") from error
