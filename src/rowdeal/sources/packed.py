"""`Source.packed`: lists of tokens, joined and cut into rows of one length.

A loader cuts the rows anew in each epoch's order. Everything else (`take`, a fingerprint, a
map-style data set) sees those that are cut in source order.
"""

import copy
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal import jit
from rowdeal.errors import DataError
from rowdeal.order import Order, Shuffle
from rowdeal.order.orders import Lanes
from rowdeal.order.packing import STRIDE, Packing, Pieces, Tape, expand
from rowdeal.sources.memo import Memo
from rowdeal.sources.names import reach, resolve
from rowdeal.sources.part import Derived
from rowdeal.sources.reader import READ_BYTES, Reader, partitions_of
from rowdeal.sources.scanning import first_true, scan_columns, type_of
from rowdeal.sources.take import is_list, no_columns, numbers_to_arrow, unwrap
from rowdeal.sources.view import View

kernels = jit.lazy("rowdeal.sources.pack_kernels")

NUMBERING = ("segment_ids", "position_ids")
MOST_LENGTH = (1 << 31) - 1
_TAPES = 4  # this epoch's and the next, each of which may straddle two cycles of a mixture
_INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class Packer:
    """Turns pieces of documents into packed rows."""

    documents: View
    columns: list[str]
    length: int
    #: The documents from firsts[k] on end in separators[column][k], if they end in one.
    firsts: np.ndarray
    separators: Mapping[str, list[Any]]
    #: The tokens in all documents that a packed row touches, on average and in average documents.
    touched: float
    #: Most tokens lie in documents that are longer than a row.
    long: bool

    @staticmethod
    def join(packers: "Sequence[Packer]", documents: View) -> "Packer":
        """The packer of a mixture. `documents` has the rows of each one's in turn."""
        starts = np.cumsum([0, *(len(packer.documents) for packer in packers)])
        first = packers[0]
        return replace(
            first,
            documents=documents,
            firsts=np.concatenate([p.firsts + at for p, at in zip(packers, starts, strict=False)]),
            separators={c: [v for p in packers for v in p.separators[c]] for c in first.columns},
            touched=max(packer.touched for packer in packers),
            long=any(packer.long for packer in packers),
        )

    @property
    def stored(self) -> list[str]:
        """The top-level columns that hold the tokens."""
        return list(dict.fromkeys(resolve(self.documents.schema, c)[0] for c in self.columns))

    def assemble(
        self,
        pieces: Pieces,
        tokens: Mapping[str, np.ndarray],
        columns: Sequence[str],
        allocate: Callable[[tuple[int, ...], np.dtype], np.ndarray] = np.empty,
        back: np.ndarray | None = None,
    ) -> pa.RecordBatch:
        """These columns of the packed rows, in the order `back` if that is given.

        `tokens` has those of the pieces, end to end.
        """
        rows = len(pieces.per_row)
        shape, flat = (rows * self.length,), dict(tokens)
        if pieces.closed.any():
            kinds = np.searchsorted(self.firsts, pieces.documents[pieces.closed], "right") - 1
            for name, values in tokens.items():
                marks = np.array(self.separators[name], values.dtype)[kinds, None].view(np.uint8)
                flat[name] = allocate(shape, values.dtype)
                data, out = values.view(np.uint8), flat[name].view(np.uint8)
                kernels.separate(data, pieces.counts, pieces.closed, marks, out)
        if any(name in columns for name in NUMBERING):
            numbers = [allocate(shape, _INT32) for _ in NUMBERING]
            kernels.number(pieces.counts + pieces.closed, self.length, *numbers)
            flat.update(zip(NUMBERING, numbers, strict=True))
        if back is not None:
            for name in columns:
                out = allocate((rows, self.length), flat[name].dtype)
                flat[name] = flat[name].reshape(out.shape).take(back, 0, out, "clip").ravel()
        arrays = [_as_rows(flat[name], self.length) for name in columns]
        return pa.RecordBatch.from_arrays(arrays, list(columns)) if arrays else no_columns(rows)


def _as_rows(values: np.ndarray, length: int) -> pa.Array:
    items = pa.array(values) if values.dtype == bool else numbers_to_arrow(values)
    return pa.FixedSizeListArray.from_arrays(items, length)


