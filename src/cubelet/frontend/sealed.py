"""Reads the state of objects that cannot be taken apart, so that a change in one is seen."""

import ctypes
import gc
import pickle
import sys
from collections.abc import Hashable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import GeneratorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from cubelet.frontend import objects

UNKNOWN = object()  # the state of what shows none, such as an open file

_MOST_ELEMENTS_READ = 256
_ITERATOR_MODULES = ("builtins", "itertools", "collections", "_collections")


@dataclass(frozen=True)
class Identity:
    """Equal for one object alone."""

    number: int
    value: Any = field(compare=False)  # kept, so that the number is not used again

    @classmethod
    def of(cls, value: Any) -> "Identity":
        return cls(id(value), value)


@dataclass(frozen=True, eq=False)
class Namespace(objects.Sealed):
    """The names of a user's module or class, which every function that sees them shares."""

    owner: str
    names: Any

    @classmethod
    def of(cls, owner: type | ModuleType) -> "Namespace":
        return cls(owner.__name__, vars(owner))


class _ArrayState(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    contents: bytes


def is_sealed(value: Any) -> bool:
    return objects.kind_of(type(value)) is objects.ObjectKind.SEALED


def is_unknowable(value: Any) -> bool:
    """An array's state is known, and may be slow to read."""
    return is_sealed(value) and not hasattr(type(value), "shape") and state_of(value) is UNKNOWN


def state_of(value: Any) -> Hashable:
    """Equal at two times only if `value` would act alike at both."""
    if isinstance(value, (np.ndarray, np.generic)):
        return _ArrayState(value.dtype, value.shape, np.asarray(value).tobytes())
    if isinstance(value, Namespace):  # Python keeps notes of its own under names like `_this_`
        names = value.names.items()
        return tuple((n, Identity.of(x)) for n, x in names if n[:1] + n[-1:] != "__")
    if isinstance(value, GeneratorType):
        position = value.gi_frame and value.gi_frame.f_lasti
        return position, *map(Identity.of, gc.get_referents(value))
    if isinstance(value, Iterator) and type(value).__module__ in _ITERATOR_MODULES:
        # These keep their position in their C structure, and most have no other way to tell it.
        header = object.__basicsize__
        return ctypes.string_at(id(value) + header, type(value).__basicsize__ - header)
    if isinstance(value, ContextVar):
        return Identity.of(value.get(None))
    if value is sys.stdout or value is sys.stderr:
        return None
    if hasattr(type(value), "_version") and hasattr(value, "data_ptr"):
        # PyTorch counts its writes, though not those through `.data`, nor in inference mode.
        is_small = value.is_cpu and value.numel() <= _MOST_ELEMENTS_READ
        version = None if value.is_inference() else value._version
        return repr(value.tolist()) if is_small else (version, value.data_ptr(), value.shape)
    with suppress(TypeError, ValueError):
        return bytes(memoryview(value))
    with suppress(Exception):  # which is whatever the object's own `__reduce__` raises
        return pickle.dumps(value)
    return UNKNOWN


def restore_state(value: Any, state: Hashable) -> bool:
    """Undoes a change, and says whether it could."""
    if not isinstance(state, _ArrayState) or state.dtype.hasobject:
        return False
    if (value.dtype, value.shape) != state[:2] or not value.flags.writeable:
        return False
    np.asarray(value)[...] = np.frombuffer(state.contents, state.dtype).reshape(state.shape)
    return True
