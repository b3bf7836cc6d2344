"""Segments: immutable, self-describing runs of packed rows."""

from collections.abc import Callable, Sequence

import numpy as np

from rowdeal import jit
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Encoded, Faults, Field, Runs
from rowdeal.fetch.memory import address, pages
from rowdeal.fetch.slots import FAULT_SLOT, OFFSET_SHIFT, RUN, STRIDE, WIDTH, Slots
from rowdeal.sources.limits import MAX_ROW_BYTES

kernels = jit.lazy("rowdeal.fetch.pack_kernels")

FORMAT = 2  # part of the cache's key: raise it when segments or encoders change
TAIL = 16  # the kernels load up to this many bytes for a value of any width


class Segment:
    """A view of one buffer: a header, the rows' offsets if their sizes differ, and the rows.

    The header's int64s are the row count, the first rejected row or -1, the layout's length and
    the layout. The rows start at a multiple of 64.
    """

    def __init__(self, buffer: np.ndarray) -> None:
        self.buffer = buffer
        self.rows, self.fault, length = buffer[:24].view(np.int64).tolist()
        self.layout = buffer[24 : 24 + 8 * length].view(np.int64)
        self.stride = int(self.layout[STRIDE])
        self.offsets_at, self.rows_at = _places(self.rows, self.layout)

    @classmethod
    def blank(
        cls,
        offsets: np.ndarray,
        layout: np.ndarray,
        fault: int | None,
        allocate: Callable[[int], np.ndarray],
    ) -> "Segment":
        """A segment whose row r is yet to be written at `rows_at + offsets[r]`."""
        rows = len(offsets) - 1
        header = [np.array([rows, -1 if fault is None else fault, len(layout)]), layout]
        if not layout[STRIDE]:
            header.append(offsets)
        end = _places(rows, layout)[1] + int(offsets[-1])
        buffer = allocate(end + TAIL + -(end + TAIL) % 64)
        np.concatenate(header, out=buffer[: 8 * sum(map(len, header))].view(np.int64))
        buffer[end:] = 0
        return cls(buffer)


def _places(rows: int, layout: np.ndarray) -> tuple[int, int]:
    offsets_at = 24 + 8 * len(layout)
    end = offsets_at + (0 if layout[STRIDE] else 8 * (rows + 1))
    return offsets_at, end + -end % 64


class Packer:
    """Packs encoded fields into segments. Safe on several threads."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._slots = Slots(fields)
        self._seen = np.zeros((len(self._slots), 2), np.int64)

    def pack(
        self,
        encoded: Sequence[Encoded],
        faults: Faults,
        allocate: Callable[[int], np.ndarray] = pages,
    ) -> Segment:
        slots, rows = self._slots, len(faults.bad)
        pieces = _Pieces()
        pieces.add(FAULT_SLOT, faults.bad, 1)
        runs = []
        for field, slot, data in zip(slots.fields, slots.first, encoded, strict=False):
            if field.widths is None:
                assert isinstance(data, Runs)
                offsets = np.ascontiguousarray(data.offsets, np.int64)
                values = np.ascontiguousarray(data.values, field.dtype)
                assert len(offsets) == rows + 1 and offsets[-1] <= values.size
                lengths, starts = np.diff(offsets), np.zeros(rows, np.int64)
                pieces.add(slot, values, RUN, 0, offsets, starts)
                pieces.add(slot + 2, lengths, 1)
                runs.append((slot, lengths, starts))
                continue
            skip = 0
            for width, piece in zip(field.widths, data, strict=True):
                piece = np.ascontiguousarray(piece, field.dtype)
                assert piece.size == rows * width
                pieces.add(slot, piece, width, skip)
                if slots.narrow[slot]:
                    slot += 1
                else:
                    skip += width * piece.itemsize
        codes = slots.sizes.copy()
        self._measure(pieces, 0, codes)

        measured, run_bytes = len(pieces.table), np.zeros(rows, np.int64)
        for slot, lengths, starts in runs:
            starts[:] = run_bytes
            run_bytes += lengths * (codes[slot] & WIDTH)
            pieces.add(slot + 1, starts, 1)
        if runs:
            self._measure(pieces, measured, codes)

        layout = _lay_out(slots, codes)
        offsets = np.arange(rows + 1) * layout[-2]
        if runs:
            offsets[1:] += np.cumsum(run_bytes)
        if layout[-2] + run_bytes.max(initial=0) > MAX_ROW_BYTES:
            raise DataError("a row is larger than 2 GiB, the limit: leave out or cut its column")
        segment = Segment.blank(offsets, layout, faults.first, allocate)
        table = np.array(pieces.table, np.int64)
        table[:, 0] = layout[table[:, 0]] + (table[:, 6] << OFFSET_SHIFT)
        kernels.pack(table, address(segment.buffer) + segment.rows_at, offsets, bool(runs))
        return segment

    def _measure(self, pieces: "_Pieces", first: int, codes: np.ndarray) -> None:
        table = np.array(pieces.table[first:], np.int64)
        narrowed = table[self._slots.narrow[table[:, 0]] == 1]
        kernels.measure(np.ascontiguousarray(narrowed[:, [0, 1, 7, 3]]), self._seen, codes)


class _Pieces:
    """The table that the kernels read, and the arrays whose addresses it holds."""

    def __init__(self) -> None:
        self.table: list[tuple[int, ...]] = []
        self._arrays: list[object] = []

    def add(
        self, slot: int, values: np.ndarray, count: int, skip: int = 0, *run: np.ndarray
    ) -> None:
        self._arrays.append((values, run))
        offsets, starts = map(address, run) if run else (0, 0)
        self.table.append(
            (slot, address(values), count, values.itemsize, offsets, starts, skip, values.size)
        )


def _lay_out(slots: Slots, codes: np.ndarray) -> np.ndarray:
    sized = len(slots.runs) > 0
    nbytes = np.maximum(slots.counts, 0) * (codes & WIDTH)
    offsets = np.cumsum(nbytes) - nbytes + 4 * sized
    fixed = max(int(nbytes.sum()) + 4 * sized, 1)
    offsets[slots.runs] = fixed
    return np.append(offsets << OFFSET_SHIFT | codes, [fixed, 0 if sized else fixed])
