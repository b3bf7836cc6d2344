"""Where a loader's time goes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STAGES = ("read", "decode", "gather", "transform")

_ADVICE = {
    "read": "Reading is the bottleneck: put the data or ROWDEAL_CACHE on a faster disk, or raise "
    "memory until the rows stay resident.",
    "decode": "Decoding is the bottleneck: give the loader more threads, or ask for fewer columns "
    "or smaller images.",
    "gather": "Gathering is the bottleneck: give the loader more threads, or ask for narrower "
    "dtypes.",
    "transform": "The transform is the bottleneck: use whole-array operations in it, or move it "
    "to the device.",
}


class Meter:
    """Seconds by stage, summed over threads, and counters."""

    def __init__(self) -> None:
        self.batches = self.rows = 0
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._early: defaultdict[str, float] = defaultdict(float)  # of stages, while preparing
        self._loops: list[float] = []
        self._lock = threading.RLock()  # garbage collection may end a pass on any thread

    def add(self, name: str, seconds: float) -> None:
        with self._lock:
            self._seconds[name] += seconds

    def count(self, name: str, number: int) -> None:
        with self._lock:
            self._counts[name] += number

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, time.perf_counter() - start)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Readers read and decode in one call; the time that this thread computes is decoding."""
        start, busy = time.perf_counter(), time.thread_time()
        yield
        busy = time.thread_time() - busy
        self.add("decode", busy)
        self.add("read", max(time.perf_counter() - start - busy, 0.0))

    @contextmanager
    def preparing(self) -> Iterator[None]:
        before = {stage: self._seconds[stage] for stage in STAGES}
        with self.timing("prepare"):
            yield
        for stage in STAGES:
            self._early[stage] += self._seconds[stage] - before[stage]

    @contextmanager
    def looping(self) -> Iterator[None]:
        start = time.perf_counter()
        self._loops.append(start)
        try:
            yield
        finally:
            self._loops.remove(start)
            self.add("loop", time.perf_counter() - start)

    def report(self) -> dict[str, Any]:
        with self._lock:
            seconds, counts = self._seconds.copy(), dict(self._counts)
        loop = seconds["loop"] + sum(time.perf_counter() - start for start in self._loops[-1:])
        waiting = min(seconds["wait"] / loop, 1.0) if loop else 0.0
        work = {stage: max(seconds[stage] - self._early[stage], 0.0) for stage in STAGES}
        total = sum(work.values()) or 1.0
        bottleneck = max(STAGES, key=work.__getitem__) if waiting >= 0.05 else None
        if bottleneck:
            advice = _ADVICE[bottleneck]
        else:
            advice = "The loader keeps up: nothing to change." if loop else "Nothing has run yet."
        return {
            "batches": self.batches,
            "rows": self.rows,
            "rows_per_second": self.rows / loop if loop else 0.0,
            "seconds": {
                "prepare": seconds["prepare"],
                "loop": loop,
                "wait": seconds["wait"],
                **{stage: seconds[stage] for stage in STAGES},
            },
            "waiting": waiting,
            "waiting_for": {stage: waiting * work[stage] / total for stage in STAGES},
            "bottleneck": bottleneck,
            "advice": advice,
            **counts,
        }
