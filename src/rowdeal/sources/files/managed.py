"""Folders that a table format manages. Their files include deleted rows, so a log must choose."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rowdeal.errors import DataError, need
from rowdeal.sources.files.parquet import ParquetFiles
from rowdeal.sources.files.storage import Options, delta_options, scheme_of
from rowdeal.sources.files.store import File, Store

# The folder that marks each kind of table, and the names of files in it.
_MARKS = {
    "delta": ("_delta_log", r".*\.(json|parquet)"),
    "lance": ("_versions", r".*\.manifest"),
    "hudi": (".hoodie", r"hoodie\.properties"),
    "iceberg": ("metadata", r".*\.metadata\.json(\.gz)?"),
}
_REMEDIES = {
    "delta": "Pass the table's own folder, alone and without format=; `filter` selects rows.",
    "lance": "Pass the data set's own folder, alone and without format=.",
    "hudi": "Read it with the hudi package, and pass the Arrow table.",
    "iceberg": "Load it with pyiceberg, and pass table.scan().to_arrow_batch_reader().",
}
# What a Delta table may ask of readers without changing how its Parquet files are read.
_HARMLESS = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType"}
_CHECKED = {"columnMapping", "deletionVectors"}


def managing(store: Store, folders: Iterable[str]) -> tuple[str, str] | None:
    """The kind and folder of a table that is one of these folders or lies above one."""
    around: set[str] = set()
    for folder in folders:
        while folder and not folder.endswith((":", "/")) and folder not in around:
            around.add(folder)
            folder = folder.rpartition("/")[0]

    def marked(probe: tuple[str, str]) -> bool:
        mark, names = _MARKS[probe[0]]
        with store.reading(probe[1]):
            return any(re.fullmatch(names, name) for name in store.children(f"{probe[1]}/{mark}"))

    probes = [(kind, folder) for folder in sorted(around) for kind in _MARKS]
    return next((p for p, hit in zip(probes, store.map(marked, probes), strict=True) if hit), None)


def not_loose_files(store: Store, kind: str, folder: str) -> DataError:
    return DataError(
        f"{store.name(folder)} is managed by {kind.title()}: reading its files one by one could "
        f"bring back deleted rows. {_REMEDIES[kind]}"
    )


def open_delta(store: Store, path: str, version: Any, options: Options) -> ParquetFiles:
    """One version of a Delta table."""
    deltalake = need("deltalake", "delta")
    if version is not None and (isinstance(version, bool) or not hasattr(version, "__index__")):
        raise TypeError(f"version must be a whole number for a Delta table, not {version!r}")
    with store.reading(path, "Check the path and the version."):
        table = deltalake.DeltaTable(
            path, version=version, storage_options=delta_options(options, path)
        )
        _refuse_features(table, store.name(path))
        schema = pa.schema(table.schema().to_arrow())
        added = pa.table(table.get_add_actions()).sort_by("path")
        keys = table.metadata().partition_columns
        constants = {
            key: added["partition"].combine_chunks().field(key).cast(schema.field(key).type)
            for key in (keys if len(added) else [])
        }

    def listed(name: str) -> File:
        absolute = scheme_of(name) or name.startswith(("/", "file:"))
        where = re.sub("^file:(//)?", "", unquote(name)) if absolute else f"{path}/{unquote(name)}"
        where = re.sub("^s3[an]:", "s3:", where)
        with store.reading(where):
            file = store.file(where)
        if file is None:
            raise DataError(
                f"version {table.version()} of {store.name(path)} needs {store.name(where)}, "
                "which is gone. If it was vacuumed, open a later version."
            )
        return file

    return ParquetFiles(store, store.map(listed, added["path"].to_pylist()), constants, schema)


def _refuse_features(table: Any, name: str) -> None:
    features = set(table.protocol().reader_features or ())
    refused = features - _HARMLESS - _CHECKED
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        refused.add("columnMapping")
    if "deletionVectors" in features and (
        not hasattr(table, "deletion_vectors") or any(b.num_rows for b in table.deletion_vectors())
    ):
        refused.add("deletionVectors")
    if refused:
        raise DataError(
            f"the Delta table {name} uses {', '.join(sorted(refused))}, which rowdeal does not "
            "read. Pass polars.read_delta(...) of it, or write a copy without that feature."
        )
