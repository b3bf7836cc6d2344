"""What the tests of splits, draws, mixtures and packing share."""

import numpy as np
import pyarrow as pa

import rowdeal


def epoch_of(source, column="id", epoch=0, batch_size=4096, **options):
    """One epoch's values of a column, in the order in which they are dealt."""
    with rowdeal.Loader(source, batch_size, columns=column, **options) as loader:
        loader.set_epoch(epoch)
        return np.concatenate(list(loader))


def numbered(rows, first=0, **columns):
    return rowdeal.open({"id": np.arange(first, first + rows), **columns})


def documents(lengths, first=0):
    """A table in which no two tokens are equal."""
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    tokens = np.arange(first, first + offsets[-1], dtype=np.int32) + 1
    columns = {"tokens": pa.ListArray.from_arrays(offsets, tokens)}
    return pa.table({"id": np.arange(len(lengths)), **columns})


def concatenate_and_cut(lists, length, separator=None):
    """Packing as one would write it by hand: rows of tokens, segments and positions."""
    stream = [
        (number, token)
        for number, tokens in enumerate(lists)
        for token in (tokens or []) + ([] if separator is None else [separator])
    ]
    rows = {"tokens": [], "segment_ids": [], "position_ids": []}
    for start in range(0, len(stream) - length + 1, length):
        numbers, tokens = zip(*stream[start : start + length], strict=True)
        seen = list(dict.fromkeys(numbers))
        rows["tokens"].append(list(tokens))
        rows["segment_ids"].append([seen.index(number) + 1 for number in numbers])
        rows["position_ids"].append([i - numbers.index(n) for i, n in enumerate(numbers)])
    return rows
