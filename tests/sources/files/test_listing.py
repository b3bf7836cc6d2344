import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from file_readers import check_contract, opened, table_of, values, write
from rowdeal import DataError


def test_folders_and_globs_are_sorted_and_lists_keep_their_order(tmp_path, monkeypatch):
    names = ["a/1.parquet", "a/2.PARQUET", "a/3.parquet.snappy", "b/4", "b/c/5.snappy.parquet"]
    for number, name in reversed(list(enumerate(names, 1))):
        write(tmp_path / name, {"n": [number]})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert values(tmp_path)["n"] == values("~")["n"] == values("**")["n"] == [1, 2, 3, 4, 5]
    assert values("b/", "a/[12]*")["n"] == [4, 5, 1, 2]
    assert values("b/4", f"file://{tmp_path}/a/1.parquet")["n"] == [4, 1]
    reader = opened("b/c")
    monkeypatch.chdir("/")
    assert table_of(reader)["n"].to_pylist() == [5]


def test_brackets_in_a_real_path_are_not_a_glob(tmp_path):
    write(tmp_path / "run[1]" / "t[2].parquet", {"n": [1]})
    write(tmp_path / "run1" / "t2.parquet", {"n": [2]})
    assert values(tmp_path / "run[1]") == values(tmp_path / "run[1]/t[2].parquet") == {"n": [1]}
    assert values(tmp_path / "run[1]" / "*.parquet") == {"n": [1]}


def test_hive_folders_give_columns_and_what_lies_beside_data_is_passed_over(tmp_path):
    root = tmp_path / "run=3"
    write(root / "k=007/_n=1/t.parquet", {"a": [1, 2]})
    write(root / "k=a%2Fb/_n=-2/t.parquet", {"a": [3]})
    write(root / "k=z/_n=__HIVE_DEFAULT_PARTITION__/t.parquet", {"a": [4]})
    write(root / "_temporary/0/t.parquet", {"a": [5]})
    for name in ["_SUCCESS", ".t.parquet.crc", "t.crc", "README", "LICENSE.txt", "stats.json"]:
        (root / name).write_text("words")
    (root / "empty.parquet").touch()
    os.symlink(root, root / "k=z" / "loop")
    expected = {"a": [1, 2, 3, 4], "k": ["007", "007", "a/b", "z"], "_n": [1, 1, -2, None]}
    check_contract(opened(root), pa.table(expected))
    assert values(root / "k=007") == {"a": [1, 2], "_n": [1, 1]}
    assert values(root / "k=a%2Fb", root / "k=007")["k"] == ["a/b", "007", "007"]
    assert values(root / "*/*/*.parquet") == expected


def test_sparks_folders_read_as_in_pyarrow(shared_data):
    folder = shared_data / "spark_partitioned" / "data"
    assert values(folder) == pq.read_table(folder).to_pydict()


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("b.parquet", slice(-20), r"b\.parquet.*truncated"),
        ("part-00001", slice(4, None, 2), "part-00001.*not Parquet"),
        ("a.parquet.bak", slice(None), r"a\.parquet\.bak looks like a backup"),
        ("b.csv", slice(None), r"b\.csv and .*a\.parquet have different formats"),
    ],
)
def test_a_file_that_may_hold_rows_is_never_passed_over(tmp_path, name, keep, message):
    good = write(tmp_path / "a.parquet", {"a": [1]})
    (tmp_path / name).write_bytes(good.read_bytes()[keep])
    with pytest.raises(DataError, match=message):
        opened(tmp_path)


def test_format_chooses_among_mixed_files(tmp_path):
    write(tmp_path / "a.parquet", {"a": [1]})
    (tmp_path / "b.csv").write_text("a\n2\n")
    assert values(tmp_path, format="parquet") == {"a": [1]}
    assert values(tmp_path, format="CSV") == {"a": [2]}


def test_bad_paths_and_arguments_are_named(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "README.md").write_text("words")
    (tmp_path / "empty.parquet").touch()
    (tmp_path / "words").write_text("words")
    (tmp_path / "links").mkdir()
    os.symlink(tmp_path / "gone", tmp_path / "links" / "a.parquet")
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("absent", "absent does not exist"),
        ("*.npy", "no file matches"),
        ("notes", "no data files in .*notes"),
        ("empty.parquet", "is empty"),
        ("words", "cannot tell the format"),
        ("links", "broken link"),
        ("pipe", "is a pipe"),
    ]:
        with pytest.raises(DataError, match=message):
            opened(tmp_path / name)
    good = write(tmp_path / "a.parquet", {"a": [1]})
    with pytest.raises(ValueError, match="format must be one of"):
        opened(good, format="orc")
    with pytest.raises(ValueError, match="version= is for Delta and Lance"):
        opened(good, version=1)
    with pytest.raises(DataError, match="path is empty"):
        opened("")


def test_each_file_is_a_row_and_bytes_are_read_only_when_asked(tmp_path):
    contents = {"cat/_DSC1.jpg": b"one", "cat/license_plate.jpg": b"", "dog/a.jpg": b"three"}
    for name, data in (contents | {"README.md": b"x", "dog/.DS_Store": b"x"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    reader = opened(tmp_path, format="files")
    expected = pa.table(
        {
            "path": [str(tmp_path / name) for name in contents],
            "folder": ["cat", "cat", "dog"],
            "bytes": pa.array(contents.values(), pa.large_binary()),
        }
    )
    check_contract(reader, expected)
    rows = np.array([2, 0, 2])
    assert reader.take(rows, expected.column_names).equals(expected.take(rows))
    (tmp_path / "dog/a.jpg").unlink()
    assert reader.take(rows, ["folder"])["folder"].to_pylist() == ["dog", "cat", "dog"]
    with pytest.raises(DataError, match=r"a\.jpg was changed or deleted"):
        reader.take(rows, ["bytes"])
