"""A store on disk: segments in a few immutable files, each under a checksum."""

import os
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
import xxhash

from rowdeal.fetch.cache import Damaged, Entry
from rowdeal.fetch.segment import Segment


class Record(NamedTuple):
    """Where a segment lies."""

    file: str
    offset: int
    nbytes: int
    checksum: int
    rows: int
    #: Its first rejected row, or -1.
    fault: int


def write_at(descriptor: int, data: np.ndarray, offset: int) -> None:
    while len(data):
        done = os.pwrite(descriptor, data.data, offset)
        data, offset = data[done:], offset + done


def read_at(descriptor: int, out: np.ndarray, offset: int) -> None:
    while len(out):
        done = os.preadv(descriptor, [out.data], offset)
        if not done:
            raise Damaged
        out, offset = out[done:], offset + done


def checksum(data: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(data.data)


class DiskStore:
    """The segments of a whole source, in order. Its open files outlive their deletion."""

    def __init__(
        self,
        records: Sequence[Record],
        files: Mapping[str, IO[bytes]],
        entry: Entry | None,
        ours: str | None,
    ) -> None:
        """`ours` names the file that this process has just written, which needs no checking."""
        self.records, self.files, self._entry, self.ours = records, files, entry, ours
        self.named = entry is not None
        self.starts = np.cumsum([0, *(record.rows for record in records)])
        self.nbytes = sum(record.nbytes for record in records)
        self._stamps = self._stamp()
        sizes = dict(zip(files, self._stamps, strict=True))
        if any(r.offset + r.nbytes > sizes[r.file][0] for r in records):
            raise Damaged

    def __del__(self) -> None:
        for file in self.files.values():
            file.close()

    def _stamp(self) -> list[tuple[int, int]]:
        statuses = [os.fstat(file.fileno()) for file in self.files.values()]
        return [(status.st_size, status.st_mtime_ns) for status in statuses]

    def check(self) -> None:
        if self._stamp() != self._stamps:
            raise Damaged

    def discard(self) -> None:
        if self._entry is not None:
            self._entry.discard()

    def first_fault(self) -> int | None:
        """The first stored row that an encoder rejected."""
        found = (
            int(s) + r.fault
            for s, r in zip(self.starts, self.records, strict=False)
            if r.fault >= 0
        )
        return next(found, None)

    def read(self, index: int, out: np.ndarray) -> Segment:
        """One segment, read into the start of `out`."""
        record = self.records[index]
        out = out[: record.nbytes]
        read_at(self.files[record.file].fileno(), out, record.offset)
        if checksum(out) != record.checksum:
            raise Damaged
        return Segment(out)
