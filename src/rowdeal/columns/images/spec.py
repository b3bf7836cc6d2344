"""`rowdeal.image`: its arguments, checked before any image library is imported."""

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rowdeal.columns.output import Output, Spec, Target
from rowdeal.columns.specs import checked_name
from rowdeal.errors import need, whole_number
from rowdeal.sources.view import View

MAX_SIDE = 1 << 14


@dataclass(frozen=True)
class Image(Spec):
    name: str
    size: tuple[int, int] | None
    crop: str | None
    flip: bool
    on_error: str
    resize: int | None
    interpolation: str
    scale: tuple[float, float]
    ratio: tuple[float, float]
    background: tuple[int, ...] | None
    seed: int
    # Either may hold credentials.
    root: str | None = field(repr=False)
    storage_options: Mapping[str, Any] | None = field(repr=False, compare=False)

    def bind(self, view: View, target: Target) -> Output:
        need("PIL", "image")
        need("simplejpeg", "image")
        from rowdeal.columns.images.output import Images

        return Images(self, view)


def image(
    name: str,
    size: int | tuple[int, int] | None = None,
    crop: Literal["center", "random"] | None = "center",
    flip: bool = False,
    root: str | os.PathLike[str] | None = None,
    on_error: Literal["raise", "zeros"] = "raise",
    *,
    resize: int | None = None,
    interpolation: Literal["bilinear", "bicubic"] = "bilinear",
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    background: tuple[int, int, int] | None = None,
    seed: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Spec:
    """Encoded images, or paths of them under `root`, as uint8 `(batch, height, width, 3)`.

    `size` is one side or (height, width); without it, images keep theirs. `crop="center"` scales an
    image to cover `size`, or its shorter side to `resize`, and takes the middle. `"random"` takes a
    box with a share `scale` of the area and a `ratio` of width to height. None stretches the whole.
    `flip` mirrors half of the images. The loader's seed, this `seed`, the epoch and the row fix
    both. Transparent pixels are laid over `background`, if given. `on_error="zeros"` blanks corrupt
    images, and counts them in `stats()`.
    """
    _choice("crop", crop, ("center", "random", None))
    _choice("on_error", on_error, ("raise", "zeros"))
    _choice("interpolation", interpolation, ("bilinear", "bicubic"))
    _choice("flip", flip, (False, True))
    sides = None if size is None else _size(size)
    if sides is None and (crop == "random" or resize is not None):
        raise ValueError('crop="random" and resize need a size, as in size=224')
    if sides is not None and resize is not None:
        if crop != "center":
            raise ValueError(f'resize goes with crop="center", not with crop={crop!r}')
        resize = whole_number("resize", resize, max(sides))
    return Image(
        checked_name(name),
        sides,
        crop,
        bool(flip),
        on_error,
        resize,
        interpolation,
        _range("scale", scale, 1),
        _range("ratio", ratio, MAX_SIDE),
        None if background is None else _colour(background),
        whole_number("seed", seed),
        None if root is None else os.fspath(root),
        storage_options,
    )


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _size(size: Any) -> tuple[int, int]:
    given = size if isinstance(size, tuple | list) else (size, size)
    sides = [whole_number("size", side, 1) for side in given]
    if len(sides) != 2 or max(sides) > MAX_SIDE:
        raise ValueError(f"size must be a side or (height, width), up to {MAX_SIDE}, not {size!r}")
    return sides[0], sides[1]


def _range(name: str, value: Any, most: int) -> tuple[float, float]:
    pair = value if isinstance(value, tuple | list) and len(value) == 2 else (None, None)
    low, high = (float(end) if isinstance(end, numbers.Real) else math.nan for end in pair)
    if not 0 < low <= high <= most:
        raise ValueError(
            f"{name} must be (low, high) with 0 < low <= high <= {most}, not {value!r}"
        )
    return low, high


def _colour(value: Any) -> tuple[int, ...]:
    channels = value if isinstance(value, tuple | list) else ()
    if len(channels) != 3 or any(channel not in range(256) for channel in channels):
        raise ValueError(f"background must be (red, green, blue), each 0 to 255, not {value!r}")
    return tuple(map(int, channels))
