"""Xorbits needs old NumPy and pyarrow: run these in the environment of requirements/oldest.txt."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from reading import assert_reads_as

xorbits = pytest.importorskip("xorbits")
pytestmark = pytest.mark.slow

X = np.arange(120.0).reshape(40, 3)
FRAME = pd.DataFrame({"id": np.arange(40), "word": [f"w{n}" for n in range(40)]})
TABLE = pa.Table.from_pandas(FRAME)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    xorbits.init(n_cpu=1, web=False, cuda_devices=[])
    yield
    xorbits.shutdown()


def test_a_tensor_is_read():
    tensor = xorbits.numpy.array(X, chunk_size=15) * 2
    assert not assert_reads_as(tensor, pa.table({"data": (X * 2).tolist()}), False).in_memory


def test_a_frame_of_unknown_length_is_read():
    frame = xorbits.pandas.DataFrame(FRAME, chunk_size=15)
    assert_reads_as(frame[frame["id"] >= 20], TABLE[20:], False)


def test_a_series_is_read_beside_an_array():
    series = xorbits.pandas.Series(FRAME["word"], chunk_size=15)
    reader = assert_reads_as((X, series), pa.table({"0": X.tolist(), "word": TABLE["word"]}), False)
    assert reader.form == ("0", "word")
