"""Workers' output, shown line by line behind their ranks."""

import re
import sys
from collections import defaultdict

STREAMS = ("stdout", "stderr")
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)")  # progress bars end their lines with a bare return
_LONGEST_LINE = 1 << 20


class Output:
    """Holds each stream's unfinished line, so that lines of different ranks never mix."""

    def __init__(self) -> None:
        self._unfinished: defaultdict[tuple[int, str], bytearray] = defaultdict(bytearray)

    def feed(self, rank: int, stream: str, data: bytes) -> None:
        held = self._unfinished[rank, stream]
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            _show(rank, stream, bytes(held) + data[:end])
            held.clear()
        held += data[end:]
        if len(held) > _LONGEST_LINE:
            self.feed(rank, stream, b"\n")

    def finish(self) -> None:
        for (rank, stream), held in self._unfinished.items():
            if held:
                self.feed(rank, stream, b"\n")


def _show(rank: int, stream: str, lines: bytes) -> None:
    # Looked up each time and written as text, because notebooks replace these objects.
    target = getattr(sys, stream)
    text = b"".join(b"[rank %d] %s" % (rank, line) for line in _LINE.findall(lines))
    encoding = getattr(target, "encoding", None) or "utf-8"
    shown = text.decode(errors="replace").encode(encoding, "replace").decode(encoding)
    print(shown, end="", file=target, flush=True)
