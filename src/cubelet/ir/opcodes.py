"""The one table of operations: their types, effects, convergence and meaning.

A signature lists operand types, then result types. A capital letter stands for one type
throughout a signature: A any, N a number, I an integer, L an integer or bool, F a float
or a complex number,
E the element type of the operation's buffer. `_` is any type, and `*` repeats an entry.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cubelet.ir import semantics
from cubelet.ir.targets import Feature
from cubelet.ir.types import BF16, F16


class Scope(enum.IntEnum):
    """A set of units: those that must reach an operation together, or that share a value."""

    UNIT = 0
    PLANE = 1
    GROUP = 2  # four neighbouring planes
    CUBE = 3
    GRID = 4


class Effect(enum.Flag):
    NONE = 0
    READS = enum.auto()
    WRITES = enum.auto()
    SYNCHRONISES = enum.auto()
    REPORTS = enum.auto()
    CONTROL = enum.auto()
    HINTS = enum.auto()  # changes nothing but speed


@dataclass(frozen=True, eq=False)
class Opcode:
    name: str
    signature: str
    evaluate: Callable[..., Any] | None = None  # NumPy arrays in, one out
    effects: Effect = Effect.NONE
    convergence: Scope = Scope.UNIT
    uniformity: Scope = Scope.GRID  # the widest set that shares a result, given equal operands
    feature: Feature | None = None
    commutes: bool = False
    converts: bool = False  # `evaluate` also takes the result's type

    def __repr__(self) -> str:
        return self.name

    @property
    def is_pure(self) -> bool:
        return self.effects is Effect.NONE and self.convergence is Scope.UNIT


# Control flow. Every region ends in a jump, or in a construct that nothing exits.
IF = Opcode("if", "bool -> _*", effects=Effect.CONTROL)
BLOCK = Opcode("block", "-> _*", effects=Effect.CONTROL)
LOOP = Opcode("loop", "_* -> _*", effects=Effect.CONTROL)  # operands start its params
EXIT = Opcode("exit", "_* ->", effects=Effect.CONTROL)  # operands become the target's results
REPEAT = Opcode("repeat", "_* ->", effects=Effect.CONTROL)  # operands become the target's params

# Arithmetic, defined for all operands as in NumPy.
ADD = Opcode("add", "N N -> N", np.add, commutes=True)
SUB = Opcode("sub", "N N -> N", np.subtract)
MUL = Opcode("mul", "N N -> N", np.multiply, commutes=True)
NEG = Opcode("neg", "N -> N", np.negative)
ABS = Opcode("abs", "N -> N", np.abs)
DIV = Opcode("div", "F F -> F", np.divide)
FLOOR_DIV = Opcode("floor_div", "I I -> I", np.floor_divide)
MOD = Opcode("mod", "I I -> I", np.mod)
MIN = Opcode("min", "N N -> N", np.minimum)
MAX = Opcode("max", "N N -> N", np.maximum)
AND = Opcode("and", "L L -> L", np.bitwise_and, commutes=True)
OR = Opcode("or", "L L -> L", np.bitwise_or, commutes=True)
XOR = Opcode("xor", "L L -> L", np.bitwise_xor, commutes=True)
NOT = Opcode("not", "L -> L", np.invert)
SHL = Opcode("shl", "I I -> I", semantics.shift_left)
SHR = Opcode("shr", "I I -> I", semantics.shift_right)
MUL_HI = Opcode("mul_hi", "I I -> I", semantics.mul_hi, commutes=True)
POPCOUNT = Opcode("popcount", "I -> I", semantics.popcount)
LEADING_ZEROS = Opcode("leading_zeros", "I -> I", semantics.leading_zeros)
REVERSE_BITS = Opcode("reverse_bits", "I -> I", semantics.reverse_bits)
BYTE_DOTS = {  # (word, word, total), by whether each word's bytes are signed
    (a, b): Opcode(
        f"dot_{'us'[a]}{'us'[b]}", "u32 u32 i32 -> i32", partial(semantics.dot_bytes, a, b)
    )
    for a in (False, True)
    for b in (False, True)
}
PERMUTE_BYTES = Opcode("permute_bytes", "u32 u32 u32 -> u32", semantics.permute_bytes)
PAIR_FMAS = {
    x: Opcode(f"fma_{x}_pairs", "u32 u32 u32 -> u32", partial(semantics.fma_pairs, x))
    for x in (BF16, F16)
}
EQ = Opcode("eq", "A A -> bool", np.equal, commutes=True)
NE = Opcode("ne", "A A -> bool", np.not_equal, commutes=True)
LT = Opcode("lt", "N N -> bool", np.less)
LE = Opcode("le", "N N -> bool", np.less_equal)
SELECT = Opcode("select", "bool A A -> A", np.where)
CAST = Opcode("cast", "_ -> _", semantics.cast, converts=True)
BITCAST = Opcode("bitcast", "_ -> _", semantics.bitcast, converts=True)

# What machines have. Legalisation builds the operations above from these, which have no meaning
# for a zero divisor, a count past the width, or a float that the integer type cannot hold.
QUOTIENT = Opcode("quotient", "I I -> I", semantics.quotient)
REMAINDER = Opcode("remainder", "I I -> I", np.fmod)
MACHINE_SHL = Opcode("machine_shl", "I I -> I", semantics.shift_left)
MACHINE_SHR = Opcode("machine_shr", "I I -> I", semantics.shift_right)
TRUNCATE = Opcode("truncate", "F -> I", semantics.cast, converts=True)
MACHINE_EXP2 = Opcode("machine_exp2", "f32 -> f32", np.exp2)  # to 2 ULP; subnormals may flush
MACHINE_RECIPROCAL = Opcode("machine_reciprocal", "f32 -> f32", np.reciprocal)  # likewise, to 1 ULP


def _maths(name: str, function: Callable[..., Any] | None = None, arity: int = 1) -> Opcode:
    return Opcode(name, "F " * arity + "-> F", semantics.rounded_once(function or vars(np)[name]))


FMA = Opcode("fma", "F F F -> F", semantics.fma)
FMIN, FMAX, FMOD, COPYSIGN = (_maths(n, arity=2) for n in ("fmin", "fmax", "fmod", "copysign"))
POW, ARCTAN2, HYPOT = (_maths(n, arity=2) for n in ("power", "arctan2", "hypot"))
FLOOR, CEIL, TRUNC, RINT = map(_maths, ("floor", "ceil", "trunc", "rint"))
SQRT, RSQRT = _maths("sqrt"), _maths("rsqrt", lambda x: 1 / np.sqrt(x))
CBRT = _maths("cbrt", semantics.cbrt)
EXP, EXP2, EXPM1 = map(_maths, ("exp", "exp2", "expm1"))
LOG, LOG2, LOG10, LOG1P = map(_maths, ("log", "log2", "log10", "log1p"))
SIN, COS, TAN = map(_maths, ("sin", "cos", "tan"))
ARCSIN, ARCCOS, ARCTAN = map(_maths, ("arcsin", "arccos", "arctan"))
SINH, COSH, TANH = map(_maths, ("sinh", "cosh", "tanh"))
ARCSINH, ARCCOSH, ARCTANH = map(_maths, ("arcsinh", "arccosh", "arctanh"))
ERF, ERFC = _maths("erf", semantics.erf), _maths("erfc", semantics.erfc)
SIGMOID, LGAMMA = _maths("sigmoid", semantics.sigmoid), _maths("lgamma", semantics.lgamma)

COMPLEX = Opcode("complex", "F F -> _", semantics.make_complex)
REAL, IMAG = Opcode("real", "F -> _", np.real), Opcode("imag", "F -> _", np.imag)
ON_COMPLEX = (
    *(ADD, SUB, MUL, DIV, NEG, EQ, NE, POW, SQRT, EXP, LOG, LOG10),
    *(SIN, COS, TAN, SINH, COSH, TANH, ARCSIN, ARCCOS, ARCTAN, ARCSINH, ARCCOSH, ARCTANH),
)

# An expression in the target's own language, with its `source` and its parameters' `names`.
INTRINSIC = Opcode("intrinsic", "_* -> _", effects=Effect.HINTS, uniformity=Scope.UNIT)

# Topology. Units are numbered linearly; cubes along an `axis`.
UNIT_POS = Opcode("unit_pos", "-> I", uniformity=Scope.UNIT)
CUBE_POS = Opcode("cube_pos", "-> I", uniformity=Scope.CUBE)
CUBE_COUNT = Opcode("cube_count", "-> I")

# Memory: (offset in elements, mask, values...). Several values are neighbours, and `alignment`
# then says what is known of their address, in bytes. Where the mask is false a load gives 0.
# A `displacement` is a constant that is added to the offset.
LOAD = Opcode("load", "I bool -> E*", effects=Effect.READS)
STORE = Opcode("store", "I bool E* ->", effects=Effect.WRITES)
# (offset, mask, operands...), with an `order`. They give the old value. The `kind` of an update is
# add, min, max, and, or, xor, exchange, or cas, which compares bits with its first operand.
_ATOMIC = Effect.READS | Effect.SYNCHRONISES
ATOMIC_LOAD = Opcode("atomic_load", "I bool -> E", effects=_ATOMIC, uniformity=Scope.UNIT)
ATOMIC = Opcode("atomic", "I bool E* -> E", effects=_ATOMIC | Effect.WRITES, uniformity=Scope.UNIT)
PREFETCH = Opcode("prefetch", "I ->", effects=Effect.HINTS)  # any offset will do
SHARED_ADDRESS = Opcode("shared_address", "I -> u32")

# Records for the host, described by a `site`. Neither stops the unit.
CHECK_BOUNDS = Opcode("check_bounds", "I* -> bool", effects=Effect.REPORTS)  # indices, extents
REPORT = Opcode("report", "_* ->", effects=Effect.REPORTS)

BREAKPOINT = Opcode("breakpoint", "_* ->", effects=Effect.REPORTS)  # with its `variables`

# (value, lane). A broadcast's lane is the same across the plane.
PLANE_BROADCAST = Opcode("plane_broadcast", "A i32 -> A", convergence=Scope.PLANE)
PLANE_SHUFFLE = Opcode("plane_shuffle", "A i32 -> A", convergence=Scope.PLANE)
PLANE_BALLOT = Opcode("plane_ballot", "bool -> I", convergence=Scope.PLANE)
# True only if `a < b`, or `a <= b` with `or_equal`, on every lane that runs in lockstep.
ALL_BELOW = Opcode("all_below", "I I -> bool")


def _ordering(
    name: str, operands: str = "", convergence: Scope = Scope.UNIT, feature: Feature | None = None
) -> Opcode:
    """An operation that no memory access may move across."""
    effects = Effect.READS | Effect.WRITES | Effect.SYNCHRONISES
    return Opcode(name, f"{operands} ->", None, effects, convergence, feature=feature)


SYNC_PLANE = _ordering("sync_plane", "", Scope.PLANE)
SYNC_CUBE = _ordering("sync_cube", "", Scope.CUBE)
SYNC_STORAGE = _ordering("sync_storage", "", Scope.CUBE)
SYNC_CLUSTER = _ordering("sync_cluster", "", Scope.CUBE, Feature.CLUSTERS)
MEET_CLUSTER = _ordering("meet_cluster", "", Scope.CUBE, Feature.CLUSTERS)  # a relaxed one

# (barrier number), with the count of `units` that take part.
NAMED_SYNC = _ordering("named_sync", "i32", Scope.PLANE, Feature.NAMED_BARRIERS)
NAMED_ARRIVE = _ordering("named_arrive", "i32", Scope.PLANE, Feature.NAMED_BARRIERS)

# (shared address, then arrivals | bytes | a cube of the cluster | parity)
BARRIER_INIT = _ordering("barrier_init", "u32 u32", feature=Feature.TRANSACTION_BARRIERS)
BARRIER_ARRIVE = _ordering("barrier_arrive", "u32", feature=Feature.TRANSACTION_BARRIERS)
BARRIER_EXPECT = _ordering("barrier_expect", "u32 u32", feature=Feature.TRANSACTION_BARRIERS)
BARRIER_ARRIVE_AT = _ordering("barrier_arrive_at", "u32 u32", feature=Feature.CLUSTERS)
BARRIER_WAIT = _ordering("barrier_wait", "u32 u32", feature=Feature.TRANSACTION_BARRIERS)
# (shared address, barrier address, a cube of the cluster, four words)
STORE_AT = _ordering("store_at", "u32 u32 u32 u32*", feature=Feature.CLUSTERS)
FENCE_BARRIER_INIT = _ordering("fence_barrier_init", feature=Feature.TRANSACTION_BARRIERS)

# (shared address, [barrier address,] coordinates outermost first), with a tensor map as
# `source` or `destination`.
# After the corner come a walk's offsets, and then what `extras` names: a mask of the "cubes" to
# multicast to, and whether to "evict_first".
BOX_LOAD = _ordering("box_load", "u32 u32 i32*", feature=Feature.TENSOR_MAPS)
BOX_STORE = _ordering("box_store", "u32 i32*", feature=Feature.TENSOR_MAPS)
BOX_COMMIT = _ordering("box_commit", feature=Feature.TENSOR_MAPS)
BOX_WAIT = _ordering("box_wait", feature=Feature.TENSOR_MAPS)  # leaves `pending` batches
PREFETCH_MAP = _ordering("prefetch_map", feature=Feature.TENSOR_MAPS)
FENCE_ASYNC = _ordering("fence_async", feature=Feature.TENSOR_MAPS)  # it may be `covers_global`

# (descriptor of B, accumulate, then a descriptor of A or the unit's elements of A). The accumulator
# is the range `registers` of the buffer, which the MMA writes at some time up to the wait that
# covers it. So a wait counts as writing every accumulator. With a `selector` it is sparse, and a
# word of metadata follows A's descriptor.
GROUP_MMA = _ordering("group_mma", "u64 bool _*", Scope.GROUP, Feature.GROUP_MMA)
MMA_FENCE = _ordering("mma_fence", "", Scope.GROUP, Feature.GROUP_MMA)
MMA_COMMIT = _ordering("mma_commit", "", Scope.GROUP, Feature.GROUP_MMA)
MMA_WAIT = _ordering("mma_wait", "", Scope.GROUP, Feature.GROUP_MMA)  # leaves `pending` batches

# (address of this lane's row, two 16-bit values for each 8x8 matrix)
STORE_MATRICES = _ordering("store_matrices", "u32 A*", Scope.PLANE, Feature.MATRIX_STORES)
# (address of this lane's row), giving a word for each 8x8 matrix, which may be `transposed`
LOAD_MATRICES = Opcode(
    "load_matrices",
    "u32 -> u32*",
    None,
    Effect.READS,
    Scope.PLANE,
    Scope.UNIT,
    Feature.MATRIX_LOADS,
)
# (registers of A, registers of B, sums), giving new sums, by a matrix `instruction`. A sparse one
# has a word of metadata before the sums, and a `selector`.
MMA = Opcode("mma", "_* -> _*", convergence=Scope.PLANE, uniformity=Scope.UNIT)

# (offset and mask in the shared buffer, then in the global one), for `count` neighbours. Where the
# second mask is false, it copies zeros.
COPY = _ordering("copy", "I bool I bool")
COPY_COMMIT = _ordering("copy_commit")
COPY_WAIT = _ordering("copy_wait")  # leaves `pending` batches

SET_REGISTERS = _ordering("set_registers", "", Scope.GROUP, Feature.REGISTER_BUDGETS)

# Of the neighbours in a stream. Only `passes/dependent_launch.py` emits them.
WAIT_FOR_EARLIER_KERNEL = _ordering("wait_for_earlier_kernel", feature=Feature.DEPENDENT_LAUNCH)
START_NEXT_KERNEL = _ordering("start_next_kernel", feature=Feature.DEPENDENT_LAUNCH)

# A whole fragment, in a local buffer that is a `matrix`. The buffers are the destination, then the
# sources. Loads and stores take an offset in shared memory, a `pitch` and `is_column_major`.
_ON_FRAGMENTS = None, Effect.READS | Effect.WRITES, Scope.PLANE
FRAGMENT_FILL = Opcode("fragment_fill", "_ ->", *_ON_FRAGMENTS)
FRAGMENT_LOAD = Opcode("fragment_load", "I ->", *_ON_FRAGMENTS)
FRAGMENT_STORE = Opcode("fragment_store", "I ->", *_ON_FRAGMENTS)
FRAGMENT_MULTIPLY = Opcode("fragment_multiply", "->", *_ON_FRAGMENTS)


def _on_tiles(name: str, signature: str = "_* -> _*", effects: Effect = Effect.NONE) -> Opcode:
    return Opcode(f"tile_{name}", signature, None, effects, Scope.CUBE, Scope.CUBE)


# (tiles..., scalars...). Its `function` takes coordinates within the `extents`, an element of each
# tile, and the scalars. For each axis of each tile, `axes` has its coordinate, or None for 0.
TILE_MAP = _on_tiles("map")
TILE_VISIT = _on_tiles("visit", effects=Effect.READS | Effect.REPORTS)  # its function is not pure
# (the padding or the tile, mask, offset, corner..., the extents of the view..., its strides...)
TILE_LOAD = _on_tiles("load", "E bool I* -> E", Effect.READS)
TILE_STORE = _on_tiles("store", "E bool I* ->", Effect.WRITES)
TILE_TAKE = _on_tiles("take", "A I -> A")  # (tile, a tile of row-major positions in it)
# (a, b), and perhaps the sums to add to. The two may first be `transposed`, and cast to `types`.
TILE_PRODUCT = _on_tiles("product")
# (tiles..., scalars...), along an `axis`. Its `function`, which perhaps `commutes`, takes an
# element of each tile, a later one of each, and the scalars. A reduction leaves an extent of 1,
# and one along several axes is a chain, in which each later one `continues`.
TILE_REDUCE, TILE_SCAN = _on_tiles("reduce"), _on_tiles("scan")
TILE_ITEMS = _on_tiles("items", "A -> A*")  # every element, as a scalar
TILE_SHARE = _on_tiles("share", "E ->", Effect.WRITES)  # to units in turn, into a buffer
# (tile, slot) and (slot). The local buffer has so many `slots`, in the layout of the first tile.
TILE_KEEP = _on_tiles("keep", "E I ->", Effect.WRITES)
TILE_RECALL = _on_tiles("recall", "I -> E", Effect.READS)
ON_TILES = frozenset(
    {
        *(TILE_MAP, TILE_VISIT, TILE_LOAD, TILE_STORE, TILE_TAKE, TILE_PRODUCT),
        *(TILE_REDUCE, TILE_SCAN, TILE_ITEMS, TILE_SHARE, TILE_KEEP, TILE_RECALL),
    }
)

# What is left of parameters, narrow types and memory in a shader; see `passes/shaders`.
ARGUMENT = Opcode("argument", "-> u32")  # that `word` of the packed arguments
FENCE_PLANE = _ordering("fence_plane")  # what a barrier is to a plane that runs in lockstep
LANE = Opcode("lane", "-> u32", uniformity=Scope.UNIT)  # as the driver numbers it
# Between the bits of an f16 and its value, as an f32 or an f16.
HALF_BITS, HALF_VALUE = Opcode("half_bits", "F -> u32"), Opcode("half_value", "u32 -> F")
# (place, values...), of so many `bytes`. A u64 place is an address; another counts such units.
LOAD_WORDS = Opcode("load_words", "I -> u32*", effects=Effect.READS)
STORE_WORDS = Opcode("store_words", "I u32* ->", effects=Effect.WRITES)
ATOMIC_WORD = Opcode(
    "atomic_word", "I _* -> _", effects=_ATOMIC | Effect.WRITES
)  # `kind` may be load
