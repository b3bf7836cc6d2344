"""Where fields lie in a packed row.

A row is a fixed part of *slots*, followed by the values of its runs. A *layout* gives each slot a
descriptor, `offset << 5 | signed << 4 | width`: the bytes of each value that are stored, and
whether they are sign-extended. Its last two entries are the size of the fixed part, and the size
of every row, or 0 if rows differ; then each row starts with its size, in four bytes.
"""

from collections.abc import Sequence

import numpy as np

from rowdeal.fetch.fields import Field

OFFSET_SHIFT = 5
SIGNED = 16
WIDTH = 15
FIXED, STRIDE = -2, -1
RUN = -1  # in place of a count: the slot's values lie after the fixed part

FAULT_SLOT = 0  # 1 where an encoder rejected the row


class Slots:
    """The slots of these fields, which are the same in every layout.

    Integers have a slot for each piece, so that each is narrowed on its own; other pieces share
    one, which a single copy delivers. A run has three: its values, where they start, and how many.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        #: The first slot of each field, and the end.
        self.first: list[int] = []
        table = [(1, 1, True)]
        for field in fields:
            self.first.append(len(table))
            size, narrow = field.dtype.itemsize, field.dtype.kind in "biumM"
            if field.widths is None:
                table += [(RUN, size, narrow), (1, 8, True), (1, 8, True)]
            elif narrow:
                table += [(width, size, True) for width in field.widths]
            else:
                table.append((sum(field.widths), size, False))
        self.first.append(len(table))
        #: For each slot: values in a row, bytes of a delivered value, and whether it is narrowed.
        self.counts, self.sizes, self.narrow = np.array(table, np.int64).T.copy()
        self.runs = np.flatnonzero(self.counts == RUN)

    def __len__(self) -> int:
        return len(self.counts)
