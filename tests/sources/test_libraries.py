import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest

import rowdeal
from reading import assert_reads_as
from rowdeal import DataError
from rowdeal.sources import view_of

ids = np.arange(600)
TABLE = pa.table(
    {
        "id": ids,
        "word": [f"a word of some length {n}" if n % 4 else None for n in ids],
        "tags": [["t"] * (n % 3) for n in ids],
    }
)


def test_polars_frames_series_and_queries():
    pl = pytest.importorskip("polars")
    frame = pl.concat([pl.from_arrow(TABLE[:100]), pl.from_arrow(TABLE[100:])], rechunk=False)
    reader = assert_reads_as(frame, TABLE)
    assert reader.repeatable
    assert reader.schema.field("word").type == pa.large_string()
    assert_reads_as(frame.with_columns(pl.col("word").cast(pl.Categorical)), TABLE)
    assert assert_reads_as(frame["word"], TABLE.select(["word"])).form == "array"
    assert not assert_reads_as(frame.lazy().filter(pl.col("id") < 9), TABLE[:9]).repeatable


def test_polars_columns_that_arrow_cannot_hold_fail_only_when_asked_for():
    pl = pytest.importorskip("polars")
    odd = {"objects": pl.Series([object()]), "wide": pl.Series([2**100], dtype=pl.Int128)}
    source = rowdeal.open(pl.DataFrame({"id": [1], **odd}))
    assert source.to_numpy(["id"])["id"].tolist() == [1]
    for name in odd:
        with pytest.raises(DataError, match=f"column '{name}'"):
            source.to_arrow([name])


@pytest.mark.filterwarnings("ignore:Arrow output on a DB-API result")
def test_duckdb_relations_and_results_run_once():
    connection = pytest.importorskip("duckdb").connect()
    connection.register("t", TABLE)
    assert not assert_reads_as(connection.sql("from t order by id"), TABLE).repeatable
    assert not assert_reads_as(connection.execute("from t order by id"), TABLE).repeatable
    source = rowdeal.open(connection.sql("select random() as x from range(5)"))
    assert source.to_arrow() == source.to_arrow()


class Exporter:
    def __init__(self, data):
        self.__arrow_c_stream__ = data.__arrow_c_stream__


def test_a_stream_is_kept_and_cannot_be_opened_twice():
    for stream in (TABLE.to_reader(70), Exporter(TABLE.to_reader(70))):
        assert not assert_reads_as(stream, TABLE).repeatable
        with pytest.raises(DataError, match="only once"):
            rowdeal.open(stream)
    assert_reads_as(Exporter(TABLE["id"]), pa.table({"data": ids}))


@pytest.mark.parametrize("format", ["parquet", "ipc"])
def test_a_pyarrow_dataset_keeps_its_partitioning_and_filter(tmp_path, format):
    table = TABLE.append_column("part", pa.array(ids // 300))
    options = {"partitioning": ["part"], "max_rows_per_group": 130, "use_threads": False}
    ds.write_dataset(table, tmp_path, format=format, **options)
    dataset = ds.dataset(tmp_path, format=format, partitioning=["part"])
    reader = assert_reads_as(dataset, table)
    assert reader.repeatable
    assert not reader.in_memory
    assert_reads_as(dataset.filter(pc.field("id") < 9), table[:9])
    assert_reads_as(dataset.scanner(columns=["id"]), table.select(["id"]))
    assert_reads_as(ds.dataset(table), table)


def test_a_delta_table_is_read_at_its_version(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, TABLE)
    first = deltalake.DeltaTable(tmp_path)
    deltalake.write_deltalake(tmp_path, TABLE[:5], mode="overwrite")
    assert_reads_as(first, TABLE)


@pytest.mark.slow
def test_hugging_face_data_sets_keep_their_selection(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset(TABLE).save_to_disk(tmp_path)
    whole = datasets.load_from_disk(tmp_path)
    chosen = whole.shuffle(seed=0).filter(lambda row: row["id"] % 3).select([5, 5, 1, 300])
    variants = [whole, whole.select(range(10, 20)), chosen, chosen.select_columns(["word"])]
    variants.append(chosen.with_format("numpy", ["id"]))
    readers = [
        assert_reads_as(data, data.with_format("arrow", data.format["columns"])[:])
        for data in variants
    ]
    assert len({reader.identity() for reader in readers}) == len(variants)
    assert len(pickle.dumps(rowdeal.open(whole))) < TABLE.nbytes / 4
    assert view_of(datasets.Dataset(TABLE)).reader.identity() is None

    features = datasets.Features(x=datasets.Array2D((2, 3), "int16"))
    cube = np.arange(12).reshape(2, 2, 3)
    assert (
        rowdeal.open(datasets.Dataset.from_dict({"x": cube}, features)).to_numpy()["x"].tolist()
        == cube.tolist()
    )

    with pytest.raises(TypeError, match="pick one split"):
        rowdeal.open(datasets.DatasetDict(train=whole))
    with pytest.raises(TypeError, match="streaming=True"):
        rowdeal.open(whole.to_iterable_dataset())
    with pytest.raises(DataError, match="has a transform"):
        rowdeal.open(whole.with_transform(lambda batch: batch))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_ray_dataset_is_sent_to_distribute():
    dataset = pytest.importorskip("ray.data").Dataset
    with pytest.raises(TypeError, match=r"rowdeal\.ray\.distribute"):
        rowdeal.open(dataset.__new__(dataset))  # a real one would need a cluster
