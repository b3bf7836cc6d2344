"""`rowdeal inspect`."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

import rowdeal
from rowdeal.cli import job, text
from rowdeal.columns import Layout
from rowdeal.columns.output import Target
from rowdeal.errors import DataError
from rowdeal.fetch.build import estimate_bytes
from rowdeal.fetch.disk_build import is_cached
from rowdeal.sources import view_of
from rowdeal.sources.names import reach, resolve
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import unwrap
from rowdeal.sources.view import View

_SCANNED_BYTES = 2 << 30  # decoded; counting nulls in more would take longer than a look should


def inspect(options: argparse.Namespace) -> dict[str, Any]:
    data = job.open_data(options)
    view = data._view if isinstance(data, rowdeal.Loader) else view_of(data)
    loader = job.make_loader(options, data) if options.columns and len(view) else None
    table, names = view.table, _listed(view.schema, options.columns, loader)
    fitting = int(_SCANNED_BYTES / max(table.row_bytes(_tops(view.schema, names)), 1)) + 1
    scanned = len(view) if options.all_rows else min(len(view), fitting)
    nulls = _count_nulls(table, names, scanned)
    columns = [_column(view, name, nulls[name]) for name in names]
    report = {
        "source": table.name(0),
        "rows": len(view),
        "files": _count_files(view.reader),
        "partitions": len(table.starts) - 1,
        "columns": columns,
        "nulls_counted_in": scanned,
        **dict.fromkeys(("packed_bytes", "memory", "fetcher", "reason", "cached")),
    }
    usable = [column["name"] for column in columns if column["dtype"]]
    if not len(view) or not (usable or options.columns or isinstance(data, rowdeal.Loader)):
        return report
    whole = len(usable) == len(names) or options.framework in ("arrow", "pandas")
    if loader is None:
        loader = job.make_loader(
            options, data, None if whole and names == view.schema.names else usable
        )
    work = job.job_of(loader)
    fetcher, reason = job.likely_fetcher(loader, work)
    return report | {
        "packed_bytes": estimate_bytes(work) if work.recipe.fields else 0,
        "memory": work.memory,
        "fetcher": fetcher,
        "reason": reason,
        "cached": is_cached(work),
    }


def _listed(schema: pa.Schema, columns: str | None, loader: "rowdeal.Loader | None") -> list[str]:
    """The columns that `--columns` names, or that its specs read; without it, all."""
    if columns and not job.names_object(columns):
        names = columns.split(",")
    elif loader is not None:
        names = [name for name in schema.names if name in loader._bound.recipe.columns]
    else:
        return list(_leaves(schema))
    return list(dict.fromkeys(_leaves(pa.field(n, resolve(schema, n)[2]) for n in names)))


def _tops(schema: pa.Schema, names: list[str]) -> list[str]:
    return list(dict.fromkeys(resolve(schema, name)[0] for name in names))


def _leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    for field in fields:
        if pa.types.is_struct(field.type) and field.type.num_fields:
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def _count_files(reader: Reader) -> int | None:
    if hasattr(reader, "parent"):
        return _count_files(reader.parent)
    if hasattr(reader, "members"):
        return sum(_count_files(member) or 0 for member in reader.members) or None
    return len(reader.files) if hasattr(reader, "files") else None


def _count_nulls(reader: Reader, names: list[str], rows: int) -> dict[str, int]:
    places = {name: resolve(reader.schema, name)[:2] for name in names}
    nulls = dict.fromkeys(names, 0)
    for batch in reader.scan(_tops(reader.schema, names), 0, rows):
        for name, (top, path) in places.items():
            nulls[name] += unwrap(reach(batch[top], path)).null_count
    return nulls


def _column(view: View, name: str, nulls: int) -> dict[str, Any]:
    """What the column is, and what a loader makes of its bare name."""
    found = {"name": name, "type": str(resolve(view.schema, name)[2]), "nulls": nulls}
    try:
        signature = Layout(name, view, Target()).outputs[0].signature
    except DataError as error:
        remedy = str(error).removeprefix(f"{view.reader.name(0)}: ")
        return found | {"dtype": None, "shape": None, "ragged": False, "note": remedy}
    note = None
    if nulls and signature.dtype.kind in "iub" and not signature.ragged:
        note = f"its nulls need a value, as in rowdeal.col({name!r}, fill=0)"
    dtype, shape = str(signature.dtype), list(signature.shape)
    return found | {"dtype": dtype, "shape": shape, "ragged": signature.ragged, "note": note}


def _becomes(column: dict[str, Any]) -> str:
    if column["dtype"] is None:
        return "-"
    axes = ["items" if column["ragged"] else "batch", *map(str, column["shape"])]
    array = f"{column['dtype']} ({', '.join(axes)}{',' * (len(axes) == 1)})"
    return f"Ragged of {array}" if column["ragged"] else array


def show(report: dict[str, Any]) -> Iterator[str]:
    files = f"{text.counted(report['files'], 'file')}, " if report["files"] else ""
    partitions = text.counted(report["partitions"], "partition")
    yield f"{text.counted(report['rows'], 'row')} in {files}{partitions}"
    yield ""
    columns = report["columns"]
    rows = [(c["name"], c["type"], f"{c['nulls']:,}", _becomes(c)) for c in columns]
    yield from text.table([("column", "type", "nulls", "becomes"), *rows])
    yield ""
    if report["nulls_counted_in"] < report["rows"]:
        yield f"Nulls are those of the first {report['nulls_counted_in']:,} rows; see --all-rows."
    yield from (text.printable(f"{c['name']}: {c['note']}") for c in columns if c["note"])
    if report["fetcher"]:
        cached = ", in the cache" if report["cached"] else ""
        yield f"Packed size: about {text.size(report['packed_bytes'])}{cached}"
        yield f"Memory budget: {text.size(report['memory'])}"
        yield f"Fetcher: {report['fetcher']}, as {report['reason']}"
