import datetime
import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from file_readers import opened, table_of, values, write
from rowdeal import DataError

deltalake = pytest.importorskip("deltalake")
DAY = datetime.date(2024, 1, 2)


def rows(reader):
    return table_of(reader).sort_by("n").to_pydict()


@pytest.fixture
def delta(tmp_path):
    path = tmp_path / "lake" / "my table"
    table = pa.table({"k": ["007", "a b/c%", None], "n": [1, 2, 3], "day": [DAY] * 3})
    deltalake.write_deltalake(path, table, partition_by=["k", "day"])
    deltalake.DeltaTable(path).delete("n = 1")
    return path


def test_delta_gives_one_version_with_its_partition_values(delta):
    reader = opened(delta)
    deltalake.write_deltalake(
        delta,
        pa.table({"k": ["z"], "n": [4], "day": [DAY], "new": [0.5]}),
        mode="append",
        schema_mode="merge",
    )
    assert rows(reader) == {"k": ["a b/c%", None], "n": [2, 3], "day": [DAY] * 2}
    assert rows(opened(delta, version=0))["k"] == ["007", "a b/c%", None]
    assert rows(opened(delta, format="delta"))["new"] == [None, None, 0.5]
    assert opened(delta).identity() != reader.identity()
    assert reader.may_match(pc.field("k").is_null()).sum() == 1
    with pytest.raises(DataError, match="Check the path and the version"):
        opened(delta, version=9)
    deltalake.DeltaTable(delta).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DataError, match="vacuumed"):
        opened(delta, version=0)


def test_delta_is_never_read_as_loose_files(delta):
    one = next(delta.glob("k=007/*/*.parquet"))
    for path in [delta.parent, delta / "k=007", delta / "**" / "*.parquet", one]:
        with pytest.raises(DataError, match="my table is managed by Delta"):
            opened(path)
    with pytest.raises(DataError, match="managed by Delta"):
        opened(delta, format="parquet")


def commit(path, version, *actions):
    log = path / "_delta_log" / f"{version:020}.json"
    log.write_text("\n".join(map(json.dumps, actions)))


def test_deletion_vectors_are_refused_only_where_they_delete(tmp_path):
    enabled = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, pa.table({"n": range(40)}), configuration=enabled)
    assert values(tmp_path) == {"n": list(range(40))}
    log = map(json.loads, (tmp_path / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    add = next(action["add"] for action in log if "add" in action)
    vector = {
        "storageType": "i",
        "pathOrInlineDv": "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L",
        "sizeInBytes": 44,
        "cardinality": 6,
    }
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit(tmp_path, 1, {"remove": remove}, {"add": add | {"deletionVector": vector}})
    with pytest.raises(DataError, match="uses deletionVectors"):
        opened(tmp_path)


def test_column_mapping_is_refused(tmp_path):
    mapping = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
    field = {"name": "n", "type": "long", "nullable": True, "metadata": mapping}
    metadata = {
        "id": "1",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": [field]}),
        "partitionColumns": [],
        "configuration": {"delta.columnMapping.mode": "name"},
    }
    (tmp_path / "_delta_log").mkdir()
    protocol = {"minReaderVersion": 2, "minWriterVersion": 5}
    commit(tmp_path, 0, {"protocol": protocol}, {"metaData": metadata})
    with pytest.raises(DataError, match="uses columnMapping"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("mark", "remedy"),
    [("metadata/v1.metadata.json", "pyiceberg"), (".hoodie/hoodie.properties", "hudi package")],
)
def test_iceberg_and_hudi_say_what_to_pass(tmp_path, mark, remedy):
    write(tmp_path / "data" / "a.parquet", {"n": [1]})
    (tmp_path / mark).parent.mkdir()
    (tmp_path / mark).write_text("{}")
    for path in (tmp_path, tmp_path / "data"):
        with pytest.raises(DataError, match=remedy):
            opened(path)


@pytest.mark.slow
def test_a_lance_folder_goes_to_lance(tmp_path):
    lance = pytest.importorskip("lance")
    lance.write_dataset(pa.table({"n": [1, 2]}), tmp_path / "t").delete("n = 1")
    assert values(tmp_path / "t") == {"n": [2]}
    assert values(tmp_path / "t", version=1) == {"n": [1, 2]}
    with pytest.raises(DataError, match="managed by Lance"):
        opened(tmp_path)
