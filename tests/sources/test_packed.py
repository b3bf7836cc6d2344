import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rowdeal
import rowdeal.arrow
from reading import assert_reads_as
from rowdeal import DataError
from rowdeal.sources import view_of
from viewing import concatenate_and_cut, documents, epoch_of

LENGTHS = np.random.default_rng(0).integers(0, 30, 300)
TABLE = documents(LENGTHS)


def rows_of(loader):
    batches = list(loader)
    return {name: np.concatenate([b[name] for b in batches]).tolist() for name in batches[0]}


def in_order(source, epoch, **options):
    """The documents of an epoch, as an unpacked loader deals them."""
    rows = epoch_of(source, rowdeal.row_index(), epoch, **options)
    return source.take(rows)["tokens"].to_pylist()


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([0, 0, 1, 8, 16, 100]) | st.integers(0, 20), min_size=1, max_size=70),
    st.sampled_from([1, 3, 8, 50]),
    st.sampled_from([None, -1]),
    st.sampled_from([True, False, rowdeal.Window(5)]),
)
def test_packing_is_concatenate_and_cut(lengths, length, separator, shuffle):
    assume(sum(lengths) >= length)
    source = rowdeal.open(documents(lengths))
    packed = source.packed("tokens", length, separator=separator)
    with rowdeal.Loader(packed, 7, shuffle=shuffle, seed=4) as loader:
        loader.set_epoch(2)
        lists = in_order(source, 2, shuffle=shuffle, seed=4)
        expected = concatenate_and_cut(lists, length, separator)
        assert len(loader) == -(-len(expected["tokens"]) // 7)
        assert rows_of(loader) == expected


def test_packed_rows_never_change():
    packed = rowdeal.open(TABLE).packed("tokens", 6, separator=0)
    assert epoch_of(packed, "tokens", 1)[100].tolist() == [4080, 4081, 4082, 4083, 4084, 4085]
    assert view_of(packed).describe() == [["packed", [["tokens", 0]], 6, True, "08028360d253b097"]]
    mixed = rowdeal.mix(
        [packed, rowdeal.open(documents([9, 4], 10**6)).packed("tokens", 6)], [1, 1]
    )
    assert epoch_of(mixed, "tokens", 1)[100:103, 0].tolist() == [4235, 1000010, 4241]


def test_the_source_itself_has_the_rows_that_are_cut_in_source_order():
    packed = rowdeal.open(TABLE).packed("tokens", 16, separator=0)
    expected = concatenate_and_cut(TABLE["tokens"].to_pylist(), 16, 0)
    assert_reads_as(rowdeal.Source(view_of(packed).indexed()), pa.table(expected))
    assert packed.to_arrow().to_pydict() == expected
    lanes = [epoch_of(packed, "tokens", shuffle=False, rank=r, world_size=3) for r in range(3)]
    assert np.concatenate(lanes).tolist() == expected["tokens"]
    assert len(LENGTHS) < view_of(packed).nbytes < 4 * len(LENGTHS)


def test_columns_are_packed_in_step_each_with_its_own_type_and_separator():
    tokens = [[1, 2], None, [3, 4, 5], [6]]
    table = pa.table(
        {
            "tokens": pa.array(tokens, pa.large_list(pa.uint16())),
            "train": [[True, False], [], [False, True, True], [True]],
            "extra": [{"w": t and [x / 2 for x in t]} for t in tokens],
        }
    )
    separator = {"tokens": 65535, "train": False, "extra.w": 0.25}
    packed = rowdeal.open(table).packed(list(separator), 5, separator=separator)
    (batch,) = rowdeal.Loader(packed, 2, shuffle=False)
    assert batch["tokens"].dtype == np.uint16
    assert batch["tokens"].tolist() == [[1, 2, 65535, 65535, 3], [4, 5, 65535, 6, 65535]]
    assert batch["train"].tolist() == [[1, 0, 0, 0, 0], [1, 1, 0, 1, 0]]
    assert batch["extra.w"].tolist() == [[0.5, 1, 0.25, 0.25, 1.5], [2, 2.5, 0.25, 3, 0.25]]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 3], [1, 1, 1, 2, 2]]
    assert packed.to_arrow().to_pydict() == {name: v.tolist() for name, v in batch.items()}


