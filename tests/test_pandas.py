import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

import rowdeal
from column_data import ANY_TYPE, random_table
from rowdeal.pandas import Loader
from rowdeal.sources.memory import MemoryReader


def epoch(source, batch_size, **options):
    with Loader(source, batch_size, **{"shuffle": False, **options}) as loader:
        return list(loader)


def test_a_dataframe_comes_back_with_its_values_and_dtypes():
    frame = pd.DataFrame(
        {
            "int": np.arange(6, dtype=np.int16),
            "float": [0.5, np.nan] * 3,
            "nullable": pd.array([2**53 + 1, None, 3] * 2, "Int64"),
            "text": ["a", None, "c"] * 2,
            "grade": pd.Categorical(["lo", "hi", None] * 2, ["lo", "mid", "hi"], ordered=True),
            "when": pd.date_range("2020-01-01", periods=6, tz="Europe/Paris"),
        }
    )
    with Loader(frame, 2) as loader:
        loaded = list(loader)
        assert len(loaded) == 3
        for step, batch in enumerate(loaded):
            expected = frame.iloc[loader.row_indices(0, step)].reset_index(drop=True)
            pd.testing.assert_frame_equal(batch, expected)


def test_dtypes_and_categories_are_the_same_in_every_batch(tmp_path):
    for name, ids, words in (("0", [1, 2], ["b", "a"]), ("1", [2**53 + 1, None], ["c", "b"])):
        table = pa.table({"id": ids, "word": pa.array(words).dictionary_encode()})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    loaded = epoch(tmp_path, 1)
    assert all(batch["id"].dtype == "Int64" for batch in loaded)
    assert all(list(batch["word"].cat.categories) == ["b", "a", "c"] for batch in loaded)
    assert pd.concat(loaded).to_dict("list") == {
        "id": [1, 2, 2**53 + 1, None],
        "word": list("bacb"),
    }


def test_a_frame_is_the_callers_to_change():
    source = pd.DataFrame({"a": np.arange(40), "c": pd.Categorical(["x", "y"] * 20)})
    loaded = epoch(source, 2)
    for batch in loaded[::2]:
        batch.loc[0, "a"], batch.loc[0, "c"], batch["new"] = -1, "y", 1
        assert batch.loc[0].tolist() == [-1, "y", 1]
    assert all((batch["a"] >= 0).all() for batch in (source, *loaded[1::2]))


def test_specs_become_columns_and_transform_gets_the_frame():
    table = pa.Table.from_pandas(pd.DataFrame({"a": [0.5, 1.5, 2.5]}).convert_dtypes())
    columns = {"a": rowdeal.row_index(), "b": "a", "real": rowdeal.not_padding()}
    first, _ = epoch(table, 2, columns=columns, last="pad", transform=lambda f, _: f.assign(c=f.a))
    expected = pd.DataFrame({"a": [0, 1], "b": [0.5, 1.5], "real": True, "c": [0, 1]})
    pd.testing.assert_frame_equal(first, expected)


@settings(max_examples=40)
@given(st.lists(ANY_TYPE, min_size=1, max_size=2), st.integers(0, 99))
def test_any_type_has_one_dtype_and_loses_no_value(types, seed):
    table = random_table(types, np.random.default_rng(seed))
    loaded = epoch(table, 4)
    for field in table.schema:
        assert len({str(batch[field.name].dtype) for batch in loaded}) == 1
        back = [pa.array(batch[field.name], from_pandas=True).to_pylist() for batch in loaded]
        assert [value for part in back for value in part] == table[field.name].to_pylist()


def test_only_columns_with_a_null_are_nullable_in_every_kind_of_source(tmp_path):
    late = [*range(9), None]
    table = pa.table(
        {
            "a": range(10),
            "late": late,
            "f": pa.array(late, pa.float32()),
            "flag": [True, False] * 5,
            "b": range(10, 20),
            "maybe": [None, *[True] * 9],
            "s": [{"x": 1, "y": value} for value in late],
        }
    )
    pq.write_table(table, tmp_path / "stats.parquet", row_group_size=4)
    pq.write_table(table, tmp_path / "bare.parquet", row_group_size=4, write_statistics=False)
    columns = [*table.column_names[:-1], "s.x", "s.y"]
    expected = rowdeal.open(table.flatten()).to_pandas()
    dtypes = "int64 Int64 float32 bool int64 boolean int64 Int64"
    assert " ".join(map(str, expected.dtypes)) == dtypes
    for source in (table, tmp_path / "stats.parquet", tmp_path / "bare.parquet"):
        for step, batch in enumerate(epoch(source, 2, columns=columns)):
            wanted = expected[2 * step : 2 * step + 2].reset_index(drop=True)
            pd.testing.assert_frame_equal(batch, wanted)
    valid = rowdeal.open(table).filter(pc.field("late").is_valid())
    assert epoch(valid, 9)[0]["late"].dtype == "int64"


def test_a_null_that_statistics_deny_is_kept(monkeypatch):
    monkeypatch.setattr(MemoryReader, "known_nulls", lambda _, names: dict.fromkeys(names, False))
    table = pa.table({"a": [1, 2], "b": [2**53 + 1, None], "c": [None, True]})
    (batch,) = epoch(table, 2)
    assert batch.to_dict("list") == table.to_pydict()
