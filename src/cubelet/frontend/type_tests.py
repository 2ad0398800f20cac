"""What a run-time value says when Python asks for its type.

Each stands for an object that CPython would have had there, and answers as that would.
"""

from __future__ import annotations

from types import UnionType
from typing import Any, NoReturn, get_args

import numpy as np

from cubelet.errors import CompileError
from cubelet.frontend.objects import FrontEndObject
from cubelet.frontend.state import Unordered
from cubelet.frontend.variants import ADVICE, Variant, any_case, per_case
from cubelet.lang.choices import Choice
from cubelet.lang.messages import Message
from cubelet.lang.sequences import Range, SingleUse
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import TileOperand, Value, resolved


class Disguised:
    """Marks the front end's own stand-ins."""

    python_type: type


def python_types(value: Any) -> tuple[type, ...]:
    """The classes that `value` stands for, or none if it stands only for itself.

    A number has two, since nothing says whether it came from an array or from Python's own.
    """
    value = resolved(value)
    if isinstance(value, Value):
        dtype = value.dtype
        builtin = (
            complex if dtype.is_complex else float if dtype.is_float
            else int if dtype.is_integer else bool
        )  # fmt: skip
        return (builtin,) if dtype.name == "index" else (builtin, dtype.numpy.type)
    if isinstance(value, Choice):
        return (type(value.enum_members[0]),)
    if isinstance(value, (SingleUse, Disguised)):
        return (value.python_type,)
    return {Range: (range,), Message: (str,), Unordered: (dict,)}.get(type(value), ())


def is_instance(subject: Any, kinds: Any) -> Any:
    if type(subject) is Variant:
        return any_case(subject, lambda case: is_instance(case, kinds))
    subject = resolved(subject)
    stands_for = python_types(subject)
    if not stands_for:
        if (
            isinstance(subject, (Tensor, TileOperand))
            and not isinstance(subject, kinds)
            and _names_an_array(kinds)
        ):
            raise CompileError(
                "a kernel is not told which library an array came from; test `is not None`, or "
                "isinstance(x, cl.Tensor)"
            )
        return isinstance(subject, kinds)
    if any(issubclass(kind, kinds) for kind in stands_for):
        return True
    # It is also what it is, as `cl.f32`, but is not iterable because a packed number is.
    return isinstance(subject, kinds) and not isinstance(_Incidental(), kinds)


def _names_an_array(kinds: Any) -> bool:
    if isinstance(kinds, (tuple, UnionType)):
        return any(map(_names_an_array, kinds if isinstance(kinds, tuple) else get_args(kinds)))
    return hasattr(kinds, "__dlpack__")


def has_attribute(subject: Any, name: str) -> Any:
    if type(subject) is Variant:
        return per_case(has_attribute, subject, name)
    is_number = isinstance(subject, Value) and subject.dtype.lanes == 1
    return hasattr(subject, name) and not (is_number and name in ("__iter__", "__getitem__"))


class _Incidental:
    """Has the protocols of a run-time value that what it stands for may lack."""

    __iter__ = __len__ = __index__ = __float__ = __complex__ = __int__ = lambda self: None


def is_scalar(value: Any) -> bool:
    kinds = python_types(value)
    return issubclass(kinds[0], (int, float, complex, str)) if kinds else np.isscalar(value)


def type_of(*arguments: Any, **options: Any) -> Any:
    """`type(...)`."""
    if arguments and type(arguments[0]) is Variant:
        raise CompileError(f"{arguments[0]!r} has no one type() at compile time; {ADVICE}")
    kinds = python_types(arguments[0]) if len(arguments) == 1 else ()
    if len(kinds) > 1:
        return NumberType(arguments[0], kinds)
    return kinds[0] if kinds else type(*arguments, **options)


class NumberType(FrontEndObject):
    """`type(x)` of a run-time number. It answers where both of its classes would agree."""

    def __init__(self, value: Any, kinds: tuple[type, ...]) -> None:
        self._value, self.kinds = resolved(value), kinds

    def __call__(self, *arguments: Any) -> Any:
        return self._value.dtype(*arguments)

    def __eq__(self, other: object) -> bool:
        others = other.kinds if isinstance(other, NumberType) else [other]
        if any(kind is mine for kind in others for mine in (*self.kinds, self._value.dtype)):
            self._refuse()
        return False

    def _refuse(self, *_: Any) -> NoReturn:
        raise CompileError(
            "a run-time number stands for Python's and for NumPy's, so it has no one type(); test "
            "its `.dtype`, or use isinstance()"
        )

    __hash__ = __repr__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("__name__", "__qualname__") or not name.startswith("__"):
            self._refuse()
        raise AttributeError(name)
