"""The image files that a column of paths points to."""

import os
import posixpath

from rowdeal.errors import DataError
from rowdeal.sources.files.opening import locate
from rowdeal.sources.files.storage import Options, public, scheme_of

#: An uncompressed image of the most pixels allowed is smaller.
MAX_FILE_BYTES = 1 << 30


class Folder:
    """Reads the files under `root`; without one, any local file."""

    def __init__(self, root: str | None, storage_options: Options) -> None:
        self.store, _, (top,) = locate([root or "."], storage_options)
        self._top, self._confined = top.rstrip("/") + "/", root is not None

    def read(self, path: str) -> memoryview:
        store, path = self.store, self._resolve(path)
        with store.reading(path):
            file = store.file(path)
            if file is None:
                raise DataError(
                    f"there is no file {store.name(path)}. Check `root`, or filter the row out."
                )
            if file.size > MAX_FILE_BYTES:
                raise DataError(
                    f"{store.name(path)} has {file.size:,} bytes, more than the limit of "
                    f"{MAX_FILE_BYTES:,} for an image. Filter the row out."
                )
            with store.open(file) as handle:
                return memoryview(handle.ranges([(0, file.size)])[0]).cast("B")

    def _resolve(self, path: str) -> str:
        """Data must not steer the loader, and its credentials, to places that nobody named."""
        if not self.store.remote and not scheme_of(path):
            full = os.path.normpath(os.path.join(self._top, path))
            if full.startswith(self._top) or not self._confined:
                return full
        elif self.store.remote:
            below = path.removeprefix(self._top)
            if not scheme_of(below) and posixpath.normpath(below).split("/")[0] not in ("", ".."):
                return self._top + posixpath.normpath(below)
        where = f"does not lie under {self.store.name(self._top)}" if self._confined else "is a URL"
        raise DataError(f"{public(path)!r} {where}. Pass a `root` that holds every image.")
