"""Where each public name comes from."""

# ruff: noqa: F401, I001

from typing import TYPE_CHECKING

from cubelet.errors import (
    ArgumentError,
    CompileError,
    Error,
    KernelError,
    OutOfMemoryError,
    UnsupportedError,
)
from cubelet.ir import Target
from cubelet.jit import derivatives  # lets `grad` work on the host
from cubelet.jit.array import Array
from cubelet.jit.creation import (
    asarray, empty, empty_together, pack, pinned, span, unpack, view, zeros,
)  # fmt: skip
from cubelet.jit.devices import device, devices, synchronize, target
from cubelet.interop.dynamo import graph_break
from cubelet.jit.kernel import Kernel, kernel
from cubelet.jit.spans import span_layouts
from cubelet.jit.replayed import replayed
from cubelet.jit.graphs import Graph
from cubelet.jit.streams import Stream, profile
from cubelet.lang import hardware
from cubelet.lang.atomics import (
    atomic_add, atomic_and, atomic_cas, atomic_exchange, atomic_load, atomic_max, atomic_min,
    atomic_or, atomic_store, atomic_sub, atomic_xor,
)  # fmt: skip
from cubelet.lang.bits import leading_zeros, mul_hi, philox, popcount, reverse_bits, trailing_zeros
from cubelet.lang.cubes import (
    cube_exclusive_sum, cube_inclusive_sum, cube_max, cube_min, cube_sum,
)  # fmt: skip
from cubelet.lang.dtypes import (
    b1, b1x8, bf16, bool_, c64, c128, dtype, e2m1, e2m1x2, e2m3, e3m2, e4m3, e5m2, f16, f32, f64,
    i4, i4x2, i8, i16, i32, i64, index, tf32, u4, u4x2, u8, u16, u32, u64, ue8m0,
)  # fmt: skip
from cubelet.lang.fragments import Fragment
from cubelet.lang.functions import Const, func
from cubelet.lang.gradients.grad import grad
from cubelet.lang.intrinsics import intrinsic
from cubelet.lang.maths import (
    angle, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, bitcast, cbrt, ceil,
    ceil_div, clip, conj, copysign, cos, cosh, degrees, erf, erfc, exp, exp2, expm1, floor,
    fma, fmax, fmin, fmod, hypot, isfinite, isinf, isnan, lgamma, log, log1p, log2, log10,
    logaddexp, maximum, minimum, power, radians, reciprocal, rint, rsqrt, select, sigmoid, sign,
    signbit, sin, sinh, sqrt, square, tan, tanh, trunc,
)  # fmt: skip
from cubelet.lang.matrices import det, inverse
from cubelet.lang.memory import local, shared, sync_cube, sync_plane, sync_storage, uniform
from cubelet.lang.planes import (
    plane_all, plane_any, plane_ballot, plane_broadcast, plane_elect, plane_exclusive_prod,
    plane_exclusive_sum, plane_inclusive_prod, plane_inclusive_sum, plane_max, plane_min,
    plane_prod, plane_shuffle, plane_shuffle_down, plane_shuffle_up, plane_shuffle_xor, plane_sum,
)  # fmt: skip
from cubelet.lang.sequences import unroll
from cubelet.lang.tensors import Tensor
from cubelet.lang.tiles.tile import Tile, indices, tile
from cubelet.lang.topology import (
    ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z, CLUSTER_DIM,
    CUBE_COUNT, CUBE_COUNT_X, CUBE_COUNT_Y, CUBE_COUNT_Z,
    CUBE_DIM, CUBE_DIM_X, CUBE_DIM_Y, CUBE_DIM_Z,
    CUBE_POS, CUBE_POS_CLUSTER, CUBE_POS_X, CUBE_POS_Y, CUBE_POS_Z, INDEX,
    PLANE_DIM, PLANE_POS, UNIT_POS, UNIT_POS_PLANE, UNIT_POS_X, UNIT_POS_Y, UNIT_POS_Z,
)  # fmt: skip
from cubelet.lang.values import DType, Line, line
from cubelet.lang.vectors import cross, dot, matrix, norm, vector
from cubelet.runtime.device import Device
from cubelet.runtime.settings import configure
from cubelet.runtime.settings import get as settings

if TYPE_CHECKING:
    from cubelet.jit.exported.loading import load
    from cubelet.jit.tuning.autotune import autotune, bucket
    from cubelet.jit.tuning.benchmark import benchmark

# Most programs use none of these, so each is loaded when it is asked for.
LATE_NAMES = {
    "autotune": "cubelet.jit.tuning.autotune",
    "benchmark": "cubelet.jit.tuning.benchmark",
    "bucket": "cubelet.jit.tuning.autotune",
    "load": "cubelet.jit.exported.loading",
}
