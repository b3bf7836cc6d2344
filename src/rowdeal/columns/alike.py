"""Many columns of one plain type as one encoder, so that wide tables need few calls."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rowdeal.columns import buffers
from rowdeal.columns.items import numbers
from rowdeal.fetch.fields import Encoded, Encoder, Fetched, Field, Reject


def is_plain(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)


class Alike(Encoder):
    """A matrix of null flags, and then the values: a field for each column, or one `matrix`.

    A matrix of floats has NaN for null, and no flags.
    """

    def __init__(self, names: Sequence[str], type: pa.DataType, matrix: bool) -> None:
        self.names, self.type, self._matrix = list(names), type, matrix
        self.columns = list(dict.fromkeys(names))
        self._dtype = np.dtype(type.to_pandas_dtype())
        self.flagged = not (matrix and self._dtype.kind == "f")
        widths = (1,) * len(names)
        values = [Field(self._dtype, widths)] if matrix else [Field(self._dtype)] * len(names)
        self.fields = [Field(np.dtype(bool), widths)] * self.flagged + values
        self.key = f"alike: {self.names!r}: {type}, {matrix}"

    def encode(self, batch: pa.RecordBatch, reject: Reject) -> Sequence[Encoded]:
        flags, values, none = [], [], np.zeros(batch.num_rows, bool)
        for array in batch.select(self.names).columns:
            null, each = buffers.nulls(array), numbers(array, self._dtype)
            flags.append(none if null is None else null)
            values.append(each if null is None or self.flagged else np.where(null, np.nan, each))
        return [flags] * self.flagged + ([values] if self._matrix else [[v] for v in values])

    def arrays(self, fields: Sequence[Fetched]) -> list[pa.Array]:
        """The columns, from fields that are no matrix."""
        flags, *values = fields
        valid: list[pa.Buffer | None] = [None] * len(values)
        for index in np.flatnonzero(flags.any(0)) if flags.any() else ():
            valid[index] = buffers.validity(flags[:, index])
        data = map(buffers.bitmap if self._dtype.kind == "b" else pa.py_buffer, values)
        make, type, count = pa.Array.from_buffers, self.type, len(flags)
        return [make(type, count, pair) for pair in zip(valid, data, strict=True)]