def test_lists_of_one_length_are_packed_too():
    packed = rowdeal.open({"tokens": np.arange(12).reshape(3, 4)}).packed("tokens", 6)
    assert (
        epoch_of(packed, "tokens", shuffle=False).tolist() == np.arange(12).reshape(2, 6).tolist()
    )


def test_specs_transforms_and_record_batches_work_on_packed_rows():
    packed = rowdeal.open(TABLE).packed("tokens", 16)
    plain = rows_of(rowdeal.Loader(packed, 50))
    wide = rowdeal.col("tokens", "int64", shape=(4, 4))
    columns = wide, "tokens", "tokens", rowdeal.row_index(), rowdeal.not_padding()
    batches = list(rowdeal.Loader(packed, 50, columns=columns, last="pad"))
    assert not np.shares_memory(batches[0][1], batches[0][2])
    assert all(a.flags.writeable and a.flags.c_contiguous for a in batches[0])
    wide, _, _, index, real = map(np.concatenate, zip(*batches, strict=True))
    assert wide.dtype == np.int64 and wide[real].reshape(-1, 16).tolist() == plain["tokens"]
    assert index[real].tolist() == list(range(len(packed))) and not real.all()

    shifted = rowdeal.Loader(packed, 50, transform=lambda b, _: {"y": b["tokens"][:, 1:]})
    assert rows_of(shifted)["y"] == [row[1:] for row in plain["tokens"]]
    assert pa.Table.from_batches(rowdeal.arrow.Loader(packed, 50)).to_pydict() == plain
    assert epoch_of(packed, "position_ids").tolist() == plain["position_ids"]
    assert len(epoch_of(packed, rowdeal.row_index())) == len(packed)
    with pytest.raises(DataError, match=r"packed row that begins in .* does not fit int8"):
        epoch_of(packed, rowdeal.col("tokens", "int8"))


