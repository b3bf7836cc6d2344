"""Counting the steps that were trained, where tf.data has read further."""

from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, iterator_ops

from rowdeal import loader
from rowdeal.deal.plan import Deal, Place
from rowdeal.deal.position import Cursor, Lent


class CountedDataset(dataset_ops.UnaryUnchangedStructureDataset):
    """Its iterators move the loader with each batch that Python takes from them."""

    def __init__(self, dataset: Any, owner: loader.Loader) -> None:
        self._owner = owner
        super().__init__(dataset, dataset._variant_tensor)

    def __iter__(self) -> Any:
        return _Iterator(self, self._owner) if tf.executing_eagerly() else super().__iter__()

    # These keep one element for each batch.

    def map(self, *args: Any, **kwargs: Any) -> Any:
        return CountedDataset(super().map(*args, **kwargs), self._owner)

    def prefetch(self, *args: Any, **kwargs: Any) -> Any:
        return CountedDataset(super().prefetch(*args, **kwargs), self._owner)

    def with_options(self, *args: Any, **kwargs: Any) -> Any:
        return CountedDataset(super().with_options(*args, **kwargs), self._owner)


class _Iterator(iterator_ops.OwnedIterator):
    def __init__(self, dataset: Any, owner: loader.Loader) -> None:
        self._owner, self._counts = owner, True
        self._lent: Lent | None = None
        self._cursor: Cursor | None = None
        super().__init__(dataset)

    def __next__(self) -> Any:
        batch = super().__next__()
        self._count()
        return batch

    def get_next(self) -> Any:
        batch = super().get_next()
        self._count()
        return batch

    def get_next_as_optional(self) -> Any:
        optional = super().get_next_as_optional()
        if not tf.executing_eagerly() or optional.has_value():
            self._count()
        return optional

    @property
    def _type_spec(self) -> Any:
        self._give_up()  # it is being passed to a tf.function
        return super()._type_spec

    def _give_up(self) -> None:
        position, self._counts = self._owner._position, False
        if self._lent is not None and position.mark is self._cursor:
            position.mark = self._lent

    def _count(self) -> None:
        position, cursor = self._owner._position, self._cursor
        if not tf.executing_eagerly():
            self._give_up()
        if not self._counts or position.counted or position.lent is None:
            return
        if cursor is None:
            self._lent, deal = position.lent, self._owner._plan().deal(position.lent.start)
            cursor = self._cursor = Cursor(deal, deal.steps.start, self._lent)
        else:
            cursor.before = None
        cursor.step += 1
        if position.lent is self._lent:  # no later pass has begun, and no place was chosen
            position.mark = cursor


def keras_callback(owner: loader.Loader) -> Any:
    # Importing Keras takes a while, and `tf.keras` is the legacy one where that was asked for.
    return type("LoaderPosition", (_Callback, tf.keras.callbacks.Callback), {})(owner)


class _Callback:
    model: Any
    params: Any

    def __init__(self, owner: loader.Loader) -> None:
        super().__init__()
        self._owner, self._seen = owner, owner._position.lent

    def on_train_begin(self, logs: Any = None) -> None:
        position = self._owner._position
        # Keras may have read a batch to build the model, which must not cost an epoch.
        peek = position.lent if position.lent is not self._seen else None
        start = position.own_pass() if peek is None else peek.start
        position.choose(start)
        position.counted = start
        deal = self._owner._plan().deal(start)
        self._trained = Cursor(deal, deal.steps.start, None)
        self._whole_epochs = self.params.get("steps") == len(self._owner)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Now, for callbacks that save the state at the batch's end and come before this one.
        # After an epoch's last batch, Keras may only be about to find that the data has ended.
        if not batch or self._trained.step in self._trained.deal.steps:
            self._owner._position.mark = self._advanced()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        position = self._owner._position
        position.mark = self._trained = self._advanced()
        self._seen = position.lent

    def on_train_end(self, logs: Any = None) -> None:
        position = self._owner._position
        position.counted, self._seen = None, position.lent

    def _advanced(self) -> Cursor:
        deal: Deal = self._trained.deal
        step, left = self._trained.step, int(getattr(self.model, "steps_per_execution", 1) or 1)
        while left:
            if step not in deal.steps:
                deal = deal.plan.deal(Place(deal.epoch + 1))
                step = deal.steps.start
            taken = min(left, deal.steps.stop - step)
            step, left = step + taken, 0 if self._whole_epochs else left - taken
        return Cursor(deal, step, None)
