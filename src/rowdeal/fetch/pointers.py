"""Raw memory access for the kernels, which address rows in many separate buffers.

Every access is `base + offset`, unaligned, little-endian, and of a literal size in bytes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _pointer(builder: Any, base: Any, offset: Any, size: int = 1) -> Any:
    address = builder.gep(builder.inttoptr(base, _BYTE.as_pointer()), [offset])
    return builder.bitcast(address, ir.IntType(8 * size).as_pointer())


@intrinsic(prefer_literal=True)
def load(context: Any, base: Any, offset: Any, size: Any) -> Any:
    """The signed integer at an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_pointer(builder, args[0], args[1], size.literal_value), align=1)
        return builder.sext(value, _LONG)

    return types.int64(types.int64, types.int64, size), emit


@intrinsic(prefer_literal=True)
def store(context: Any, base: Any, offset: Any, size: Any, value: Any) -> Any:
    """Write the low bytes of an integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        low = builder.trunc(args[3], ir.IntType(8 * size.literal_value))
        builder.store(low, _pointer(builder, args[0], args[1], size.literal_value), align=1)

    return types.void(types.int64, types.int64, size, types.int64), emit


@intrinsic(prefer_literal=True)
def scratch(context: Any, size: Any) -> Any:
    """The address of so many bytes on the caller's stack, at a multiple of 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(_BYTE, size.literal_value))
        space.align = 64
        return builder.ptrtoint(space, _LONG)

    return types.int64(size), emit


@intrinsic
def copy(context: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, _BYTE.as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def stream_line(context: Any, target: Any, source: Any) -> Any:
    """Copy 64 bytes to a multiple of 64, past the caches. Call `fence` before others read them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(_LONG, 8).as_pointer()
        value = builder.load(builder.inttoptr(args[1], line), align=1)
        written = builder.store(value, builder.inttoptr(args[0], line), align=64)
        written.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def fence(context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def shuffle(context: Any, target: Any, source: Any, control: Any) -> Any:
    """Write 16 bytes, each picked from the 16 at `source`.

    `control` has three times 16 bytes: which to pick, a mask of those to keep, and a mask of those
    to replace by their sign. LLVM makes one instruction of the picking, on x86 and on Arm.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(_BYTE, 16)

        def at(base: Any, offset: int = 0) -> Any:
            return builder.bitcast(_pointer(builder, base, _LONG(offset)), vector.as_pointer())

        given = builder.load(at(args[1]), align=1)
        picks, keep, extend = (builder.load(at(args[2], i), align=1) for i in (0, 16, 32))
        picked = zero = ir.Constant(vector, None)
        for lane in map(_INT, range(16)):
            value = builder.extract_element(given, builder.extract_element(picks, lane))
            picked = builder.insert_element(picked, value, lane)
        signs = builder.sext(builder.icmp_signed("<", picked, zero), vector)
        result = builder.or_(builder.and_(picked, keep), builder.and_(signs, extend))
        builder.store(result, at(args[0]), align=1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def prefetch(context: Any, base: Any, offset: Any) -> Any:
    """Start loading a cache line. A bad address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [_pointer(builder, *args), _INT(0), _INT(3), _INT(1)])

    return types.void(types.int64, types.int64), emit


write_at = types.ExternalFunction(
    "pwrite", types.int64(types.int32, types.int64, types.int64, types.int64)
)
