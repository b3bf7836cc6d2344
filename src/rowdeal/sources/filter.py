"""`Source.filter`: a reader that has only the matching rows of another."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import singledispatch
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError, unknown_column
from rowdeal.sources.reader import Reader
from rowdeal.sources.selection import Selection, Words, words_of
from rowdeal.sources.take import LARGE_ROW, Allocate, batches_of, take_rows, without_views
from rowdeal.sources.view import View

_EXAMPLE = 'pyarrow.compute.field("year") >= 2020'
_MISSING = re.compile(
    r"No match for FieldRef\.(?:Nested\(FieldRef\.)?Name\((.*?)\)(?: in | FieldRef)"
)


class FilteredReader(Reader):
    """The parent's selected rows. Each partition is what is left of one of the parent's."""

    def __init__(self, parent: Reader, selection: Selection) -> None:
        self.parent, self.selection = parent, selection
        self.schema, self.form = parent.schema, parent.form
        self.fixed_dictionaries = parent.fixed_dictionaries
        for flag in ("random_access", "in_memory", "remote", "repeatable", "fork_safe"):
            setattr(self, flag, getattr(parent, flag))
        sizes = np.diff(selection.count_below(parent.starts))
        self._partitions = np.flatnonzero(sizes)
        self._set_partitions(sizes[self._partitions])

    @property
    def make_fetcher(self) -> Any:
        """It exists only if the parent's rows lie in a Ray cluster."""
        return self.parent.make_fetcher  # type: ignore[attr-defined]

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        if start >= stop:
            return
        start, stop = start + int(self.starts[partition]), stop + int(self.starts[partition])
        at, last = self.selection.locate(np.array([start, stop - 1])).tolist()
        sparse = (stop - start) * 64 < last - at
        if self.in_memory or (
            self.random_access and (sparse or self.row_bytes(columns) >= LARGE_ROW)
        ):
            for begin in range(start, stop, batch_rows):
                rows = np.arange(begin, min(begin + batch_rows, stop))
                yield from batches_of(self.take(rows, columns), batch_rows)
            return
        for batch in self.parent.scan(columns, at, last + 1, batch_rows):
            rows = self.selection.between(at, at + batch.num_rows) - at
            at += batch.num_rows
            if len(rows):
                yield batch if len(rows) == batch.num_rows else take_rows(batch, rows)

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return self.parent.take(self.selection.locate(rows), columns)

    def take_into(self, rows: np.ndarray, columns: Sequence[str], allocate: Allocate) -> pa.Table:
        return self.parent.take_into(self.selection.locate(rows), columns, allocate)

    def known_nulls(self, columns: Sequence[str]) -> dict[str, bool]:
        return {name: False for name, has in self.parent.known_nulls(columns).items() if not has}

    def name(self, partition: int) -> str:
        return self.parent.name(int(self._partitions[partition]))

    def place(self, row: int) -> str:
        return self.parent.place(int(self.selection.locate(np.array([row]))[0]))

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self.parent.row_bytes(columns)

    def identity(self) -> str | None:
        identity = self.parent.identity()
        return identity and f"{identity} rows {self.selection.digest()}"

    def may_match(self, expression: pc.Expression) -> np.ndarray:
        return self.parent.may_match(expression)[self._partitions]


class FilteredView(View):
    """All rows of a reader that holds only the rows that passed a filter."""

    def __init__(self, parent: View, selection: Selection) -> None:
        super().__init__(FilteredReader(parent.reader, selection))
        self._steps = [*parent.describe(), ["filter", len(selection), selection.digest()]]
        self._nbytes = parent.nbytes + selection.nbytes

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def describe(self) -> list[Any]:
        return list(self._steps)


@singledispatch
def filter_view(view: View, expression: pc.Expression) -> View:
    """The view's matching rows. Other kinds of view add their way with `filter_view.register`."""
    if type(view) not in (View, FilteredView):
        raise TypeError("this source cannot be filtered: filter the source that it was made from")
    return FilteredView(view, matching(view.reader, expression))


def matching(reader: Reader, expression: pc.Expression) -> Selection:
    """The stored rows for which the expression is true; an error if there are none."""
    columns = _columns_used(reader.schema, expression)
    batch_rows = reader.batch_rows(columns, 4 << 20)

    def scan(partition: int) -> list[Words]:
        at, stop = reader.starts[partition : partition + 2].tolist()
        pieces = []
        for batch in reader.scan(columns, at, stop, batch_rows):
            try:
                result = _evaluate(pa.Table.from_batches([batch]), expression)
            except pa.ArrowException as error:
                raise DataError(f"the filter fails on {reader.name(partition)}: {error}") from None
            pieces.append(words_of(result.fill_null(False).to_numpy(), at))
            at += batch.num_rows
        return pieces

    with ThreadPoolExecutor(16 if reader.remote else min(pa.cpu_count(), 16)) as pool:
        found = pool.map(scan, np.flatnonzero(reader.may_match(expression)).tolist())
        selection = Selection(piece for pieces in found for piece in pieces)
    if not len(selection):
        ends = reader.name(0), reader.name(max(len(reader.starts) - 2, 0))
        where = " to ".join(dict.fromkeys(ends))
        raise DataError(
            f"the filter {str(expression)[:200]} leaves none of the {len(reader):,} rows of "
            f"{where}: check its values against those of {', '.join(map(repr, columns[:8]))}"
        )
    return selection


def _evaluate(table: pa.Table, expression: pc.Expression) -> pa.ChunkedArray:
    from pyarrow import acero  # it imports pandas

    plain = pa.schema([field.with_type(without_views(field.type)) for field in table.schema])
    source = acero.TableSourceNodeOptions(table if plain == table.schema else table.cast(plain))
    steps = [
        acero.Declaration("table_source", source),
        acero.Declaration("project", acero.ProjectNodeOptions([expression])),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)


def _columns_used(schema: pa.Schema, expression: pc.Expression) -> list[str]:
    """The columns that the expression reads. Arrow does not list them, so find out by trial."""
    if not isinstance(expression, pc.Expression):
        raise TypeError(f"a filter must be a pyarrow expression, such as {_EXAMPLE}")

    def result_type(names: Sequence[str]) -> pa.DataType:
        empty = pa.Table.from_batches([], pa.schema(map(schema.field, names)))
        return _evaluate(empty, expression).type

    text = str(expression)
    by_position = "FieldPath(" in text
    columns = [name for name in schema.names if by_position or name in text]
    try:
        kind = result_type(columns)
    except pa.ArrowException as error:
        if (missing := _MISSING.search(str(error))) and missing[1] not in columns:
            raise unknown_column(missing[1], schema.names) from None
        reason = str(error).partition("\n")[0]
        raise DataError(
            f"the filter {text[:200]} does not fit the columns' types: {reason}"
        ) from None
    if not pa.types.is_boolean(kind):
        raise TypeError(f"a filter must be true or false, such as {_EXAMPLE}; this one is {kind}")
    for name in [] if by_position else columns.copy():
        fewer = [other for other in columns if other != name]
        try:
            result_type(fewer)
        except pa.ArrowInvalid:
            continue
        columns = fewer
    return columns or schema.names[:1]
