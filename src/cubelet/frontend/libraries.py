"""The functions of `math`, `cmath` and NumPy that take run-time values in a kernel."""

import cmath
import math
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

from cubelet.errors import CompileError
from cubelet.lang import maths, matrices, object_arrays, vectors
from cubelet.lang.rows import Rows
from cubelet.lang.values import Operand, is_run_time

_Function = Callable[..., Any]
_WORK_ON_VALUES = ("floor", "ceil", "trunc", "prod", "sumprod")  # by asking them


def _either(on_host: _Function, on_device: _Function, kinds: Any = Operand) -> _Function:
    def function(*args: Any, **options: Any) -> Any:
        is_ours = any(isinstance(x, kinds) for x in args)
        return (on_device if is_ours else on_host)(*args, **options)

    return function


def _only_on_host(function: _Function) -> _Function:
    def checked(*args: Any, **options: Any) -> Any:
        if not any(map(is_run_time, args)):
            return function(*args, **options)
        raise CompileError(
            f"{function.__module__}.{function.__name__} cannot take a run-time value; write it "
            "from the functions of `cl`"
        )

    return checked


def make_complex(real: Any = 0, imag: Any = 0) -> Any:
    if not any(isinstance(part, Operand) for part in (real, imag)):
        return complex(real, imag) if imag else complex(real)
    return (real + imag * 1j).dtype(real, imag) if is_run_time(imag) or imag else real + 0j


def _on_complex(function: _Function) -> _Function:
    """`cmath` takes a real number for a complex one, so that -1 has a square root."""

    def call(*args: Any) -> Any:
        return function(*((x * 1j).dtype(x) if isinstance(x, Operand) else x for x in args))

    return call


def _logarithm(on_host: _Function) -> _Function:
    log = _either(on_host, maths.log)
    return lambda x, base=None: log(x) if base is None else log(x) / log(base)


def _meanings(module: ModuleType, own: dict[str, _Function]) -> dict[Any, _Function]:
    found = {}
    for name, function in vars(module).items():
        if type(function) is BuiltinFunctionType and name not in _WORK_ON_VALUES:
            ours = getattr(maths, f"arc{name[1:]}" if name.startswith("a") else name, None)
            ours = _logarithm(function) if name == "log" else ours
            ours = own.get(name) or (_on_complex(ours) if ours and module is cmath else ours)
            found[function] = _either(function, ours) if ours else _only_on_host(function)
    return found


def _det_in_floats(matrix: Any) -> Any:
    """As NumPy's is, so that integers do not wrap."""
    if isinstance(matrix, matrices.Matrix):
        matrix = matrices.Matrix.of(map(object_arrays.as_floats, matrix))
    return matrices.det(matrix)


_SMALL = Operand, Rows, matrices.Matrix
REPLACEMENTS: dict[Any, _Function] = {
    **_meanings(math, {"pow": lambda base, exponent: (base / 1) ** exponent}),
    **_meanings(
        cmath,
        {
            "phase": maths.angle,
            "polar": lambda z: (abs(z), maths.angle(z)),
            "rect": lambda r, phi: make_complex(r * maths.cos(phi), r * maths.sin(phi)),
        },
    ),
    **object_arrays.MEANINGS,
    np.where: _either(np.where, maths.select),
    np.cross: _either(np.cross, vectors.cross, _SMALL),
    np.dot: _either(np.dot, vectors.dot, (Rows, matrices.Matrix)),
    np.linalg.det: _either(np.linalg.det, _det_in_floats, _SMALL),
    np.linalg.inv: _either(np.linalg.inv, matrices.inverse, _SMALL),
}
