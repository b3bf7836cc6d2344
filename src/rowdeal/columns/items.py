"""Items: how the single values of a column, in lists or not, become numbers."""

from abc import ABC, abstractmethod

import numpy as np
import pyarrow as pa

from rowdeal.fetch.fields import Reject


class Items(ABC):
    """Converts flat Arrow arrays of one type. `dense` and `lists` deal with the nesting."""

    dtype: np.dtype
    #: Equal keys mean the same conversion, in any process.
    key: str

    @abstractmethod
    def convert(self, array: pa.Array, reject: Reject) -> np.ndarray:
        """One number for each value, nulls included. Here `reject` counts values, not rows."""
