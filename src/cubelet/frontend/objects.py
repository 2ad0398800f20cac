"""Takes Python objects apart and puts them together, so that they can hold run-time values."""

import copy
import enum
import sys
from collections.abc import MutableSequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeAlias

from cubelet.lang.choices import Choice
from cubelet.lang.functions import DeviceFunction, per_class
from cubelet.lang.values import Operand

Parts: TypeAlias = dict[Any, Any]

_ARRAY_LIBRARIES = frozenset({"numpy", "torch", "jax", "jaxlib", "cupy", "ml_dtypes", "scipy"})


class Opaque:
    """Marks the front end's own objects, which hold no state of the kernel's."""


def is_foreign(module: str | None) -> bool:
    """Whether a module is Python's own or an array library, so that its insides are not ours."""
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in _ARRAY_LIBRARIES


@per_class
def _shape_of(cls: type) -> type | None:
    """How a class keeps its parts: like a tuple, list, dict or set, as fields, or not at all."""
    for container in (tuple, dict, set):
        if issubclass(cls, container):
            return container
    if issubclass(cls, MutableSequence):
        return list
    if cls is SimpleNamespace:
        return object
    is_atom = issubclass(cls, (Operand, Opaque, DeviceFunction, enum.Enum, type, int, float, str))
    is_ours = cls.__module__.startswith(("cubelet.ir.", "cubelet.jit."))
    return None if is_atom or is_ours or is_foreign(cls.__module__) else object


@per_class
def _slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def parts(value: Any) -> Parts | None:
    """A new dict of the items or fields of `value`, or None if it has none."""
    shape = _shape_of(type(value))
    if shape is None:
        return None
    if shape is dict:
        return dict(value)
    if shape is set:
        return dict.fromkeys(value)
    if shape is object:
        names = [name for name in _slots(type(value)) if name != "__dict__"]
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return fields | (vars(value) if type(value).__dictoffset__ else {})
    return dict(enumerate(value))


def has_fields(value: object) -> bool:
    return _shape_of(type(value)) is object


def is_mutable(value: object) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    is_frozen = isinstance(value, Choice) or (options and options.frozen)
    return _shape_of(type(value)) in (dict, set, list, object) and not is_frozen


def overwrite(container: Any, contents: Parts) -> None:
    """Makes `contents` the parts of `container`, in place."""
    shape = _shape_of(type(container))
    if shape is object:
        getattr(container, "__dict__", {}).clear()
        for name, part in contents.items():
            object.__setattr__(container, name, part)
        return
    container.clear()
    if shape is list:
        container.extend(contents.values())
    else:
        container.update(contents)


def rebuilt(template: Any, contents: Parts) -> Any:
    """An object of `template`'s class, with other parts."""
    if isinstance(template, tuple):
        return tuple.__new__(type(template), contents.values())
    result = copy.copy(template)
    overwrite(result, contents)
    return result
