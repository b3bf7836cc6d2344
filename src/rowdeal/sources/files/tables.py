"""What the readers of table files share: one schema, partition values, identity and checks."""

import contextlib
import re
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rowdeal.sources.files.prune import Bounds, possible
from rowdeal.sources.files.store import File, Handle, Store
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import fixed_size, no_columns, size_of
from rowdeal.sources.unify import clashing, conform, unify

Batches = Generator[pa.RecordBatch, None, None]

_SAMPLE_BYTES = 2 << 20
_SAMPLE_ROWS = 256


def identity_of(store: Store, files: Sequence[File], *more: object) -> str | None:
    """A digest of the files' names and stamps; None if the store cannot tell their versions."""
    digest = xxhash.xxh3_128(ascii(more).encode())
    for file in files:
        if not file.stamp:
            return None
        digest.update(ascii(tuple(file)).encode())
    return digest.hexdigest()


def cut(batches: Iterable[pa.RecordBatch], start: int, stop: int, batch_rows: int) -> Batches:
    """The rows start:stop of a run of batches, at most `batch_rows` at a time."""
    for batch in batches:
        end = min(stop, len(batch))
        for first in range(max(start, 0), end, batch_rows):
            count = min(batch_rows, end - first)
            yield batch if count == len(batch) else batch.slice(first, count)
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return


