"""CSV and TSV. DuckDB splits the cells, and they get their types once all files are read."""

import contextlib
import functools
import glob
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError, need
from rowdeal.sources.files.cells import READINGS, Evidence, convert
from rowdeal.sources.files.dialect import Dialect, sniff
from rowdeal.sources.files.store import Handle
from rowdeal.sources.files.tables import Batches
from rowdeal.sources.files.text import CHUNK_BYTES, TextFiles, blocks, codec_of
from rowdeal.sources.limits import check_width

_LONGEST_LINE = 16 << 20
_MOST_REJECTS = 100_000
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "threads": 1,
}
_PROBLEMS = {
    "MISSING COLUMNS": "has fewer cells than the first row's {}",
    "TOO MANY COLUMNS": "has more cells than the first row's {}",
    "UNQUOTED VALUE": "has a quote that is not closed at the end of its cell",
    "LINE SIZE OVER MAXIMUM": "is longer than 16 MiB",
    "INVALID ENCODING": "is not UTF-8 text",
    "INVALID UNICODE": "is not UTF-8 text",
}


class CsvFiles(TextFiles):
    remedy = "Save it as UTF-8 text with one header row and as many cells in every row."

    def __init__(self, *args: Any) -> None:
        self._evidence: dict[str, Evidence] = {}
        self._unnamed: set[str] = set()
        #: A file with a header, and one without.
        self._headed: dict[bool, str] = {}
        self._readings: dict[str, str | None] = {}
        super().__init__(*args)

    def _parse(self, index: int, handle: Handle) -> Iterator[pa.Table]:
        duckdb = need("duckdb", "csv")
        with self._on_disk(index, handle) as path, duckdb.connect(config=_SETTINGS) as connection:
            connection.sql("set enable_progress_bar = false")
            with open(path, "rb") as file:
                head = file.read(CHUNK_BYTES // 4)
                head += file.readline(_LONGEST_LINE)
            dialect = sniff(duckdb, connection, path, head)
            check_width(dialect.width)
            names: list[str] = []
            for table in _cells(connection, path, dialect):
                if not names:
                    self._headed.setdefault(dialect.header, self._file_name(index))
                    header = [column[0].as_py() if dialect.header else "" for column in table]
                    names, table = self._names_for(header), table.slice(dialect.header)
                table = table.rename_columns(names)
                if not self._schema_of:  # still opening
                    for name, cells in zip(names, table.columns, strict=True):
                        evidence = self._evidence.setdefault(name, Evidence())
                        evidence.add(cells, self._file_name(index), dialect.delimiter == ",")
                yield table
            if not names:
                yield pa.table({})

    @contextlib.contextmanager
    def _on_disk(self, index: int, handle: Handle) -> Iterator[str]:
        """A local path to the plain text, which is what DuckDB reads."""
        if not self.remote and not codec_of(handle):
            yield self.files[index].path
            return
        with tempfile.NamedTemporaryFile(prefix="rowdeal-") as copy:
            copy.writelines(blocks(handle))
            copy.flush()
            yield copy.name

    def _names_for(self, header: list[str | None]) -> list[str]:
        names: dict[str, None] = {}
        for place, cell in enumerate(header):
            name = (cell or "").strip()
            if not name:
                self._unnamed.add(name := f"column{place}")
            spellings = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
            names[next(each for each in spellings if each not in names)] = None
        return list(names)

    def _unified(self) -> pa.Schema:
        if len(self._headed) > 1:
            raise DataError(
                f"{self._headed[True]} has a header row and {self._headed[False]} has none, so "
                "their columns cannot be matched. Give every file the header."
            )
        first = {name: evidence.reading(name, False) for name, evidence in self._evidence.items()}
        european = "decimal comma" in first.values()
        fields = []
        for field in super()._unified():
            if evidence := self._evidence.get(field.name):
                if field.name in self._unnamed and evidence.example is None:
                    continue  # what a separator at the end of each line leaves
                reading = self._readings[field.name] = evidence.reading(field.name, european)
                field = field.with_type(READINGS[reading].type) if reading else field
            fields.append(field)
        return pa.schema(fields)

    def _batches(
        self, index: int, handle: Handle, group: int, columns: list[str], rows: range
    ) -> Batches:
        for batch in super()._batches(index, handle, group, columns, rows):
            names = batch.schema.names
            yield pa.record_batch([convert(batch[n], self._readings[n]) for n in names], names)


def _cells(connection: Any, path: str, dialect: Dialect) -> Iterator[pa.Table]:
    """The rows that are not empty, as text, and then an error if any did not fit the dialect."""
    if not dialect.width:
        return
    with open(path, "rb") as file:
        unread = sum(map(_letters, iter(lambda: file.read(CHUNK_BYTES), b"")))
    try:
        # A relation streams; a query with parameters may be held whole.
        rows = connection.read_csv(
            glob.escape(path),
            auto_detect=False,
            delimiter=dialect.delimiter,
            quotechar=dialect.quote,
            escapechar=dialect.escape,
            skiprows=dialect.skip,
            columns={f"c{place}": "varchar" for place in range(dialect.width)},
            comment="",
            header=False,
            allow_quoted_nulls=False,
            hive_partitioning=False,
            compression="none",
            max_line_size=_LONGEST_LINE,
            buffer_size=_LONGEST_LINE,
            store_rejects=True,
            rejects_limit=_MOST_REJECTS,
        )
        for batch in rows.to_arrow_reader(max(CHUNK_BYTES // dialect.row_bytes, 64)):
            unread -= sum(_letters(bytes(column.buffers()[2] or b"")) for column in batch.columns)
            if len(table := _filled(pa.table(batch))):
                yield table
    except Exception as error:
        if "invalid state" not in str(error):
            raise
        raise OSError("its lines end in different ways (LF and CRLF)") from None
    rejects = connection.execute("select line, error_type, csv_line from reject_errors").fetchall()
    for line, kind, text in sorted(rejects):
        if text.strip().strip(dialect.delimiter + " ") or len(rejects) >= _MOST_REJECTS:
            problem = _PROBLEMS.get(kind, "does not fit the other lines").format(dialect.width)
            raise OSError(f"line {line} {problem}: {text.strip()[:60]!r}")
    if unread > _LONGEST_LINE // 2:  # DuckDB passes over a line of several buffers without a word
        raise OSError("a line is longer than 16 MiB, or a quote is never closed")


def _letters(text: bytes) -> int:
    """How many bytes can only be part of a cell."""
    return len(text.translate(None, b',;|\t\r\n "\\'))


def _null_if_empty(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if pc.min(pc.binary_length(cells)).as_py():
        return cells
    return pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)


def _filled(table: pa.Table) -> pa.Table:
    """Without empty rows, and with null for empty cells. A lone "" is how pandas writes a null."""
    if table.num_columns == 1:
        table = table.drop_null()
    columns = [_null_if_empty(column) for column in table.columns]
    table = pa.table(columns, table.column_names)
    if len(columns) > 1 and all(column.null_count for column in columns[1:]):
        filled = (pc.not_equal(pc.ascii_trim_whitespace(column), "") for column in columns)
        table = table.filter(functools.reduce(pc.or_kleene, filled))
    return table
