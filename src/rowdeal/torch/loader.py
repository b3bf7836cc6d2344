"""The PyTorch loader, on its own and under DataLoader, Lightning and Accelerate."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from rowdeal import loader
from rowdeal.columns.output import Target
from rowdeal.deal.ahead import Send
from rowdeal.deal.batches import Transform
from rowdeal.deal.convert import Converter
from rowdeal.deal.plan import Place, Plan
from rowdeal.deal.position import Chosen, Lent, Position
from rowdeal.order import Shuffle
from rowdeal.ranks import Ranks, find_ranks
from rowdeal.torch import callers, dispatch, tensors
from rowdeal.torch.passes import OwnPass, WorkerPass, lent_batches
from rowdeal.torch.sharing import SharedView
from rowdeal.torch.workers import Board, Ticket, number_of

_loaders: "weakref.WeakSet[Loader]" = weakref.WeakSet()


class Loader(loader.Loader, IterableDataset):
    """A `rowdeal.Loader` that yields tensors, with lists in place of arrays of strings.

    It needs no DataLoader, but works in one with `batch_size=None`.

    Args:
        device: where the tensors arrive. Each is copied while the step before it runs.
        group: the data-parallel process group, or that dimension of a device mesh.
    """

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
        device: Any = None,
        group: Any = None,
    ) -> None:
        self._device, self._group = tensors.as_device(device), group
        self._board: Board | None = None
        self._ticket: Ticket | None = None
        self._shared: SharedView | None = None
        #: In a worker: the passes begun, and whether the next is one that was saved.
        self._passes, self._restored = 0, False
        #: The processes that Accelerate last dispatched to.
        self._dispatched = 1
        super().__init__(source, batch_size, **loader.options(locals()))

    def _reset(self) -> None:
        super()._reset()
        _loaders.add(self)

    def _target(self) -> Target:
        return tensors.TARGET

    def _converter(self) -> Converter:
        if self._device is not None and self._device.type == "cuda":
            return tensors.PinnedTensors(tensors.numbered(self._device))
        return tensors.Tensors()

    def _sender(self) -> Send | None:
        return self._device and tensors.sender(tensors.numbered(self._device))

    def _ranks(self) -> Ranks:
        if self._ticket is None or get_worker_info() is None:
            return find_ranks(self._rank, self._world_size, self._group)
        if isinstance(self._ticket.ranks, Exception):
            raise self._ticket.ranks
        return self._ticket.ranks

    def _check_agreement(self, plan: Plan, group: Any = None) -> None:
        super()._check_agreement(plan, self._group)

    def _plan(self) -> Plan:
        plan, worker = super()._plan(), get_worker_info()
        if worker is not None and (self._ticket is not None or self._world_size is None):
            return replace(plan, turn=worker.id, turns=worker.num_workers)
        return plan if self._dispatched == 1 else _for_all(plan, self._dispatched)

    # Passes.

    def __iter__(self) -> Iterator[Any]:
        fetcher = callers.fetcher(sys._getframe(1))
        if fetcher is not None and fetcher.auto_collation:
            raise ValueError(
                "a rowdeal loader yields whole batches, which this DataLoader would batch again: "
                "give DataLoader batch_size=None. For a trainer that asks for single rows, use "
                "rowdeal.torch.Dataset."
            )
        if get_worker_info() is not None:
            return self._worker_pass()
        wrapper = dispatch.accelerate_wrapper()
        self._dispatched = dispatch.processes(wrapper)
        if wrapper is not None and not wrapper.use_stateful_dataloader:
            return self._accelerate_pass(wrapper)
        batches = super().__iter__() if self._board is None else self._posting(super().__iter__())
        return batches if fetcher is None else OwnPass(self, batches)

    def steps(self, n: int) -> Iterator[Any]:
        return super().steps(n) if self._board is None else self._posting(super().steps(n))

    def __len__(self) -> int:
        count = dispatch.processes(dispatch.accelerate_wrapper())
        if count == 1:
            return super().__len__()
        return _for_all(super()._plan(), count).length(self.epoch) * count

    def _accelerate_pass(self, wrapper: Any) -> Iterator[Any]:
        """Accelerate reads a step ahead, so the epoch is lent."""
        position = self._position
        lent = position.lend(self._plan())
        batches = lent_batches(self, lent.start, partial(position.end, lent))
        if self._dispatched == 1:
            return batches
        if wrapper.state.process_index:
            position.end(lent)  # it will never be read
        return dispatch.pieces(batches, self._dispatched)

    def _worker_pass(self) -> Iterator[Any]:
        if self._device is not None:
            raise ValueError(
                "DataLoader's workers cannot fill a device's memory: leave out `device`, or use "
                "the loader without workers; it has threads of its own"
            )
        if self._ticket is not None:
            lent = self._join_pass()
            self._position.mark = Chosen(lent.start)
            return WorkerPass(self, lent.start, partial(self._end_pass, lent))
        # It was made in this worker, so the next pass's worker will make a new one.
        if self._shuffle and not self._position.choices:
            raise RuntimeError(
                "a loader made inside a DataLoader worker cannot count epochs: make it in the main "
                "process, or call its set_epoch"
            )
        return super().__iter__()

    def _join_pass(self) -> Lent:
        """The pass that this worker and its fellows deal."""
        assert self._board is not None and self._ticket is not None
        own, key = self._position, (self._ticket.iterator, self._passes)
        # A new worker's copy holds the pin as it was when the iterator was made. Inside another
        # data set, a worker's first pass over the loader may be a later one of the iterator.
        new = not self._passes and not self._ticket.indirect
        start: Place | None = own.mark.place if self._restored else None
        with self._board.notes() as notes:
            if not self._restored:
                self._saved_lanes = notes.saved_lanes
            plan, position = self._plan(), notes.position
            if start is None and new and own.pin != position.pin:
                start = own.pin
            counts = plan.shuffle and not (start or position.pin)
            if counts and self._ticket.indirect:
                raise RuntimeError(
                    "persistent workers cannot count the epochs of a loader inside another data "
                    "set: call loader.set_epoch(epoch) before each pass"
                )
            if counts and plan.ranks.world_size > 1:
                raise RuntimeError(
                    "DataLoader workers on several ranks need loader.set_epoch(epoch) before each "
                    "pass, or one rank's peek would put it in another epoch than the rest. Under "
                    "Lightning, return the loader itself, with no DataLoader around it."
                )
            if key not in notes.passes:
                notes.remember(key, position.lend(plan, start))
                notes.saved_lanes = self._saved_lanes
            self._passes, self._restored = self._passes + 1, False
            return notes.passes[key]

    def _end_pass(self, lent: Lent) -> None:
        assert self._board is not None
        with self._board.notes() as notes:
            notes.position.end(lent)
            notes.news = True

    # The position, which workers share.

    @property
    def _position(self) -> Position:
        position: Position = vars(self)["_position"]
        if (board := self._own_board()) is not None:
            with board.notes() as notes:
                if notes.news:
                    position.adopt(notes.position)
                    self._saved_lanes, notes.news = notes.saved_lanes, False
        return position

    @_position.setter
    def _position(self, position: Position) -> None:
        self.__dict__["_position"] = position

    def _own_board(self) -> Board | None:
        return self._board if self._board and self._board.owner == os.getpid() else None

    def _post(self) -> None:
        if (board := self._own_board()) is not None:
            with board.notes() as notes:
                notes.position, notes.news = vars(self)["_position"], False
                notes.saved_lanes = self._saved_lanes
                if notes.position.pin is not None and notes.position.lent is None:
                    notes.passes = {}  # a worker that missed one of them must not join it now

    def _posting(self, batches: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from batches
        finally:
            _ = self._position  # hear the workers first
            self._post()

    def set_epoch(self, epoch: int) -> None:
        wrapper = dispatch.accelerate_wrapper()
        self._dispatched = dispatch.processes(wrapper)
        super().set_epoch(epoch)
        self._post()
        if self._dispatched > 1:
            dispatch.check(wrapper, self._plan(), self._position.mark.place, self._bound)

    def seek(self, epoch: int, step: int = 0) -> None:
        super().seek(epoch, step)
        self._post()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        _ = self._position  # hear the workers first, whose lanes must not replace the loaded
        super().load_state_dict(state_dict)
        self._restored = get_worker_info() is not None
        self._post()

    @property
    def sampler(self) -> Any:
        """Lightning announces each epoch to this, and to nothing else."""
        return _Announcer(self._position.follow_epoch)

    #: Lightning expects one beside `sampler`.
    batch_sampler = None

    # Starting workers.

    def _issue_ticket(self, iterator: Any) -> None:
        number = number_of(iterator)
        if self._ticket is not None and self._ticket.iterator == number:
            return
        _ = self._position
        self._board = self._own_board() or Board()
        self._post()
        try:
            plan = self._plan()
            self._check_agreement(plan)
            indirect = iterator._persistent_workers and iterator._dataset is not self
            self._ticket = Ticket(number, plan.ranks, indirect)
        except Exception as error:  # Python would only print it, and go on to fork
            self._ticket = Ticket(number, error)

    def __getstate__(self) -> dict[str, Any]:
        if (iterator := callers.worker_starter()) is None:
            return {**super().__getstate__(), "_board": None, "_ticket": None, "_shared": None}
        self._issue_ticket(iterator)
        self._shared = self._shared or SharedView(self._view)
        return {**super().__getstate__(), "_view": self._shared, "_shared": None, "_group": None}


class _Announcer:
    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


def _for_all(plan: Plan, processes: int) -> Plan:
    """The plan of one process that deals the batches of all."""
    return replace(plan, batch_size=plan.batch_size * processes, ranks=Ranks(0, 1, 0, 1))


def _before_fork() -> None:
    iterator = callers.worker_starter() if _loaders else None
    dataset = getattr(iterator, "_dataset", None)
    if isinstance(dataset, IterableDataset):  # another kind may hold any of the loaders
        for each in [dataset] if isinstance(dataset, Loader) else list(_loaders):
            each._issue_ticket(iterator)


os.register_at_fork(before=_before_fork)
