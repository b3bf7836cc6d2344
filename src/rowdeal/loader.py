"""The loader: it joins the stages, and holds the position."""

import copy
import json
import logging
import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from rowdeal import host
from rowdeal.agreement import Agreement
from rowdeal.columns import Layout
from rowdeal.columns.output import Target
from rowdeal.deal import budget, state
from rowdeal.deal.ahead import Ahead, Send
from rowdeal.deal.batches import Maker, Transform
from rowdeal.deal.convert import Converter
from rowdeal.deal.plan import Deal, Place, Plan
from rowdeal.deal.position import Cursor, Position
from rowdeal.deal.prefetch import Prefetcher
from rowdeal.deal.strings import KeptStrings
from rowdeal.errors import DataError, whole_number
from rowdeal.fetch.choose import Access, choose
from rowdeal.meter import Meter
from rowdeal.order import Shuffle, Window
from rowdeal.order.schedule import LAST
from rowdeal.ranks import Ranks, find_ranks
from rowdeal.sources.source import view_of
from rowdeal.sources.view import View

log = logging.getLogger("rowdeal")


def options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of a subclass's arguments, the options that every loader takes."""
    return {name: arguments[name] for name in Loader.__init__.__kwdefaults__ or ()}


class Loader:
    """Deals a source's rows to this rank, as batches of NumPy arrays. Each pass is a new epoch.

    Args:
        source: a `Source`, or anything that `rowdeal.open` takes.
        batch_size: the rows of each batch on each rank.
        columns: the shape of a batch, in names and specs. By default, every column.
        shuffle: True for a permutation of all rows, False for source order, or a `Window`.
        seed: the same on every rank.
        last: what to do with the rows that do not fill a step: "keep", "drop" or "pad".
        rank, world_size: the data-parallel ones. By default, the launcher's.
        transform: `transform(batch, rng)` runs on the loader's threads and returns the batch.
        memory: the most that this loader holds on a host, in bytes or as in "2GiB".
        threads: by default, this process's share of the cores.
    """

    _pid: int
    _prefetcher: Prefetcher | None
    _release: "weakref.finalize[Any, Any] | None"
    _facts: dict[str, Any]

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        columns: Any = None,
        shuffle: Shuffle = True,
        seed: int = 0,
        last: str = "keep",
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | None = None,
        memory: int | str | None = None,
        threads: int | None = None,
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size, 1)
        if self._batch_size >> 63:
            raise ValueError(f"batch_size must be below 2**63, not {batch_size}")
        if not isinstance(shuffle, bool | np.bool_ | Window):
            raise TypeError(f"shuffle must be True, False or rowdeal.Window(rows), not {shuffle!r}")
        self._shuffle = shuffle if isinstance(shuffle, Window) else bool(shuffle)
        self._seed = whole_number("seed", seed, -(1 << 63))
        if last not in LAST:
            raise ValueError(f"last must be 'keep', 'drop' or 'pad', not {last!r}")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of (batch, rng), not {transform!r}")
        self._last, self._transform = last, transform
        self._rank = None if rank is None else whole_number("rank", rank)
        self._world_size = None if world_size is None else whole_number("world_size", world_size, 1)
        if rank is not None and world_size is not None:
            find_ranks(rank, world_size)
        self._memory = None if memory is None else host.parse_bytes("memory", memory)
        self._threads = None if threads is None else whole_number("threads", threads, 1)

        self._view, self._columns = view_of(source), columns
        if not len(self._view):
            raise DataError(f"{self._view.reader.name(0)} has no rows")
        self._view.order(self._shuffle, self._seed, 0, 1)  # some views refuse some orders
        self._position, self._agreement = Position(), Agreement()
        #: Where a loaded state was, and its lanes: they shape the steps that follow.
        self._resumed: Place | None = None
        self._saved_lanes: int | None = None
        self._fingerprint: dict[str, Any] | None = None
        self._reset()
        if last == "pad" and not self._bound.marks_padding:
            raise ValueError(
                "last='pad' repeats rows to fill the last batch: add rowdeal.not_padding() to "
                "columns, so that the loss or metric can leave them out"
            )

    # What the frameworks' loaders override.

    def _target(self) -> Target:
        return Target()

    def _layout(self, columns: Any, view: View, target: Target) -> Layout:
        return Layout(columns, view, target)

    def _converter(self) -> Converter | None:
        """It must not refer to the loader."""
        return None

    def _sender(self) -> Send | None:
        """How batches get to a device, if they must. It must not refer to the loader either."""
        return None

    def _ranks(self) -> Ranks:
        return find_ranks(self._rank, self._world_size)

    def _plan(self) -> Plan:
        options = self._batch_size, self._shuffle, self._seed, self._last
        return Plan(self._view, *options, self._ranks(), self._saved_lanes)

    def _check_agreement(self, plan: Plan, group: Any = None) -> None:
        def facts() -> dict[str, str]:
            saved = state.write(plan, Place(0), self._fingerprinted())
            found = {key: json.dumps(saved[key]) for key in ("data", "seed", "shuffle")}
            return {**found, "batch_size": str(plan.batch_size), "last": plan.last}

        self._agreement.check(facts, plan.ranks, group)

    # Passes.

    def __iter__(self) -> Iterator[Any]:
        prefetcher, position = self._start(), self._position
        deal, step = prefetcher.find(position.own_pass())
        take, choices, turns = prefetcher.take, position.choices, deal.steps.step
        cursor = Cursor(deal, step, position.mark)
        try:
            with self._meter.looping():
                for number in range(step, deal.steps.stop, turns):
                    batch = [take(deal, number)]
                    cursor.step = number + turns
                    if position.choices == choices:
                        position.mark = cursor
                    yield batch.pop()  # this frame must not keep it from being freed
                    if cursor.before is not None:
                        position.confirm(cursor)
        finally:
            position.undo_peek(cursor)

    def steps(self, n: int) -> Iterator[Any]:
        """The next `n` batches from where the loader is, across epochs."""
        return self._steps(whole_number("n", n))

    def _steps(self, n: int) -> Iterator[Any]:
        prefetcher, position, cursor = self._start(), self._position, None
        with self._meter.looping():
            for _ in range(n):
                if (
                    cursor is not position.mark
                    or not cursor
                    or cursor.step not in cursor.deal.steps
                ):
                    cursor = Cursor(*prefetcher.find(position.exactly()), None)
                    position.confirm(cursor)
                batch = [prefetcher.take(cursor.deal, cursor.step)]
                cursor.step += cursor.deal.steps.step
                position.mark = cursor
                yield batch.pop()

    def __len__(self) -> int:
        """The steps of the current epoch, from its start. Every rank takes as many."""
        return self._plan().length(self.epoch)

    def row_indices(self, epoch: int, step: int) -> np.ndarray:
        """The rows that this rank gets at that step, without reading them."""
        if self._view.packer is not None:
            raise ValueError(
                "row_indices has no meaning on packed rows, which are cut anew in each epoch: a "
                "loader on the documents, with the same seed, gives the order of those"
            )
        deal = self._deal_with(epoch, step)
        if step == deal.schedule.stop:
            raise IndexError(f"there is no step {step}: epoch {epoch} has {step} steps")
        return deal.pick(range(step, step + 1)).rows

    # The position.

    @property
    def epoch(self) -> int:
        """The epoch that the loader is in, counted from 0."""
        return self._where()[0]

    @property
    def step(self) -> int:
        """How many steps of that epoch lie behind it."""
        return self._where()[1]

    def _where(self) -> tuple[int, int]:
        mark = self._position.mark
        if not mark.place.position:
            return mark.place.epoch, 0
        if isinstance(mark, Cursor):
            return mark.deal.epoch, mark.step
        deal = self._plan().deal(mark.place)
        return deal.epoch, deal.schedule.first

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. After `load_state_dict`, the saved one keeps its place."""
        position = self._position  # once: a second look could hear of a worker's older pass
        position.choose_epoch(whole_number("epoch", epoch))
        if position.mark.place != self._resumed:
            self._resumed = None

    def seek(self, epoch: int, step: int = 0) -> None:
        """Make the next pass start at that step of that epoch."""
        deal = self._deal_with(epoch, step)
        self._position.choose(deal.place(step))
        if not deal.schedule.origin:
            self._resumed = None

    def _deal_with(self, epoch: int, step: int) -> Deal:
        """The deal that has this step. A run resumed with other batches cuts its rest anew."""
        epoch, step = whole_number("epoch", epoch), whole_number("step", step)
        plan = self._plan()
        if self._resumed is not None and self._resumed.epoch == epoch:
            deal = Deal(plan, self._resumed)
            if deal.schedule.first <= step <= deal.schedule.stop:
                return deal
        deal = plan.deal(Place(epoch))
        if step > deal.schedule.stop:
            raise IndexError(
                f"there is no step {step}: epoch {epoch} has {deal.schedule.stop} steps"
            )
        return deal

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is: small, JSON-safe, and the same on every rank."""
        return state.write(self._plan(), self._position.exactly(), self._fingerprinted())

    def state_at(self, epoch: int, step: int = 0) -> dict[str, Any]:
        """The state in which that step comes next, for loops under a wrapper that prefetches."""
        place = self._deal_with(epoch, step).place(step)
        return state.write(self._plan(), place, self._fingerprinted())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue at the saved row, on any world size and batch size."""
        self._resumed, lanes = state.read(self._plan(), state_dict)
        self._saved_lanes = None if self._shuffle is True else lanes
        self._position.choose(self._resumed, loaded=True)

    def _fingerprinted(self) -> dict[str, Any]:
        from rowdeal.sources.fingerprint import fingerprint

        self._fingerprint = self._fingerprint or fingerprint(self._view)
        return copy.deepcopy(self._fingerprint)

    # Running.

    def prepare(self) -> None:
        """Do now what would delay the first batch, such as decoding the source into its store."""
        self._start()

    def _start(self) -> Prefetcher:
        plan = self._plan()
        self._check_agreement(plan)
        if self._pid != os.getpid():
            self._pid, self._meter, self._starting = os.getpid(), Meter(), threading.RLock()
        with self._starting:  # or a second thread would close what the first has just started
            running = self._prefetcher
            if running is not None and running.pid == self._pid and running.plan == plan:
                return running
            return self._start_anew(plan)

    def _start_anew(self, plan: Plan) -> Prefetcher:
        ranks, reader = plan.ranks, self._view.reader
        if ranks.world_size > 1 and not reader.repeatable:
            raise DataError(
                f"{reader.name(0)} may give its rows in another order on each of the "
                f"{ranks.world_size} ranks, so rows would be repeated and lost. Write it to a file "
                "first, or hand it to the ranks with run_script or rowdeal.ray.distribute."
            )
        deal = replace(plan, turn=0).deal(self._position.mark.place)
        shares = budget.divide(plan, self._bound, self._memory, self._threads, self._meter)
        access = Access(deal.reach, plan.lanes // math.gcd(plan.lanes, ranks.world_size))
        with self._meter.preparing():
            fetcher, why = choose(shares.job, access)
        Loader.close(self)  # not sooner: the new fetcher may take over the store of the old
        making = self._bound, self._transform, self._converter(), shares.batches, shares.packing
        maker = Maker(shares.job, *making, KeptStrings.if_useful(plan, self._bound, fetcher))
        parts, send = (plan, fetcher, maker, shares), self._sender()
        self._prefetcher = Prefetcher(*parts) if send is None else Ahead(send, *parts)
        self._release = weakref.finalize(self, self._prefetcher.close)
        self._facts = {"fetcher": fetcher.name, "reason": why, "threads": fetcher.threads}
        size = deal.order.size
        mine = len(range(ranks.rank, size, ranks.world_size))
        message = "%s fetcher, as %s; rank %d of %d; %d of %d rows"
        log.info(message, fetcher.name, why, ranks.rank, ranks.world_size, mine, size)
        return self._prefetcher

    def stats(self) -> dict[str, Any]:
        """Where the time went, and under "advice" what to change."""
        return {**self._facts, **self._meter.report()}

    def __repr__(self) -> str:
        stats, kind = self.stats(), type(self)
        module = kind.__module__.removesuffix(".loader")
        text = (
            f"<{module}.{kind.__name__} of {len(self._view):,} rows in batches of "
            f"{self._batch_size:,}, shuffle={self._shuffle}, "
            f"at epoch {self.epoch}, step {self.step}"
        )
        if stats["batches"]:
            parts = ", ".join(f"{name} {share:.0%}" for name, share in stats["waiting_for"].items())
            text += (
                f"; {stats['fetcher']} fetcher, {stats['rows_per_second']:,.0f} rows/s. The loop "
                f"waited {stats['waiting']:.0%} of its time ({parts}). {stats['advice']}"
            )
        return text + ">"

    def close(self) -> None:
        """Release threads, memory and files. The position stays, and a later pass starts anew."""
        if self._release is not None:
            self._release()
        self._prefetcher = self._release = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _reset(self) -> None:
        """Make what belongs to this process alone."""
        # A transform sees NumPy's own types.
        target = self._target() if self._transform is None else Target()
        self._bound = self._layout(self._columns, self._view, target)
        self._pid, self._meter, self._starting = os.getpid(), Meter(), threading.RLock()
        self._prefetcher = self._release = None
        self._facts = {"fetcher": None, "reason": None, "threads": None}

    def __getstate__(self) -> dict[str, Any]:
        local = ("_bound", "_meter", "_prefetcher", "_release", "_starting")
        kept = {key: value for key, value in self.__dict__.items() if key not in local}
        return {**kept, "_position": copy.copy(self._position)}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.__dict__.update(saved)
        self._reset()
