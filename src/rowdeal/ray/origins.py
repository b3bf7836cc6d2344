"""Where the rows of a distributed source come from, and the tasks that pack a share of them."""

import sys
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from rowdeal.columns.codec import find_dictionaries, has_dictionary, merge_dictionaries
from rowdeal.columns.shreds import Dictionaries
from rowdeal.errors import DataError
from rowdeal.fetch.build import Share, shares
from rowdeal.host import usable_cores
from rowdeal.ray.exchange import RETRIES, results
from rowdeal.ray.holder import PACKING, RAY_DATA, make_job, pack_buffers
from rowdeal.ray.packing import Packing
from rowdeal.ray.reader import Outline
from rowdeal.sources.limits import check_schema
from rowdeal.sources.reader import Reader
from rowdeal.sources.unify import unify
from rowdeal.threads import Stop


class Origin(ABC):
    label: str
    #: Consecutive ranges of rows, each packed by one task.
    shares: list[Share]
    #: Ray may run the tasks again.
    rebuildable = False
    #: How many shares to pack at once; None for as many as keep the nodes busy.
    at_once: int | None = None

    @abstractmethod
    def describe(self, holders: list[Any]) -> tuple[Outline, Packing]:
        """Look at the data. Share i will lie with holders[i]."""

    @abstractmethod
    def pack(self, index: int, holder: Any) -> list[Any]:
        """Start packing a share, after `describe`: references to its buffers and their size."""

    def inputs(self) -> list[Any]:
        """The references that rebuilding needs."""
        return []

    def _options(self, returns: int = 1) -> dict[str, Any]:
        retries = RETRIES if self.rebuildable else 0
        return {"concurrency_group": PACKING, "max_task_retries": retries, "num_returns": returns}


def is_dataset(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def origin_of(reader: Reader) -> Origin:
    if not len(reader):
        raise DataError("the source has no rows, so there is nothing to distribute")
    if reader.in_memory or not reader.repeatable:
        return _Here(reader)
    try:
        sent = ray.put(reader)
    except TypeError:  # such as data of an Xorbits session, which cannot be pickled
        return _Here(reader)
    return _Files(reader, sent)


def _shares(reader: Reader) -> list[Share]:
    return shares(make_job(reader, Packing(reader.schema, {})))


def _outline(reader: Reader) -> Outline:
    unreadable = {}
    for name in [field.name for field in reader.schema if field.type == pa.null()]:
        try:
            reader.take(np.zeros(1, np.int64), [name])
        except DataError as error:
            unreadable[name] = str(error)
    names = [sys.intern(reader.name(partition)) for partition in range(len(reader.starts) - 1)]
    reader.row_bytes(reader.schema.names)  # some readers measure all that are asked for at once
    row_bytes = {name: reader.row_bytes([name]) for name in reader.schema.names}
    return Outline(reader.starts, reader.form, names, row_bytes, unreadable)


class _Here(Origin):
    """Rows that only this process can read. It packs them, so that fewer bytes travel."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self.label, self.shares = reader, reader.name(0), _shares(reader)
        self.at_once = usable_cores() + 1

    def describe(self, holders: list[Any]) -> tuple[Outline, Packing]:
        packing = Packing(self._reader.schema, find_dictionaries(self._reader))
        self._job = make_job(self._reader, packing)
        return _outline(self._reader), packing

    def pack(self, index: int, holder: Any) -> list[Any]:
        buffers = pack_buffers(self._job, self.shares[index])
        return holder.keep.options(**self._options(2)).remote(buffers)


class _Remote(Origin):
    """Rows that the nodes read."""

    _origin: Any

    def _block(self, index: int) -> Any:
        return None

    def _packing(self, schema: pa.Schema, holders: list[Any]) -> Packing:
        dictionaries: Dictionaries = {}
        if any(map(has_dictionary, schema.types)):
            calls = [
                holder.dictionaries.options(**self._options()).remote(*self._arguments(index))
                for index, holder in enumerate(holders)
            ]
            found = results(calls, self.label, Stop())
            dictionaries = {
                path: merge_dictionaries([f[path] for f in found if path in f], path, self.label)
                for path in dict.fromkeys(path for f in found for path in f)
            }
        packing = Packing(schema, dictionaries)
        self._sent = ray.put(packing)
        return packing

    def _arguments(self, index: int) -> tuple[Any, ...]:
        return [self._origin], self.shares[index], self._block(index)

    def pack(self, index: int, holder: Any) -> list[Any]:
        task = holder.pack.options(**self._options(2))
        return task.remote(*self._arguments(index), [self._sent])


class _Files(_Remote):
    rebuildable = True

    def __init__(self, reader: Reader, sent: Any) -> None:
        self._reader, self.label, self.shares = reader, reader.name(0), _shares(reader)
        self._origin = sent

    def describe(self, holders: list[Any]) -> tuple[Outline, Packing]:
        return _outline(self._reader), self._packing(self._reader.schema, holders)

    def inputs(self) -> list[Any]:
        return [self._origin, self._sent]


class Blocks(_Remote):
    """A Ray Data set, run once. Its blocks are the partitions, and are let go once packed."""

    label = RAY_DATA

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset.materialize()
        blocks = [
            (block, metadata.num_rows)
            for bundle in self._dataset.iter_internal_ref_bundles()
            for block, metadata in zip(bundle.block_refs, bundle.metadata, strict=True)
            if metadata.num_rows
        ]
        if not blocks:
            raise DataError(f"{RAY_DATA} has no rows, so there is nothing to distribute")
        self._blocks = [block for block, _ in blocks]
        self._starts = np.cumsum([0, *(rows for _, rows in blocks)], dtype=np.int64)
        self.shares = list(pairwise(self._starts.tolist()))

    def _block(self, index: int) -> Any:
        return self._blocks[index]

    def describe(self, holders: list[Any]) -> tuple[Outline, Packing]:
        calls = [
            holder.survey.options(**self._options()).remote(block)
            for holder, block in zip(holders, self._blocks, strict=True)
        ]
        surveys = results(calls, self.label, Stop())
        names = [f"block {index} of {RAY_DATA}" for index in range(len(surveys))]
        schema = unify(zip(names, [schema for schema, _ in surveys], strict=True))
        check_schema(schema, RAY_DATA)
        row_bytes = dict.fromkeys(schema.names, 0.0)
        for found, sizes in surveys:
            for name, size in zip(found.names, sizes, strict=True):
                row_bytes[name] += size / int(self._starts[-1])
        self._origin = ray.put(schema)
        return Outline(self._starts, None, names, row_bytes, {}), self._packing(schema, holders)
