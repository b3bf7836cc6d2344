"""Helpers for the tests of sources that are opened by path."""

import pickle

import pyarrow as pa
import pyarrow.parquet as pq

from reading import assert_deals
from rowdeal import Source
from rowdeal.sources.files import open_paths
from rowdeal.sources.view import View


def opened(*paths, **options):
    return open_paths([str(path) for path in paths], **options)


def table_of(reader, columns=None, **options):
    """All rows, through `read`."""
    columns = reader.schema.names if columns is None else columns
    schema = pa.schema([reader.schema.field(name) for name in columns])
    table = pa.Table.from_batches(reader.scan(columns, **options), schema)
    assert table.num_rows == len(reader)
    return table


def values(*paths, **options):
    return table_of(opened(*paths, **options)).to_pydict()


def write(path, columns, **options):
    """A Parquet file, and the folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def check_contract(reader, expected):
    """The reader gives these rows, however they are asked for, and after pickling."""
    assert reader.schema.equals(expected.schema)
    assert table_of(reader).equals(expected)
    backwards = expected.column_names[::-1]
    copy = pickle.loads(pickle.dumps(reader))
    assert table_of(copy, backwards).equals(expected.select(backwards))
    assert copy.identity() == reader.identity() is not None
    assert sum(map(len, reader.scan([]))) == len(expected)
    start, stop = len(expected) // 3, min(len(expected) // 3 + 50, len(expected) - 1)
    batches = list(reader.scan(backwards[:1], start, stop, 7))
    assert all(0 < len(batch) <= 7 for batch in batches)
    assert pa.Table.from_batches(batches).equals(expected.select(backwards[:1])[start:stop])
    assert reader.row_bytes(backwards) > 0
    assert_deals(Source(View(reader)), expected.to_pylist())


def assert_same_values(actual, expected, where):
    """Like `equals`, but a NaN equals a NaN, and types may differ."""
    assert actual.column_names == expected.column_names, where
    for got, wanted in zip(actual.columns, expected.columns, strict=True):
        if pa.types.is_timestamp(got.type):
            wanted = wanted.cast(got.type)
        assert got.equals(wanted) or repr(got.to_pylist()) == repr(wanted.to_pylist()), where
