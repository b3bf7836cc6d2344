"""Which of a CSV file's first rows are titles, and which is its header."""

import re
import statistics

TITLE_ROWS = 20
_SURE_COUNT = 4  # so many cells that count from 0 are no accident
_NUMBER = re.compile(r"[-+]?\.?\d[\d.,:/ eET+-]*")
_WHOLE = re.compile(r"[-+]?\d+")
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_MISSING = ("", "?", "na", "n/a", "nan", "null", "none", "inf", "-inf")

Row = list[str]


def is_one_column(rows: list[Row]) -> bool:
    """Whether what split these rows was only a part of one column's values."""
    if _usual_width(rows) == 1:
        return True
    if len(rows[0]) != 1 or not re.fullmatch(r"[\w.-]+", rows[0][0]):
        return False
    return any(rows[1]) and not _labels_numbers(rows[1], rows[2:])


def first_row(rows: list[Row]) -> int:
    """Where the table starts. Rows are passed over only if they are above a header."""
    filled = [number for number, row in enumerate(rows) if any(row)]
    width, doubt = _usual_width(rows), False
    for number, following in zip(filled[:TITLE_ROWS], [*filled[1:], len(rows)], strict=False):
        row, below = rows[number], rows[number + 1 :]
        cells = sum(map(bool, row[1:])) + 1
        set_apart = following > number + 1 or row[0].startswith("#")
        if len(row) != width or 2 * cells <= width:
            doubt |= cells > 1 and 2 * cells > width and not set_apart
        elif _labels_numbers(row, below):
            return number
        elif not set_apart or not _labels_numbers([*rows, []][following], rows[following + 1 :]):
            return number if not doubt and is_header(row, below) else filled[0]
    return filled[0]


def is_header(row: Row, below: list[Row]) -> bool:
    """A header differs from the rows below it: in words above numbers, or in being their names."""
    if _labels_numbers(row, below):
        return True
    columns = [(cell, _under(place, row, below)) for place, cell in enumerate(row)]
    numbers = [(cell, under) for cell, under in columns if _NUMBER.fullmatch(cell)]
    words = [(cell, under) for cell, under in columns if _is_word(cell)]
    if any(cell in under and len(set(under)) <= max(len(under) / 10, 2) for cell, under in words):
        return False  # a class label
    if len(numbers) < 2:
        return not numbers
    cells, values = [cell for cell, _ in numbers], [v for _, under in numbers for v in under]
    if all(map(_YEAR.fullmatch, cells)) and cells == sorted(set(cells)):
        return 2 * sum(bool(_YEAR.fullmatch(value)) for value in values) < len(values)
    if cells != [str(number) for number in range(len(cells))]:  # pandas's default names
        return False
    if len(cells) >= _SURE_COUNT or not row[0] or not all(map(_WHOLE.fullmatch, values)):
        return True
    raise OSError(
        f"its first row, {', '.join(row)!r:.60}, may be data or the columns' numbers, so the "
        "header must have names"
    )


def _usual_width(rows: list[Row]) -> int:
    return max(statistics.multimode(len(row) for row in rows if any(row)))


def _is_word(cell: str) -> bool:
    return cell.lower() not in _MISSING and not _NUMBER.fullmatch(cell)


def _under(place: int, row: Row, below: list[Row]) -> list[str]:
    """A column's values. Files that were joined repeat their header, which is none."""
    cells = (other[place] for other in below if len(other) > place and other != row)
    return [cell for cell in cells if cell.lower() not in _MISSING]


def _labels_numbers(row: Row, below: list[Row]) -> bool:
    columns = (_under(place, row, below) for place, cell in enumerate(row) if _is_word(cell))
    return any(under and all(map(_NUMBER.fullmatch, under)) for under in columns)
