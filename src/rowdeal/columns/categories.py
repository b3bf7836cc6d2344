"""`category`: values as int64 codes, by a vocabulary or by a hash."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from rowdeal.columns import buffers
from rowdeal.columns.column import Column
from rowdeal.columns.dtypes import cast, fit, kind
from rowdeal.columns.items import Items, numbers, stored_dtype
from rowdeal.columns.output import Spec, Target
from rowdeal.columns.specs import Values, checked_name
from rowdeal.errors import whole_number
from rowdeal.fetch.fields import Reject
from rowdeal.jit import lazy

kernels = lazy("rowdeal.columns.kernels")

_INT64 = np.dtype(np.int64)
#: Values as bytes, and the offsets between them.
_Keys = tuple[np.ndarray, np.ndarray]


def _frozen(array: np.ndarray) -> np.ndarray:
    """Numba compiles a kernel again for each mix of writable and read-only arguments."""
    view = array.view()
    view.flags.writeable = False
    return view


def _number_keys(values: np.ndarray) -> _Keys:
    """Eight bytes for each value, the same whatever its width."""
    if kind(values.dtype) == "f":
        wide = values.astype(np.float64) + 0.0  # one zero, and below one NaN
        wide[np.isnan(wide)] = np.nan
    else:
        wide = values.astype(np.int64, copy=False)
    return wide.view(np.uint8), np.arange(len(values) + 1) * 8


def _hashes(keys: _Keys) -> np.ndarray:
    out = np.empty(len(keys[1]) - 1, np.uint64)
    kernels.xxh64(*map(_frozen, keys), out)
    return out


class _Table:
    """A vocabulary, hashed once."""

    def __init__(self, keys: _Keys, codes: np.ndarray) -> None:
        data, offsets = keys
        hashes = _hashes(keys)
        order = np.argsort(hashes, kind="stable")
        parts = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        array = pa.Array.from_buffers(pa.large_binary(), len(codes), parts)
        self._keys = (*buffers.text_runs(buffers.take(array, order)), hashes[order])
        self._codes = np.append(codes[order], 0)
        bits = len(codes).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        slots = (hashes >> self._shift).astype(np.int64)
        self._slots = buffers.cumulative(np.bincount(slots, minlength=1 << bits))
        total = xxhash.xxh3_128()
        for part in (*self._keys[:2], self._codes):
            total.update(part.view(np.uint8).data)
        self.digest = total.hexdigest()

    def find(self, keys: _Keys) -> tuple[np.ndarray, np.ndarray]:
        """The code of each key, and which keys have none."""
        found = np.empty(len(keys[1]) - 1, np.int64)
        arrays = (*keys, _hashes(keys), *self._keys, self._slots)
        kernels.find(*map(_frozen, arrays), self._shift, found)
        return self._codes[found], found < 0


@dataclass(frozen=True, eq=False)
class Category(Values):
    name: str
    #: The code of each value.
    vocabulary: dict[Any, int] | None = field(repr=False)
    buckets: int | None
    unknown: int | None

    def items(self, column: Column, target: Target) -> Items:
        return _Codes(column, self)


class _Codes(Items):
    dtype = _INT64

    def __init__(self, column: Column, spec: Category) -> None:
        self._name, self._buckets, self._unknown = column.name, spec.buckets, spec.unknown
        self._stored = stored_dtype(column)
        all_null = pa.types.is_null(column.leaf)
        if self._stored is None and not buffers.is_text(column.leaf):
            raise column.error(
                f"has type {column.type}, and a category needs strings, bytes, numbers or times; "
                "ask for a field of it, or store it in such a type"
            )
        self._table, null = None, spec.unknown
        if spec.vocabulary is not None:
            null = spec.vocabulary.get(None, null)
            known = {} if all_null else spec.vocabulary
            self._table = self._make_table(
                column, {k: c for k, c in known.items() if k is not None}
            )
        elif self._stored is not None and kind(self._stored) == "f" and not all_null:
            raise column.error(
                f"has type {column.type}, and floats are not hashed; store it as integers, or give "
                "category a vocabulary"
            )
        self.fill = None if null is None else np.array(null, _INT64)
        digest = self._table and self._table.digest
        self.key = f"category({digest}, {self._buckets}, {self._unknown}, {null})"

    def _make_table(self, column: Column, known: dict[Any, int]) -> _Table:
        codes, stored = np.fromiter(known.values(), _INT64, len(known)), self._stored
        try:
            if stored is None:
                keys = [key.encode() if isinstance(key, str) else key for key in known]
                data = np.frombuffer(b"".join(keys), np.uint8)
                lengths = np.fromiter(map(len, keys), _INT64, len(keys))
                return _Table((data, buffers.cumulative(lengths)), codes)
            if any(isinstance(key, str | bytes) for key in known):
                raise TypeError
            if stored.kind in "mM":
                values, bad = numbers(pa.array(list(known), column.leaf), stored), None
            else:
                big = stored == np.uint64 and min(known, default=0) >= 0
                whole = all(isinstance(key, int) for key in known)
                dtype = (np.uint64 if big else np.int64) if whole else np.float64
                values, bad = cast(np.array(list(known), dtype), stored, exact=True)
        except (TypeError, ValueError, OverflowError):
            types = ", ".join(sorted({type(key).__name__ for key in known}))
            raise column.error(
                f"has type {column.type}, which cannot hold its vocabulary's values ({types}); "
                f"give them in the column's type, as source.vocabulary({column.name!r}) does"
            ) from None
        if bad is not None:  # the column cannot hold these, so they never come up
            values, codes = values[~bad], codes[~bad]
        return _Table(_number_keys(values), codes)

    def convert(self, array: pa.Array, reject: Reject) -> np.ndarray:
        if isinstance(array, pa.DictionaryArray) and 0 < len(array.dictionary) <= len(array):
            codes, bad = self._code(array.dictionary)
            indices = array.indices
            at = buffers.read(indices, indices.type.to_pandas_dtype())
            codes = codes.take(at, mode="clip")  # a null's index may be anything
            bad = None if bad is None else bad.take(at, mode="clip")
            codes, bad = self._with_nulls(codes, bad, buffers.nulls(indices))
        else:
            codes, bad = self._code(array)
        if bad is not None:
            reject(bad, lambda i: self._why(array[i].as_py()))
        return codes

    def _code(self, array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
        """The codes, and which values have none."""
        array, stored, bad = buffers.plain(array), self._stored, None
        keys = buffers.text_runs(array) if stored is None else _number_keys(numbers(array, stored))
        if self._table is None:
            codes = (_hashes(keys) % np.uint64(self._buckets or 1)).view(_INT64)
        else:
            codes, unseen = self._table.find(keys)
            if self._unknown is not None:
                codes[unseen] = self._unknown
            elif unseen.any():
                bad = unseen
        return self._with_nulls(codes, bad, buffers.nulls(array))

    def _with_nulls(
        self, codes: np.ndarray, bad: np.ndarray | None, null: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if null is None:
            return codes, bad
        if self.fill is None:
            return codes, null if bad is None else bad | null
        codes[null] = self.fill
        return codes, None if bad is None else bad & ~null

    def _why(self, value: Any) -> str:
        what = "a null" if value is None else f"{value!r:.60}, which is not in its vocabulary"
        return f"column {self._name!r} holds {what}; give category a code for it, as in unknown=0"


def category(
    name: str, vocabulary: Any = None, buckets: int | None = None, unknown: int | None = None
) -> Spec:
    """A column's values, in lists or not, as int64 codes. Give one of `vocabulary` and `buckets`.

    `vocabulary` is a sequence of values, each coded by its place, or a mapping to codes. With
    `buckets` the code is `XXH64(bytes, seed=0) % buckets`, of a string's UTF-8 or of an integer's
    eight bytes, lowest first. `unknown` is the code of nulls and of values outside the vocabulary,
    which are errors otherwise.
    """
    if (vocabulary is None) == (buckets is None):
        raise ValueError(f"category({name!r}) needs exactly one of vocabulary and buckets")
    return Category(
        checked_name(name),
        None if vocabulary is None else _codes(vocabulary),
        None if buckets is None else _code("buckets", whole_number("buckets", buckets, 1)),
        None if unknown is None else _code("unknown", unknown),
    )


def _code(name: str, value: Any) -> int:
    number = whole_number(name, value, -(2**63))
    if fit(number, _INT64) is None:
        raise ValueError(f"{name} must fit int64, and {number} does not")
    return number


def _codes(vocabulary: Any) -> dict[Any, int]:
    if isinstance(vocabulary, Mapping):
        codes = np.array(list(vocabulary.values()))
        if len(codes) and (codes.dtype.kind not in "iu" or cast(codes, _INT64)[1] is not None):
            raise TypeError("a vocabulary that is a mapping must give each value an int64 code")
        return dict(zip(_distinct(vocabulary), codes.tolist(), strict=True))
    if isinstance(vocabulary, set | frozenset):
        raise TypeError("a set's order changes between runs; give vocabulary=sorted(...)")
    if isinstance(vocabulary, str | bytes) or not np.iterable(vocabulary):
        raise TypeError(f"vocabulary must be a sequence or mapping of values, not {vocabulary!r}")
    if isinstance(vocabulary, getattr(sys.modules.get("pandas"), "Series", ())):
        _check_series(vocabulary)
    return {value: place for place, value in enumerate(_distinct(vocabulary))}


def _check_series(series: Any) -> None:
    """Numbers under labels may be codes or counts of the labels, and a wrong guess is silent."""
    by_place = series.index.name is None and list(series.index) == list(range(len(series)))
    counted = series.name in ("count", "proportion")  # as value_counts() names its result
    if by_place and not counted:
        return
    if any(type(value) in (int, float) and value == value for value in map(_python, series)):
        raise TypeError(
            "vocabulary is a Series of numbers, which may be the values, or codes or counts of "
            "its index; give its .to_dict() if it maps values to codes, its .index if that holds "
            "the values (as after value_counts()), or its .tolist() if the numbers are the values"
        )


def _distinct(vocabulary: Iterable[Any]) -> list[Any]:
    """The values as Python's own, with None for pandas's ways to write a null."""
    na = getattr(sys.modules.get("pandas"), "NA", None)
    values = [None if value is na else _python(value) for value in vocabulary]
    if any(isinstance(value, str | bytes) for value in values):  # among floats, NaN is a value
        values = [None if isinstance(v, float) and v != v else v for v in values]
    if len(set(values)) < len(values):
        twice = Counter(values).most_common(1)[0][0]
        raise ValueError(f"vocabulary has {twice!r} more than once, so it has no one code")
    return values


def _python(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return value.item() if isinstance(value, np.generic) and value.dtype.kind != "M" else value
