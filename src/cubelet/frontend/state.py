"""The interpreter's state, and snapshots that show what a stretch of code changed in it.

Changes are found by comparison, not by watching assignments, so those made by plain Python
functions count too.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Container, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

from cubelet.errors import CompileError
from cubelet.frontend import objects, sealed
from cubelet.frontend.narrowing import Knowledge
from cubelet.frontend.origins import is_never_rebound
from cubelet.ir.nodes import next_serial
from cubelet.lang.functions import per_class

# By id, the objects that stand for whichever one a run-time path brought. They have no identity.
stand_ins: ContextVar[dict[int, Any]] = ContextVar("stand_ins")


def is_chosen(value: Any) -> bool:
    """Whether `value` is a stand-in that Python would compare by identity."""
    return id(value) in stand_ins.get() and objects.is_compared_by_identity(value)


class Unordered(dict[Any, Any]):
    """A dict whose keys came in another order on each path."""

    __slots__ = ()

    def _refuse(self, *_: Any) -> NoReturn:
        raise CompileError(
            "the order of this dict depends on the path taken at run time; index it by key, or "
            "give its keys in the same order on every path"
        )

    __iter__ = __reversed__ = __repr__ = keys = values = items = popitem = _refuse


class Variables(dict[str, Any]):
    """A scope's variables. Unlike other containers, it may gain and lose keys on one path."""

    __slots__ = ()


@dataclass(eq=False)
class LexicalScope:
    names: frozenset[str]
    parent: LexicalScope | None = None
    variables: Variables = field(default_factory=Variables)

    def owner(self, name: str) -> LexicalScope | None:
        scope: LexicalScope | None = self
        while scope is not None and name not in scope.names:
            scope = scope.parent
        return scope


@dataclass(frozen=True)
class Unreadable(objects.FrontEndObject):
    """What a variable holds when the paths that reach it disagree. Only reading it is an error."""

    reason: str


UNSET = Unreadable("may be unset here; give it a value on every path that leads here")


class Slot(NamedTuple):
    """A variable, field or item."""

    container_id: int
    key: Any


Changes: TypeAlias = dict[Slot, Any]


class Difference(NamedTuple):
    """What has happened to the objects of a snapshot."""

    changes: Changes  # what each changed slot now holds
    reshaped: Any  # a container that was resized or reordered, if any was
    disturbed: dict[int, Hashable]  # the state of each sealed object that changed, by id


class Snapshot(objects.FrontEndObject):
    """Every object with state that existed before some control flow began, and that state."""

    def __init__(self, captured: Iterable[Any], roots: Iterable[Any], known: Knowledge) -> None:
        self.first_serial = next_serial()
        self.known = known
        self.outer: dict[int, Any] = {}
        self.captured: set[int] = set()
        self._saved: dict[int, objects.Parts] = {}
        self._sealed: dict[int, Hashable] = {}
        self.capture(captured)
        self._save(roots)

    def capture(self, roots: Iterable[Any]) -> None:
        """Adds objects that outlive the compilation: globals, closures and `Const` arguments."""
        self.captured.update(self._save(roots))

    def _save(self, roots: Iterable[Any]) -> list[int]:
        found = []
        for value, contents in objects.reachable(roots, self.outer):
            found.append(id(value))
            if contents is None:
                if sealed.is_sealed(value):
                    self._sealed[id(value)] = sealed.state_of(value)
            elif can_change(type(value)):
                self._saved[id(value)] = contents
        return found

    def saved(self, value: Any) -> objects.Parts | None:
        return self._saved.get(id(value))

    def before(self, slot: Slot) -> Any:
        return self._saved[slot.container_id].get(slot.key, UNSET)

    def _altered(self) -> Iterator[tuple[Any, objects.Parts, objects.Parts]]:
        for container_id, old in self._saved.items():
            container = self.outer[container_id]
            new = objects.parts(container) or {}
            if list(old) != list(new) or not all(map(operator.is_, old.values(), new.values())):
                yield container, old, new

    def disturbed(self) -> dict[int, Hashable]:
        now = {number: sealed.state_of(self.outer[number]) for number in self._sealed}
        return {number: state for number, state in now.items() if state != self._sealed[number]}

    def difference(self) -> Difference:
        changes, reshaped = {}, None
        for container, old, new in self._altered():
            new = without_cached(container, new, old)
            if not isinstance(container, Variables) and not same_keys(container, old, new):
                reshaped = container
            keys: Iterable[Any] = old | new
            if list(old) == list(new):
                keys = itertools.compress(old, map(operator.is_not, old.values(), new.values()))
            for key in keys:
                if old.get(key, UNSET) is not new.get(key, UNSET):
                    changes[Slot(id(container), key)] = new.get(key, UNSET)
        return Difference(changes, reshaped, self.disturbed())

    def restore(self) -> list[Any]:
        """Undoes the changes to objects with parts, and lists those."""
        altered = list(self._altered())
        for container, old, _ in altered:
            objects.overwrite(container, old)
        return [container for container, _, _ in altered]

    def restore_sealed(self, kept: Container[int]) -> list[Any]:
        """Undoes the changes to sealed objects but those in `kept`, and lists what it cannot."""
        disturbed = ((self.outer[n], self._sealed[n]) for n in self.disturbed() if n not in kept)
        return [value for value, state in disturbed if not sealed.restore_state(value, state)]

    def apply(self, changes: Changes) -> list[Any]:
        """Writes `changes` over the restored state, and lists the objects that it wrote."""
        edited: dict[int, objects.Parts] = {}
        for (container_id, key), value in changes.items():
            if container_id not in edited:
                edited[container_id] = dict(self._saved[container_id])
            edited[container_id][key] = value
        for container_id, contents in edited.items():
            objects.overwrite(self.outer[container_id], contents)
        return [self.outer[container_id] for container_id in edited]


def within_reach(*roots: Any) -> Iterator[Any]:
    """What Python can get at from `roots`. A nested function's variables go through us."""
    return (x for x, _ in objects.reachable(roots, {}, stop=lambda x: isinstance(x, LexicalScope)))


def same_keys(container: Any, a: objects.Parts, b: objects.Parts) -> bool:
    """A dict's keys have an order, and `1` is not `True` to a loop over them."""
    if isinstance(container, dict):
        return list(a) == list(b) and list(map(type, a)) == list(map(type, b))
    if isinstance(container, set):
        return {(type(key), key) for key in a} == {(type(key), key) for key in b}
    return a.keys() == b.keys()


@per_class
def can_change(cls: type) -> bool:
    """A user's frozen class can too, by `cached_property` or `object.__setattr__`."""
    is_users = not is_never_rebound(cls.__module__) and not issubclass(cls, tuple)
    return is_users or objects.is_mutable_class(cls)


def without_cached(owner: Any, now: objects.Parts, before: objects.Parts) -> objects.Parts:
    """Leaves out what a frozen object has cached since `before`, which can be computed again."""
    if objects.is_mutable(owner):
        return now
    members = ((key, getattr(type(owner), str(key), None)) for key in now.keys() - before.keys())
    cached = {key for key, member in members if isinstance(member, functools.cached_property)}
    if cached and any(objects.is_mutable(x) for x in within_reach(*before.values())):
        return now
    return {key: part for key, part in now.items() if key not in cached}
