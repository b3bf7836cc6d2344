"""From an image file's bytes to upright RGB pixels.

Ordinary JPEGs go straight to libjpeg-turbo, and everything else through Pillow.
"""

import io
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from rowdeal.columns.images.crops import Box, Size
from rowdeal.columns.images.kernels import BLOCK

#: A larger image is refused by its header, before any memory is taken for it.
MAX_PIXELS = 1 << 27

#: The JPEG decoder shrinks crudely, so it leaves at least this factor to the antialiased resize.
_LEFT_TO_RESIZE = 2
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_FRAMES = (0xC0, 0xC1, 0xC2)  # the markers of baseline, extended and progressive JPEGs
_EXIF = b"Exif\0\0"
# Warnings of libjpeg that mean lost pixels. Pillow would pass over them, as over harmless ones.
_DAMAGE = re.compile("premature end of data segment|bad Huffman code|instead of RST")
#: For each EXIF orientation: whether to swap the axes, and then the steps along them.
_TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}

#: The box to deliver of an upright image of this size.
Choose = Callable[[Size], Box]


class BadImage(Exception):
    """Its text completes the sentence "the image ..."."""


class Decoder:
    """Decodes one image after another, on one thread. Each overwrites the one before."""

    def __init__(self, background: tuple[int, ...] | None) -> None:
        self._background = background
        self._memory = np.empty(0, np.uint8)

    def whole(self, data: memoryview) -> np.ndarray:
        """All pixels."""
        return self.crop(data, lambda image: (0, 0, 1, 1), (1, 1))[0]

    def crop(self, data: memoryview, choose: Choose, size: Size) -> tuple[np.ndarray, Box]:
        """Pixels enough to resize a box to `size`, and where that box lies in them.

        The pixels have BLOCK spare bytes behind them.
        """
        if header := _jpeg_header(data):
            try:
                return self._turbo(data, *header, choose, size)
            except ValueError as error:
                if _DAMAGE.search(str(error)):
                    raise BadImage(f"is damaged ({error})") from None
        pixels = self._upright(*self._pillow(data))
        return pixels, _moved(choose((len(pixels), pixels.shape[1])), 1, 0, 0)

    def _turbo(
        self, data: memoryview, stored: Size, orientation: int, choose: Choose, size: Size
    ) -> tuple[np.ndarray, Box]:
        _check_size(*stored)
        swap, down, across = _TURNS[orientation]
        upright = stored[::-1] if swap else stored
        left, top, right, bottom = box = choose(upright)
        most = min((bottom - top) / size[0], (right - left) / size[1]) / _LEFT_TO_RESIZE
        most = min(most, min(stored) / 16)  # a few pixels would not tell the factors apart
        # libjpeg-turbo has other factors too, but they are slower than none.
        factor = 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1
        height, width = -(-stored[0] // factor), -(-stored[1] // factor)
        pixels = self._room(height, width)
        least = (height, width) if factor > 1 else (0, 0)
        found = simplejpeg.decode_jpeg(
            data, min_height=least[0], min_width=least[1], buffer=pixels.reshape(-1)
        )
        if found.shape != pixels.shape:
            raise ValueError("the decoder read another size")
        if orientation != 1:
            pixels = self._upright(pixels.copy(), orientation)
        # Shrinking rounds the size up at the far ends, which a mirrored axis now starts with.
        x, y = -upright[1] % factor * (across < 0), -upright[0] % factor * (down < 0)
        return pixels, _moved(box, factor, x, y)

    def _pillow(self, data: memoryview) -> tuple[np.ndarray, int]:
        """The pixels as stored, and their orientation."""
        try:
            with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                _check_size(image.height, image.width)
                return self._rgb(image), _orientation(image.info.get("exif", b""))
        except (BadImage, MemoryError):
            raise
        except UnidentifiedImageError:
            raise BadImage(
                f"is damaged, or no JPEG, PNG, WebP, GIF or BMP (it has {len(data):,} bytes)"
            ) from None
        except Image.DecompressionBombError:
            raise BadImage(f"has more pixels than the limit of {MAX_PIXELS:,}") from None
        except Exception as error:  # Pillow's readers raise all kinds
            raise BadImage(f"is damaged ({error})") from None

    def _rgb(self, image: Any) -> np.ndarray:
        """Pixels of three channels, or of one."""
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
            return (np.asarray(image) >> 8).astype(np.uint8)[..., None]
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if self._background is not None:
                image = Image.alpha_composite(
                    Image.new("RGBA", image.size, self._background), image
                )
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    def _upright(self, pixels: np.ndarray, orientation: int) -> np.ndarray:
        swap, down, across = _TURNS[orientation]
        pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]
        room = self._room(*pixels.shape[:2])
        if pixels.shape[2] == 3 and pixels.flags.c_contiguous:
            room[:] = pixels
        else:
            for channel in range(3):  # NumPy is slow where the innermost axis is short
                room[..., channel] = pixels[..., channel % pixels.shape[2]]
        return room

    def _room(self, height: int, width: int) -> np.ndarray:
        size = 3 * height * width
        if len(self._memory) < size + BLOCK:
            self._memory = np.empty(size + BLOCK, np.uint8)
        return self._memory[:size].reshape(height, width, 3)


def _moved(box: Box, factor: int, x: int, y: int) -> Box:
    return (
        (box[0] + x) / factor,
        (box[1] + y) / factor,
        (box[2] + x) / factor,
        (box[3] + y) / factor,
    )


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadImage(f"has {width} x {height} pixels, more than the limit of {MAX_PIXELS:,}")


def _jpeg_header(data: memoryview) -> tuple[Size, int] | None:
    """The stored size and orientation of an 8-bit grey or colour JPEG; None for anything else."""
    if data[:2] != b"\xff\xd8":
        return None
    at, size, orientation = 2, None, 0
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == 0xDA:  # the pixels begin
            return size and (size, orientation or 1)
        if marker in _FRAMES:
            bits, height, width, channels = struct.unpack_from(">BHHB", data, at + 4)
            if bits != 8 or channels not in (1, 3) or not height * width:
                break
            size = height, width
        elif marker == 0xE1 and not orientation and data[at + 4 : at + 10] == _EXIF:
            orientation = _orientation(data[at + 4 : end])
        at = end
    return None


def _orientation(exif: bytes | memoryview) -> int:
    """The orientation tag of an EXIF block; 1, upright, if it is absent or makes no sense."""
    tiff = exif[len(_EXIF) :] if exif[: len(_EXIF)] == _EXIF else exif
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == 0x0112:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)
                return value if value in _TURNS else 1
    except struct.error:
        pass
    return 1