class TableFiles(Reader):
    """Files of one format, each cut into groups of rows. A group that has rows is a partition.

    `constants` gives columns that have one value per file, such as those in Hive folder names.
    `schema` is the table's own, where it has one; otherwise the files' schemas are unified.
    """

    #: Ends the message about a file that cannot be read.
    remedy: str

    def __init__(
        self,
        store: Store,
        files: Sequence[File],
        constants: dict[str, pa.Array],
        schema: pa.Schema | None = None,
    ) -> None:
        self.store, self.files, self.remote = store, store.pin(files), store.remote
        self._schemas: list[pa.Schema] = []  # the distinct ones; files mostly share one
        self._row_bytes: dict[str, float] = {}
        self._schema_of: list[int] = []
        layouts = store.map(self._layout, range(len(files)))
        self._schema_of = [number for number, _ in layouts]
        self._names = [frozenset(each.names) for each in self._schemas]
        self._places = np.array(
            [(i, g) for i, (_, rows) in enumerate(layouts) for g, n in enumerate(rows) if n],
            np.int64,
        ).reshape(-1, 2)
        self._set_partitions([n for _, rows in layouts for n in rows if n])
        self._constants = constants
        self.schema = self._unified() if schema is None else schema

    @abstractmethod
    def _inspect(self, index: int, handle: Handle) -> tuple[pa.Schema, Sequence[int]]:
        """A file's schema, and the rows in each of its groups."""

    @abstractmethod
    def _batches(
        self, index: int, handle: Handle, group: int, columns: list[str], rows: range
    ) -> Batches:
        """A group's rows from `rows.start` to `rows.stop`, at most `rows.step` at a time."""

    def _stored_bytes(self, partition: int, columns: list[str]) -> dict[str, float]:
        """What the file's own records say of each column's bytes per row."""
        return {}

    def _bounds(self, index: int, groups: list[int], columns: list[str]) -> list[dict[str, Bounds]]:
        """For each group, what its statistics say of these columns."""
        return [{} for _ in groups]

    def _only_nulls(self, index: int, columns: list[str]) -> frozenset[str]:
        """Those of these columns in which, by the file's own records, every row is null."""
        return frozenset()

    @contextlib.contextmanager
    def _open(self, index: int) -> Iterator[Handle]:
        file = self.files[index]
        with self.store.reading(file.path, self.remedy), self.store.open(file) as handle:
            yield handle

    def _file_name(self, index: int) -> str:
        return self.store.name(self.files[index].path)

    def _layout(self, index: int) -> tuple[int, Sequence[int]]:
        with self._open(index) as handle:
            schema, rows = self._inspect(index, handle)
        if not any(schema.equals(known) for known in self._schemas[-16:]):
            self._schemas.append(schema)
        numbers = reversed(range(len(self._schemas)))
        return next(n for n in numbers if schema.equals(self._schemas[n])), rows

    def _unified(self) -> pa.Schema:
        # A file without rows often has made-up types, so it has a say only if all are so.
        indexes = np.unique(self._places[:, 0]).tolist() or list(range(len(self.files)))
        numbers = dict.fromkeys(self._schema_of[index] for index in indexes)
        # So has a column without values: pandas stores one as double. Asking reads footers again.
        untyped = [frozenset[str]()] * len(indexes)
        if len(numbers) > 1 and (names := clashing(self._schemas[n] for n in numbers)):
            untyped = self.store.map(lambda i: self._only_nulls(i, self._stored(i, names)), indexes)
        first: dict[tuple[int, frozenset[str]], int] = {}
        for index, nulls in zip(indexes, untyped, strict=True):
            first.setdefault((self._schema_of[index], nulls), index)
        schema = unify(
            (self._file_name(index), _null_typed(self._schemas[number], nulls))
            for (number, nulls), index in first.items()
        )
        for name, values in self._constants.items():
            if name not in schema.names:
                schema = schema.append(pa.field(name, values.type))
        return schema

    def _stored(self, index: int, columns: Iterable[str]) -> list[str]:
        names = self._names[self._schema_of[index]]
        return [name for name in dict.fromkeys(columns) if name in names]

    def _selected(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in columns])

    def _complete(self, index: int, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """A batch of a file's stored columns, with its constants, as `schema` has them."""
        for name, values in self._constants.items():
            if schema.get_all_field_indices(name) and not self._stored(index, [name]):
                batch = batch.append_column(name, pa.repeat(values[index], len(batch)))
        return conform(batch, schema, self._file_name(index))

    def read(
        self, partition: int, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Batches:
        stop = min(stop, int(self.starts[partition + 1] - self.starts[partition]))
        if start >= stop:
            return
        index, group = self._places[partition].tolist()
        rows = range(start, stop, batch_rows)
        schema, stored = self._selected(columns), self._stored(index, columns)
        missing = stop - start
        with self._open(index) as handle:
            if stored:
                batches = self._batches(index, handle, group, stored, rows)
            else:
                batches = (no_columns(min(batch_rows, stop - first)) for first in rows)
            with contextlib.closing(batches):
                for batch in batches:
                    handle.check()
                    missing -= len(batch)
                    yield self._complete(index, batch, schema)
            if missing:
                raise OSError("it has fewer rows than it declares")

    def name(self, partition: int) -> str:
        if not len(self):
            return self._file_name(0) if self.files else "the table"
        return self._file_name(int(self._places[partition, 0]))

    def identity(self) -> str | None:
        constants = {name: values.to_pylist() for name, values in self._constants.items()}
        schema = self.schema.to_string(show_schema_metadata=False)
        return identity_of(self.store, self.files, type(self).__name__, constants, schema)

    def row_bytes(self, columns: Sequence[str]) -> float:
        known = self._row_bytes
        widths = {n: fixed_size(self.schema.field(n).type) for n in columns if n not in known}
        varying = [name for name, width in widths.items() if width is None]
        if varying and len(self):
            spread = sorted({0, len(self._places) // 2, len(self._places) - 1})
            samples = self.store.map(lambda partition: self._sample(partition, varying), spread)
            widths |= {name: max(sample[name] for sample in samples) for name in varying}
        known.update({name: width or 0.0 for name, width in widths.items()})
        return sum(known[name] for name in columns)

    def _sample(self, partition: int, columns: list[str]) -> dict[str, float]:
        """Stored sizes miss what dictionaries save, and a few rows miss the rare long ones."""
        stored = self._stored_bytes(partition, columns)
        rows = int(min(max(_SAMPLE_BYTES // (sum(stored.values()) + 1), 1), _SAMPLE_ROWS))
        with contextlib.closing(self.read(partition, columns, 0, rows, rows)) as batches:
            batch = next(batches)
        return {n: max(_decoded(batch[n]) / len(batch), stored.get(n, 0)) for n in columns}

    def may_match(self, expression: pc.Expression) -> np.ndarray:
        text = str(expression)  # Arrow does not list an expression's columns; too many do no harm
        columns = [
            name
            for name in self.schema.names
            if name in text and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)
        ]
        owners = self._places[:, 0]
        by_path: list[dict[str, Bounds]] = [{} for _ in self.files]
        for name in self._constants.keys() & columns:
            for index, value in enumerate(self._constants[name]):
                if value.type == self.schema.field(name).type and not self._stored(index, [name]):
                    by_path[index][name] = Bounds.of(value)
        keep = possible(self.schema, expression, by_path)[owners]

        def by_statistics(index: int) -> list[dict[str, Bounds]]:
            first, end = np.searchsorted(owners, [index, index + 1])
            groups = self._places[first:end, 1].tolist()
            found = self._bounds(index, groups, self._stored(index, columns))
            return [bounds | by_path[index] for bounds in found]

        found = self.store.map(by_statistics, np.unique(owners[keep]).tolist())
        keep[keep] = possible(self.schema, expression, [b for file in found for b in file])
        return keep


def _null_typed(schema: pa.Schema, names: frozenset[str]) -> pa.Schema:
    if not names:
        return schema
    fields = [pa.field(f.name, pa.null()) if f.name in names else f for f in schema]
    return pa.schema(fields, schema.metadata)


def _decoded(array: pa.Array) -> float:
    if pa.types.is_dictionary(array.type):
        return len(array) * (4 + array.dictionary.nbytes / max(len(array.dictionary), 1))
    return size_of(array)
