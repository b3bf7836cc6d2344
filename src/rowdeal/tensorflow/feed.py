"""The `tf.data` pipeline over a loader.

An iterator's place travels through the graph, so Python keeps nothing for one that is dropped.
"""

import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from rowdeal import loader
from rowdeal.columns.output import Target
from rowdeal.deal.convert import Converter
from rowdeal.deal.plan import Place
from rowdeal.deal.position import Lent
from rowdeal.ranks import Ranks
from rowdeal.tensorflow.elements import Elements, plain
from rowdeal.tensorflow.tensors import TARGET

Dataset = tf.data.Dataset


class Dealer(loader.Loader):
    """A loader's copy that makes one replica's batches, as NumPy arrays of TensorFlow's types."""

    def __init__(self, owner: loader.Loader, replica: Ranks | None) -> None:
        self.__setstate__(owner.__getstate__())
        self.replica, self._meter = replica, owner._meter

    def _target(self) -> Target:
        return TARGET

    def _converter(self) -> Converter:
        return Converter(TARGET)

    def _ranks(self) -> Ranks:
        return self.replica or super()._ranks()


class Feed:
    """A step of each dealer in turn. Each iterator is lent an epoch when it is first read."""

    def __init__(self, owner: Any, dealers: Sequence[Dealer], elements: Elements) -> None:
        self.owner, self._dealers, self._elements = owner, dealers, elements
        #: Of a whole epoch; None if epochs differ, as those packed from a weighted source do.
        self.steps = None if getattr(owner._view, "varies", False) else len(owner)
        self._lock = threading.Lock()
        self._clock = 0.0

    def dataset(self) -> Any:
        def begin(_: Any) -> Any:
            start = tf.numpy_function(self._begin, [], tf.int64)
            start.set_shape([2])
            each = [self._batches(dealer, start) for dealer in self._dealers]
            if len(each) == 1:
                return each[0]
            return Dataset.choose_from_datasets(each, Dataset.range(len(each)).repeat())

        batches = Dataset.range(1).flat_map(plain(begin))
        if self.steps is not None:
            # assert_cardinality would fail a resumed epoch, which is short. This tail is empty and
            # counts as endless, so `take` declares the length and does not enforce it.
            tail = batches.take(0).filter(plain(lambda *_: True)).repeat()
            batches = batches.concatenate(tail).take(self.steps * len(self._dealers))
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False  # the loader's threads do that
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        return batches.with_options(options)

    def _batches(self, dealer: Dealer, start: Any) -> Any:
        def fetch(place: Any, _: Any) -> Any:
            dtypes = [tf.int64, tf.bool, *self._elements.dtypes]
            group = partial(self._group, dealer)
            place, more, *arrays = tf.numpy_function(group, [start, place], dtypes)
            place.set_shape([2])
            more.set_shape([])
            return place, (more, tuple(arrays))

        groups = Dataset.range(1 << 62).scan(start, plain(fetch))
        groups = groups.take_while(plain(lambda more, _: more))
        return groups.flat_map(plain(lambda _, arrays: self._elements.slices(arrays)))

    def _begin(self) -> np.ndarray:
        owner = self.owner
        with self._lock:
            owner._replica = self._dealers[0].replica
            for dealer in self._dealers:
                dealer._saved_lanes = owner._saved_lanes
                dealer.prepare()
            owner._facts, plan = self._dealers[0]._facts, owner._plan()
            start = owner._position.lend(plan).start
        if self.steps is not None and (steps := plan.length(start.epoch)) > self.steps:
            raise ValueError(
                f"epoch {start.epoch} has {steps} steps, and the data set was made for "
                f"{self.steps}: call as_dataset() or distribute() again for this epoch"
            )
        self._clock = time.perf_counter()
        return np.array(start, np.int64)

    def _group(self, dealer: Dealer, first: np.ndarray, at: np.ndarray) -> list[Any]:
        """The next place, whether there were batches at this one, and their arrays."""
        start, place = Place(*first.tolist()), Place(*at.tolist())
        if place.epoch != start.epoch:
            return [at, False, *self._elements.group([])]
        if (prefetcher := dealer._prefetcher) is None:
            raise RuntimeError("the loader was closed during this pass")
        deal, step = prefetcher.find(place)
        # The last batch goes alone, to show that the epoch has ended. The one before may be short.
        last = deal.steps.stop - 1
        short = step < last and deal.count(range(last - 1, last)) < deal.plan.batch_size
        batches = prefetcher.take_some(deal, range(step, max(last - short, step + 1)))
        if step == last:
            self.owner._position.end(Lent(start))
        before, self._clock = self._clock, time.perf_counter()
        dealer._meter.add("loop", self._clock - before)
        following = np.array(deal.place(step + len(batches)), np.int64)
        return [following, True, *self._elements.group(batches)]
