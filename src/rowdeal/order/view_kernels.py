"""The arithmetic of splits, draws and mixtures. Saved states point into it: never change it.

Look-ups in large tables stand in short loops of their own, so that their cache misses overlap.
"""

import numpy as np

from rowdeal.jit import kernel
from rowdeal.order.kernels import _draw, last_at_most, permute

BLOCK = 1024  # positions of a mixture that are shuffled together
MARK_EVERY = 64  # blocks between the counts that a mixture keeps
RING = 16  # rows of a weighted draw that are rotated together

_RUN = 512
_FEW_RANGES = 24
_SLACK = 2.0**-20  # a quota this near a whole number is taken for it

u32, u64 = np.uint32, np.uint64

_BYTES, _HIGH = u64(0x0101010101010101), u64(0x8080808080808080)
#: At 8 * byte + n, the place of the byte's nth set bit.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PLACES = np.argsort(1 - _BITS, axis=1, kind="stable").astype(np.uint8).ravel()


@kernel
def select(
    ranks: np.ndarray,
    guide: np.ndarray,
    shift: int,
    before: np.ndarray,
    words: np.ndarray,
    bits: np.ndarray,
    rows: np.ndarray,
) -> None:
    """The places of a bitmap's nth set bits. guide[c] is the word with that of rank c << shift."""
    held, left = np.empty(_RUN, u64), np.empty(_RUN, u64)
    one, gapless = u64(1), len(words) > 0 and words[-1] == len(words) - 1
    for start in range(0, len(ranks), _RUN):
        wanted, found = ranks[start : start + _RUN], rows[start : start + _RUN]
        for i in range(len(wanted)):
            found[i] = guide[u64(wanted[i] >> shift)]
        for i in range(len(wanted)):
            found[i] += before[u64(found[i]) + one] <= wanted[i]
        for i in range(len(wanted)):
            at = u64(found[i])
            at += u64(before[at + one] <= wanted[i])
            while before[at + one] <= wanted[i]:
                at += one
            found[i], left[i] = at, wanted[i] - before[at]
        for i in range(len(wanted)):
            at = u64(found[i])
            held[i], found[i] = bits[at], (found[i] if gapless else words[at]) * 64
        for i in range(len(wanted)):
            word = held[i]
            sums = word - ((word >> one) & u64(0x5555555555555555))
            sums = (sums & u64(0x3333333333333333)) + ((sums >> u64(2)) & u64(0x3333333333333333))
            sums = ((sums + (sums >> u64(4))) & u64(0x0F0F0F0F0F0F0F0F)) * _BYTES  # up to each byte
            passed = (((left[i] * _BYTES | _HIGH) - sums) & _HIGH) >> u64(7)
            place = ((passed * _BYTES) >> u64(56)) << u64(3)
            rest = left[i] - (((sums << u64(8)) >> place) & u64(255))
            found[i] += np.int64(place) + _PLACES[((word >> place) & u64(255)) * u64(8) + rest]


