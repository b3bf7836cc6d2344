"""How reports read in a terminal."""

from collections.abc import Iterable, Iterator, Sequence


def size(nbytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):,.1f} {unit}"
    return counted(int(nbytes), "byte")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def printable(text: str) -> str:
    """Names come from the data, and must not steer the terminal."""
    return text if text.isprintable() else ascii(text)


def names(columns: Sequence[str]) -> str:
    more = f" and {len(columns) - 6:,} more" if len(columns) > 6 else ""
    return ", ".join(map(printable, columns[:6])) + more


def table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), 40) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
