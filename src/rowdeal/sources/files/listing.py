"""Which files a path means, which of them are data, and what their folders' names say."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.files.store import File, Store

_FORMATS = {
    "parquet": "parquet parq pq pqt",
    "arrow": "arrow arrows feather ftr ipc",
    "npy": "npy",
    "jsonl": "jsonl ndjson json",
    "csv": "csv tsv tab psv",
}
FORMAT_OF = {suffix: name for name, suffixes in _FORMATS.items() for suffix in suffixes.split()}
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff" * 4: "arrow", b"\x93NUMPY": "npy"}
_CODEC = re.compile(r"\.(snappy|gz|gzip|zst|zstd|lz4|br|brotli|bz2)$")
_NOTES = re.compile(
    r"(README|LICEN[CS]E|NOTICE|COPYING|CHANGELOG|CITATION)([-_][\w-]*)?(\.(txt|md|rst))?"
    r"|(?i:(readme|licen[cs]e)(\.(txt|md|rst))?|thumbs\.db|desktop\.ini)|_SUCCESS|.*_\$folder\$"
)
_DESCRIPTIONS = re.compile(r"(dataset_(infos?|dict)|state|metadata|manifest|schema|config)\.json")
_NOT_TABLES = re.compile(
    "crc|md5|sha1|sha256|md|rst|txt|pdf|html|log|lock|ya?ml|toml|ini|cfg|cff|dvc|py|pyc|ipynb|sh|sql"
    "|png|jpe?g|gif|svg|webp"
)
_LEFT_OVER = re.compile(r".*(\.(bak|old|orig|tmp|temp|part|partial|crdownload|_copying_)|~)")


class Found(NamedTuple):
    """The files that one path means, in sorted order."""

    path: str
    root: str  # the deepest folder that the path spells out
    files: list[File]

    @property
    def named(self) -> bool:
        return len(self.files) == 1 and self.files[0].path == self.path


def find(store: Store, path: str) -> Found:
    with store.reading(path):
        if file := store.file(path):
            return Found(path, path.rpartition("/")[0], [file])
        if (files := store.walk(path)) is not None:
            return Found(path, path, sorted(files))
        pattern = bool(re.search(r"[*?\[]", path)) and not path.startswith("http")
        if pattern:
            root, files = store.glob(path)
            if files:
                return Found(path, root, sorted(set(files)))
    problem = "no file matches {}" if pattern else "{} does not exist"
    raise DataError(f"{problem.format(store.name(path))}. Check the path.")


def _name(store: Store, file: File) -> str:
    return store.name(file.path).rpartition("/")[2]


def _suffix(name: str) -> str:
    return os.path.splitext(_CODEC.sub("", name.lower()))[1][1:]


def plain_files(store: Store, founds: Sequence[Found]) -> list[File]:
    """Every file but notes and what tools leave behind. Cameras start names with "_"."""
    return [
        file
        for found in founds
        for file in found.files
        if found.named
        or not (
            _NOTES.fullmatch(_name(store, file))
            or re.search("/(__MACOSX|__pycache__|_temporary)/", file.path[len(found.root) :])
        )
    ]


def table_files(
    store: Store, founds: Sequence[Found], format: str | None
) -> tuple[str, list[File]]:
    """The format, and the files that hold rows. One that might is never passed over."""
    listed: list[tuple[File, str, bool]] = []
    for found in founds:
        files = found.files if found.named else _candidates(store, found, format)
        if found.named and not files[0].size:
            raise DataError(f"{store.name(found.path)} is empty. Replace it, or leave it out.")
        if not files and len(founds) == 1:
            raise _no_data(store, founds, format)
        listed += [(file, _suffix(_name(store, file)), found.named) for file in files]
    if format is None:
        format = _format(store, listed) if listed else ""
        if format == "csv":
            _refuse_rows_in_txt(store, founds, [file for file, _, _ in listed])
    files = [f for f, suffix, named in listed if named or FORMAT_OF.get(suffix, format) == format]
    if not files:
        raise _no_data(store, founds, format)
    return format, files


def _candidates(store: Store, found: Found, format: str | None) -> list[File]:
    # Writers mark with "_" what readers should pass over, but "_k=1" is a partition folder.
    asked = "/_" in found.path[len(found.root) :]
    files = []
    for file in found.files:
        name = _name(store, file)
        suffix = _suffix(name)
        if not file.size or _NOTES.fullmatch(name) or _DESCRIPTIONS.fullmatch(name):
            continue
        if not asked and re.search(r"/_[^/=]*(/|$)", file.path[len(found.root) :]):
            continue
        if _NOT_TABLES.fullmatch(suffix) and not (suffix == "txt" and format in ("csv", "jsonl")):
            continue
        if _LEFT_OVER.fullmatch(name.lower()):
            raise DataError(
                f"{store.name(file.path)} looks like a backup or an unfinished copy. "
                "Move it away, or pass a glob that leaves it out."
            )
        files.append(file)
    return files


def _refuse_rows_in_txt(store: Store, founds: Sequence[Found], tables: list[File]) -> None:
    """A .txt file beside CSV is a note, unless it starts with the same header."""
    listed = {file for f in founds if not f.named for file in _candidates(store, f, "csv")}
    if not (texts := sorted(listed.difference(tables))):
        return
    header = _head(store, tables[0], 256).splitlines()[0]
    for file in texts:
        if _head(store, file, 256).splitlines()[0] == header:
            raise DataError(
                f"{store.name(file.path)} has the header of the CSV files beside it. Pass "
                'format="csv" to read it too, or a glob that leaves it out.'
            )


def _head(store: Store, file: File, nbytes: int) -> bytes:
    with store.reading(file.path), store.open(file) as handle:
        return bytes(handle.ranges([(0, min(file.size, nbytes))])[0])


def _format(store: Store, listed: list[tuple[File, str, bool]]) -> str:
    # Beside other data, a .json file is a description of it.
    strong = [each for each in listed if each[1] != "json" or each[2]] or listed
    examples = {FORMAT_OF[suffix]: file for file, suffix, _ in strong[::-1] if suffix in FORMAT_OF}
    if len(examples) > 1:
        shown = " and ".join(store.name(file.path) for file in examples.values())
        raise DataError(
            f"{shown} have different formats. Pass format= to choose those of one, or a glob."
        )
    if examples:
        return next(iter(examples))
    file = strong[0][0]
    head = _head(store, file, 8)
    for magic, format in _MAGIC.items():
        if head.startswith(magic):
            return format
    raise DataError(
        f"cannot tell the format of {store.name(file.path)}: it is not Parquet, Arrow or .npy. "
        'For text pass format="csv" or "jsonl"; format="files" makes each file a row.'
    )


def _no_data(store: Store, founds: Sequence[Found], format: str | None) -> DataError:
    return DataError(
        f"there are no {format or 'data'} files in {store.name(founds[0].path)}. "
        'Check the path, or pass format="files" to make each file a row.'
    )


def hive_values(founds: Sequence[Found], files: Sequence[File]) -> dict[str, pa.Array]:
    """For each key of the `key=value` folders below what all paths share, each file's value."""
    roots = [found.root.split("/") for found in founds]
    shared = len(os.path.commonprefix(roots))  # noqa: RUF071  # lists of names, not characters
    columns: dict[str, list[str | None]] = {}
    for index, file in enumerate(files):
        for folder in file.path.partition("?")[0].split("/")[shared:-1]:
            key, equals, value = map(unquote, folder.partition("="))
            if key and equals:
                if key not in columns:
                    columns[key] = [None] * len(files)
                columns[key][index] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
    return {key: _typed(values) for key, values in columns.items()}


def _typed(values: list[str | None]) -> pa.Array:
    """Integers only where that loses nothing: 007 stays text."""
    given = set(values) - {None}
    whole = all(re.fullmatch("0|-?[1-9][0-9]{0,17}", str(value)) for value in given)
    text = pa.array(values, pa.string())
    return text.cast(pa.int64()) if given and whole else text
