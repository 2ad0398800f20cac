"""The launch of a tuned kernel, whose sizes may be functions of the setting."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from inspect import Parameter
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from cubelet.errors import ArgumentError
from cubelet.jit.kernel import Kernel

Setting: TypeAlias = Mapping[str, Any]

_HINTS = "planes", "stages"


class _Wants(NamedTuple):
    """What a function of the setting asks for."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_all: bool


class TunedLaunch(NamedTuple):
    way: str  # "[]", "over", "over_indices" or "cubes"
    sizes: tuple[Any, ...]  # for "cubes", the count and then the hints

    @property
    def form(self) -> Hashable:
        """Launches of one form pass `check` alike."""
        return self.way, *(_wants(size) if callable(size) else None for size in self.sizes)

    @property
    def fixed_part(self) -> str:
        """What shapes the kernel's code, whichever setting is used: all but the count."""
        dims = ("tuned" if callable(size) else str(size) for size in self.sizes[1:])
        return " ".join([self.way, *dims])

    def run(self, kernel: Kernel, setting: Setting, args: Any, kwargs: dict[str, Any]) -> None:
        known = self._known(kernel, setting, args, kwargs)
        sizes = [_worked_out(size, known) if callable(size) else size for size in self.sizes]
        arguments = _arguments_in(setting, kernel)
        if self.way == "cubes":
            hints = dict(zip(_HINTS, sizes[1:], strict=True))
            hints |= {x: setting[x] for x in _HINTS if x in setting and x not in arguments}
            launcher = kernel.cubes(sizes[0], **hints)
        else:
            launcher = (
                kernel[tuple(sizes)] if self.way == "[]" else getattr(kernel, self.way)(*sizes)
            )
        launcher(*args, **kwargs, **arguments)

    def check(self, kernel: Kernel, setting: Setting, args: Any, kwargs: dict[str, Any]) -> None:
        """Refuses names that are given twice, are missing, or mean nothing."""
        signature, title = kernel._function.signature, kernel._function.function.__name__
        wanted = [_wants(size) for size in self.sizes if callable(size)]
        used = {*signature.parameters, *(name for wants in wanted for name in wants.names)}
        used.update(_HINTS if self.way == "cubes" else ())
        for name in setting.keys() - used:
            raise ArgumentError(
                f"a setting has `{name}`, which is not a parameter of {title}(), nor of a function "
                "that gives the launch's size" + "; it is a hint for .cubes()" * (name in _HINTS)
            )
        try:
            for name in setting.keys() & signature.bind_partial(*args, **kwargs).arguments.keys():
                raise TypeError(f"the settings choose `{name}`, so a launch cannot pass it")
            signature.bind(*args, **kwargs, **_arguments_in(setting, kernel))
        except TypeError as error:
            raise ArgumentError(f"{title}() with the setting {setting}: {error}") from None
        known = self._known(kernel, setting, args, kwargs)
        for name in (name for wants in wanted for name in wants.required if name not in known):
            raise ArgumentError(
                f"a function that gives the launch's size takes `{name}`, but with the setting "
                f"{setting} it can only have, each by its own name: {', '.join(known)}"
            )

    def _known(
        self, kernel: Kernel, setting: Setting, args: Any, kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """All that a function of the setting may ask for."""
        known = {}
        for position, (name, parameter) in enumerate(kernel._function.signature.parameters.items()):
            if parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD and position < len(args):
                known[name] = args[position]
            elif parameter.kind is Parameter.VAR_POSITIONAL:
                known[name] = args[position:]
            elif parameter.default is not Parameter.empty:
                known[name] = parameter.default
        return {**known, **kwargs, **setting}


def _arguments_in(setting: Setting, kernel: Kernel) -> dict[str, Any]:
    parameters = kernel._function.signature.parameters
    return {name: value for name, value in setting.items() if name in parameters}


def _worked_out(size: Callable[..., Any], known: dict[str, Any]) -> Any:
    wants = _wants(size)
    return size(**(known if wants.takes_all else {x: known[x] for x in wants.names if x in known}))


def _wants(function: Callable[..., Any]) -> _Wants:
    if type(function) is FunctionType and not vars(function):  # a new lambda comes with each call
        optional = len(function.__defaults__ or ()), tuple(function.__kwdefaults__ or ())
        return _wants_of_code(function.__code__, *optional)
    parameters = inspect.signature(function).parameters.values()
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return _Wants(
        tuple(x.name for x in named),
        tuple(x.name for x in named if x.default is x.empty),
        any(x.kind is x.VAR_KEYWORD for x in parameters),
    )


@functools.lru_cache(maxsize=1024)
def _wants_of_code(code: CodeType, default_count: int, optional: tuple[str, ...]) -> _Wants:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    optional += names[code.co_argcount - default_count : code.co_argcount]
    required = tuple(name for name in names if name not in optional)
    return _Wants(names, required, bool(code.co_flags & inspect.CO_VARKEYWORDS))
