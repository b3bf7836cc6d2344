"""How a CSV file is laid out: its separator, the titles above its header, and its header."""

import codecs
import csv
import io
import itertools
import re
import statistics
from typing import Any, NamedTuple

from rowdeal.sources.limits import check_width

_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+]?\.?\d[\d.,:/ eET+-]*")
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
    """The dialect of the file that starts with `head`."""
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError as error:
        line = head.count(b"\n", 0, error.start) + 1
        raise OSError(f"line {line} is not UTF-8 text") from None
    # DuckDB's sniffer takes gigabytes on a table that is far too wide.
    top = re.sub('"[^"]*"', "", text.partition("\n")[0].partition("\r")[0])
    check_width(max(map(top.count, ",;|\t")) + 1)
    delimiter, quote, escape = _separators(duckdb, connection, path)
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
        for row in itertools.islice(reader, 10 * _TITLE_ROWS + 1):
            rows.append([cell.strip() for cell in row])
            starts.append(reader.line_num)
    except csv.Error:  # a cell is too long for the module, so the rows above it must do
        if not any(map(any, rows)):
            raise
    if not any(map(any, rows)):
        return Dialect(delimiter, quote, escape, 0, 0, False, 1)
    first = _first_row(rows)
    row_bytes = len(head) // (max(head.count(b"\n"), head.count(b"\r")) + 1) + 1
    header = _is_header(rows[first], rows[first + 1 :])
    return Dialect(delimiter, quote, escape, starts[first], len(rows[first]), header, row_bytes)


def _separators(duckdb: Any, connection: Any, path: str) -> tuple[str, str, str]:
    # Given a free hand, DuckDB reads a file with one bad row as one column, or skips to that row,
    # and takes rows that start with "#" for comments. So only its separators are used.
    for quote, lenient in [('"', False), ("", False), ('"', True)]:
        try:
            arguments = {"path": path, "quote": quote, "lenient": lenient}
            delimiter, escape, width = connection.execute(_SNIFF, arguments).fetchall()[0]
        except duckdb.InvalidInputException:
            continue
        if width > 1 and (quote or delimiter == "\t"):  # only TSV is written without quoting
            return delimiter, quote, escape if escape == "\\" else quote
    return ",", '"', '"'


def _first_row(rows: list[list[str]]) -> int:
    """Where the table starts. Rows are passed over only if they are sparse and above a header."""
    first = next(number for number, row in enumerate(rows) if any(row))
    width = max(statistics.multimode(len(row) for row in rows if any(row)))
    for number in range(first, min(first + _TITLE_ROWS, len(rows))):
        row, filled = rows[number], sum(map(bool, rows[number][1:])) + 1
        if len(row) == width and any(row) and 2 * filled > width:
            return number if _is_header(row, rows[number + 1 :]) else first
        set_apart = not any(rows[number + 1] if number + 1 < len(rows) else row)
        if filled > 1 and 2 * filled > width and not set_apart:
            break
    return first


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """A row with numbers is data, unless it has a word above numbers or counts the columns."""
    counted = [cell for cell in row if cell]
    if len(counted) > 1 and counted == [str(number) for number in range(len(counted))]:
        return True  # pandas's default names
    if not any(map(_NUMBER.fullmatch, row)):
        return True
    for place, cell in enumerate(row):
        under = [other[place] for other in below if len(other) > place and other[place]]
        word = cell.lower() not in ("", "na", "n/a", "nan", "null", "none", "inf", "-inf")
        if word and not _NUMBER.fullmatch(cell) and under and all(map(_NUMBER.fullmatch, under)):
            return True
    return False
