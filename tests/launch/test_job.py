import collections
import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowdeal
from rowdeal.launch import shared
from rowdeal.launch.memory_file import MemoryFile
from rowdeal.sources import view_of

FRAME = pd.DataFrame(
    {
        "id": np.arange(600),
        "name": [f"n{row}" if row % 7 else None for row in range(600)],
        "kind": pd.Categorical(["a", "b", "c"] * 200),
        "when": pd.date_range("2020-01-01", periods=600, tz="Europe/Paris"),
        "month": pd.period_range("2020-01", periods=600, freq="M"),
        "tokens": [list(range(row % 4)) for row in range(600)],
    }
)


@pytest.mark.slow
def test_data_arrives_as_sources_and_other_values_as_they_were(tmp_path):
    table = pa.table({"x": np.arange(1000), "text": pa.array(["a", "b"] * 500, pa.string_view())})
    pq.write_table(table.select(["x"]), path := tmp_path / "x.parquet")
    images = np.arange(600 * 12, dtype=np.float32).reshape(600, 3, 4)
    first, second = rowdeal.open(FRAME).split(0.7, 0.3)
    data = {
        "frame": FRAME,
        "series": FRAME["id"],
        "strided": images[::2, ::-1],
        "slice": table.slice(10, 20),
        "empty": table.slice(0, 0),
        "tuple": (images, FRAME[["id", "name"]]),
        "dict": {"x": images, "y": FRAME["kind"]},
        "first": first,
        "second": second,
        "mixture": rowdeal.mix([first, second], [1, 3]),
        "filtered": rowdeal.open(FRAME).filter(pc.field("id") > 590),
        "file": rowdeal.open(path),
    }
    others = {
        "rates": [0.1, 0.01],
        "settings": {"layers": [2, 2], "sizes": [8, 8]},
        "shape": (3, 4),
        "text": str(path),
        "paths": [Path(path)],
        "number": np.float32(2),
        "nothing": None,
        "none yet": {},
        "uneven": {"weight": np.ones(1), "bias": np.ones((0, 1))},
        "state": collections.OrderedDict(weight=np.ones(1), bias=np.ones(1)),
    }
    extra = {"stream": table.to_reader(), "odd": pd.DataFrame({"x": [1, 2], "y": [1, "a"]})}

    def train():
        inputs = rowdeal.get_context().inputs
        readers = {name: view_of(inputs[name]).reader for name in [*names, "stream"]}
        assert readers["first"] is readers["second"]
        assert all(reader.repeatable for reader in readers.values())
        assert [name for name in readers if not getattr(readers[name], "shared", 0)] == ["file"]
        assert inputs["odd"].to_arrow(["x"]).num_rows == 2
        try:
            inputs["odd"].to_arrow()
        except rowdeal.DataError as error:
            return inputs, str(error)

    names = list(data)
    [(arrived, complaint)] = rowdeal.run_script(train, inputs=data | others | extra)
    for name, value in (data | {"stream": table}).items():
        got, expected = view_of(arrived[name]).reader, view_of(value).reader
        assert isinstance(arrived[name], rowdeal.Source)
        assert arrived[name].to_arrow().equals(rowdeal.open(value).to_arrow(), True), name
        assert (got.form, got.starts.tolist()) == (expected.form, expected.starts.tolist())
    for name, value in others.items():
        assert repr(arrived[name]) == repr(value)
    assert "column 'y' of the dataframe cannot be read" in complaint


@given(st.integers(0, 600), st.integers(1, 5000), st.lists(st.integers(0, 599), max_size=20))
def test_shared_rows_equal_the_originals_however_they_are_cut(length, piece_bytes, rows):
    reader = view_of(FRAME[:length]).reader
    names = [name for name in reader.schema.names if reader.schema.field(name).type != pa.null()]
    rows = np.array([row for row in rows if row < length], np.int64)
    with (
        contextlib.closing(MemoryFile()) as store,
        mock.patch.object(shared, "_PIECE_BYTES", piece_bytes),
    ):
        copy = shared.SharedReader(store, shared.copy_rows(reader, store))
        assert copy.take(rows, names).to_pydict() == reader.take(rows, names).to_pydict()


def test_an_input_larger_than_memory_is_refused_before_it_is_copied():
    vast = np.broadcast_to(np.zeros((1, 1 << 20)), (1 << 24, 1 << 20))
    with pytest.raises(rowdeal.DataError, match=r"input 'vast' .* exceed this machine's memory"):
        rowdeal.run_script(lambda: None, inputs={"vast": vast})
