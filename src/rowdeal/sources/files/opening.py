"""From paths and URLs to a reader."""

import importlib
import os
from typing import Any
from urllib.parse import unquote

from rowdeal.errors import DataError
from rowdeal.sources.files import listing
from rowdeal.sources.files.managed import managing, not_loose_files, open_delta
from rowdeal.sources.files.storage import Options, public, scheme_of, settings, url_options
from rowdeal.sources.files.store import LocalStore, Store
from rowdeal.sources.reader import Reader

# Each format's module is imported when it is first needed.
_READERS = {
    "parquet": "ParquetFiles",
    "arrow": "ArrowFiles",
    "npy": "NpyFiles",
    "jsonl": "JsonFiles",
    "csv": "CsvFiles",
}
_OTHERS = ("files", "delta", "lance")


def open_paths(
    paths: list[str],
    format: str | None = None,
    version: Any = None,
    storage_options: Options = None,
) -> Reader:
    """The rows in these files, folders, globs or URLs."""
    format = _known(format)
    store, options, paths = locate(paths, storage_options)
    if format in ("delta", "lance"):
        if len(paths) > 1:
            raise DataError(f"open one {format.title()} table at a time, and `mix` them.")
        return _open_table(format, store, paths[0], version, options)
    founds = store.map(lambda path: listing.find(store, path), paths)
    if format != "files":
        folders = {file.path.rpartition("/")[0] for found in founds for file in found.files}
        if table := managing(store, folders | {found.root for found in founds}):
            kind, folder = table
            if kind in _OTHERS and paths == [folder] and format is None:
                return _open_table(kind, store, folder, version, options)
            raise not_loose_files(store, kind, folder)
    if version is not None:
        raise ValueError(f"version= is for Delta and Lance, and {store.name(paths[0])} is neither")
    if format == "files":
        from rowdeal.sources.files.whole import WholeFiles

        if files := listing.plain_files(store, founds):
            return WholeFiles(store, files)
        raise DataError(f"there are no files in {store.name(paths[0])}. Check the path.")
    format, files = listing.table_files(store, founds, format)
    reader = getattr(importlib.import_module(f"{__package__}.{format}"), _READERS[format])
    return reader(store, files, listing.hive_values(founds, files))


def _known(format: str | None) -> str | None:
    if format is None:
        return None
    name = str(format).lower().lstrip(".")
    if name not in listing.FORMAT_OF and name not in _OTHERS:
        known = ", ".join(map(repr, [*_READERS, *_OTHERS]))
        raise ValueError(f"format must be one of {known}, not {format!r}")
    return listing.FORMAT_OF.get(name, name)


def locate(paths: list[str], options: Options) -> tuple[Store, Options, list[str]]:
    """The paths' store, its options with those that URLs hold, and the paths in full."""
    if not paths or not all(paths):
        raise DataError("the path is empty. Pass a file, folder, glob or URL.")
    schemes = {scheme_of(path).replace("file", "").replace("https", "http") for path in paths}
    if len(schemes) > 1:
        raise DataError("the paths lie on different kinds of storage. Open each, and `mix` them.")
    scheme = schemes.pop()
    found = settings(options, paths[0])
    if not scheme:
        return LocalStore(), None, [_absolute(path) for path in paths]
    from rowdeal.sources.files.clients import remote_store

    store = remote_store(paths[0], options)
    if scheme not in ("s3", "gs"):
        return store, options, [path if scheme == "http" else path.rstrip("/") for path in paths]
    if any(url_options(path) not in ({}, url_options(paths[0])) for path in paths):
        raise DataError("the URLs hold different settings. Give them once, in storage_options.")
    return store, found, [f"{scheme}://{public(p).partition('://')[2].rstrip('/')}" for p in paths]


def _absolute(path: str) -> str:
    if scheme_of(path):
        path = unquote(path.partition("://")[2].removeprefix("localhost"))
    path = os.path.expanduser(path)
    # Where a link leads decides what ".." after it means.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def _open_table(kind: str, store: Store, path: str, version: Any, options: Options) -> Reader:
    if kind == "delta":
        return open_delta(store, path, version, options)
    from rowdeal.sources.lance import open_lance

    return open_lance(path, version, options)