def test_the_length_is_exact_when_each_epoch_draws_other_documents():
    other = documents([200] * 7 + [3] * 40, 10**6)
    source = rowdeal.mix([rowdeal.open(TABLE).weighted("id"), other], [2, 1], rows=60)
    loader, lengths = (
        rowdeal.Loader(pickle.loads(pickle.dumps(source.packed("tokens", 8))), 3),
        set(),
    )
    for epoch in range(4):
        lengths.add(steps := len(loader))
        expected = concatenate_and_cut(in_order(source, epoch), 8)
        assert rows_of(loader) == expected and steps == -(-len(expected["tokens"]) // 3)
    assert len(lengths) > 1


def test_a_mix_of_packed_sources_weights_tokens_and_loses_none():
    short = rowdeal.open(documents([4] * 500)).packed("tokens", 10, separator=-1)
    long = rowdeal.open(documents([999] * 4, 10**6)).packed("tokens", 10, separator=-2)
    drawn = rowdeal.open(documents(LENGTHS[:20], 2 * 10**6)).weighted("id").packed("tokens", 10)
    mixed = rowdeal.mix([rowdeal.mix([short, long], [1, 2], rows=750), drawn], [3, 1], rows=1000)
    with rowdeal.Loader(mixed, 100, columns="tokens") as loader:
        rows = np.concatenate(list(loader.steps(20)))
    origins = rows.max(1) // 10**6
    assert np.abs(np.bincount(origins) - [500, 1000, 500]).max() <= 2
    assert sorted(rows[origins == 0][:250].ravel()) == [-1] * 500 + list(range(1, 2001))
    for cycle in rows[origins == 1][:800].reshape(2, 4, 1000):
        assert (np.diff(cycle[:, :-1]) == 1).all() and (cycle[:, -1] == -2).all()
        assert len(set(cycle[:, 0])) == 4
    assert epoch_of(mixed, "tokens", epoch=1).tolist() == rows[1000:].tolist()


@pytest.mark.parametrize("stored", [False, True])
def test_a_huge_document_is_not_copied_for_each_of_its_rows(stored, tmp_path):
    table = documents([400_000, 5, 300_000])
    pq.write_table(table, tmp_path / "a.parquet")
    packed = rowdeal.open(tmp_path if stored else table).packed("tokens", 64)
    with rowdeal.Loader(packed, 512, columns="tokens", memory="64MiB") as loader:
        loader.prepare()
        tracemalloc.start()
        try:
            count = sum(batch.size for batch in loader)
            assert tracemalloc.get_traced_memory()[1] < 64 << 20
        finally:
            tracemalloc.stop()
    assert count == 700_005 // 64 * 64


def test_a_mixture_asks_for_a_long_document_once_a_step():
    books = [rowdeal.open(documents([5000] * 3, k * 10**6)).packed("tokens", 8) for k in range(2)]
    loader = rowdeal.Loader(rowdeal.mix(books, [1, 1]), 100, columns="tokens")
    stored = loader._deal_with(0, 0).stored(range(5))
    assert len(stored) == 500 and np.count_nonzero(np.diff(stored)) < 10
    rows = np.concatenate(list(loader))
    assert np.count_nonzero(np.diff(rows[:500, 0] // 10**6)) > 200
    assert (np.diff(rows[rows[:, 0] < 10**6].reshape(3, 5000)) == 1).all()


def test_packed_and_unpacked_loaders_share_one_store():
    source = rowdeal.open(TABLE)
    with rowdeal.Loader(source, 4, columns="tokens") as plain:
        plain.prepare()
        loader = rowdeal.Loader(source.split(0.5, 0.5)[0].packed("tokens", 8), 4)
        loader.prepare()
    assert loader.stats()["reason"] == "another loader holds the rows"


@pytest.mark.parametrize(
    ("columns", "length", "separator", "error", "message"),
    [
        ("id", 2, None, DataError, "column 'id' is int64, and only lists"),
        ("words", 2, None, DataError, "only lists of numbers"),
        ("token", 2, None, DataError, "Did you mean 'tokens'"),
        ([], 2, None, TypeError, "a name or a list of names"),
        (["tokens", "short"], 2, None, DataError, "row 1: .* 2 items and 'short' has 1"),
        ("holes", 2, None, DataError, "row 1: column 'holes' has a null"),
        ("tokens", 0, None, ValueError, "length must be at least 1"),
        ("tokens", 4, None, DataError, "3 tokens in all"),
        ("tokens", 2, 300, DataError, "cannot hold the separator 300"),
        ("tokens", 2, 1.5, DataError, "cannot hold the separator 1.5"),
        ("tokens", 2, "</s>", TypeError, "separator must be a number"),
        ("tokens", 2, {"other": 1}, ValueError, "one for each"),
    ],
)
def test_bad_packing_is_refused_at_the_call(columns, length, separator, error, message):
    tokens = pa.array([[1], [2, 3]], pa.list_(pa.uint8()))
    lists = {"words": [["a"], []], "short": [[1], [2]], "holes": [[1], [None, 3]]}
    source = rowdeal.open(pa.table({"id": [0, 1], "tokens": tokens, **lists}))
    with pytest.raises(error, match=message):
        source.packed(columns, length, separator=separator)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: rowdeal.Loader(p, 2).row_indices(0, 0), "row_indices has no meaning"),
        (lambda p: p.split(0.5, 0.5), "split the documents, and then pack"),
        (lambda p: p.filter(pc.field("tokens").is_valid()), "filter the documents"),
        (lambda p: p.packed("tokens", 4), "packed already"),
        (lambda p: p.balanced("tokens"), "has no meaning"),
        (lambda p: rowdeal.mix([p, TABLE], [1, 1]), "only with packed sources"),
        (lambda p: rowdeal.mix([p, rowdeal.open(TABLE).packed("tokens", 4)], [1, 1]), "clash"),
    ],
)
def test_combinations_without_meaning_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(rowdeal.open(TABLE).packed("tokens", 8))
