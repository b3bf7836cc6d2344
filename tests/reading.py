"""Checks that every kind of reader must pass."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import rowdeal.arrow
from rowdeal.sources import view_of


def assert_reads_as(data, expected, pickles=True):
    """Every way to read `data` gives the rows of the table `expected`."""
    source = rowdeal.open(data)
    reader, rows, names = view_of(source).reader, expected.to_pylist(), expected.column_names
    assert (len(source), source.schema.names) == (len(rows), names)
    assert source.to_arrow().to_pylist() == rows
    assert reader.row_bytes(names) >= 0

    start, stop = len(rows) // 3, len(rows) - len(rows) // 4
    size = len(rows) // 7 + 1
    batches = list(reader.scan(names[::-1], start, stop, size))
    assert all(0 < len(b) <= size and b.schema == reader.schema_of(names[::-1]) for b in batches)
    assert [row for batch in batches for row in batch.to_pylist()] == rows[start:stop]
    assert sum(len(batch) for batch in reader.scan([], start, stop, size)) == stop - start

    picks = np.random.default_rng(0).integers(max(len(rows), 1), size=min(2 * len(rows), 20))
    assert reader.take(picks, []).num_rows == len(picks)
    assert source.take([]).equals(pa.Table.from_batches([], source.schema))
    for copy in [source, pickle.loads(pickle.dumps(source))] if pickles else [source]:
        taken = copy.take(picks)
        taken.validate(full=True)
        assert taken.schema == source.schema
        assert taken.to_pylist() == [rows[row] for row in picks]
    if rows:
        assert_deals(source, rows)
    return reader


def assert_deals(source, rows):
    """A loader gives these rows, shuffled, and its state fits the source."""
    with rowdeal.arrow.Loader(source, len(rows) // 3 + 1) as loader:
        loader.load_state_dict(loader.state_dict())
        for step, batch in enumerate(list(loader)):
            assert batch.to_pylist() == [rows[row] for row in loader.row_indices(0, step)]
        if not view_of(source).reader.repeatable:
            with pytest.raises(rowdeal.DataError, match="another order on each of the 2 ranks"):
                next(iter(rowdeal.arrow.Loader(source, 1, rank=0, world_size=2)))
