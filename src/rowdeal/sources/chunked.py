"""Zarr arrays and HDF5 data sets, and groups of them."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rowdeal.errors import DataError
from rowdeal.sources.blocks import BlockReader, chunk_partitions, fixed_row_bytes
from rowdeal.sources.memory import MemoryReader, open_array
from rowdeal.sources.reader import Reader
from rowdeal.sources.zipped import ZipReader

_READ_AT_ONCE = 16 << 10  # bytes of an unchunked data set that cost as much as one row


class ZarrReader(BlockReader):
    def __init__(self, array: Any) -> None:
        fixed_row_bytes(array)
        self._array = array
        self.label = f"the Zarr array {array.name}"
        self.grain = array.chunks[0]
        self.random_access = self.grain == 1
        self.remote = type(array.store).__name__ in ("FsspecStore", "ObjectStore", "FSStore")
        self._set_partitions(chunk_partitions(array, self.grain))
        self._describe(open_array(np.empty((0, *array.shape[1:]), array.dtype)))

    def _block(self, start: int, stop: int, columns: Sequence[str] | None) -> MemoryReader:
        return open_array(self._array[start:stop])


class Hdf5Reader(BlockReader):
    def __init__(self, dataset: Any) -> None:
        _check_open(dataset)
        unchunked = max(_READ_AT_ONCE // fixed_row_bytes(dataset), 1)
        self._handles = {os.getpid(): dataset}
        self._path, self._key = os.path.abspath(dataset.file.filename), dataset.name
        self.label = f"{self._key} in {self._path}"
        # A file that is open for writing changes when it is closed, though its rows do not.
        fixed = dataset.file.mode == "r" and not dataset.is_virtual and not dataset.external
        self._stamp = _stamp(self._path) if fixed and dataset.file.driver != "core" else None
        self.grain = dataset.chunks[0] if dataset.chunks else unchunked
        self.random_access = self.grain == 1
        self._set_partitions(chunk_partitions(dataset, self.grain))
        self._describe(open_array(np.empty((0, *dataset.shape[1:]), dataset.dtype)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handles": {}}

    def _block(self, start: int, stop: int, columns: Sequence[str] | None) -> MemoryReader:
        import h5py

        if self._stamp and self._stamp != _stamp(self._path):
            raise DataError(f"{self._path} changed since it was opened: open it again")
        dataset = self._handles.get(os.getpid())
        if dataset is None or not dataset.id.valid:  # another process, or the caller closed it
            dataset = self._handles[os.getpid()] = h5py.File(self._path, "r")[self._key]
        text = h5py.check_string_dtype(dataset.dtype)
        if text and text.length is None and text.encoding == "utf-8":
            dataset = dataset.asstr()
        return open_array(dataset[start:stop])

    def identity(self) -> str | None:
        return self._stamp and f"hdf5 {self.label} {self._stamp}"


def open_zarr_group(group: Any) -> Reader:
    def arrays(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        yield from ((prefix + name, array) for name, array in group.arrays())
        for name, child in group.groups():
            yield from arrays(child, f"{prefix}{name}/")

    found = dict(arrays(group, ""))
    return _group({name: ZarrReader(found[name]) for name in sorted(found) if found[name].shape})


def open_hdf5_group(group: Any) -> Reader:
    _check_open(group)
    names: list[str] = []
    group.visit_links(names.append)
    found = {name: group.get(name) for name in sorted(names)}
    return _group({n: Hdf5Reader(item) for n, item in found.items() if getattr(item, "shape", ())})


def _group(members: dict[str, Reader]) -> Reader:
    if not members:
        raise DataError("the group holds no array with an axis of rows")
    return ZipReader(members, is_tuple=False)


def _check_open(item: Any) -> None:
    if not item.id.valid:
        raise DataError("the HDF5 file is closed: call rowdeal.open while it is open")


def _stamp(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    stat = os.stat(path)
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
