"""The arithmetic of the orders. Saved states point into its results: never change them."""

import numpy as np

from rowdeal.jit import kernel

_TABLE_ROWS = 4096  # a Feistel network on fewer rows is measurably uneven
_ROUNDS = 8
_BLOCK = 256

u32, u64 = np.uint32, np.uint64


@kernel
def _draw(key: int, index: int) -> np.uint64:
    """Output `index` of the SplitMix64 stream that starts at `key`."""
    bits = u64(key) + (u64(index) + u64(1)) * u64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> u64(27))) * u64(0x94D049BB133111EB)
    return bits ^ (bits >> u64(31))


@kernel
def _scramble(half: np.uint32, key: np.uint64) -> np.uint32:
    """The round function. It stays within 32 bits so that it vectorises."""
    bits = u32(u32(half ^ u32(key)) * u32(0x9E3779B1))
    bits = u32(u32(u32(bits ^ (bits >> u32(15))) + u32(key >> u64(32))) * u32(0x85EBCA6B))
    return u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))


@kernel
def _rounds(high: np.ndarray, low: np.ndarray, count: int, span: int, bits: int, key: int) -> None:
    """A Feistel network on pairs from range(span) and range(2 ** bits), in place."""
    limit, shift = u32(span), u32(32 - bits) & u32(31)
    for index in range(0, _ROUNDS, 2):
        first, second = _draw(key, index), _draw(key, index + 1)
        for i in range(count):
            low[i] ^= u32(_scramble(high[i], first) >> shift)
        for i in range(count):
            moved = u32(high[i] + u32((u64(_scramble(low[i], second)) * u64(limit)) >> u64(32)))
            high[i] = min(moved, u32(moved - limit))


@kernel
def permute(positions: np.ndarray, size: int, key: int, rows: np.ndarray) -> None:
    """The rows at these positions of the permutation of range(size) that `key` picks."""
    if size <= _TABLE_ROWS:
        table = np.empty(size, np.int64)
        for i in range(size):  # Fisher-Yates, inside out
            other = np.int64(_draw(key, i) % u64(i + 1))
            table[i] = table[other]
            table[other] = i
        for i in range(len(positions)):
            rows[i] = table[positions[i]]
        return
    bits = 0
    while (size - 1) >> (2 * bits + 1):
        bits += 1
    span, mask = ((size - 1) >> bits) + 1, (1 << bits) - 1
    high, low = np.empty(_BLOCK, u32), np.empty(_BLOCK, u32)
    for start in range(0, len(positions), _BLOCK):
        given, found = positions[start : start + _BLOCK], rows[start : start + _BLOCK]
        count, largest = len(given), 0
        for i in range(count):
            high[i], low[i] = given[i] >> bits, given[i] & mask
        _rounds(high, low, count, span, bits, key)
        for i in range(count):
            row = np.int64(high[i]) << bits | np.int64(low[i])
            found[i], largest = row, max(largest, int(row))
        if largest >= size:
            for i in range(count):
                while found[i] >= size:  # the network's domain is a little larger: walk on
                    high[0], low[0] = found[i] >> bits, found[i] & mask
                    _rounds(high, low, min(count, 1), span, bits, key)
                    found[i] = np.int64(high[0]) << bits | np.int64(low[0])


@kernel
def walk_lanes(positions: np.ndarray, size: int, lanes: int, rows: np.ndarray) -> None:
    """Position p is item p // lanes of lane p % lanes. The first lanes take the odd rows."""
    length, odd = size // lanes, size % lanes
    for i in range(len(positions)):
        item = np.int64(u64(positions[i]) // u64(lanes))
        lane = positions[i] - item * lanes
        rows[i] = lane * length + min(lane, odd) + item


@kernel
def shuffle_windows(
    items: np.ndarray, lanes: int, reach: int, key: int, starts: np.ndarray, shifts: np.ndarray
) -> None:
    """Replace places in the sequence of shuffled groups by the rows dealt there.

    Group g of the sequence starts at starts[g], and its rows lie shifts[g] further on. It is
    fastest when the places of one window stand together.
    """
    length, odd = starts[-1] // lanes, starts[-1] % lanes
    done = 0
    while done < len(items):
        item = items[done]
        lane = item // (length + 1) if item < odd * (length + 1) else (item - odd) // length
        lane_start = lane * length + min(lane, odd)
        start = item - (item - lane_start) % reach
        stop = min(start + reach, lane_start + length + (lane < odd))
        end = done
        while end < len(items) and start <= items[end] < stop:
            items[end] -= start
            end += 1
        run = items[done:end]
        permute(run, stop - start, np.int64(_draw(key, start) >> u64(1)), run)
        first = last_at_most(starts, 0, len(shifts), start)
        groups = last_at_most(starts, 0, len(shifts), stop - 1) - first + 1
        for i in range(len(run)):
            place = run[i] + start
            run[i] = place + shifts[last_at_most(starts, first, groups, place)]
        done = end


@kernel
def last_at_most(starts: np.ndarray, first: int, count: int, value: int) -> int:
    """The last of `count` indexes from `first` on whose start is at most `value`."""
    while count > 1:
        half = count >> 1
        first += half * (starts[u64(first + half)] <= value)  # no branch to mispredict
        count -= half
    return first


@kernel(nogil=False)
def spread(
    starts: np.ndarray, stops: np.ndarray, first: int, stride: int, size: int, out: np.ndarray
) -> None:
    """(first + stride * i) % size, for every i of each range starts[k]:stops[k]."""
    done = 0
    for k in range(len(starts)):
        run = out[done : done + stops[k] - starts[k]]
        position = first + stride * starts[k]
        for i in range(len(run)):
            run[i] = position + stride * i
        if position + stride * (len(run) - 1) >= size:
            for i in range(len(run)):
                run[i] %= size
        done += len(run)
