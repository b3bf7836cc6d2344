"""Batches made ahead of the loop, on background threads and across the ends of epochs.

Steps are made in *chunks*, because every call into Python has to win the GIL from the loop. The
thread that takes batches hands out all the work, so nothing runs far ahead of it.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, wait
from itertools import islice
from typing import Any

from rowdeal.deal.batches import Made, Maker
from rowdeal.deal.budget import CHUNK_BYTES, LARGE_CHUNK_BYTES, Budget
from rowdeal.deal.plan import Deal, Place, Plan
from rowdeal.fetch.fetcher import Feed, Fetcher, Rows
from rowdeal.fetch.resident import Resident
from rowdeal.threads import Pool, Stop

_CHUNK_SECONDS = 0.05
_FIELD_SECONDS = 40e-6  # each field costs a chunk some calls, which a wide table must spread too
_CHUNK_LEAVES = 4096  # making more holds the GIL for longer than a loop should wait
_FEWEST_STEPS = 4
_LONG_ROW_BYTES = 2048
_TRIVIAL_SECONDS = 200e-6
_PAUSES = 12  # in each chunk, beside a busy loop
_IDLE_SECONDS, _OFTEN = 0.006, 6  # so many chunks in a row that waited so long mean a busy loop


class _Epoch:
    """A deal, and the rows that feed it."""

    def __init__(self, deal: Deal, fetcher: Fetcher) -> None:
        self.deal, self.stop = deal, Stop(fetcher.job.stop)
        self.feed = fetcher.feed(deal)
        self.window_steps = self.feed.window_steps if isinstance(self.feed, Feed) else None
        self.prepared: Future[None] | None = None


class Prefetcher:
    def __init__(self, plan: Plan, fetcher: Fetcher, maker: Maker, budget: Budget) -> None:
        self.plan, self._meter, self._stop = plan, budget.job.meter, budget.job.stop
        self.pid = os.getpid()
        self._tools: tuple[Fetcher, Maker] | None = fetcher, maker
        self._threads, self._memory = fetcher.threads, budget.batches
        self._making = Pool(fetcher.threads, self._stop)
        self._loading, self._preparing = Pool(1, self._stop), Pool(1, self._stop)
        self._lock, self._turns = threading.Lock(), plan.turns
        self._least_bytes = self._step_bytes = budget.step_bytes
        self._chunk_steps, self._held_up = 1, 0
        self._most_steps = max(_CHUNK_LEAVES // maker.leaves, _FEWEST_STEPS)
        self._seconds = max(_CHUNK_SECONDS, _FIELD_SECONDS * len(budget.job.recipe.fields))
        #: A whole epoch takes less than handing it to a thread, so the loop's thread makes it.
        self._trivial = False
        self._may_be_trivial = isinstance(fetcher, Resident) and not maker.transforms
        #: They are copied so quickly that the calls for a small chunk would show.
        self._long_rows = isinstance(fetcher, Resident) and budget.job.row_bytes > _LONG_ROW_BYTES
        self._epochs: deque[_Epoch] = deque()
        self._windows: dict[tuple[_Epoch, int], Future[Rows]] = {}
        self._queue: deque[tuple[Deal, range, Future[Made]]] = deque()
        self._clear()

    def _clear(self) -> None:
        while self._queue:
            self._queue.pop()[2].cancel()
        # At hand are the batches of `_deal` from `_step` on; `_rows` has their sizes, reversed.
        self._ready: Iterator[Any] = iter(())
        self._rows: list[int] = []
        self._error: Exception | None = None
        self._deal: Deal | None = None
        self._step = self._pause_at = 0
        #: The next chunk to hand out: its epoch, the steps left, and its window's rows before it.
        self._ahead: tuple[_Epoch, range, int] | None = None

    def close(self) -> None:
        """Without the lock: a thread that waits for a batch holds it, and must be woken."""
        for pool in (self._making, self._loading, self._preparing):
            pool.close()
        self._tools = None
        self._epochs, self._windows, self._queue = deque(), {}, deque()
        self._clear()

    def find(self, place: Place) -> tuple[Deal, int]:
        """A deal and its step at this place; one that is under way, if there is any."""
        deals = [self._deal, *(entry[0] for entry in list(self._queue))]
        for deal in (*deals, *(epoch.deal for epoch in list(self._epochs))):
            if deal is not None and (step := deal.step_at(place)) is not None:
                return deal, step
        deal = self.plan.deal(place)
        return deal, deal.steps.start

    def take(self, deal: Deal, step: int) -> Any:
        """The batch of this step. It is at hand if the one before it was the last taken."""
        with self._lock:
            if step != self._step or deal is not self._deal or len(self._rows) <= self._pause_at:
                self._advance(deal, step)
            self._step, meter = step + self._turns, self._meter
            meter.batches += 1
            meter.rows += self._rows.pop()
            try:
                return next(self._ready)
            except BaseException:  # such as Ctrl-C, with the batch half made
                self._clear()
                raise

    def take_some(self, deal: Deal, steps: range) -> list[Any]:
        """The batch of the first of these steps, and of those after it that are at hand."""
        first = self.take(deal, steps[0])
        return [first, *(self.take(deal, step) for step in steps[1 : len(self._rows) + 1])]

    def _advance(self, deal: Deal, step: int) -> None:
        if os.getpid() != self.pid:  # no thread would ever make the next chunk
            raise RuntimeError(
                "this pass began before the process forked, and its threads stayed behind: "
                "start a new pass, or call loader.steps(n) to carry on from here"
            )
        if step != self._step or deal is not self._deal or not self._rows:
            self._fill(deal, step)
        elif not all(future.done() for _, _, future in islice(self._queue, self._threads)):
            # A loop that often drops the GIL for an instant, as freeing a tensor does, restarts
            # the timer of a thread that waits for it, which then never gets its turn.
            time.sleep(0)
        if self._held_up >= _OFTEN:
            self._pause_at = max(len(self._rows) - max(self._chunk_steps // _PAUSES, 1), 0)

    def _fill(self, deal: Deal, step: int) -> None:
        start = time.perf_counter()
        try:
            if self._error is not None and deal is self._deal and step == self._step:
                raise self._error
            moved = not self._queue or self._queue[0][0] is not deal or self._queue[0][1][0] != step
            if moved and self._trivial and step == deal.steps.start:
                self._make_here(deal)
                return
            if moved:
                self._move(deal, step)
            # A peek must not set off the work of another epoch.
            if moved or not self._trivial:
                self._hand_out(look_ahead=not moved)
            _, steps, future = self._queue.popleft()
            made = future.result()
            self._receive(deal, steps, made)
            if not self._trivial:
                self._hand_out(look_ahead=not moved)
        except BaseException as error:
            self._clear()  # a later pass tries afresh
            while self._epochs:
                self._epochs.pop().stop.set()
            self._windows = {}
            closed = self._tools is None and isinstance(error, Exception)
            if closed or isinstance(error, CancelledError):
                raise RuntimeError("the loader was closed during this pass") from None
            raise
        finally:
            self._meter.add("wait", time.perf_counter() - start)

    def _make_here(self, deal: Deal) -> None:
        self._clear()
        fetcher, maker = self._open()
        assert isinstance(fetcher, Resident)
        self._receive(deal, deal.steps, maker.make(deal, deal.steps, fetcher, 0))

    def _receive(self, deal: Deal, steps: range, made: Made) -> None:
        if made.error is not None and not made.rows:
            raise made.error
        self._ready, self._rows, self._error = made.batches, made.rows[::-1], made.error
        self._deal, self._step = deal, steps[0]
        self._learn(deal, len(steps), made)
        whole = len(steps) == len(deal.steps) and not deal.schedule.origin
        self._trivial = self._may_be_trivial and whole and made.busy_seconds < _TRIVIAL_SECONDS

    def _learn(self, deal: Deal, steps: int, made: Made) -> None:
        self._step_bytes = max(made.nbytes / steps, self._least_bytes)
        if self._held_up < _OFTEN:
            self._held_up = self._held_up + 1 if made.idle_seconds > _IDLE_SECONDS else 0
        wanted: float = CHUNK_BYTES
        if self._long_rows or self._held_up >= _OFTEN:
            # The chunks under way should not outweigh the data.
            wanted = min(max(self._step_bytes * len(deal.steps) / 8, wanted), LARGE_CHUNK_BYTES)
        nbytes = min(wanted, self._memory / (self._threads + 3))
        fitting = min(
            nbytes / self._step_bytes, steps * self._seconds / max(made.busy_seconds, 1e-6)
        )
        self._chunk_steps = max(int(min(fitting, 4 * self._chunk_steps, self._most_steps)), 1)

    def _move(self, deal: Deal, step: int) -> None:
        self._clear()
        epoch, index = self._epoch(deal), deal.steps.index(step)
        at = 0
        if epoch.window_steps is not None:
            at = deal.count(deal.steps[index - index % epoch.window_steps : index])
        self._ahead = epoch, deal.steps[index:], at

    def _epoch(self, deal: Deal) -> _Epoch:
        """The deal's epoch, being prepared. Two are kept: a spilled one fills a file."""
        epoch = next((epoch for epoch in self._epochs if epoch.deal is deal), None)
        if epoch is not None:
            self._epochs.remove(epoch)
        else:
            if len(self._epochs) == 2:
                self._retire(self._epochs.popleft())
            epoch = _Epoch(deal, self._open()[0])
            if isinstance(epoch.feed, Feed):
                epoch.prepared = self._preparing.submit(epoch.feed.prepare, epoch.stop)
        self._epochs.append(epoch)
        return epoch

    def _retire(self, epoch: _Epoch) -> None:
        if not any(deal is epoch.deal for deal, _, _ in self._queue):
            epoch.stop.set()

    def _following(self, epoch: _Epoch) -> _Epoch:
        place = Place(epoch.deal.epoch + 1)
        for other in self._epochs:
            if other.deal.epoch == place.epoch and not other.deal.schedule.origin:
                return other
        self._epoch(epoch.deal)  # so that the other one goes
        return self._epoch(self.plan.deal(place))

    def _open(self) -> tuple[Fetcher, Maker]:
        if (tools := self._tools) is None:
            raise CancelledError
        return tools

    def _hand_out(self, look_ahead: bool) -> None:
        """Queue as many chunks as keep the threads busy and fit the memory."""
        maker = self._open()[1]
        affordable = int(self._memory / (self._step_bytes * self._chunk_steps)) - 1
        most = max(min(affordable, 2 * self._threads), 1)
        while self._ahead is not None and len(self._queue) < most and not self._would_crowd():
            epoch, left, at = self._ahead
            if not left:
                if not look_ahead or not self._run_on(epoch):
                    return
                continue
            deal, steps = epoch.deal, left[: self._chunk_steps]
            source: Any = epoch.feed
            after = 0
            if (size := epoch.window_steps) is not None:
                window, within = divmod(deal.steps.index(steps[0]), size)
                steps = steps[: size - within]
                source = self._window(epoch, window, look_ahead)
                after = at + deal.count(steps) if within + len(steps) < size else 0
            future = self._making.submit(_make, maker, deal, steps, source, at)
            self._queue.append((deal, steps, future))
            self._ahead = epoch, left[len(steps) :], after

    def _would_crowd(self) -> bool:
        """Whether one more chunk would take the core of a busy loop that has batches to spare."""
        if self._held_up < _OFTEN or not self._queue or not self._queue[0][2].done():
            return False
        return sum(not future.done() for _, _, future in self._queue) >= max(self._threads - 1, 1)

    def _run_on(self, epoch: _Epoch) -> bool:
        """Carry on into the next epoch, unless two spilled or streamed ones are in use."""
        if epoch.window_steps is not None and epoch.deal is not self._deal:
            return False
        try:
            following = self._following(epoch)
        except ValueError:  # that epoch cannot be dealt, which matters only if it is reached
            return False
        self._ahead = following, following.deal.steps, 0
        return bool(following.deal.steps)

    def _window(self, epoch: _Epoch, index: int, look_ahead: bool) -> "Future[Rows]":
        """A window being loaded, and behind it the next. Earlier ones are let go."""
        assert epoch.window_steps is not None
        wanted, following = [(epoch, index)], None
        if look_ahead and epoch.deal is self._deal:
            try:
                following = self._following(epoch)
            except ValueError:
                following = None
        if (index + 1) * epoch.window_steps < len(epoch.deal.steps):
            wanted.append((epoch, index + 1))
        elif following is not None and following.prepared is not None and following.deal.steps:
            wanted.append((following, 0))
        for key in self._windows.keys() - wanted:
            self._windows.pop(key)
        for key in wanted:
            if key not in self._windows:
                earlier = [future for _, _, future in self._queue]
                self._windows[key] = self._loading.submit(_load, *key, earlier)
        return self._windows[epoch, index]


def _load(epoch: _Epoch, index: int, earlier: "list[Future[Made]]") -> Rows:
    """Wait for the `earlier` chunks first: they hold the window whose memory this one takes."""
    assert isinstance(epoch.feed, Feed) and epoch.prepared and epoch.window_steps
    wait(earlier)
    earlier.clear()
    epoch.prepared.result()
    epoch.stop.check()
    size = epoch.window_steps
    return epoch.feed.load(epoch.deal.steps[index * size : (index + 1) * size], epoch.stop)


def _make(maker: Maker, deal: Deal, steps: range, source: "Rows | Future[Rows]", at: int) -> Made:
    return maker.make(deal, steps, source.result() if isinstance(source, Future) else source, at)
