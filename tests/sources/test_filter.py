import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowdeal
from reading import assert_reads_as
from rowdeal import DataError
from rowdeal.sources import view_of
from rowdeal.sources.filter import filter_view, matching
from rowdeal.sources.selection import Selection, words_of
from rowdeal.sources.view import View

ids = np.arange(1000)
TABLE = pa.table(
    {
        "id": ids,
        "i": pa.array(ids % 7, mask=ids % 5 == 0),
        "word": pa.array([f"w{n % 3}" for n in ids]).dictionary_encode(),
        "user": [{"age": n % 90} for n in range(1000)],
    }
)


@pytest.fixture
def folder(tmp_path):
    for n in range(2):
        pq.write_table(TABLE.slice(n * 500, 500), tmp_path / f"{n}.parquet", row_group_size=150)
    return tmp_path


@given(st.lists(st.tuples(st.integers(0, 150), st.sampled_from([0, 0.02, 0.5, 1])), max_size=5))
def test_a_selection_agrees_with_its_mask_however_it_was_cut(runs):
    rng = np.random.default_rng(0)
    masks = [rng.random(size) < share for size, share in runs] + [np.array([True, False])]
    starts, mask = np.cumsum([0, *map(len, masks)]), np.concatenate(masks)
    selection, rows = Selection(map(words_of, masks, starts.tolist())), np.flatnonzero(mask)
    assert selection.locate(np.arange(len(selection))).tolist() == rows.tolist()
    every = np.arange(len(mask) + 70)
    assert selection.count_below(every).tolist() == np.searchsorted(rows, every).tolist()
    assert selection.between(3, 140).tolist() == [row for row in rows if 3 <= row < 140]
    assert selection.digest() == Selection([words_of(mask, 0)]).digest()


@pytest.mark.parametrize(
    "expression",
    [
        pc.field("i") > 3,
        pc.field("i").is_null() | (pc.field("id") == 999),
        pc.field("word").isin(["w1"]) & (pc.field("id") > 700),
        pc.field("user", "age") == 3,
        pc.field(1) == 2,
        pc.scalar(True),
    ],
)
def test_a_filter_keeps_the_rows_that_arrow_keeps(folder, expression):
    sources = [rowdeal.open(data).filter(expression) for data in (TABLE, folder)]
    for source in sources:
        assert np.diff(assert_reads_as(source, TABLE.filter(expression)).starts).all()
    assert view_of(sources[0]).describe() == view_of(sources[1]).describe()


def test_filters_chain_and_are_described_for_ever_by_the_rows_they_keep(folder):
    parent = rowdeal.open(folder).filter(pc.field("id") >= 600)
    child = parent.filter(pc.field("i") == 1)
    reader = assert_reads_as(child, TABLE[600:].filter(pc.field("i") == 1))
    assert view_of(parent).describe() == [["filter", 400, "67e5a0a78762c8a2"]]
    assert len(view_of(child).describe()) == 2
    assert reader.name(0).endswith("1.parquet")
    assert len({view_of(data).reader.identity() for data in (folder, parent, child)}) == 3


def test_only_the_needed_columns_and_partitions_are_scanned(folder, monkeypatch):
    source = rowdeal.open(folder)
    kind, reads = type(view_of(source).reader), set()
    read = kind.read

    def spy(self, partition, columns, *rest):
        reads.add((partition, *columns))
        return read(self, partition, columns, *rest)

    monkeypatch.setattr(kind, "read", spy)
    assert len(source.filter(pc.field("id") >= 990)) == 10
    assert reads == {(7, "id")}


def test_an_error_gives_the_rows_number_in_the_data_before_the_filter():
    source = rowdeal.open(pa.table({"id": range(4), "x": [1, 2, 3, None]}))
    with pytest.raises(DataError, match="row 3: column 'x' has a null"):
        list(rowdeal.Loader(source.filter(pc.field("id") > 1), 2))


def test_rows_that_were_filtered_out_raise_nothing():
    source = rowdeal.open((np.array(["a", 1, "c"], object), pa.array("yny", pa.string_view())))
    values, _ = source.filter(pc.field("1") == "y").to_numpy()
    assert values.tolist() == ["a", "c"]


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        (pc.field("Word") == "a", DataError, "no column 'Word'. Did you mean 'word'"),
        (pc.field("usr", "age") == 1, DataError, "no column 'usr'. Did you mean 'user'"),
        (pc.field("user", "aeg") == 1, DataError, "aeg"),
        (pc.field("id") == "a", DataError, "does not fit the columns' types"),
        (pc.field("id") < 0, DataError, r"none of the 1,000 rows of .*0\.parquet to .*1\.parquet"),
        (pc.field("id") / pc.field("i") > 1, DataError, r"fails on .*0\.parquet.*divide by zero"),
        (pc.field("id") + 1, TypeError, "true or false"),
        ("id > 3", TypeError, r"such as pyarrow\.compute\.field"),
    ],
)
def test_a_bad_filter_says_what_is_wrong(folder, expression, error, message):
    with pytest.raises(error, match=message):
        rowdeal.open(folder).filter(expression)


def test_other_views_choose_how_they_are_filtered():
    class Special(View):
        pass

    source = rowdeal.Source(Special(view_of(TABLE).reader))
    with pytest.raises(TypeError, match="cannot be filtered"):
        source.filter(pc.field("id") < 4)
    filter_view.register(Special, lambda v, e: view_of(np.ones(len(matching(v.reader, e)))))
    assert len(source.filter(pc.field("id") < 4)) == 4
