"""Data and expectations that the jobs share."""

import inspect

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import rowdeal

ROWS = 50
IDS = {"id": np.arange(ROWS)}


def table(rows=ROWS):
    ids = np.arange(rows)
    return pa.table(
        {
            "id": ids,
            "x": (ids / 2).astype(np.float32),
            "odd": ids % 2 == 1,
            "when": ids.astype("datetime64[s]"),
            "list": [[i] * (i % 4) for i in range(rows)],
            "word": [f"wörd {i}" for i in range(rows)],
        }
    )


def with_a_null(folder):
    """A file whose fault shows only when its row is dealt."""
    path = folder / "holes.parquet"
    pq.write_table(
        pa.table({"id": range(21), "n": [1] * 20 + [None], "word": ["a"] * 20 + [None]}), path
    )
    return rowdeal.open(path).filter(pc.field("id") > 0)


def epoch(number, batch_size, rows=ROWS, rank=0, world_size=1, **options):
    """The rows of each step, as the plain loader deals them."""
    data = np.arange(rows)
    loader = rowdeal.Loader(data, batch_size, rank=rank, world_size=world_size, **options)
    loader.set_epoch(number)
    return [batch.tolist() for batch in loader]


def lists(batches):
    return [np.asarray(batch).tolist() for batch in batches]


def flat(batches):
    return [row for batch in batches for row in batch]


def assert_takes_every_option(kind, *more):
    ours, plain = (inspect.signature(k).parameters for k in (kind, rowdeal.Loader))
    assert list(ours) == [*plain, *more]
    assert all(ours[name] == parameter for name, parameter in plain.items())


def assert_a_metric_ignores_the_world_size(kind):
    """A mean over 21 rows, summed over ranks."""
    data = {"error": np.arange(21, dtype=np.float32) ** 2}
    for last in ("keep", "pad"):
        for size in (1, 2, 4):
            options = {"columns": ("error", rowdeal.not_padding()), "shuffle": False, "last": last}
            ranks = [list(kind(data, 4, rank=r, world_size=size, **options)) for r in range(size)]
            assert len({len(batches) for batches in ranks}) == 1
            errors = flat(np.asarray(error)[np.asarray(real)] for error, real in flat(ranks))
            assert (len(errors), sum(errors)) == (21, data["error"].sum())
