"""Strings that are kept between epochs change no batch."""

import numpy as np
import pyarrow as pa
import pytest

import rowdeal

WORDS = [None if row % 7 == 0 else f"naïve {row}" for row in range(3000)]
TABLE = pa.table({"word": WORDS, "number": np.arange(3000), "raw": [b"\0" * 9] * 3000})


def epochs(loader, count=4):
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("last", ["keep", "drop"])
@pytest.mark.parametrize("part", [False, True])
def test_every_epoch_has_the_stored_values(last, part):
    source = rowdeal.open(TABLE).split(0.7, 0.3)[0] if part else TABLE
    columns = ("word", "number", rowdeal.col("word", fill="?"), "raw")
    for epoch in epochs(rowdeal.Loader(source, 64, columns=columns, last=last)):
        for words, numbers, filled, raw in epoch:
            assert words.tolist() == [WORDS[number] for number in numbers]
            assert filled.tolist() == [word or "?" for word in words]
            assert raw.tolist() == [b"\0" * 9] * len(numbers)


def test_changing_a_batch_changes_no_later_one():
    def spoil(batch, rng):
        words = batch.copy()
        batch[:] = "spoilt"
        return words

    for epoch in epochs(rowdeal.Loader(TABLE, 64, columns="word", transform=spoil)):
        assert set(np.concatenate(epoch)) == set(WORDS)


@pytest.mark.parametrize(("memory", "kept"), [("64MiB", True), ("4MiB", False)])
def test_strings_are_made_anew_if_the_budget_has_no_room_for_them(memory, kept):
    table = pa.table({"text": [str(row) * 250 for row in range(1000, 2000)]})
    loader = rowdeal.Loader(table, 50, columns="text", shuffle=False, memory=memory)
    *_, before, after = epochs(loader, 12)
    assert loader.stats()["fetcher"] == "resident"
    assert (before[0][0] is after[0][0]) == kept


def test_values_that_pack_to_nothing_are_kept_only_within_the_budget():
    table = pa.table({"blank": [bytes(5000)] * 4000})
    loader = rowdeal.Loader(table, 50, columns="blank", shuffle=False, memory="8MiB")
    *_, before, after = (np.concatenate(epoch) for epoch in epochs(loader))
    assert 0 < sum(a is b for a, b in zip(before, after, strict=True)) * 5000 < 8 << 20
