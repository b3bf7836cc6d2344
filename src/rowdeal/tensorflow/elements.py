"""A data set's elements: their spec, and how many of them cross from Python at once.

A call into Python costs tf.data more than a batch does. So a call brings a *group* of batches with
equally many rows, as arrays with one entry for each batch, which tf.data slices without copying.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import as_strided

from rowdeal.columns import Layout, Ragged
from rowdeal.deal.convert import map_leaves
from rowdeal.fetch.memory import address
from rowdeal.tensorflow.tensors import as_tf_dtype, ragged

plain = tf.autograph.experimental.do_not_convert


def spec_of_layout(layout: Layout, rows: int | None) -> Any:
    signatures = [output.signature for output in layout.outputs]
    return layout.structure([_spec(s.dtype, (rows, *s.shape), s.ragged) for s in signatures])


def spec_of_batches(batches: Sequence[Any], rows: int | None) -> Any:
    """The spec of what a transform returned. A size in which these differ is left open."""

    def leaf(value: Any) -> Any:
        if isinstance(value, Ragged):
            return _spec(value.values.dtype, (rows, *value.values.shape[1:]), True)
        array = _as_array(value)
        return _spec(array.dtype, (rows, *array.shape[1:])[: array.ndim], False)

    def both(one: Any, other: Any) -> Any:
        return tf.nest.map_structure(lambda a, b: a.most_specific_common_supertype([b]), one, other)

    return reduce(both, [map_leaves(leaf, batch, whole=Ragged) for batch in batches])


def _spec(dtype: np.dtype, shape: tuple[int | None, ...], is_ragged: bool) -> Any:
    if is_ragged:
        return tf.RaggedTensorSpec((shape[0], None, *shape[1:]), as_tf_dtype(dtype), 1, tf.int64)
    return tf.TensorSpec(shape, as_tf_dtype(dtype))


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, list) and value and isinstance(value[0], str | bytes):
        return np.array(value, object)  # NumPy's own strings lose trailing zeros
    return np.asarray(value)


class _Part(NamedTuple):
    """One array of an element. A ragged tensor has two."""

    path: tuple[Any, ...]
    dtype: Any
    shape: Any
    #: Batches with as many rows may differ in its shape, so it crosses flat, with its bounds.
    varies: bool


def _parts(spec: Any, path: tuple[Any, ...] = ()) -> Iterator[_Part]:
    if isinstance(spec, Mapping | tuple):
        for key, entry in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            yield from _parts(entry, (*path, key))
    elif isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None:
        yield _Part(path, spec.dtype, spec.shape, None in spec.shape.as_list()[1:])
    elif isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank == 1 and spec.shape.rank:
        rows = spec.shape[0]
        yield _Part((*path, 0), spec.dtype, tf.TensorShape([None, *spec.shape[2:]]), True)
        yield _Part((*path, 1), tf.int64, tf.TensorShape([rows and rows + 1]), False)
    else:
        raise TypeError(
            "element_spec must be tuples and dicts of tf.TensorSpec, or tf.RaggedTensorSpec with "
            f"one ragged axis, each with a known number of axes, not {spec!r:.200}"
        )


class Elements:
    def __init__(self, spec: Any, trusted: bool) -> None:
        """Unless they are `trusted` to have it, batches are checked against the spec."""
        self._spec, self._trusted, self._parts = spec, trusted, list(_parts(spec))
        #: The types of the arrays that `group` gives.
        self.dtypes = [
            dtype for part in self._parts for dtype in [part.dtype] + [tf.int64] * part.varies
        ]

    def group(self, batches: list[Any]) -> list[np.ndarray]:
        """The batches as a few arrays."""
        if not batches:
            return [np.empty(0, dtype.as_numpy_dtype) for dtype in self.dtypes]
        if not self._trusted:
            self._check_nesting(self._spec, batches[0])
        result = []
        for part in self._parts:
            arrays = batches
            for key in part.path:
                arrays = list(map(itemgetter(key), arrays))
            if not self._trusted:
                arrays = _checked(part, arrays)
            if part.varies:
                stops = np.cumsum([array.size for array in arrays]).tolist()
                bounds = [(n - a.size, n, *a.shape) for n, a in zip(stops, arrays, strict=True)]
                result += [np.concatenate(arrays, axis=None), np.array(bounds, np.int64)]
            else:
                result.append(_stacked(arrays))
        return result

    def _check_nesting(self, spec: Any, batch: Any) -> None:
        found = map_leaves(lambda value: isinstance(value, Ragged), batch, whole=Ragged)
        if found != map_leaves(lambda leaf: isinstance(leaf, tf.RaggedTensorSpec), spec):
            shown = map_leaves(lambda value: type(value).__name__, batch, whole=Ragged)
            raise ValueError(f"a batch has the form {shown}, and element_spec is {spec}")

    def slices(self, arrays: Sequence[Any]) -> Any:
        """The data set of a group's batches, from the tensors of its arrays."""
        given, sliced, flat = iter(arrays), [], {}
        for index, part in enumerate(self._parts):
            if part.varies:
                flat[index] = next(given)
                flat[index].set_shape([None])
            sliced.append(next(given))
            sliced[-1].set_shape([None, *([2 + part.shape.rank] if part.varies else part.shape)])

        def cut(*entries: Any) -> Any:
            tensors = list(entries)
            for index, values in flat.items():
                start, stop, shape = entries[index][0], entries[index][1], entries[index][2:]
                tensors[index] = tf.reshape(values[start:stop], shape)
                tensors[index].set_shape(self._parts[index].shape)
            return self._element(iter(tensors))

        if flat:
            return tf.data.Dataset.from_tensor_slices(tuple(sliced)).map(plain(cut))
        return tf.data.Dataset.from_tensor_slices(self._element(iter(sliced)))

    def _element(self, tensors: Iterator[Any]) -> Any:
        def leaf(spec: Any) -> Any:
            first = next(tensors)
            return first if isinstance(spec, tf.TensorSpec) else ragged(first, next(tensors))

        return map_leaves(leaf, self._spec)


def _checked(part: _Part, values: list[Any]) -> list[np.ndarray]:
    arrays = list(map(_as_array, values))
    for dtype, shape in {(array.dtype, array.shape) for array in arrays}:
        if as_tf_dtype(dtype) != part.dtype or not part.shape.is_compatible_with(shape):
            raise ValueError(
                f"batch{''.join(f'[{key!r}]' for key in part.path)} is {dtype} of shape {shape}, "
                f"and the data set expects {part.dtype.name} of shape {part.shape}: give "
                "as_dataset an element_spec that fits, with None for sizes that vary"
            )
    return [a.astype(object) for a in arrays] if part.dtype == tf.string else arrays


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    """The arrays along a new axis: without a copy if they lie in a row, as a chunk's do."""
    first = arrays[0]
    if len(arrays) == 1:
        return first[None]
    if first.base is not None and first.nbytes and first.dtype.kind in "biuf":
        start, base = address(first), first.base
        places = range(start, start + first.nbytes * len(arrays), first.nbytes)
        if all(a.base is base and address(a) == at for a, at in zip(arrays, places, strict=True)):
            return as_strided(first, (len(arrays), *first.shape), (first.nbytes, *first.strides))
    return np.stack(arrays)
