"""The type of a column of text cells: the first reading that every cell of every file allows.

A column that no reading fits stays text, so nothing is lost: 007 keeps its zeros, and an integer
too long for any type its digits.
"""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", "\\N"]
_SAMPLE = 4096
_WHOLE = r"(?:-?(?:0|[1-9]\d*)|\+(?:0|[1-9]\d{0,5}))"  # a longer +number is a telephone's
_SHORT = r"(?:-?(?:0|[1-9]\d{0,14})|\+(?:0|[1-9]\d{0,5}))"  # exact as a float
_POWER = r"(?:[eE][-+]?\d+)"
_TIME = r"[T ]\d\d?:\d\d(?::\d\d(?:\.\d{1,9})?)?"
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MONTH = rf"((?i:{_MONTHS}))(?i:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"


class Reading(NamedTuple):
    type: pa.DataType
    pattern: str
    #: Turns cells that match into Arrow's own spelling.
    respell: Callable[[pa.Array], pa.Array]


def _replacing(*pairs: tuple[str, str]) -> Callable[[pa.Array], pa.Array]:
    def respell(cells: pa.Array) -> pa.Array:
        for pattern, replacement in pairs:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        return cells

    return respell


def _unsigned(cells: pa.Array) -> pa.Array:
    return pc.ascii_ltrim(cells, "+")


def _real(point: str, group: str = "") -> str:
    grouped = rf"|[-+]?[1-9]\d{{0,2}}(?:{group}\d{{3}}){{1,4}}(?:{point}\d*)?" if group else ""
    return (
        rf"{_SHORT}|[-+]?(?:(?:0|[1-9]\d*)(?:{point}\d*{_POWER}?|{_POWER})|{point}\d+{_POWER}?"
        rf"|(?i:inf|infinity)){grouped}"
    )


def _readings() -> dict[str, Reading]:
    no_commas, european = _replacing((",|^\\+", "")), _replacing((r"\.", ""), (",", "."))
    found = {
        "int64": Reading(pa.int64(), _WHOLE, _unsigned),
        "uint64": Reading(pa.uint64(), _WHOLE, _unsigned),
        "float": Reading(pa.float64(), _real(r"\."), _unsigned),
        "grouped int": Reading(pa.int64(), rf"{_SHORT}|-?[1-9]\d{{0,2}}(?:,\d{{3}})+", no_commas),
        "grouped float": Reading(pa.float64(), _real(r"\.", ","), no_commas),
        "decimal comma": Reading(pa.float64(), _real(",", r"\."), european),
        "bool": Reading(pa.bool_(), "(?i:true|false)", pc.ascii_lower),
    }
    months = [(f"(?i)-{name}-", f"-{i}-") for i, name in enumerate(_MONTHS.split("|"), 1)]
    padding = [(r"^(\d{4})-(\d)-", r"\1-0\2-"), (r"^(.{8})(\d\b|\dT)", r"\10\2")]
    hour = (r"^(.{11})(\d):", r"\10\2:")
    for order, date, iso, named in [
        ("year first", r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", r"\1-\2-\3", []),
        ("day first", r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})", r"\3-\2-\1", []),
        ("month first", r"(\d\d?)[-/](\d\d?)[-/](\d{4})", r"\3-\1-\2", []),
        ("day, name", rf"(\d\d?)[- ]{_MONTH}[- ](\d{{4}})", r"\3-\2-\1", months),
        ("name, day", rf"{_MONTH} (\d\d?),? (\d{{4}})", r"\3-\1-\2", months),
    ]:
        respell = _replacing((f"^{date}", iso), *named, *padding, hour, (" ?(UTC|GMT)$", "Z"))
        zoned = rf"{date}{_TIME}(?:Z| ?UTC| ?GMT|[-+]\d\d(?::?\d\d)?)"
        found[f"{order} date"] = Reading(pa.date32(), date, respell)
        for unit in ("us", "ns"):
            found[f"{order} {unit}"] = Reading(pa.timestamp(unit), f"{date}(?:{_TIME})?", respell)
            found[f"{order} {unit} zoned"] = Reading(pa.timestamp(unit, "UTC"), zoned, respell)
    return found


READINGS = _readings()
_NUMBERS = {"int64", "uint64", "float", "grouped int", "grouped float", "decimal comma"}


def _values(cells: pa.Array) -> pa.Array:
    """The cells without padding, and null where they say that they are missing."""
    cells = pc.ascii_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING)), pa.scalar(None, cells.type), cells)


def _all_match(values: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(values, f"^(?:{pattern})$")).as_py())


def _allows(name: str, values: pa.Array) -> bool:
    reading = READINGS[name]
    if not _all_match(values, reading.pattern):
        return False
    try:
        reading.respell(values).cast(reading.type)
    except pa.ArrowInvalid:
        return False
    return True


def _repeats(cells: pa.Array) -> bool:
    """Whether it pays to look at each distinct cell once, judged by the first ones."""
    return len(cells) > _SAMPLE and len(pc.unique(cells[:_SAMPLE])) < _SAMPLE // 2


def convert(cells: pa.Array, reading: str | None) -> pa.Array:
    if reading is None:
        return cells
    coded = cells.dictionary_encode() if _repeats(cells) else None
    values = _values(cells if coded is None else coded.dictionary)
    values = READINGS[reading].respell(values).cast(READINGS[reading].type)
    return values if coded is None else values.take(coded.indices)


class Evidence:
    """The readings that a column's cells allow so far."""

    def __init__(self) -> None:
        self.allowed = set(READINGS)
        self.example: tuple[str, str] | None = None  # a cell, and its file

    def add(self, cells: pa.Array, where: str, commas: bool = False) -> None:
        """`commas` separate the file's cells, so they are no decimal marks."""
        if not self.allowed:
            return
        if not len(values := _values(pc.unique(cells) if _repeats(cells) else cells).drop_null()):
            return
        self.example = self.example or (values[0].as_py(), where)
        if commas:
            self.allowed.discard("decimal comma")
        # Plain numbers are most cells, and one pass settles them.
        if _all_match(values, r"0|-?[1-9]\d{0,14}"):
            signed = pc.any(pc.starts_with(values, "-")).as_py()
            self.allowed &= _NUMBERS - {"uint64"} if signed else _NUMBERS
            return
        head = values.slice(0, 64)
        if not _all_match(head, r".*\d{4}.*") or _all_match(head, r"[-+]?\d*[.,]?\d*"):
            self.allowed &= _NUMBERS | {"bool"}
        for name in list(self.allowed):
            if not (_allows(name, head) and _allows(name, values)):
                self.allowed.discard(name)

    def reading(self, column: str, european: bool) -> str | None:
        """The first reading allowed, or None for text. `european`: others have decimal commas."""
        first = next((name for name in READINGS if name in self.allowed), None)
        if first is None or self.example is None:
            return None
        if first.startswith("day first") and first.replace("day", "month") in self.allowed:
            doubt, remedy = "the day or the month comes first", "dates as YYYY-MM-DD"
        elif "decimal comma" in self.allowed and (
            first.startswith("grouped") or (first == "float" and european)
        ):
            doubt, remedy = "its mark separates decimals or thousands", "numbers as 1234.5"
        else:
            return first
        raise DataError(
            f"column {column!r} of {self.example[1]} is ambiguous: no value, from "
            f"{self.example[0]!r} on, shows whether {doubt}. Write {remedy}, or parse the "
            "file yourself and pass the table."
        )
