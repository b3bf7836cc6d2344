"""`rowdeal.open` and the `Source` that it returns."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rowdeal.errors import unknown_column, whole_number
from rowdeal.sources.kinds import open_reader, refuse_options
from rowdeal.sources.view import View

if TYPE_CHECKING:
    import pyarrow.compute as pc


class Source:
    """Rows in a fixed order, read only when asked for. `rowdeal.open` makes one."""

    __slots__ = ("_view",)

    def __init__(self, view: View) -> None:
        if not isinstance(view, View):
            raise TypeError("make a source with rowdeal.open(data)")
        self._view = view

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self._view,)

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        schema = self.schema
        shown = [f"{f.name}: {f.type}" for f in map(schema.field, range(min(len(schema), 8)))]
        if len(schema) > len(shown):
            shown.append(f"and {len(schema) - len(shown):,} more")
        return f"<rowdeal.Source of {len(self):,} rows; {', '.join(shown)}>"

    @property
    def schema(self) -> pa.Schema:
        """The columns and their Arrow types."""
        return self._view.schema

    def take(self, rows: Any, columns: Sequence[str] | None = None) -> pa.Table:
        """The rows with these numbers, in the order given. Repeats are allowed."""
        numbers = np.asarray(rows)
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise TypeError("rows must be a flat sequence of whole numbers, such as [4, 0, 4]")
        outside = numbers[(numbers < 0) | (numbers >= len(self))]
        if outside.size:
            raise IndexError(f"there is no row {outside[0]}: the source has {len(self):,} rows")
        stored = self._view.locate(numbers.astype(np.int64))
        return self._view.reader.take(stored, self._names(columns))

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Every row, as one table in memory."""
        names = self._names(columns)
        schema = pa.schema(map(self.schema.field, names), self.schema.metadata)
        return pa.Table.from_batches(self._view.scan(names), schema)

    def to_pandas(self, columns: Sequence[str] | None = None) -> Any:
        """Every row, as a dataframe. Integers and booleans with nulls get nullable dtypes."""
        from rowdeal.sources.frames import to_pandas

        return to_pandas(self.to_arrow(columns))

    def to_numpy(self, columns: Sequence[str] | None = None) -> Any:
        """Every row, as a dict of arrays; as an array or tuple if that is what was opened."""
        from rowdeal.sources.frames import convertible, to_numpy

        table = self.to_arrow(columns)

        def build(form: Any) -> Any:
            if isinstance(form, str):
                with convertible(self._view.reader.name(0), table.schema.field(form)):
                    return to_numpy(table[form])
            if isinstance(form, list):
                return {name: build(name) for name in form}
            if isinstance(form, tuple):
                return tuple(map(build, form))
            return {key: build(entry) for key, entry in form.items()}

        form = self._view.reader.form if columns is None else None
        return build(table.column_names[0] if form == "array" else form or table.column_names)

    def vocabulary(self, name: str, min_count: int = 1, max_size: int | None = None) -> list[Any]:
        """The column's distinct values, most frequent first and ties by value, without nulls."""
        from rowdeal.sources.vocabulary import vocabulary

        min_count = whole_number("min_count", min_count, 1)
        max_size = None if max_size is None else whole_number("max_size", max_size, 1)
        return vocabulary(self._view, name, min_count, max_size)

    def filter(self, expression: "pc.Expression") -> "Source":
        """The rows for which `expression` is true, such as `pc.field("year") >= 2020`."""
        from rowdeal.sources.filter import filter_view

        return Source(filter_view(self._view, expression))

    def split(self, *fractions: float, seed: int = 0, by: str | None = None) -> "list[Source]":
        """Disjoint random parts that cover the source, such as `split(0.9, 0.1)`.

        With `by`, rows that have one value in that column stay in one part, and the sizes are as
        near as that allows. Each part keeps its rows in source order.
        """
        from rowdeal.sources.split import split

        seed = whole_number("seed", seed, -(1 << 63))
        return [Source(part) for part in split(self._view, fractions, seed, by)]

    def weighted(self, column: str) -> "Source":
        """The same rows, of which an epoch draws as many, each in proportion to its weight.

        A row comes its expected number of times, rounded up or down afresh in each epoch.
        """
        from rowdeal.sources.weighted import Weighted

        return Source(Weighted(self._view, "weighted", column))

    def balanced(self, column: str) -> "Source":
        """The same rows, weighted so that each value of the column is drawn equally often."""
        from rowdeal.sources.weighted import Weighted

        return Source(Weighted(self._view, "balanced", column))

    def packed(
        self, columns: str | Sequence[str], length: int, *, separator: Any = None
    ) -> "Source":
        """Lists of tokens, joined in each epoch's order and cut into rows of `length`.

        Several columns are packed in step. `separator` follows each document: a token, or a dict
        with one for each column. `segment_ids` numbers the documents in a row from 1, and
        `position_ids` counts from 0 in each of them.
        """
        from rowdeal.sources.packed import MOST_LENGTH, Packed

        names = list(columns) if isinstance(columns, list | tuple) else [columns]
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"columns must be a name or a list of names, not {columns!r}")
        if (length := whole_number("length", length, 1)) > MOST_LENGTH:
            raise ValueError(f"length must be at most {MOST_LENGTH:,}, not {length:,}")
        return Source(Packed(self._view, list(dict.fromkeys(map(str, names))), length, separator))

    def _names(self, columns: Sequence[str] | None) -> list[str]:
        if columns is None:
            return self.schema.names
        names = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"columns must be a list of one or more names, not {columns!r}")
        for name in names:
            if self.schema.get_field_index(name) < 0:
                raise unknown_column(name, self.schema.names)
        return names


def open(
    data: Any,
    *,
    format: str | None = None,
    version: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Open data where it lies.

    `data` is a path, folder, glob or URL, or a list of them; a table, dataframe, query or Arrow
    stream; an array; or a dict or tuple of arrays, dataframes and series of one length. `format`
    names the files' format where their names do not, `version` chooses a version of a Lance or
    Delta data set, and `storage_options` says how to reach an object store.
    """
    if isinstance(data, Source):
        refuse_options(data, format=format, version=version, storage_options=storage_options)
        return data
    return Source(View(open_reader(data, format, version, storage_options)))


def mix(sources: Sequence[Any], weights: Sequence[float], *, rows: int | None = None) -> Source:
    """The rows of several sources, dealt in the proportions of `weights`.

    An epoch has `rows` rows, by default as many as the sources have together. Each source runs on
    from epoch to epoch, and repeats no row until it is used up. The mix has the columns that all
    of its sources have.
    """
    from rowdeal.sources.mix import Mix, shares_of

    if not isinstance(sources, list | tuple):
        raise TypeError(f"sources must be a list of sources, not {type(sources).__name__}")
    shares = shares_of(weights, len(sources))
    rows = None if rows is None else whole_number("rows", rows, 1)
    return Source(Mix([view_of(source) for source in sources], shares, rows))


def view_of(data: Any) -> View:
    """The view behind a source, or behind anything that `open` takes."""
    return open(data)._view
