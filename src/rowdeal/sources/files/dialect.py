"""How a CSV file is laid out: its separator and quoting, and where its table starts."""

import codecs
import csv
import glob
import io
import itertools
import re
from typing import Any, NamedTuple

from rowdeal.sources.files.header import TITLE_ROWS, first_row, is_header, is_one_column
from rowdeal.sources.limits import check_width

_SNIFF = """select Delimiter, Escape, len(Columns) from sniff_csv($path, quote = $quote,
    ignore_errors = $lenient, comment = '', header = false, all_varchar = true,
    compression = 'none', hive_partitioning = false)"""


class Dialect(NamedTuple):
    delimiter: str
    quote: str
    escape: str
    skip: int  # lines above the table
    width: int
    header: bool
    row_bytes: int


def sniff(duckdb: Any, connection: Any, path: str, head: bytes) -> Dialect:
    """The dialect of the file, which starts with `head`."""
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError as error:
        line = head.count(b"\n", 0, error.start) + 1
        raise OSError(f"line {line} is not UTF-8 text") from None
    # DuckDB's sniffer takes gigabytes on a table that is far too wide.
    top = re.sub('"[^"]*"', "", text.partition("\n")[0].partition("\r")[0])
    check_width(max(map(top.count, ",;|\t")) + 1)
    delimiter, quote, escape = _separators(duckdb, connection, path)
    rows, starts = _rows(text, delimiter, quote, escape)
    if not any(map(any, rows)):
        return Dialect(delimiter, quote, escape, 0, 0, False, 1)
    if delimiter in ";|" and is_one_column(rows):
        delimiter = ","
        rows, starts = _rows(text, delimiter, quote, escape)
    first = first_row(rows)
    row_bytes = len(head) // (max(head.count(b"\n"), head.count(b"\r")) + 1) + 1
    header = is_header(rows[first], rows[first + 1 :])
    return Dialect(delimiter, quote, escape, starts[first], len(rows[first]), header, row_bytes)


def _rows(text: str, delimiter: str, quote: str, escape: str) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the lines before each."""
    # Only to count cells, so long ones are cut to what the csv module takes.
    lines = (re.sub(r"[^\t,;|\"]{100,}", "text", line) for line in io.StringIO(text, newline=""))
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        escapechar=None if escape in (quote, "") else escape,
    )
    rows, starts = [], [0]
    try:
        for row in itertools.islice(reader, 10 * TITLE_ROWS + 1):
            rows.append([cell.strip() for cell in row])
            starts.append(reader.line_num)
    except csv.Error:  # a cell is too long for the module, so the rows above it must do
        if not any(map(any, rows)):
            raise
    return rows, starts


def _separators(duckdb: Any, connection: Any, path: str) -> tuple[str, str, str]:
    # Given a free hand, DuckDB reads a file with one bad row as one column, or skips to that row,
    # and takes rows that start with "#" for comments. So only its separators are used.
    for quote, lenient in [('"', False), ("", False), ('"', True)]:
        try:
            arguments = {"path": glob.escape(path), "quote": quote, "lenient": lenient}
            delimiter, escape, width = connection.execute(_SNIFF, arguments).fetchall()[0]
        except duckdb.InvalidInputException:
            continue
        if width > 1 and (quote or delimiter == "\t"):  # only TSV is written without quoting
            if delimiter == "\t" and quote and _quotes_are_text(path):
                return delimiter, "", ""
            return delimiter, quote, escape if escape == "\\" else quote
    return ",", '"', '"'


def _quotes_are_text(path: str) -> bool:
    """In TSV whose lines all have as many cells, a lone quote opens no multi-line cell."""
    widths, lone = set(), False
    with open(path, "rb") as file:
        for line in filter(bytes.strip, file):
            widths.add(line.count(b"\t"))
            if len(widths) > 1:
                return False
            lone = lone or (line.count(b'"') - line.count(b'\\"')) % 2 == 1
    return lone
