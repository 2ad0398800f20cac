"""Objects that run-time control flow has left unfit for further use, and the refusals."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cubelet.errors import CompileError, Location
from cubelet.frontend import objects, purity, sealed
from cubelet.frontend.state import within_reach, without_cached
from cubelet.lang.values import describe


class Hazards(objects.FrontEndObject):
    def __init__(self) -> None:
        # Sealed objects whose state depends on a run-time path, and where the paths part.
        self._spoiled: dict[int, tuple[Any, Location | None]] = {}
        # Objects whose identity does: a write would reach only one of them. With their parts.
        self._entangled: dict[int, tuple[Any, objects.Parts]] = {}

    def spoil(self, value: Any, location: Location | None) -> None:
        self._spoiled.setdefault(id(value), (value, location))

    def require_unspoiled(self, *roots: Any) -> None:
        if not self._spoiled:
            return
        for value in within_reach(*roots):
            if id(value) in self._spoiled:
                raise sealed_error(*self._spoiled[id(value)])

    def entangle(self, values: Iterable[Any]) -> None:
        self._entangled.update({id(value): (value, objects.parts(value) or {}) for value in values})

    def is_entangled(self, value: Any) -> bool:
        return id(value) in self._entangled

    def accept(self, overwritten: Iterable[Any]) -> None:
        """After the front end itself has moved objects to another path's state."""
        self.entangle(filter(self.is_entangled, overwritten))

    def require_unchanged(self, values: Iterable[Any] | None = None) -> None:
        """Those of `values` that are entangled, or all that are."""
        numbers = self._entangled if values is None or not self._entangled else map(id, values)
        for value, before in filter(None, map(self._entangled.get, numbers)):
            now = without_cached(value, objects.parts(value) or {}, before)
            if list(now) != list(before) or any(
                map(operator.is_not, now.values(), before.values())
            ):
                self.require_writable(value)

    def require_writable(self, container: object) -> None:
        if id(container) in self._entangled:
            raise CompileError(
                f"run-time control flow chose between this {type(container).__name__} and another, "
                "so it can no longer be changed in place; build a new one"
            )


def sealed_error(value: Any, place: Location | None = None) -> CompileError:
    flow = f"run-time control flow{f' at line {place.line}' if place else ''}"
    if isinstance(value, sealed.Namespace):
        return CompileError(
            f"{flow} assigns to a global or an attribute of `{value.owner}`, which exists only at "
            "compile time; keep it in a variable of the kernel, or set it before the branch or loop"
        )
    if isinstance(value, Iterator):
        return CompileError(
            f"{flow} advances an iterator that was made before it, but iterators exist only at "
            "compile time; make it a list"
        )
    if purity.is_generator(value):
        return CompileError(f"{flow} draws a number at compile time, so {purity.RANDOM_ADVICE}")
    advice = (
        "use cl.local, or pass an array"
        if isinstance(value, np.ndarray)
        else "use a list or a dataclass"
    )
    return CompileError(
        f"{flow} changes a {type(value).__name__} that was made before it, but that exists only "
        f"at compile time; {advice}"
    )


def reshape_error(container: object) -> CompileError:
    if objects.has_fields(container):
        return CompileError(
            f"run-time control flow adds a field to a {type(container).__name__} that was made "
            "before it, or removes one; set the field, or read a cached property, before the branch"
        )
    what = "resizes or reorders" if isinstance(container, dict) else "resizes"
    return CompileError(
        f"run-time control flow {what} a {type(container).__name__} that was made before it "
        f"({describe(container)}). Its size is fixed at compile time: assign to what it already "
        "has, loop with cl.unroll, or use cl.local"
    )
