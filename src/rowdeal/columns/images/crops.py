"""Which part of an image is delivered. Saved states replay these choices: never change them."""

import hashlib
import math
import struct
from collections.abc import Sequence

#: Left, top, right and bottom, in pixels of the upright image.
Box = tuple[float, float, float, float]
#: Height and width.
Size = tuple[int, int]
Range = tuple[float, float]

_TRIES = 10
_SPAN = 1 << 16
_DRAWS = struct.Struct("<32H")


def draws(key: int, row: int) -> Sequence[int]:
    """A row's random numbers, each below 2 ** 16. The last is for the flip."""
    return _DRAWS.unpack(hashlib.blake2b(b"%d:%d" % (key, row)).digest())


def center(image: Size, size: Size, resize: int | None) -> Box:
    """The middle `size` of the image, scaled to cover it or to a shorter side of `resize`.

    It rounds as torchvision's Resize and CenterCrop do.
    """
    (height, width), (rows, columns) = image, size
    if resize is not None:
        new, old = resize, min(image)
    else:
        new, old = (rows, height) if rows * width >= columns * height else (columns, width)
    tall, wide = height * new // old, width * new // old
    top, left = round((tall - rows) / 2), round((wide - columns) / 2)
    x, y = width / wide, height / tall
    return left * x, top * y, (left + columns) * x, (top + rows) * y


def random(image: Size, scale: Range, ratio: Range, numbers: Sequence[int]) -> Box:
    """A box with a uniform share of the area, and a log-uniform ratio of width to height."""
    height, width = image
    for attempt in range(_TRIES):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * numbers[attempt] / _SPAN)
        shape = ratio[0] * (ratio[1] / ratio[0]) ** (numbers[_TRIES + attempt] / _SPAN)
        wide, tall = round(math.sqrt(area * shape)), round(math.sqrt(area / shape))
        if 0 < wide <= width and 0 < tall <= height:
            left = (width - wide + 1) * numbers[2 * _TRIES] // _SPAN
            top = (height - tall + 1) * numbers[2 * _TRIES + 1] // _SPAN
            break
    else:  # the largest box in the middle that has an allowed ratio
        wide = max(min(width, round(height * ratio[1])), 1)
        tall = max(min(height, round(width / ratio[0])), 1)
        left, top = (width - wide) // 2, (height - tall) // 2
    return left, top, left + wide, top + tall
