"""Pillow's antialiased resize, of the crop alone and straight into the batch.

Each output row is blended from source rows into floats that stay in the cache, and then along its
length. The two inner loops are written as LLVM vectors, which compile for any processor.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rowdeal.fetch.pointers import copy
from rowdeal.jit import kernel

#: How many values of a row are blended at once. The source needs as many spare bytes behind it.
BLOCK = 64

_BYTE, _INT, _LONG, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FUSED = ("contract",)


def _at(builder: Any, base: Any, index: Any, step: Any, kind: Any) -> Any:
    """A pointer to the `kind` at base + index * step."""
    start = builder.inttoptr(base, _BYTE.as_pointer())
    return builder.bitcast(builder.gep(start, [builder.mul(index, step)]), kind.as_pointer())


def _pick(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def _add_product(builder: Any, total: Any, values: Any, weights: Any) -> None:
    product = builder.fmul(values, weights, flags=_FUSED)
    builder.store(builder.fadd(builder.load(total), product, flags=_FUSED), total)


@intrinsic
def _blend_rows(context: Any, to: Any, source: Any, stride: Any, weights: Any, taps: Any) -> Any:
    """BLOCK floats: the weighted sum of `taps` runs of bytes that lie `stride` apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, source, stride, weights, taps = args
        floats, single = ir.VectorType(_FLOAT, BLOCK), ir.VectorType(_FLOAT, 1)
        total = cgutils.alloca_once_value(builder, floats(None))
        with cgutils.for_range(builder, taps) as loop:
            run = _at(builder, source, loop.index, stride, ir.VectorType(_BYTE, BLOCK))
            weight = builder.load(_at(builder, weights, loop.index, _LONG(4), single), align=4)
            values = builder.uitofp(builder.load(run, align=1), floats)
            _add_product(builder, total, values, _pick(builder, weight, weight, [0] * BLOCK))
        builder.store(builder.load(total), builder.inttoptr(to, floats.as_pointer()), align=4)

    return types.void(*[types.int64] * 5), emit


@intrinsic
def _blend_pixels(context: Any, to: Any, row: Any, starts: Any, weights: Any, taps: Any) -> Any:
    """Four RGB pixels, each the weighted sum of `taps` pixels of floats from its start on.

    A pixel takes four lanes, the last idle. `weights` has the four pixels' weights for each tap.
    It writes 16 bytes, of which the first 12 count.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, row, starts, weights, taps = args
        pixel, floats = ir.VectorType(_FLOAT, 4), ir.VectorType(_FLOAT, 16)
        offsets = [builder.load(_at(builder, starts, _LONG(i), _LONG(8), _LONG)) for i in range(4)]
        firsts = [builder.add(row, offset) for offset in offsets]
        total = cgutils.alloca_once_value(builder, floats([0.5] * 16))  # so that the cast rounds
        with cgutils.for_range(builder, taps) as loop:
            a, b, c, d, weight = (
                builder.load(_at(builder, first, loop.index, _LONG(step), pixel), align=4)
                for first, step in zip([*firsts, weights], [12, 12, 12, 12, 16], strict=True)
            )
            halves = _pick(builder, a, b, range(8)), _pick(builder, c, d, range(8))
            spread = _pick(builder, weight, weight, [lane // 4 for lane in range(16)])
            _add_product(builder, total, _pick(builder, *halves, range(16)), spread)
        whole = builder.fptosi(builder.load(total), ir.VectorType(_INT, 16))
        for side, limit in (("<", whole.type([0] * 16)), (">", whole.type([255] * 16))):
            whole = builder.select(builder.icmp_signed(side, whole, limit), limit, whole)
        narrow = builder.trunc(whole, ir.VectorType(_BYTE, 16))
        packed = _pick(builder, narrow, narrow, sorted(range(16), key=lambda lane: lane % 4 == 3))
        builder.store(packed, builder.inttoptr(to, packed.type.as_pointer()), align=1)

    return types.void(*[types.int64] * 5), emit


@kernel
def _filter(
    low: float, high: float, length: int, count: int, cubic: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `count` pixels over low:high of an axis: first source pixel, how many, and weights."""
    step = (high - low) / count
    stretch = max(step, 1.0)
    reach = stretch * (2 if cubic else 1)
    firsts, taps = np.empty(count, np.int64), np.empty(count, np.int64)
    weights = np.empty((count, int(2 * reach) + 2), np.float32)
    for i in range(count):
        centre = low + (i + 0.5) * step
        firsts[i] = max(int(centre - reach + 0.5), 0)
        taps[i] = min(int(centre + reach + 0.5), length) - firsts[i]
        total = 0.0
        for tap in range(taps[i]):
            x = abs(firsts[i] + tap + 0.5 - centre) / stretch
            if not cubic:
                weight = max(1 - x, 0.0)
            elif x < 1:
                weight = (1.5 * x - 2.5) * x * x + 1
            else:
                weight = min(((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
            weights[i, tap] = weight
            total += weight
        for tap in range(taps[i]):
            weights[i, tap] /= total
    return firsts, taps, weights


@kernel
def resize(
    source: np.ndarray, box: tuple[float, ...], cubic: bool, flip: bool, out: np.ndarray
) -> None:
    """Fill `out` from the box (left, top, right, bottom) of `source`. Both are contiguous RGB."""
    height, width = out.shape[0], out.shape[1]
    lefts, x_taps, x_weights = _filter(box[0], box[2], source.shape[1], width, cubic)
    tops, y_taps, y_weights = _filter(box[1], box[3], source.shape[0], height, cubic)
    left, right, taps = lefts[0], lefts[-1] + x_taps[-1], 0
    for x in range(width):
        taps = max(taps, x_taps[x])

    groups = (width + 3) // 4
    starts, weights = np.empty(4 * groups, np.int64), np.empty((groups * taps, 4), np.float32)
    for x in range(4 * groups):
        i = min(x, width - 1)
        i = width - 1 - i if flip else i
        starts[x] = 12 * (lefts[i] - left)
        for tap in range(taps):
            weights[x // 4 * taps + tap, x % 4] = x_weights[i, tap] if tap < x_taps[i] else 0

    # A row of floats, then a row of finished pixels. Taps of no weight reach past the first.
    floats = 3 * (right - left + taps) + BLOCK
    scratch = np.empty((1, floats + 3 * groups + 1), np.float32)
    for i in range(floats):
        scratch[0, i] = 0
    stride = 3 * source.shape[1]
    for y in range(height):
        row = np.int64(scratch.ctypes.data)
        first = np.int64(source.ctypes.data) + tops[y] * stride + 3 * left
        own = np.int64(y_weights[y].ctypes.data)
        for at in range(0, 3 * (right - left), BLOCK):
            _blend_rows(row + 4 * at, first + at, stride, own, y_taps[y])
        line = row + 4 * floats
        for group in range(groups):
            _blend_pixels(
                line + 12 * group,
                row,
                np.int64(starts.ctypes.data) + 32 * group,
                np.int64(weights.ctypes.data) + 16 * taps * group,
                taps,
            )
        copy(np.int64(out.ctypes.data) + 3 * width * y, line, 3 * width)
