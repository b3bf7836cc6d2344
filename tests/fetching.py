"""A table with every kind of field, and the oracle that every fetcher is held against."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def make_table(rows=30_000, seed=0):
    rng = np.random.default_rng(seed)
    offsets = np.append(0, np.cumsum(rng.integers(0, 9, rows)))
    return pa.table(
        {
            "id": np.arange(rows),
            # Row groups differ in the width that this needs, and in whether it has a sign.
            "growing": (np.arange(rows) - rows // 3) ** 3 + rng.integers(0, 9, rows),
            "hash": rng.integers(-(2**63), 2**63 - 1, rows),
            "value": rng.random(rows, np.float32),
            "tokens": pa.LargeListArray.from_arrays(offsets, rng.integers(0, 70_000, offsets[-1])),
            "text": pa.array(rng.integers(0, 10**9, rows), mask=rng.random(rows) < 0.1).cast(
                "string"
            ),
        }
    )


def write_files(table, folder, files=3, group_rows=2500):
    folder.mkdir(exist_ok=True)
    rows = -(-len(table) // files)
    for index in range(files):
        part = table.slice(index * rows, rows)
        pq.write_table(part, folder / f"part-{index}.parquet", row_group_size=group_rows)
    return folder


def assert_is_rows(batch, table, rows):
    expected = table.take(rows)
    for name, found in batch.items():
        column = expected[name].combine_chunks()
        if name == "tokens":
            assert np.array_equal(found.values, column.flatten())
            assert np.array_equal(found.offsets, column.offsets)
        else:
            assert np.array_equal(found, column.to_numpy(zero_copy_only=False))


def assert_deals(loader, table, steps=None):
    """The next steps, by default an epoch's worth, are the rows that `row_indices` names."""
    at = loader.epoch, loader.step
    for batch in loader.steps(steps or len(loader)):
        assert_is_rows(batch, table, loader.row_indices(*at))
        at = loader.epoch, loader.step
