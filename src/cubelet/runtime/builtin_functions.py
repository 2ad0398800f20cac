"""Makes builtin functions of machine code, since a call through ctypes costs more than they do."""

import ctypes
from collections.abc import Callable
from typing import Any

ONE_ARGUMENT, VECTOR = 0x8, 0x80  # CPython's METH_O and METH_FASTCALL


class _PyMethodDef(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def definer(name: str, address: int, convention: int) -> Callable[[Any, Any], Any]:
    """What makes a builtin from its `self`, and from one more object that it keeps alive."""
    method = _PyMethodDef(name.encode(), address, convention)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # builtins outlive their makers
    return lambda own, kept: _new(ctypes.addressof(method), own, kept)


def python_address(name: str) -> int:
    """Of a function of CPython's."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
