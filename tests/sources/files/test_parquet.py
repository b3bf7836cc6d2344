import datetime
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from file_readers import assert_same_values, check_contract, opened, table_of, values, write
from rowdeal import DataError
from rowdeal.sources.files import parquet


def test_row_groups_are_partitions(tmp_path):
    table = pa.table({"a": range(100), "a.b": range(100, 200), "s": [{"b": "x", "c": [1]}] * 100})
    reader = opened(write(tmp_path / "t.parquet", table, row_group_size=30))
    assert reader.starts.tolist() == [0, 30, 60, 90, 100]
    assert reader.name(3) == str(tmp_path / "t.parquet")
    check_contract(reader, pq.read_table(tmp_path / "t.parquet"))


def test_files_of_other_writers_read_as_in_pyarrow(shared_data):
    paths = sorted((shared_data / "parquet-testing").glob("*.parquet"))
    assert len(paths) > 20
    for path in paths:
        if path.name != "int96_from_spark.parquet":
            expected = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
            reader = opened(path)
            assert reader.schema.equals(expected.schema), path
            assert_same_values(table_of(reader), expected, path)
            assert reader.row_bytes(reader.schema.names) > 0


def test_sparks_far_dates_do_not_wrap(shared_data):
    column = table_of(opened(shared_data / "parquet-testing" / "int96_from_spark.parquet"))["a"]
    assert column[2].as_py() == datetime.datetime(9999, 12, 31, 3)
    assert column[5].value == 9089380393200000000  # the year 290,000


def test_int96_keeps_nanoseconds_or_far_dates_and_refuses_to_lose_either(tmp_path):
    fine = pa.array([[1_000_000_001], None], pa.list_(pa.timestamp("ns")))
    far = pa.array([[datetime.datetime(9999, 12, 31)]], pa.list_(pa.timestamp("us")))
    paths = [tmp_path / "fine.parquet", tmp_path / "far.parquet"]
    for path, column in zip(paths, (fine, far), strict=True):
        write(path, {"t": column}, use_deprecated_int96_timestamps=True, store_schema=False)
        assert table_of(opened(path))["t"].chunk(0).flatten().equals(column.flatten())
    for order in (paths, paths[::-1]):
        with pytest.raises(DataError, match=f"'t' of {order[1]} has INT96"):
            values(*order)


def test_threads_read_one_reader_at_once_though_footers_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_FOOTER_BYTES", 0)
    for i in range(8):
        write(tmp_path / f"{i}.parquet", {"a": range(i * 100, i * 100 + 100)}, row_group_size=10)
    reader = opened(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda p: next(reader.read(p, ["a"], 0, 10, 10)), range(80))
    assert pa.Table.from_batches(batches)["a"].to_pylist() == list(range(800))


def test_a_large_row_group_is_read_in_bounded_memory(tmp_path):
    numbers = np.random.default_rng(0).random(4_000_000)
    reader = opened(write(tmp_path / "t.parquet", {"x": numbers}, row_group_size=len(numbers)))
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in reader.scan(["x"], batch_rows=50_000)]
    assert len(reader.starts) == 2
    assert max(held) < numbers.nbytes / 4


def test_a_wrong_page_checksum_is_an_error_only_for_its_column(tmp_path):
    columns = {"a": [0x1122334455667788] * 9, "b": range(9)}
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": False}
    path = write(tmp_path / "t.parquet", columns, **options)
    path.write_bytes(path.read_bytes().replace(b"\x88\x77\x66", b"\x89\x77\x66"))
    assert table_of(opened(path), ["b"])["b"].to_pylist() == list(range(9))
    with pytest.raises(DataError, match=r"t\.parquet.*checksum"):
        values(path)


