"""The TensorFlow loader."""

import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from rowdeal import loader
from rowdeal.columns.output import Target
from rowdeal.deal.convert import Converter
from rowdeal.ranks import Ranks, find_ranks
from rowdeal.tensorflow import counting, elements, tensors
from rowdeal.tensorflow.feed import Dealer, Feed

_SAMPLES = 8  # batches that show which sizes vary in what a transform returns


class Loader(loader.Loader):
    """A `rowdeal.Loader` that yields tensors, with lists as `tf.RaggedTensor`s."""

    #: This process's first replica, if the loader was last read through `distribute`.
    _replica: Ranks | None = None

    def as_dataset(self, element_spec: Any = None) -> Any:
        """This rank's batches as a `tf.data.Dataset`. Each of its iterators is a new epoch.

        `element_spec` describes what a transform returns, where its first batches do not show it.
        """
        return counting.CountedDataset(self._feed([None], element_spec).dataset(), self)

    def distribute(self, strategy: Any, element_spec: Any = None) -> Any:
        """A distributed data set in which each replica is a rank, and gets `batch_size` rows."""
        if not isinstance(strategy, tf.distribute.Strategy):
            raise TypeError(f"strategy must be a tf.distribute.Strategy, not {strategy!r}")
        if self._rank is not None or self._world_size is not None:
            raise ValueError("a strategy numbers its replicas: leave out rank and world_size")
        feeds: list[Feed] = []

        def make(context: Any) -> Any:
            if feeds:
                raise ValueError(
                    "this strategy runs its input on other hosts, where the loader is not: use "
                    "MirroredStrategy or MultiWorkerMirroredStrategy"
                )
            feeds.append(self._feed(_replicas(context), element_spec))
            return feeds[0].dataset()

        distributed = strategy.distribute_datasets_from_function(make)
        # TensorFlow counts every replica's batches, and Keras takes that for the steps.
        if feeds and feeds[0].steps is not None:
            distributed._cardinality = feeds[0].steps
        return distributed

    def callback(self) -> Any:
        """A Keras callback that keeps the position at the steps that `fit` has trained."""
        return counting.keras_callback(self)

    def _feed(self, replicas: list[Any], spec: Any) -> Feed:
        self._replica = replicas[0]
        dealers = [Dealer(self, replica) for replica in replicas]
        self._dealers.update(dealers)
        for dealer in dealers:
            dealer.prepare()  # inside tf.data, an error changes its type and Ctrl-C must wait
        trusted = spec is None and self._transform is None
        spec = self._element_spec(dealers[0]) if spec is None else spec
        return Feed(self, dealers, elements.Elements(spec, trusted))

    def _element_spec(self, dealer: Dealer) -> Any:
        rows = None if self._last == "keep" else self._batch_size
        if self._transform is None:
            return elements.spec_of_layout(self._bound, rows)
        signatures = [output.signature for output in self._bound.outputs]
        count = _SAMPLES if any(s.ragged or None in s.shape for s in signatures) else 1
        dealer.seek(self.epoch)
        return elements.spec_of_batches(list(dealer.steps(count)), rows)

    def _target(self) -> Target:
        return tensors.TARGET

    def _converter(self) -> Converter:
        return tensors.Tensors()

    def _ranks(self) -> Ranks:
        return self._replica or super()._ranks()

    def __iter__(self) -> Iterator[Any]:
        self._replica = None
        return super().__iter__()

    def steps(self, n: int) -> Iterator[Any]:
        self._replica = None
        return super().steps(n)

    def close(self) -> None:
        super().close()
        for dealer in list(self._dealers):
            dealer.close()

    def _reset(self) -> None:
        super()._reset()
        self._dealers: weakref.WeakSet[Dealer] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_dealers": None}


def _replicas(context: Any) -> list[Ranks]:
    """The ranks of this process's replicas."""
    worker = find_ranks(context.input_pipeline_id, context.num_input_pipelines)
    total = context.num_replicas_in_sync
    each = total // worker.world_size
    return [
        Ranks(worker.rank * each + i, total, worker.local_rank * each + i, worker.local_size * each)
        for i in range(each)
    ]
