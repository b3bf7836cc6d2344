"""An image column, bound to its data: each row's bytes become its place in the batch."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rowdeal.columns import buffers
from rowdeal.columns.column import Block, Column
from rowdeal.columns.images import crops, kernels
from rowdeal.columns.images.decoding import BadImage, Decoder
from rowdeal.columns.images.files import Folder
from rowdeal.columns.output import Chunk, Output, Signature, Target
from rowdeal.columns.text import Text
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Fetched
from rowdeal.order.orders import derive_key
from rowdeal.sources.files.storage import public
from rowdeal.sources.view import View

if TYPE_CHECKING:
    from rowdeal.columns.images.spec import Image

_FILES_AT_ONCE = 64
_BYTE = np.dtype(np.uint8)

#: A row's bytes, None if it is null, and the path that it names, if any.
Encoded = tuple[memoryview | None, str]


class Images(Output):
    random = True

    def __init__(self, spec: "Image", view: View) -> None:
        self._spec = spec
        parts = _parts(view, spec.name)
        self._kinds = list(parts)
        self.encoders = [
            encoder
            for column in parts.values()
            for encoder in Text(Block(column, None), None, Target()).encoders
        ]
        self.signature = Signature(_BYTE, (*(spec.size or (None, None)), 3))
        self._folder = Folder(spec.root, spec.storage_options)
        self._warned = False

    def deliver(self, fields: Sequence[Fetched], chunk: Chunk) -> list[Any]:
        spec, decoder = self._spec, Decoder(self._spec.background)
        key = derive_key("image", chunk.seed, chunk.epoch, spec.seed)
        encoded, batches = self._encoded(fields, chunk), []
        for start, stop in pairwise(chunk.bounds):
            batch = chunk.allocate((stop - start, *spec.size, 3), _BYTE) if spec.size else None
            blank = []
            for i, row in enumerate(chunk.rows[start:stop].tolist()):
                data, path = next(encoded)
                numbers = crops.draws(key, row) if spec.flip or spec.crop == "random" else ()
                flip = spec.flip and numbers[-1] % 2 == 1
                try:
                    if data is None:
                        raise BadImage("is null")
                    if batch is not None and spec.size:
                        self._resize(decoder, data, spec.size, numbers, flip, batch[i])
                        continue
                    pixels = decoder.whole(data)
                except BadImage as error:
                    self._reject(chunk, start + i, path, error)
                    blank.append(i)
                    continue
                if batch is None:
                    batch = chunk.allocate((stop - start, *pixels.shape), _BYTE)
                if pixels.shape != batch.shape[1:]:
                    raise DataError(
                        f"{self._name(chunk, start + i, path)} has {pixels.shape[1]} x "
                        f"{pixels.shape[0]} pixels, and others of its batch {batch.shape[2]} x "
                        f"{batch.shape[1]}. Give rowdeal.image a size."
                    )
                batch[i] = pixels[:, ::-1] if flip else pixels
            if batch is None:
                raise DataError(
                    f"{self._name(chunk, start, '')} is bad, like all of its batch, so the size of "
                    "the blanks is unknown. Give rowdeal.image a size."
                )
            batch[blank] = 0
            batches.append(batch)
        return batches

    def _resize(
        self,
        decoder: Decoder,
        data: memoryview,
        size: crops.Size,
        numbers: Sequence[int],
        flip: bool,
        out: np.ndarray,
    ) -> None:
        spec = self._spec

        def box(image: crops.Size) -> crops.Box:
            if spec.crop == "center":
                return crops.center(image, size, spec.resize)
            if spec.crop == "random":
                return crops.random(image, spec.scale, spec.ratio, numbers)
            return 0, 0, image[1], image[0]

        pixels, part = decoder.crop(data, box, size)
        kernels.resize(pixels, part, spec.interpolation == "bicubic", flip, out)

    def _encoded(self, fields: Sequence[Fetched], chunk: Chunk) -> Iterator[Encoded]:
        """Each row's image: its own bytes, or else those of the file that it names."""
        given = {kind: _values(*fields[2 * i : 2 * i + 2]) for i, kind in enumerate(self._kinds)}
        nothing = [None] * len(chunk.rows)
        held, paths = given.get("bytes", nothing), given.get("path", nothing)

        def fetch(i: int) -> Encoded:
            data, name = held[i], paths[i]
            path = "" if name is None else str(name, "utf-8")
            try:
                return self._folder.read(path) if data is None and path else data, path
            except DataError as error:
                raise DataError(f"{chunk.place(i)}: column {self._spec.name!r}: {error}") from None

        rows, store = range(len(chunk.rows)), self._folder.store
        if not store.remote:
            yield from map(fetch, rows)
            return
        for start in rows[::_FILES_AT_ONCE]:
            yield from store.map(fetch, rows[start : start + _FILES_AT_ONCE])

    def _name(self, chunk: Chunk, i: int, path: str) -> str:
        shown = f" {public(path)!r}" if path else ""
        return f"{chunk.place(i)}: the image{shown} in column {self._spec.name!r}"

    def _reject(self, chunk: Chunk, i: int, path: str, error: BadImage) -> None:
        if self._spec.on_error == "raise":
            raise DataError(
                f"{self._name(chunk, i, path)} {error}. Filter the row out, or pass "
                'on_error="zeros" to get a black image in its place.'
            ) from None
        chunk.count("bad_images", int(i < chunk.real))
        if not self._warned:
            self._warned = True
            logging.getLogger("rowdeal").warning(
                "%s %s. It is delivered black; stats() counts such images as bad_images.",
                self._name(chunk, i, path),
                error,
            )


def _parts(view: View, name: str) -> dict[str, Column]:
    """The columns that hold the images' "bytes", their "path", or both."""
    column = Column(view, name)
    if pa.types.is_struct(column.type):
        names = [field.name for field in column.type]
        parts = {
            kind: Column(view, f"{name}.{kind}") for kind in ("bytes", "path") if kind in names
        }
    else:
        parts = {"path" if buffers.is_string(column.leaf) else "bytes": column}
    parts = {kind: part for kind, part in parts.items() if not pa.types.is_null(part.leaf)}
    if not parts or any(
        part.levels
        or not buffers.is_text(part.leaf)
        or buffers.is_string(part.leaf) != (kind == "path")
        for kind, part in parts.items()
    ):
        raise column.error(
            f"has type {column.type}, but rowdeal.image reads bytes, paths, or a struct of `bytes` "
            "and `path`; ask for decoded pixels by the column's name"
        )
    return parts


def _values(null: np.ndarray, runs: Fetched) -> list[memoryview | None]:
    data, ends = memoryview(runs.values).cast("B"), pairwise(runs.offsets.tolist())
    flags = null.reshape(-1).tolist()
    return [None if gone else data[a:b] for gone, (a, b) in zip(flags, ends, strict=True)]
