"""NumPy types as users name them, and casts that report every value that they would change."""

import datetime
from typing import Any

import numpy as np


def bfloat16() -> np.dtype:
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def kind(dtype: np.dtype) -> str:
    """NumPy's letter for the kind of type, with bfloat16 among the floats."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def as_dtype(dtype: Any) -> np.dtype | None:
    """The NumPy type that a string, a Python type or any framework's own type stands for."""
    if dtype is None:
        return None
    named = dtype
    if type(dtype).__module__ == "torch":
        named = str(dtype).removeprefix("torch.")
    elif type(dtype).__module__.startswith("tensorflow"):
        named = getattr(dtype, "name", dtype)
    try:
        found = bfloat16() if isinstance(named, str) and named == "bfloat16" else np.dtype(named)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if kind(found) not in "biufmM" or found.itemsize > 8 or found.name.endswith(("me64", "ta64")):
        raise TypeError(
            "dtype must be a boolean, integer, float or time type, such as 'float32', 'bfloat16' "
            f"or 'datetime64[s]', not {dtype!r}"
        )
    return found.newbyteorder("=") if not found.isnative else found


def carrier(dtype: np.dtype) -> np.dtype:
    """The plain type of the same size in which fields hold values of `dtype`."""
    return dtype if dtype.kind in "biuf" else np.dtype(f"i{dtype.itemsize}")


def castable(source: np.dtype, dtype: np.dtype) -> bool:
    """Times convert to numbers, to other units and from integers, but not from floats."""
    return dtype.kind not in "mM" or source.kind in ("i", "u", dtype.kind)


def cast(
    values: np.ndarray, dtype: np.dtype, exact: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """The values as `dtype`, and which of them it cannot hold, or None if it holds them all.

    Rounding to a float is no fault, unless the values are integers and `exact` is set.
    """
    if values.dtype == dtype:
        return values, None
    old, new = kind(values.dtype), kind(dtype)
    if old in "mM" and new not in "mM":
        return cast(values.view(np.int64), dtype, exact)
    if new in "mM" and old not in "mM":
        counts, bad = cast(values, np.dtype(np.int64))
        return counts.view(dtype), bad
    if old == "f" and values.itemsize == 2:
        values = values.astype(np.float32)
    with np.errstate(all="ignore"):
        out = values.astype(dtype)
        if old == "b" or not values.size:
            return out, None
        if new in "mM":
            bad = out.astype(values.dtype).view(np.int64) != values.view(np.int64)
        elif new == "b":
            bad = (values != 0) & (values != 1)
        elif new == "f":
            if exact and old != "f":
                back, bad = cast(out, values.dtype)
                bad = back != values if bad is None else bad | (back != values)
            elif dtype.itemsize > 2 and (old != "f" or values.itemsize <= dtype.itemsize):
                return out, None
            else:
                bad = np.isinf(out)
                if bad.any():
                    bad &= np.isfinite(values)
        else:
            limits = np.iinfo(dtype)
            if old == "f":
                fits = (values >= float(limits.min)) & (values < float(limits.max + 1))
                bad = ~fits | (values != np.trunc(values))
            elif np.can_cast(values.dtype, dtype) or (
                limits.min <= int(values.min()) and int(values.max()) <= limits.max
            ):
                return out, None
            else:
                bad = (values < limits.min) | (values > limits.max)
    return out, bad if bad.any() else None


def fit(value: Any, dtype: np.dtype, exact: bool = False) -> np.ndarray | None:
    """A user's single value as an array of `dtype` with no axes, or None if it does not fit."""
    if isinstance(value, datetime.date):
        if isinstance(value, datetime.datetime) and value.tzinfo is not None:
            value = value.astimezone(datetime.UTC).replace(tzinfo=None)
        value = np.datetime64(value.isoformat())
    elif isinstance(value, datetime.timedelta):
        value = np.timedelta64(value)
    given = np.asarray(value)
    if given.ndim or kind(given.dtype) not in "biufmM" or not castable(given.dtype, dtype):
        return None
    if given.dtype.kind in "mM" and given.dtype.kind != dtype.kind:
        return None
    out, bad = cast(given.reshape(1), dtype, exact)
    return out.reshape(()) if bad is None else None
