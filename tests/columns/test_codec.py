import pickle

import numpy as np
import pyarrow as pa
from hypothesis import example, given, settings
from hypothesis import strategies as st

from column_data import ANY_TYPE, random_array
from rowdeal.columns.codec import TableCodec, slice_fields
from rowdeal.fetch.fields import Runs


def fields_of(codec, batch):
    fields = []
    for encoder in codec.encoders:
        for field, data in zip(encoder.fields, encoder.encode(batch, None), strict=True):
            if field.widths is None:
                assert data.offsets.dtype == np.int64 and len(data.offsets) == len(batch) + 1
                assert (data.offsets[0], data.offsets[-1]) == (0, len(data.values))
                fields.append(Runs(data.values.copy(), data.offsets.copy()))
                assert data.values.dtype == field.dtype
            else:
                fields.append(np.hstack(data))
                assert (fields[-1].shape, fields[-1].dtype) == (
                    (len(batch), *field.widths),
                    field.dtype,
                )
    return fields


@settings(max_examples=300)
@given(type=ANY_TYPE, seed=st.integers(0, 99), rows=st.sampled_from([0, 1, 12]))
@example(type=pa.list_(pa.int8(), 0), seed=0, rows=12)
@example(type=pa.struct([]), seed=0, rows=12)
@example(type=pa.binary(0), seed=0, rows=12)
def test_any_type_comes_back_unchanged_whole_and_in_part(type, seed, rows):
    batch = pa.record_batch([random_array(type, rows, np.random.default_rng(seed))], names=["x"])
    codec = pickle.loads(pickle.dumps(TableCodec(batch.schema)))
    fields = fields_of(codec, batch)
    for start in (0, rows // 2):
        decoded = codec.decode(slice_fields(fields, start, rows), rows - start)
        decoded.validate(full=True)
        assert decoded.schema == batch.schema
        assert decoded.to_pylist() == batch.to_pylist()[start:]


def test_floats_keep_their_bits():
    bits = np.array([0x7FF8000000000123, 1 << 63], np.uint64)
    batch = pa.record_batch({"x": bits.view(np.float64)})
    codec = TableCodec(batch.schema)
    assert codec.decode(fields_of(codec, batch), 2)["x"].to_numpy().tobytes() == bits.tobytes()


def test_a_schema_with_no_columns_keeps_its_row_count():
    assert TableCodec(pa.schema([])).decode([], 3).num_rows == 3
