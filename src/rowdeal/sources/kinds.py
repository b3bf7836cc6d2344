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
    check_schema(reader.schema, reader.name(0) if len(reader) else "the data")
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
    if isinstance(data, Mapping | tuple):
        check_width(len(data))
        items = enumerate(data) if isinstance(data, tuple) else data.items()
        members = {key: _open_member(key, value) for key, value in items}
        return ZipReader(members, isinstance(data, tuple))
    if hasattr(data, "__array__"):
        return memory.open_array(np.asarray(data))
    raise TypeError(f"cannot read a {type(data).__name__}")


def _open_member(key: Any, value: Any) -> Reader:
    if isinstance(value, list | range):
        return memory.open_array(np.fromiter(value, object, len(value)))
    try:
        return _open_object(value)
    except (DataError, TypeError) as error:
        raise type(error)(f"entry {key!r}: {error}") from error
