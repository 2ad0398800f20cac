"""What is known of libraries' functions, whose insides the front end does not look at.

Python calls a function once, during compilation, however often a unit reaches the call.
"""

import logging
import random
import re
import sys
import types
import typing
from collections.abc import Hashable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from cubelet.errors import CompileError
from cubelet.frontend import objects, sealed
from cubelet.frontend.origins import is_foreign, package_of
from cubelet.lang.functions import DeviceFunction

# fmt: off
# Their functions depend on their arguments alone, in any process.
_TIMELESS_PACKAGES = {
    "abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "cubelet",
    "dataclasses", "enum", "fractions", "functools", "heapq", "itertools", "math", "ml_dtypes",
    "numbers", "numpy", "operator", "re", "reprlib", "string", "struct", "types", "typing",
}
# Theirs give the same result at each call of one compilation, which is the least that is needed.
_PURE_PACKAGES = _TIMELESS_PACKAGES | {
    "argparse", "array", "base64", "binascii", "codecs", "colorsys", "decimal", "graphlib",
    "hashlib", "inspect", "json", "logging", "ntpath", "posixpath", "pprint", "scipy",
    "statistics", "textwrap", "unicodedata", "warnings", "weakref", "zlib",
}
_IMPURE_MODULES = ("numpy.random", "scipy.stats")
_IMPURE_NAMES = {"input", "open", "exec", "eval"}
_GENERATORS = {"Random", "RandomState", "default_rng", "Generator", "PCG64"}
_PURE_NAMES = {"finfo", "iinfo", "timedelta", "cpu_count", "is_tensor", "tensor", *_GENERATORS}
_UNTIMELY_MODULES = (
    *_IMPURE_MODULES, "numpy.lib._datasource", "numpy.lib._npyio", "cubelet.jit", "cubelet.runtime",
    "cubelet.interop",
)
_UNTIMELY_NAMES = _IMPURE_NAMES | {
    "__import__", "globals", "hash", "id",
    "datetime64", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap",
}
# fmt: on
_SETTING = re.compile(r"getenv|(is|get)_\w+")  # as `torch.is_grad_enabled` is
_DRAW = re.compile(r"u?rand\w*|normal|bernoulli|multinomial|uuid[14]|token_\w+")
_BUILTINS = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
    types.ClassMethodDescriptorType,
)

RANDOM_ADVICE = "every unit would get the same number; use cl.philox, or pass an array"


def is_pure_module(module: str) -> bool:
    package = package_of(module).lstrip("_")
    return package in _PURE_PACKAGES and not module.startswith(_IMPURE_MODULES)


def call_error(callee: Any, has_arguments: bool, is_unconditional: bool) -> CompileError | None:
    """Why Python may not make this call for a kernel, if there is a reason."""
    unknown = _unknown_function(callee)
    name = _name(callee if unknown is None else unknown)
    is_unseeded = not has_arguments and name in _GENERATORS and is_foreign(_module(callee))
    if is_unseeded or (unknown is not None and _DRAW.fullmatch(name)):
        return CompileError(f"{name}() has no seed, and runs at compile time, so {RANDOM_ADVICE}")
    if unknown is None or is_unconditional or is_setting(unknown):
        return None
    return CompileError(
        f"Python would call `{name}` once, at compile time, however often a unit gets here, and "
        "it is not known to give the same result each time; call it before any branch, loop or "
        "early return, or on the host"
    )


def _unknown_function(callee: Any) -> Any:
    """The library function that a call comes to, unless all it depends on is in our sight."""
    callee = typing.get_origin(callee) or callee
    if not callable(callee) or isinstance(callee, DeviceFunction):
        return None
    receiver = getattr(callee, "__self__", None) if _is_routine(callee) else None
    if receiver is not None and not isinstance(receiver, (ModuleType, type)):
        return callee if isinstance(receiver, random.SystemRandom) else None
    if hasattr(type(callee), "cache_info"):
        return _unknown_function(callee.__wrapped__)
    owner: Any = receiver if isinstance(receiver, type) else callee
    module = _module(owner.__objclass__ if hasattr(type(owner), "__objclass__") else owner)
    is_python = isinstance(owner, (FunctionType, type)) or objects.parts(callee) is not None
    if is_python and not is_foreign(module):
        return None
    is_pure = is_pure_module(module) and _name(callee) not in _IMPURE_NAMES
    return None if is_pure or _name(callee) in _PURE_NAMES else callee


def _is_routine(value: Any) -> bool:
    """Whether it is safe to ask for a function's attributes, which an object may compute."""
    return objects.kind_of(type(value)) is not objects.ObjectKind.PARTS


def _name(callee: Any) -> str:
    return str(getattr(callee, "__name__", "") if _is_routine(callee) else type(callee).__name__)


def _module(callee: Any) -> str:
    return str(getattr(callee, "__module__", None) or type(callee).__module__)


def is_setting(callee: Any) -> bool:
    """Whether it reports a library's setting, so that each launch can ask it again."""
    if isinstance(callee, (types.MethodType, *_BUILTINS)):
        receiver = getattr(callee, "__self__", None)
        if isinstance(receiver, logging.Logger):
            return callee.__name__ in ("isEnabledFor", "getEffectiveLevel")
    is_named = callable(callee) and _SETTING.fullmatch(_name(callee)) is not None
    return is_named and is_foreign(_module(callee)) and _unknown_function(callee) is callee


def is_same_in_every_process(module: str | None, name: str) -> bool:
    """For a class or a function of a library."""
    if (module, name) in (("argparse", "Namespace"), ("cubelet.jit.devices", "target")):
        return True
    is_listed = package_of(module).lstrip("_") in _TIMELESS_PACKAGES and name not in _UNTIMELY_NAMES
    is_state = is_foreign(module) and name.startswith(("get_", "geterr"))
    return is_listed and not is_state and not str(module).startswith(_UNTIMELY_MODULES)


def is_named_function(value: Any) -> bool:
    """Whether a callable that is written in C has nothing to it but its name and its owner."""
    is_numpys = isinstance(value, np.ufunc) or type(value).__name__ == "_ArrayFunctionDispatcher"
    return is_numpys or isinstance(value, _BUILTINS)


def is_generator(value: Any) -> bool:
    """Whether `value` is a source of random numbers."""
    numpy_random = sys.modules.get("numpy.random")
    theirs = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    return isinstance(value, (random.Random, *theirs))


class RandomDraws:
    """Sees a number drawn from a generator that was made outside the kernel."""

    def __init__(self) -> None:
        self._is_seeded = False  # by the kernel, whose numbers are then constants
        self._states: list[tuple[Any, Hashable]] = []

    def note(self, value: Any) -> None:
        if sealed.is_sealed(value) and is_generator(value):
            self._states.append((value, sealed.state_of(value)))
        elif callable(value) and _name(value) == "seed":
            self._is_seeded |= package_of(_module(value)) in ("random", "numpy")

    def require_none(self) -> None:
        for generator, state in self._states:
            if not self._is_seeded and sealed.state_of(generator) != state:
                raise CompileError(f"Python draws this number at compile time, so {RANDOM_ADVICE}")
