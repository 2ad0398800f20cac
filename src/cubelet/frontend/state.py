"""The interpreter's state, and snapshots that show what a stretch of code changed in it.

Changes are found by comparison, not by watching assignments, so those made by plain Python
functions count too.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from cubelet.frontend import objects
from cubelet.ir.nodes import next_serial
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Line, Value

_STATELESS = frozenset({Value, Line, Tensor, int, float, bool, str, type(None)})

# By id, the objects that stand for whichever one a run-time path brought. They have no identity.
stand_ins: ContextVar[dict[int, Any]] = ContextVar("stand_ins")


class Variables(dict[str, Any]):
    """A scope's variables. Unlike other containers, it may gain and lose keys on one path."""


@dataclass(eq=False)
class Scope:
    names: frozenset[str]
    parent: Scope | None = None
    variables: Variables = field(default_factory=Variables)

    def owner(self, name: str) -> Scope | None:
        scope: Scope | None = self
        while scope is not None and name not in scope.names:
            scope = scope.parent
        return scope


@dataclass(frozen=True)
class Unreadable(objects.Opaque):
    """What a variable holds when the paths that reach it disagree. Only reading it is an error."""

    reason: str


UNSET = Unreadable("may be unset here; give it a value on every path that leads here")


class Slot(NamedTuple):
    """A variable, field or item."""

    container_id: int
    key: Any


Changes: TypeAlias = dict[Slot, Any]


def reachable(roots: Iterable[Any], seen: dict[int, Any]) -> Iterator[tuple[Any, objects.Parts]]:
    """Each object with parts that can be reached from `roots` and is not yet in `seen`."""
    pending = list(roots)
    while pending:
        value = pending.pop()
        if type(value) in _STATELESS or id(value) in seen:
            continue
        seen[id(value)] = value
        contents = objects.parts(value)
        if contents is not None:
            yield value, contents
            pending.extend(contents.values())


class Snapshot:
    """Every mutable object that existed before some control flow began, and what it held."""

    def __init__(self, captured: Iterable[Any], scopes: Iterable[Scope]) -> None:
        self.first_serial = next_serial()
        self.outer: dict[int, Any] = {}
        self.captured: set[int] = set()
        self._saved: dict[int, objects.Parts] = {}
        self.capture(captured)
        self._save(scopes)

    def capture(self, roots: Iterable[Any]) -> None:
        """Adds objects that outlive the compilation: globals and closures."""
        self.captured.update(self._save(roots))

    def _save(self, roots: Iterable[Any]) -> Iterable[int]:
        found = reachable(roots, self.outer)
        saved = {id(value): contents for value, contents in found if objects.is_mutable(value)}
        self._saved.update(saved)
        return saved

    def before(self, slot: Slot) -> Any:
        return self._saved[slot.container_id].get(slot.key, UNSET)

    def _altered(self) -> Iterator[tuple[Any, objects.Parts, objects.Parts]]:
        for container_id, old in self._saved.items():
            container = self.outer[container_id]
            new = objects.parts(container) or {}
            if old.keys() != new.keys() or not all(
                map(operator.is_, old.values(), map(new.get, old))
            ):
                yield container, old, new

    def changes(self) -> tuple[Changes, Any]:
        """What each changed slot now holds, and a container that was resized, if any was."""
        changes, resized = {}, None
        for container, old, new in self._altered():
            if old.keys() != new.keys() and not isinstance(container, Variables):
                resized = container
            for key in old | new:
                if old.get(key, UNSET) is not new.get(key, UNSET):
                    changes[Slot(id(container), key)] = new.get(key, UNSET)
        return changes, resized

    def restore(self) -> None:
        for container, old, _ in self._altered():
            objects.overwrite(container, old)

    def apply(self, changes: Changes) -> None:
        """Writes `changes` over the restored state."""
        edited: dict[int, objects.Parts] = {}
        for (container_id, key), value in changes.items():
            if container_id not in edited:
                edited[container_id] = dict(self._saved[container_id])
            edited[container_id][key] = value
        for container_id, contents in edited.items():
            objects.overwrite(self.outer[container_id], contents)