@kernel
def by_weight(
    slots: np.ndarray,
    edges: np.ndarray,
    rings: np.ndarray,
    guide: np.ndarray,
    unit: int,
    offset: int,
    key: int,
) -> None:
    """Replace slot j by the row whose stretch of a line holds the point offset + j * unit.

    Row r has the stretch edges[r]:edges[r + 1], but each ring of rows starts at a random one of
    them. `rings` has the rings' first edges, and guide[c] is the ring at the point c * RING * unit.
    """
    found, limits = np.empty(_RUN, np.int64), np.empty(_RUN, np.int64)
    one, ring = u64(1), u64(RING)
    for start in range(0, len(slots), _RUN):
        run = slots[start : start + _RUN]
        for i in range(len(run)):
            found[i], limits[i] = guide[u64(run[i]) // ring], guide[u64(run[i]) // ring + one]
            run[i] = offset + run[i] * unit
        for i in range(len(run)):
            found[i] += rings[u64(found[i]) + one] <= run[i]
        for i in range(len(run)):
            if rings[u64(found[i]) + one] <= run[i]:
                found[i] = last_at_most(rings, found[i], limits[i] - found[i] + 1, run[i])
            at = u64(found[i])
            run[i], limits[i] = run[i] - rings[at], rings[at + one]
            found[i] = at * ring + _draw(key, found[i]) % ring
        for i in range(len(run)):
            run[i] += edges[u64(found[i])]
        for i in range(len(run)):
            at = u64(found[i]) // ring
            run[i] -= (limits[i] - rings[at]) * (run[i] >= limits[i])
            found[i] = at * ring
        step = RING // 2
        while step:
            for i in range(len(run)):
                found[i] += step * (edges[u64(found[i] + step)] <= run[i])
            step //= 2
        for i in range(len(run)):
            run[i] = found[i]


@kernel
def by_class(
    slots: np.ndarray, starts: np.ndarray, members: np.ndarray, stride: int, key: int
) -> None:
    """Replace slots by rows. They visit the classes in turn, and step through each one's members.

    Class c has members[starts[c]:starts[c + 1]], and `stride` is coprime to every class's size.
    """
    classes = u32(len(starts) - 1)
    first = u32(_draw(key, len(starts)) % u64(classes))
    for i in range(len(slots)):
        turn = u32(u32(slots[i]) // classes)
        chosen = u64(slots[i]) - u64(turn) * u64(classes) + u64(first)
        chosen = min(chosen, chosen - u64(classes))
        step = u64(turn) * u64(stride) + (_draw(key, np.int64(chosen)) >> u64(8))
        start = starts[chosen]
        slots[i] = start + np.int64(step % u64(starts[chosen + u64(1)] - start))
    for i in range(len(slots)):
        slots[i] = members[u64(slots[i])]


@kernel
def _advance(counts: np.ndarray, shares: np.ndarray, total: int, work: np.ndarray) -> None:
    """Raise the sources' counts until they sum to `total`, each to its quota rounded down or up.

    Those whose next row is due soonest are rounded up, which leaves every later total possible.
    """
    due, pool = work[0], work[1]
    spare = total
    for s in range(len(counts)):
        quota = shares[s] * total
        counts[s] = max(counts[s], np.int64(quota))
        spare -= counts[s]
        due[s] = pool[s] = (counts[s] + 1) / shares[s] if quota - counts[s] > _SLACK else np.inf
    if spare <= 0:
        return
    low, high = 0, len(counts) - 1
    while low < high:  # quickselect
        pivot, i, j = pool[spare - 1], low, high
        while i <= j:
            while pool[i] < pivot:
                i += 1
            while pool[j] > pivot:
                j -= 1
            if i <= j:
                pool[i], pool[j] = pool[j], pool[i]
                i, j = i + 1, j - 1
        low, high = i if j < spare - 1 else low, j if spare - 1 < i else high
    latest = pool[spare - 1]
    for s in range(len(counts)):
        spare -= due[s] < latest
    for s in range(len(counts)):
        tied = due[s] == latest and spare > 0
        counts[s] += due[s] < latest or tied
        spare -= tied


@kernel
def apportion(shares: np.ndarray, size: int, marks: np.ndarray, counts: np.ndarray) -> None:
    """The sources' counts before every MARK_EVERY-th block, and in all. `counts` starts at 0."""
    work = np.empty((2, len(shares)), np.float64)
    for block in range((size + BLOCK - 1) // BLOCK):
        if block % MARK_EVERY == 0:
            for s in range(len(counts)):
                marks[block // MARK_EVERY, s] = counts[s]
        _advance(counts, shares, min((block + 1) * BLOCK, size), work)


@kernel
def blend(
    positions: np.ndarray,
    shares: np.ndarray,
    size: int,
    marks: np.ndarray,
    firsts: np.ndarray,
    key: int,
    items: np.ndarray,
) -> None:
    """firsts[s] + n, for each position that holds the epoch's nth row from source s.

    It is fastest for ascending positions.
    """
    work = np.empty((2, len(shares)), np.float64)
    counts, nexts = np.empty(len(shares), np.int64), np.empty(len(shares), np.int64)
    dealt = np.empty(BLOCK, np.int64)
    held = np.int64(-1)  # the block in `dealt`; `counts` are those after it
    for i in range(len(positions)):
        block = np.int64(u64(positions[i]) // u64(BLOCK))
        if block != held:
            if held < 0 or block < held or block - held > MARK_EVERY:
                held = block - block % MARK_EVERY - 1
                for s in range(len(counts)):
                    counts[s] = marks[block // MARK_EVERY, s]
            while held < block:
                held += 1
                for s in range(len(counts)):
                    nexts[s] = counts[s]
                _advance(counts, shares, min((held + 1) * BLOCK, size), work)
            stream, filled = np.int64(_draw(key, block) >> u64(1)), u64(0)
            for s in range(len(counts)):
                for _ in range(counts[s] - nexts[s]):  # Fisher-Yates, inside out
                    bits = _draw(stream, np.int64(filled)) >> u64(32)
                    other = (bits * (filled + u64(1))) >> u64(32)
                    dealt[filled] = dealt[other]
                    dealt[other] = s
                    filled += u64(1)
                nexts[s] += firsts[s]
            for place in range(filled):
                source = u64(dealt[place])
                dealt[place] = nexts[source]
                nexts[source] += 1
        items[i] = dealt[u64(positions[i]) % u64(BLOCK)]


@kernel
def group(
    values: np.ndarray,
    starts: np.ndarray,
    bounds: np.ndarray,
    grouped: np.ndarray,
    places: np.ndarray,
) -> None:
    """Sort values by the range starts[k]:starts[k + 1] that they lie in, and count from its start.

    Value i goes to grouped[places[i]], and range k to bounds[k]:bounds[k + 1]. `bounds` starts
    at 0, and has one entry more than `starts`.
    """
    if len(starts) <= _FEW_RANGES:  # comparing with every start vectorises, unlike a search
        for i in range(len(values)):
            places[i] = 0
        for k in range(1, len(starts) - 1):
            start, above = starts[k], 0
            for i in range(len(values)):
                places[i] += values[i] >= start
                above += values[i] >= start
            bounds[k + 1] = len(values) - above
        bounds[-1] = len(values)
    else:
        for i in range(len(values)):
            places[i] = k = last_at_most(starts, 0, len(starts) - 1, values[i])
            bounds[u64(k + 2)] += 1
        for k in range(2, len(bounds)):
            bounds[k] += bounds[k - 1]
    for i in range(len(values)):
        k = places[i]
        places[i] = place = bounds[u64(k + 1)]
        bounds[u64(k + 1)] = place + 1
        grouped[u64(place)] = values[i] - starts[u64(k)]


@kernel
def permute_cycles(items: np.ndarray, size: int, key: int) -> None:
    """Replace items by rows of one permutation after another, each `size` long."""
    done = 0
    while done < len(items):
        cycle, end = items[done] // size, done
        while end < len(items) and u64(items[end] - cycle * size) < u64(size):
            items[end] -= cycle * size
            end += 1
        run = items[done:end]
        permute(run, size, np.int64(_draw(key, cycle) >> u64(1)), run)
        done = end
