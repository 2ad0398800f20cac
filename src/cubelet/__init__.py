"""Cubelet: GPU kernels in Python, compiled just in time."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from cubelet.jit import array_methods as _array_methods

# How to say what NumPy has a function for.
_SPELLINGS = {
    "array": "cl.asarray(values)",
    "empty_like": "cl.empty(x.shape, x.dtype, like=x)",
    "full": "cl.zeros(shape, dtype) + value",
    "ones": "cl.zeros(shape, dtype) + 1",
    "ones_like": "cl.zeros(x.shape, x.dtype, like=x) + 1",
    "zeros_like": "cl.zeros(x.shape, x.dtype, like=x)",
}

if TYPE_CHECKING:
    from cubelet.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """The language is loaded on first use, so a program that only may need it pays nothing."""
        if name not in __all__:
            advice = f"; write `{_SPELLINGS[name]}`" if name in _SPELLINGS else ""
            raise AttributeError(f"module 'cubelet' has no attribute {name!r}{advice}")
        api = importlib.import_module("cubelet.api")
        globals().update({x: getattr(api, x) for x in __all__ if x not in api.LATE_NAMES})
        if name in api.LATE_NAMES:
            globals()[name] = getattr(importlib.import_module(api.LATE_NAMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__


@functools.cache
def _load_array_methods() -> _array_methods.ArrayMethods:
    from cubelet.ops.elementwise import methods

    return methods


_array_methods.load = _load_array_methods

__version__ = "0.1.0"

__all__ = [
    "ABSOLUTE_POS", "ABSOLUTE_POS_X", "ABSOLUTE_POS_Y", "ABSOLUTE_POS_Z", "CLUSTER_DIM",
    "CUBE_COUNT", "CUBE_COUNT_X", "CUBE_COUNT_Y", "CUBE_COUNT_Z", "CUBE_DIM", "CUBE_DIM_X",
    "CUBE_DIM_Y", "CUBE_DIM_Z", "CUBE_POS", "CUBE_POS_CLUSTER", "CUBE_POS_X", "CUBE_POS_Y",
    "CUBE_POS_Z", "INDEX", "PLANE_DIM", "PLANE_POS", "UNIT_POS", "UNIT_POS_PLANE", "UNIT_POS_X",
    "UNIT_POS_Y", "UNIT_POS_Z", "ArgumentError", "Array", "CompileError", "Const", "DType",
    "Device", "Error", "Fragment", "Graph", "Kernel", "KernelError", "Line", "OutOfMemoryError",
    "Stream", "Target", "Tensor", "Tile", "UnsupportedError", "angle", "arccos", "arccosh",
    "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asarray", "atomic_add", "atomic_and",
    "atomic_cas", "atomic_exchange", "atomic_load", "atomic_max", "atomic_min", "atomic_or",
    "atomic_store", "atomic_sub", "atomic_xor", "autotune", "b1", "b1x8", "benchmark", "bf16",
    "bitcast", "bool_", "bucket", "c64", "c128", "cbrt", "ceil", "ceil_div", "clip", "configure",
    "conj", "copysign", "cos", "cosh", "cross", "cube_exclusive_sum", "cube_inclusive_sum",
    "cube_max", "cube_min", "cube_sum", "degrees", "det", "device", "devices", "dot", "dtype",
    "e2m1", "e2m1x2", "e2m3", "e3m2", "e4m3", "e5m2", "empty", "empty_together", "erf", "erfc",
    "exp", "exp2", "expm1", "f16", "f32", "f64", "floor", "fma", "fmax", "fmin", "fmod", "func",
    "grad", "graph_break", "hardware", "hypot", "i4", "i4x2", "i8", "i16", "i32", "i64", "index",
    "indices", "intrinsic", "inverse", "isfinite", "isinf", "isnan", "kernel", "leading_zeros",
    "lgamma", "line", "load", "local", "log", "log1p", "log2", "log10", "logaddexp", "matrix",
    "maximum", "minimum", "mul_hi", "norm", "pack", "philox", "pinned", "plane_all", "plane_any",
    "plane_ballot", "plane_broadcast", "plane_elect", "plane_exclusive_prod", "plane_exclusive_sum",
    "plane_inclusive_prod", "plane_inclusive_sum", "plane_max", "plane_min", "plane_prod",
    "plane_shuffle", "plane_shuffle_down", "plane_shuffle_up", "plane_shuffle_xor", "plane_sum",
    "popcount", "power", "profile", "radians", "reciprocal", "replayed", "reverse_bits", "rint",
    "rsqrt", "select", "settings", "shared", "sigmoid", "sign", "signbit", "sin", "sinh", "span",
    "span_layouts",
    "sqrt", "square", "sync_cube", "sync_plane", "sync_storage", "synchronize", "tan", "tanh",
    "target", "tf32", "tile", "trailing_zeros", "trunc", "u4", "u4x2", "u8", "u16", "u32", "u64",
    "ue8m0", "uniform", "unpack", "unroll", "vector", "view", "zeros",
]  # fmt: skip