def test_row_bytes_is_the_decoded_size_of_dictionary_encoded_columns(tmp_path):
    table = pa.table({"s": ["x" * 500, "y" * 500] * 2000, "l": [[7] * 100] * 4000, "i": [1] * 4000})
    reader = opened(write(tmp_path / "t.parquet", table))
    for name in table.column_names:
        assert reader.row_bytes([name]) == pytest.approx(table[name].nbytes / 4000, rel=0.1)


def test_a_file_rewritten_at_the_same_size_and_date_is_noticed(tmp_path):
    path = write(tmp_path / "t.parquet", {"a": [1, 2]})
    reader, status = opened(path), path.stat()
    assert opened(path).identity() == reader.identity()
    write(path, {"a": [3, 4]})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert opened(path).identity() != reader.identity()
    with pytest.raises(DataError, match=r"t\.parquet was changed or deleted"):
        table_of(reader)


@pytest.mark.parametrize("change", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_file_that_changes_in_the_middle_of_a_read_is_an_error(tmp_path, change):
    reader = opened(path := write(tmp_path / "t.parquet", {"a": range(1000)}))
    batches = reader.scan(["a"], batch_rows=10)
    next(batches)
    change(path)
    for reading in (batches, reader.scan(["a"])):
        with pytest.raises(DataError, match="changed or deleted"):
            list(reading)


def test_filters_pass_over_folders_and_row_groups(tmp_path):
    for k in (1, 2):
        columns = {"n": range(4), "s": list("abcd"), "t": pa.array(range(4), pa.timestamp("ms"))}
        write(tmp_path / f"k={k}" / "t.parquet", columns, row_group_size=2)
    reader, f = opened(tmp_path), pc.field
    assert reader.may_match(f("k") == 2).tolist() == [False, False, True, True]
    assert reader.may_match(f("n") > 1).tolist() == [False, True, False, True]
    assert reader.may_match(f("t") > pa.scalar(1, pa.timestamp("ms"))).tolist() == [0, 1, 0, 1]
    assert reader.may_match((f("s") == "a") & f("k").isin([1])).tolist() == [1, 0, 0, 0]
    assert reader.may_match(f("absent") == 1).all()


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("awkward"), np.random.default_rng(0)
    for k in ("1", "2", "__HIVE_DEFAULT_PARTITION__"):
        columns = {
            "i": pa.array(rng.choice([None, -1, 0, 1, 2], 16), pa.int32()),
            "u": pa.array([[0, 1, 2**63 + 1][n] for n in rng.integers(3, size=16)], pa.uint64()),
            "x": pa.array(rng.choice([None, np.nan, -0.0, 1.0], 16), pa.float64()),
            "s": pa.array(rng.choice([None, "", "a", "é"], 16), pa.string()),
        }
        write(folder / f"k={k}" / "t.parquet", columns, row_group_size=2)
    reader = opened(folder)
    return reader, table_of(reader)


@st.composite
def comparisons(draw):
    name = draw(st.sampled_from("iuxsk"))
    options = {"s": ["", "a", "z"], "x": [0.0, 1.0], "u": [pa.scalar(1, pa.uint64())]}
    f, v = pc.field(name), draw(st.sampled_from(options.get(name, [0, 1, 2])))
    among = pa.array([v, None], v.type if name == "u" else None)
    tests = [f == v, f != v, f < v, f >= v, f.is_null(), f.is_valid(), f.isin([v]), f.isin(among)]
    return draw(st.sampled_from([*tests, f.is_null(nan_is_null=True), f.cast("string") > "0"]))


def combined(inner):
    pairs = st.tuples(inner, inner)
    return (
        inner.map(lambda a: ~a)
        | pairs.map(lambda p: p[0] & p[1])
        | pairs.map(lambda p: p[0] | p[1])
    )


@given(st.recursive(comparisons(), combined, max_leaves=4))
def test_no_matching_row_is_ever_passed_over(awkward, expression):
    reader, table = awkward
    rows = table.append_column("row", pa.array(range(len(table)))).filter(expression)["row"]
    assert reader.may_match(expression)[rows.to_numpy() // 2].all()
