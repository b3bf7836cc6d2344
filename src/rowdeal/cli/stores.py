"""`rowdeal prepare` and `rowdeal cache`."""

import argparse
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from rowdeal.cli import job, text
from rowdeal.fetch import cache, choose
from rowdeal.fetch.disk_build import cache_key, is_cached


def prepare(options: argparse.Namespace) -> dict[str, Any]:
    start = time.perf_counter()
    with job.make_loader(options, job.open_data(options)) as loader:
        work = job.job_of(loader)
        existed = is_cached(work)
        loader.prepare()
        stats = loader.stats()
    key = cache_key(work)
    store = next((s for s in cache.stores() if s.path.name == key and s.complete), None)
    if stats["fetcher"] not in ("resident", "spill"):
        why = f"the {stats['fetcher']} fetcher needs none, as {stats['reason']}"
    elif key is None:
        why = "the cache cannot tell when this data changes, so each job packs it anew"
    elif stats["fetcher"] == "resident" and len(work.reader) * work.row_bytes <= choose.SMALL_BYTES:
        why = "data this small is quicker to decode again when the job starts"
    else:
        why = None
    if (store is None and why is None) or (store is not None and store.nbytes > cache.limit()):
        raise OSError(
            f"the cache in {cache.folder().parent} cannot keep the store: make ROWDEAL_CACHE a "
            f"writable folder with room, and ROWDEAL_CACHE_LIMIT (now {text.size(cache.limit())}) "
            "large enough"
        )
    return {
        "built": store is not None and not existed,
        "store": store and str(store.path),
        "bytes": store.nbytes if store else 0,
        "why_none": None if store else why,
        "rows": len(work.reader),
        "columns": work.recipe.columns,
        "specs_given": options.columns is not None or loader._columns is not None,
        "fetcher": stats["fetcher"],
        "seconds": time.perf_counter() - start,
    }


def show_prepared(report: dict[str, Any]) -> Iterator[str]:
    if report["store"] is None:
        yield f"No store was built: {report['why_none']}."
        return
    verb = f"Built in {report['seconds']:.1f} s" if report["built"] else "Already built"
    rows, columns = text.counted(report["rows"], "row"), text.names(report["columns"])
    yield f"{verb}: {rows} of {columns}; {text.size(report['bytes'])} in {report['store']}"
    if report["specs_given"]:
        yield "Jobs that ask for these columns, with the same specs, will use it."
    else:
        yield (
            "Jobs that ask for every column by name will use it. For other columns or specs, "
            "pass --columns."
        )


def list_cache(options: argparse.Namespace) -> dict[str, Any]:
    stores = [
        {
            "path": str(store.path),
            "bytes": store.nbytes,
            "last_used": store.last_used,
            "complete": store.complete,
            "in_use": store.in_use(),
            "source": None,
            "columns": [],
            "rows": None,
            **store.about(),
        }
        for store in cache.stores()
    ]
    total = sum(store["bytes"] for store in stores)
    return {"folder": str(cache.folder()), "bytes": total, "limit": cache.limit(), "stores": stores}


def show_cache(report: dict[str, Any]) -> Iterator[str]:
    rows = [
        (
            f"{datetime.fromtimestamp(store['last_used']):%Y-%m-%d %H:%M}",
            text.size(store["bytes"]),
            "in use" if store["in_use"] else "ready" if store["complete"] else "unfinished",
            f"{store['rows']:,}" if store["rows"] else "-",
            text.names(store["columns"]) or "-",
            store["source"] or "-",
        )
        for store in report["stores"]
    ]
    if rows:
        yield from text.table([("last used", "size", "state", "rows", "columns", "source"), *rows])
    used = f"{text.size(report['bytes'])} of {text.size(report['limit'])}"
    yield f"{text.counted(len(rows), 'store')}, {used}, in {report['folder']}"


def clear_cache(options: argparse.Namespace) -> dict[str, Any]:
    stores = cache.stores()
    removed = [store for store in stores if store.evict()]
    freed = sum(store.nbytes for store in removed)
    return {"removed": len(removed), "bytes": freed, "kept": len(stores) - len(removed)}


def show_cleared(report: dict[str, Any]) -> Iterator[str]:
    yield f"Removed {text.counted(report['removed'], 'store')}, {text.size(report['bytes'])}."
    if report["kept"]:
        yield f"Kept {text.counted(report['kept'], 'store')} in use."
