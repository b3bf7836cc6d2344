"""`Source.split`: disjoint random parts. No release may change which rows they get."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from rowdeal.errors import DataError
from rowdeal.order.orders import Permutation, derive_key
from rowdeal.sources.scanning import find_classes
from rowdeal.sources.selection import Selection, Words, words_of
from rowdeal.sources.view import View

_CHUNK = 1 << 18
_POOL = 18  # keys of which every subset is tried, to come nearest to a part's size


def split(view: View, fractions: Sequence[Any], seed: int, by: str | None) -> list[View]:
    view.check_selectable("split")
    sizes = _sizes(fractions, len(view))
    if by is None and not sizes.all():
        raise ValueError(
            f"the fraction {fractions[int(sizes.argmin())]} of the {len(view):,} rows of "
            f"{view.reader.name(0)} is no row at all: raise it, or leave it out"
        )
    if by is None:
        order = Permutation(len(view), derive_key("split", seed, len(view)))
        bounds = [0, *np.cumsum(sizes).tolist()]
    else:
        keys, counts = find_classes(view.table, by, null=None)
        if len(counts) < len(sizes):
            raise DataError(
                f"{view.reader.name(0)}: column {by!r} has {len(counts)} distinct values, too few "
                f"for {len(sizes)} parts: split by another column, or into fewer parts"
            )
        owners = _assign(counts, sizes, derive_key("split by", seed, len(counts)))
        bounds = list(range(len(sizes) + 1))

    pieces: list[list[Words]] = [[] for _ in sizes]
    for start in range(0, len(view), _CHUNK):
        stop = min(start + _CHUNK, len(view))
        lots = order.rows(np.arange(start, stop)) if by is None else owners[keys[start:stop]]
        for part, (low, high) in zip(pieces, pairwise(bounds), strict=True):
            part.append(words_of((lots >= low) & (lots < high), start))
    return [view.select(Selection(part), "split") for part in pieces]


def _sizes(fractions: Sequence[Any], rows: int) -> np.ndarray:
    if not fractions or any(isinstance(f, bool) or not isinstance(f, Real) for f in fractions):
        raise TypeError(f"split takes fractions, as in split(0.9, 0.1), not {fractions!r:.200}")
    shares = np.array(fractions, np.float64)
    if not (shares > 0).all() or not abs(math.fsum(shares) - 1) <= 1e-6:
        raise ValueError(
            "split's fractions must be above 0 and sum to 1, as in split(0.9, 0.1); these are "
            f"{shares.tolist()!r:.200} and sum to {shares.sum():g}"
        )
    ends = np.cumsum(shares)
    return np.diff(np.floor(ends / ends[-1] * rows + 0.5).astype(np.int64), prepend=0)


def _assign(counts: np.ndarray, sizes: np.ndarray, key: int) -> np.ndarray:
    """The part of each key. Small parts choose first, and the largest gets what is left."""
    left = Permutation(len(counts), key).rows(np.arange(len(counts)))
    *parts, largest = np.argsort(sizes, kind="stable").tolist()
    owners = np.full(len(counts), largest, np.min_scalar_type(len(sizes)))
    for done, part in enumerate(parts):
        taken = _fill(counts[left], int(sizes[part]), most=len(left) - len(parts) + done)
        owners[left[taken]], left = part, left[~taken]
    return owners


def _fill(counts: np.ndarray, size: int, most: int) -> np.ndarray:
    """Which 1 to `most` of the keys to take for about `size` rows.

    They are taken as they come. Taking large keys first would fit as well, but would leave the
    small parts only small keys.
    """
    taken, gap = np.zeros(len(counts), bool), size
    while len(fitting := np.flatnonzero(~taken & (counts <= gap))[: most - taken.sum()]):
        fitting = fitting[np.cumsum(counts[fitting]) <= gap]
        taken[fitting], gap = True, gap - int(counts[fitting].sum())
    if taken.any() and not gap:
        return taken

    inside, outside = np.flatnonzero(taken)[::-1], np.flatnonzero(~taken)
    smallest = int(counts[outside].argmin())
    outside[[0, smallest]] = outside[[smallest, 0]]
    inside = inside[: max(_POOL // 2, _POOL - len(outside))]
    pool = np.concatenate([inside, outside[: _POOL - len(inside)]])
    # Entry n is what comes of moving the keys that the bits of n name.
    gaps, numbers = np.array([gap]), np.array([taken.sum()])
    for key in pool:
        sign = -1 if taken[key] else 1
        gaps = np.append(gaps, gaps - sign * counts[key])
        numbers = np.append(numbers, numbers + sign)
    allowed = np.flatnonzero((numbers >= 1) & (numbers <= most))
    best = allowed[np.abs(gaps[allowed]).argmin()]
    taken[pool] ^= (best >> np.arange(len(pool)) & 1).astype(bool)
    return taken
