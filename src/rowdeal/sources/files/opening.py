"""From paths and URLs to a reader."""

import os

from rowdeal.errors import DataError
from rowdeal.sources.files.parquet import ParquetFiles
from rowdeal.sources.files.storage import Options
from rowdeal.sources.files.store import LocalStore
from rowdeal.sources.reader import Reader


def open_paths(
    paths: list[str],
    format: str | None = None,
    version: int | str | None = None,
    storage_options: Options = None,
) -> Reader:
    store, files = LocalStore(), []
    for path in map(os.path.abspath, paths):
        file = store.file(path)
        files += [file] if file else sorted(store.walk(path) or store.glob(path))
    if not files:
        raise DataError(f"there is no data at {paths}")
    return ParquetFiles(store, files, {})
