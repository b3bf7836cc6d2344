import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import rowdeal
from column_data import ANY_TYPE, random_table
from rowdeal.sources import view_of
from rowdeal.sources.fingerprint import fingerprint, mismatch

ids = np.arange(600)
TABLE = pa.table(
    {
        "id": ids + 2**53,
        "small": pa.array(ids % 7, mask=ids % 5 == 0),
        "float": pa.array(ids / 4, mask=ids % 3 == 0),
        "flag": ids % 2 == 0,
        "word": [f"w{n % 11}" if n % 4 else None for n in ids],
        "when": pa.array(ids * 1000, pa.timestamp("ms")),
        "day": pa.array(ids.astype("i4"), pa.date32()),
        "price": [decimal.Decimal(n) / 4 for n in range(600)],
        "list": [list(range(n % 3)) for n in ids],
        "user": [{"name": str(n), "age": n} for n in range(600)],
    }
)


def test_the_fingerprint_never_changes():
    assert fingerprint(view_of(TABLE)) == {
        "rows": 600,
        "columns": ["day", "flag", "float", "id", "list", "price", "small", "user", "when", "word"],
        "views": [],
        "sampled_rows": [0, 1, 2, 3, 4, 256, 257, 258, 259, 260, 512, 513, 514, 515, 516],
        "values": {
            "day": "2667a2613768",
            "flag": "76c251601ef8",
            "float": "5dcf08b2d64e",
            "id": "9774c039b509",
            "list": "4406e362d5b0",
            "price": "1ba8cbf68b59",
            "small": "7b4556a131c1",
            "user": "c28c9f821ead",
            "when": "d43418343f64",
            "word": "ea1672aceb70",
        },
    }


def test_the_same_rows_match_in_any_format_type_and_partitioning(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet", row_group_size=70)
    frame = TABLE.to_pandas().set_axis(ids[::-1] ** 2)
    frame.to_parquet(tmp_path / "b.parquet")
    types = {
        "small": pa.uint8(),
        "float": pa.float32(),
        "word": pa.string_view(),
        "when": pa.timestamp("ns"),
        "day": pa.date64(),
        "price": pa.decimal128(20, 6),
        "list": pa.large_list(pa.int16()),
    }
    recast = {n: TABLE[n].cast(types.get(n, TABLE[n].type)) for n in TABLE.column_names[::-1]}
    copies = [TABLE, *tmp_path.iterdir(), frame, frame.astype({"word": "category"}), recast]
    views = [view_of(copy) for copy in copies]
    for saved in [json.loads(json.dumps(fingerprint(view))) for view in views]:
        assert [mismatch(view, saved) for view in views] == [None] * len(views)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (TABLE[1:], "rows: saved 600, current 599"),
        (TABLE.drop_columns("word"), "columns: saved .*'word'"),
        (TABLE.take(ids[::-1]), "another order"),
        (
            TABLE.set_column(0, "id", pa.array((ids + 2**53) // 2 * 2 + (ids % 4 == 3))),
            "of 'id' in",
        ),
        (rowdeal.open(TABLE).filter(pc.scalar(True)), r"views: saved \[\], current .*filter"),
    ],
)
def test_other_data_is_told_apart(other, message):
    assert pc.match_substring_regex(
        mismatch(view_of(other), fingerprint(view_of(TABLE))), message
    ).as_py()


def test_another_file_order_is_told_apart(tmp_path):
    paths = [tmp_path / f"{n}.parquet" for n in range(3)]
    for n, path in enumerate(paths):
        pq.write_table(TABLE.slice(n * 200, 200), path)
    assert "another order" in mismatch(
        view_of([paths[0], *paths[:0:-1]]), fingerprint(view_of(paths))
    )


def test_wide_data_and_large_rows_give_a_small_fingerprint():
    wide = fingerprint(view_of(pa.table({f"c{n}": pa.nulls(1, pa.int8()) for n in range(5000)})))
    assert len(json.dumps(wide)) < 1000
    assert fingerprint(view_of(np.zeros((10, 2**20), "u1")))["sampled_rows"] == [0, 3, 6, 9]


def test_every_type_can_be_fingerprinted():
    columns = {
        "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
        "half": np.array([1, np.nan], "f2"),
        "time": pa.array([1, None], pa.time32("s")),
        "span": pa.array([-1, None], pa.duration("us")),
        "runs": pc.run_end_encode([1, 2]),
        "views": pa.array([[1], [2, 3]], pa.list_view(pa.int8())),
        "tensor": np.arange(8).reshape(2, 2, 2),
        "interval": pa.array([(1, 2, 3), None], pa.month_day_nano_interval()),
        "unsigned": np.array([2**64 - 1, 2**64 - 2], "u8"),
    }
    view = view_of(columns)
    saved = fingerprint(view)
    swapped = view_of(rowdeal.open(columns).take([1, 0]))
    assert mismatch(view, saved) is None
    assert all(repr(name) in mismatch(swapped, saved) for name in columns)


@given(ANY_TYPE, st.sampled_from([0, 0.2, 1]))
@example(pa.map_(pa.string(), pa.dense_union([pa.field("f0", pa.int8())])), 0.2)
def test_nested_types_match_their_own_fingerprints(type, nulls):
    view = view_of(random_table([type], np.random.default_rng(0), nulls))
    assert mismatch(view, fingerprint(view)) is None


def test_a_column_that_cannot_be_read_is_left_out():
    frame = pd.DataFrame({"good": [1, 2], "mixed": ["a", 1], "objects": [object(), None]})
    assert list(fingerprint(view_of(frame))["values"]) == ["good"]


def test_a_damaged_fingerprint_is_a_mismatch():
    view = view_of(TABLE)
    saved = fingerprint(view)
    junk = [None, "x", 3, [], {}, [-1], [10**30], [[0]], [0.5], {"id": None}, {"nope": "0"}]
    for damaged in junk + [{**saved, key: value} for key in saved for value in junk]:
        if damaged not in (saved, {**saved, "values": {}}):  # data may have no readable column
            assert isinstance(mismatch(view, damaged), str), damaged