class PackedReader(Reader):
    """The rows that are cut from the documents in source order."""

    def __init__(self, packer: Packer, lengths: np.ndarray, separated: bool) -> None:
        self.parent, self._packer = packer.documents.table, packer
        self._tape = Tape(Lanes(len(lengths), 1), lengths, separated)
        self.tokens = self._tape.tokens
        items = {name: type_of(self.parent, name).value_type for name in packer.columns}
        items |= dict.fromkeys(NUMBERING, pa.int32())
        self.schema = pa.schema({n: pa.list_(kind, packer.length) for n, kind in items.items()})
        for flag in ("random_access", "in_memory", "remote", "repeatable", "fork_safe"):
            setattr(self, flag, getattr(self.parent, flag))
        size = self.batch_rows(self.schema.names, 4 * READ_BYTES)
        self._set_partitions(partitions_of(self.tokens // packer.length, size))

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        first = int(self.starts[partition])
        for begin in range(first + start, first + stop, batch_rows):
            yield self._cut(np.arange(begin, min(begin + batch_rows, first + stop)), columns)

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        batches = [self._cut(rows, columns)] if len(rows) else []
        return pa.Table.from_batches(batches, self.schema_of(columns))

    def _cut(self, rows: np.ndarray, columns: Sequence[str]) -> pa.RecordBatch:
        pieces = self._tape.cut(rows, self._packer.length)
        places = {n: resolve(self.parent.schema, n)[:2] for n in columns if n not in NUMBERING}
        documents, back = np.unique(pieces.documents, return_inverse=True)
        table = self.parent.take(documents, list(dict.fromkeys(top for top, _ in places.values())))
        tokens = {}
        for name, (top, path) in places.items():
            chunks = [unwrap(reach(chunk, path)) for chunk in table[top].chunks]
            lengths = np.concatenate([_lengths(chunk) for chunk in chunks])
            values = np.concatenate([c.flatten().to_numpy(zero_copy_only=False) for c in chunks])
            starts = (np.cumsum(lengths) - lengths)[back] + pieces.skips
            tokens[name] = values[expand(starts, pieces.counts)]
        return self._packer.assemble(pieces, tokens, columns)

    def name(self, partition: int) -> str:
        return self.parent.name(0)

    def place(self, row: int) -> str:
        document = self._tape.cut(np.array([row]), self._packer.length).documents[0]
        return packed_place(self.parent, int(document))

    def row_bytes(self, columns: Sequence[str]) -> float:
        widths = (self.schema.field(name).type.value_type.bit_width for name in columns)
        return self._packer.length * sum(max(width // 8, 1) for width in widths)


def packed_place(reader: Reader, document: int) -> str:
    return f"the packed row that begins in {reader.place(document)}"


class Packed(Derived):
    permutes = False
    whole = False

    def __init__(self, documents: View, columns: list[str], length: int, separator: Any) -> None:
        if documents.packer is not None:
            raise ValueError("this source is packed already: pack the one that it was made from")
        table = documents.table
        kinds = [_item_type(table, name) for name in columns]
        separators = _separators(separator, columns, kinds)
        self._lengths, self._separated = _measure(table, columns), separator is not None
        self._step = ["packed", sorted(separators.items()), length]
        self._step += [self._separated, _digest(self._lengths)]

        ends = {name: [value] for name, value in separators.items()}
        mean, typical = _sizes(self._lengths, self._separated)
        # A row's ends lie in typical documents, which a fetcher moves whole.
        touched, long = (length + typical) / mean, typical > length
        self.packer: Packer = Packer(
            documents, columns, length, np.zeros(1, int), ends, touched, long
        )
        reader = PackedReader(self.packer, self._lengths, self._separated)
        if not len(reader):
            raise DataError(
                f"{table.name(0)}: column {columns[0]!r} has {reader.tokens:,} tokens in all, too "
                f"few for one packed row of {length:,}: lower `length`"
            )
        super().__init__(reader)
        #: Epochs differ in their tokens, and so in their rows.
        self.varies = not documents.permutes
        self._tokens = None if self.varies else reader.tokens
        self._drawn = documents.order(True, 0, 0, 1).size
        self._tapes: Memo[Tape] = Memo(_TAPES)

    @property
    def nbytes(self) -> int:
        tapes = (len(self._lengths) + _TAPES * self._drawn) // STRIDE * 8
        return self.packer.documents.nbytes + self._lengths.nbytes + tapes

    def describe(self) -> list[Any]:
        return [*self.packer.documents.describe(), json.loads(json.dumps(self._step))]

    def groups(self) -> np.ndarray:
        return self.packer.documents.groups()

    def order(self, shuffle: Shuffle, seed: int, epoch: int, lanes: int) -> Order:
        # The tape is the same on any number of ranks. It is its rows that are cut into lanes.
        order = self.packer.documents.order(shuffle, seed, epoch, 1)
        key = (shuffle, seed, epoch) if shuffle else None

        def tape() -> Tape:
            return self._tapes.get(key, lambda: Tape(order, self._lengths, self._separated))

        packing = Packing(tape, self.packer.length, self._tokens, lanes)
        packing.reach = order.reach
        return packing

    def pieces(self, order: Order, positions: np.ndarray) -> Pieces:
        assert isinstance(order, Packing)
        return order.pieces(positions)

    def moved(self, move: Callable[[Reader], Reader]) -> Self:
        view = copy.copy(self)
        view.packer = replace(self.packer, documents=self.packer.documents.moved(move))
        view.reader = PackedReader(view.packer, self._lengths, self._separated)
        return view

    def indexed(self) -> View:
        self.packer.documents.indexed()
        return View(self.reader)


def _item_type(reader: Reader, name: str) -> pa.DataType:
    kind, types = type_of(reader, name), pa.types
    if name in NUMBERING:
        raise ValueError(f"packed() makes a column {name!r} of its own: leave it out of `columns`")
    plain = types.is_integer, types.is_floating, types.is_boolean
    if not (is_list(kind) and any(test(kind.value_type) for test in plain)):
        raise DataError(
            f"{reader.name(0)}: column {name!r} is {kind}, and only lists of numbers or booleans "
            "can be packed: name a column of tokens"
        )
    return kind.value_type


def _separators(separator: Any, columns: list[str], kinds: list[pa.DataType]) -> dict[str, Any]:
    """Each column's separator, as the Python value that its type holds; 0 where there is none."""
    if not isinstance(separator, Mapping):
        separator = dict.fromkeys(columns, 0 if separator is None else separator)
    if set(separator) != set(columns):
        raise ValueError(f"separator must be one value, or a dict of one for each of {columns}")
    found = {}
    for name, kind in zip(columns, kinds, strict=True):
        value = separator[name]
        if np.ndim(value) or np.array(value).dtype.kind not in "biuf":
            raise TypeError(
                f"separator must be a number of up to 64 bits, or a dict of them: {value!r:.100}"
            )
        with np.errstate(all="ignore"):
            found[name] = np.array(value).astype(kind.to_pandas_dtype()).item()
        if found[name] != value and not (pa.types.is_floating(kind) and np.isfinite(found[name])):
            raise DataError(
                f"column {name!r} has tokens of {kind}, which cannot hold the separator {value}: "
                "give another, or a dict with one for each column"
            )
    return found


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _measure(reader: Reader, columns: list[str]) -> np.ndarray:
    """The length of each document."""

    def measure(at: int, *arrays: pa.Array) -> np.ndarray:
        lengths = _lengths(arrays[0])
        for name, lists in zip(columns, arrays, strict=True):
            if (differing := (own := _lengths(lists)) != lengths).any():
                row = first_true(differing)
                raise DataError(
                    f"{reader.place(at + row)}: column {columns[0]!r} has {lengths[row]} items and "
                    f"{name!r} has {own[row]}; columns that are packed together must be in step"
                )
            if (items := lists.flatten()).null_count:
                row = int(np.searchsorted(np.cumsum(own), first_true(items.is_null()), "right"))
                raise DataError(
                    f"{reader.place(at + row)}: column {name!r} has a null in its list, which is "
                    "no token: replace it, or filter such rows out"
                )
        return lengths.astype(np.min_scalar_type(lengths.max(initial=0)))

    return np.concatenate(scan_columns(reader, columns, measure))


def _digest(lengths: np.ndarray) -> str:
    return hashlib.sha256(lengths.data).hexdigest()[:16]


def _sizes(lengths: np.ndarray, separated: bool) -> tuple[float, float]:
    """The mean size of a document, and of the document that a token lies in."""
    sample = lengths[:: len(lengths) // 1_000_000 + 1].astype(np.float64) + separated
    mean = max(float(sample.mean()), 1e-3)
    return mean, float(np.square(sample).mean()) / mean
