"""Cubelet: GPU kernels in Python, compiled just in time."""

from cubelet.errors import (
    ArgumentError,
    CompileError,
    Error,
    KernelError,
    OutOfMemoryError,
    UnsupportedError,
)
from cubelet.ir import Target
from cubelet.jit.array import Array
from cubelet.jit.creation import asarray, empty, view, zeros
from cubelet.jit.devices import device, devices, synchronize, target
from cubelet.jit.kernel import Kernel, kernel
from cubelet.jit.replay import replayed
from cubelet.lang import hardware
from cubelet.lang.dtypes import (
    bf16, bool_, dtype, f16, f32, f64, i8, i16, i32, i64, index, u8, u16, u32, u64,
)  # fmt: skip
from cubelet.lang.functions import Const, func
from cubelet.lang.maths import (
    arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, bitcast, cbrt, ceil, clip,
    copysign, cos, cosh, erf, erfc, exp, exp2, expm1, floor, fma, fmax, fmin, fmod, hypot,
    isfinite, isinf, isnan, log, log1p, log2, log10, maximum, minimum, mul_hi, popcount, rint,
    rsqrt, select, sin, sinh, sqrt, tan, tanh, trunc,
)  # fmt: skip
from cubelet.lang.memory import local, shared, sync_cube, sync_plane, sync_storage, uniform
from cubelet.lang.planes import (
    plane_all, plane_any, plane_ballot, plane_broadcast, plane_elect, plane_exclusive_prod,
    plane_exclusive_sum, plane_inclusive_prod, plane_inclusive_sum, plane_max, plane_min,
    plane_prod, plane_shuffle, plane_shuffle_down, plane_shuffle_up, plane_shuffle_xor, plane_sum,
)  # fmt: skip
from cubelet.lang.sequences import unroll
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import (
    ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z, CLUSTER_DIM,
    CUBE_COUNT, CUBE_COUNT_X, CUBE_COUNT_Y, CUBE_COUNT_Z,
    CUBE_DIM, CUBE_DIM_X, CUBE_DIM_Y, CUBE_DIM_Z,
    CUBE_POS, CUBE_POS_CLUSTER, CUBE_POS_X, CUBE_POS_Y, CUBE_POS_Z,
    PLANE_DIM, PLANE_POS, UNIT_POS, UNIT_POS_PLANE, UNIT_POS_X, UNIT_POS_Y, UNIT_POS_Z,
)  # fmt: skip
from cubelet.lang.values import DType, Line, line
from cubelet.runtime.device import Device
from cubelet.runtime.settings import configure
from cubelet.runtime.settings import get as settings

__version__ = "0.1.0"

__all__ = [
    "ABSOLUTE_POS", "ABSOLUTE_POS_X", "ABSOLUTE_POS_Y", "ABSOLUTE_POS_Z", "CLUSTER_DIM",
    "CUBE_COUNT", "CUBE_COUNT_X", "CUBE_COUNT_Y", "CUBE_COUNT_Z", "CUBE_DIM", "CUBE_DIM_X",
    "CUBE_DIM_Y", "CUBE_DIM_Z", "CUBE_POS", "CUBE_POS_CLUSTER", "CUBE_POS_X", "CUBE_POS_Y",
    "CUBE_POS_Z", "PLANE_DIM", "PLANE_POS", "UNIT_POS", "UNIT_POS_PLANE", "UNIT_POS_X",
    "UNIT_POS_Y", "UNIT_POS_Z", "ArgumentError", "Array", "CompileError", "Const", "DType",
    "Device", "Error", "Kernel", "KernelError", "Line", "OutOfMemoryError", "Target", "Tensor",
    "UnsupportedError", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "asarray", "bf16", "bitcast", "bool_", "cbrt", "ceil", "clip", "configure", "copysign", "cos",
    "cosh", "device", "devices", "dtype", "empty", "erf", "erfc", "exp", "exp2", "expm1", "f16",
    "f32", "f64", "floor", "fma", "fmax", "fmin", "fmod", "func", "hardware", "hypot", "i8", "i16",
    "i32", "i64", "index", "isfinite", "isinf", "isnan", "kernel", "line", "local", "log", "log1p",
    "log2", "log10", "maximum", "minimum", "mul_hi", "plane_all", "plane_any", "plane_ballot",
    "plane_broadcast", "plane_elect", "plane_exclusive_prod", "plane_exclusive_sum",
    "plane_inclusive_prod", "plane_inclusive_sum", "plane_max", "plane_min", "plane_prod",
    "plane_shuffle", "plane_shuffle_down", "plane_shuffle_up", "plane_shuffle_xor", "plane_sum",
    "popcount", "replayed", "rint", "rsqrt", "select", "settings", "shared", "sin", "sinh", "sqrt",
    "sync_cube", "sync_plane", "sync_storage", "synchronize", "tan", "tanh", "target", "trunc",
    "u8", "u16", "u32", "u64", "uniform", "unroll", "view", "zeros",
]  # fmt: skip
