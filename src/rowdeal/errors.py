"""The errors that rowdeal raises, and helpers that word the common ones."""

import difflib
import importlib
import operator
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class DataError(ValueError):
    """The data cannot be read or delivered as asked. The message names where, and the remedy."""


def need(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"this needs {error.name}: install rowdeal with its extra, rowdeal[{extra}]",
            name=error.name,
        ) from None


def unknown_column(name: str, known: Iterable[str]) -> DataError:
    """The error for a column that does not exist, with the nearest name."""
    names = list(known)
    by_lower = {candidate.lower(): candidate for candidate in names}
    near = difflib.get_close_matches(name.lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[near[0]]!r}?" if near else ""
    shown = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return DataError(f"there is no column {name!r}.{hint} The columns are {shown}.")


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    """The argument `name` as an int, or an error if it is not a whole number from `minimum` on."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number
