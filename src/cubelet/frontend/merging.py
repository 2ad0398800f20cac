"""What variables hold where paths join.

The values that the paths bring are reduced to a pattern: the same object on all of them, a number
that the IR must carry, an object to rebuild from the patterns of its parts, or a variant with a
pattern for each class that some path brings.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.frontend import objects
from cubelet.frontend.narrowing import Knowledge
from cubelet.frontend.origins import is_never_rebound
from cubelet.frontend.state import (
    UNSET,
    Changes,
    Slot,
    Snapshot,
    Unordered,
    Unreadable,
    Variables,
    can_change,
    same_keys,
)
from cubelet.frontend.variants import ABSENT, Brancher, Variant, cases_of, narrowed, tag_of
from cubelet.lang import arithmetic, promotion
from cubelet.lang.choices import Choice, as_choice
from cubelet.lang.functions import field_annotations, is_const
from cubelet.lang.tensors import Tensor
from cubelet.lang.tiles.tile import Tile, tile
from cubelet.lang.values import DType, Line, Operand, Value, describe, is_numeric, unwrap

RESULT = Slot(0, "")  # the value of a conditional expression or of a call

_OPERATORS = {name for name, member in vars(Operand).items() if callable(member)}


class IncomingPath(NamedTuple):
    """What one path brings to a join."""

    changes: Changes
    known: Knowledge


@dataclass(eq=False)
class _Same:
    value: Any


@dataclass(eq=False)
class _Carried:
    type: ir.ScalarType
    width: int  # 0 for a scalar
    name: str
    shape: tuple[int, ...] = ()  # of a tile


@dataclass(eq=False)
class _Rebuilt:
    sources: Sequence[Any]
    parts: dict[Any, _Pattern]
    template: Any


@dataclass(eq=False)
class _Alternatives:
    parts: dict[Any, _Pattern]  # the tag's, then each case's by its number


_Pattern: TypeAlias = _Same | _Carried | _Rebuilt | _Alternatives
_TAG = "tag"


class _MismatchError(Exception):
    """Paths bring values that no one run-time value can stand for."""


class Merge:
    """The pattern of every slot that some path changed since `snapshot`."""

    def __init__(
        self, flow: Brancher, snapshot: Snapshot, arrivals: Sequence[IncomingPath]
    ) -> None:
        self._flow, self._snapshot, self._arrivals = flow, snapshot, arrivals
        paths = [arrival.changes for arrival in arrivals]
        self._rebuilt: dict[tuple[int, ...], _Rebuilt] = {}
        self._lookalikes: dict[int, list[Any]] = {}  # the first of each stands for them all
        self.stand_ins: list[Any] = []  # of the latest instantiation
        self._patterns: dict[Slot, _Pattern] = {}
        for slot in dict.fromkeys(slot for path in paths for slot in path):
            pattern = self._slot_pattern(slot, [self._held(slot, path) for path in paths])
            is_unchanged = isinstance(pattern, _Same) and _equal(
                pattern.value, self._held(slot, {})
            )
            if not is_unchanged:
                self._patterns[slot] = pattern
        self._all = self._in_order()

    def _held(self, slot: Slot, path: Changes) -> Any:
        if slot == RESULT:
            return path.get(slot, UNSET)
        return path[slot] if slot in path else self._snapshot.before(slot)

    def _parts(self, value: Any, path: Changes) -> objects.Parts:
        """As `path` left them, whatever state the object is in now."""
        saved = self._snapshot.saved(value)
        if saved is None:
            return objects.parts(value) or {}
        return {key: path.get(Slot(id(value), key), part) for key, part in saved.items()}

    def _slot_pattern(self, slot: Slot, values: list[Any]) -> _Pattern:
        container = self._snapshot.outer.get(slot.container_id)
        name = slot.key if isinstance(slot.key, str) else ""
        try:
            before = None if slot == RESULT else self._snapshot.before(slot)
            pattern = self._part_pattern(container, slot.key, values, before, name)
        except _MismatchError as mismatch:
            reason = f"depends on the path taken at run time: {mismatch}"
            if isinstance(container, Variables):
                return _Same(Unreadable(reason))
            what = "this value" if slot == RESULT else f"`{slot.key}` of {describe(container)}"
            raise CompileError(f"{what} {reason}") from None
        if slot.container_id in self._snapshot.captured and not isinstance(pattern, _Same):
            raise CompileError(
                f"run-time control flow changes a {type(container).__name__} that was made outside "
                "the kernel; make it inside the kernel, or pass it as an argument"
            )
        return pattern

    def _part_pattern(
        self, container: Any, key: Any, values: list[Any], before: Any, name: str
    ) -> _Pattern:
        pattern = self._pattern(values, before, name)
        if not isinstance(pattern, _Same) and is_const(field_annotations(type(container)).get(key)):
            raise _MismatchError(f"`{key}` is a cl.Const, so it cannot differ")
        return pattern

    def _pattern(self, brought: list[Any], before: Any, name: str) -> _Pattern:
        """`brought` has an item for each path, which may be `ABSENT`."""
        if not (values := _present(brought)):
            return _Same(ABSENT)
        for value in values:
            if isinstance(value, Unreadable):
                return _Same(value)
        first = values[0]
        if all(_equal(first, value) for value in values) and self._exists_before(first):
            return _Same(first)
        if all(map(_is_plain_number, values)):
            return _carried(values, before, name)
        if any(type(value) is Variant for value in values) or _are_cases(values):
            return self._variant_pattern(brought, before, name)
        if all(choice is not None for choice in map(as_choice, values)):
            brought = [as_choice(x) if isinstance(x, Enum) else x for x in brought]
        return self._object_pattern(brought, before, name)

    def _variant_pattern(self, brought: list[Any], before: Any, name: str) -> _Pattern:
        known = (arrival.known for arrival in self._arrivals)
        by_path = list(map(self._cases, brought, known))
        samples = {number: case for cases in by_path for number, case in cases.items()}
        if len(samples) > 1 and not _are_cases(list(samples.values())):
            raise _MismatchError(f"it may be {' or '.join(map(describe, samples.values()))}")
        earlier = self._cases(before, self._snapshot.known)
        start = before if isinstance(before, Unreadable) else None
        patterns: dict[Any, _Pattern] = {
            number: self._pattern(
                [cases.get(number, ABSENT) for cases in by_path], earlier.get(number, start), name
            )
            for number in sorted(samples)
        }
        if len(patterns) == 1:
            return patterns.popitem()[1]
        return _Alternatives({_TAG: _Carried(ir.types.I32, 0, f"{name}_case"), **patterns})

    def _cases(self, value: Any, known: Knowledge) -> dict[int, Any]:
        """Anything but a variant is its own one case."""
        if type(value) is Variant:
            return cases_of(value, known)
        return {} if value is ABSENT else {self._flow.narrowing.tag_for(_kind(value)): value}

    def _object_pattern(self, brought: list[Any], before: Any, name: str) -> _Pattern:
        by_path = [
            ABSENT if value is ABSENT else self._parts(value, arrival.changes)
            for value, arrival in zip(brought, self._arrivals, strict=True)
        ]
        values, contents = _present(brought), _present(by_path)
        first = template = values[0]
        for value, parts in zip(values, contents, strict=True):
            is_alike = objects.form(value) == objects.form(first)
            is_alike = is_alike and same_keys(first, contents[0], parts)
            if not is_alike and {type(value), type(first)} <= {dict, Unordered}:
                is_alike, template = same_keys(set(), contents[0], parts), Unordered()
            if isinstance(first, Tensor) and is_alike and value.buffer is not first.buffer:
                raise _MismatchError(
                    f"it may be {first!r} or {value!r}; index one larger tensor, or use each "
                    "inside its own branch"
                )
            if not is_alike or objects.parts(first) is None or callable(first):
                other = value if not is_alike else values[-1]
                raise _MismatchError(f"it may be {describe(first)} or {describe(other)}")
        identities = tuple(map(id, brought))
        if identities not in self._rebuilt:  # two names for one object stay two names for one
            earlier = self._parts(before, {})
            patterns = {
                key: self._part_pattern(
                    first, key, [_part(x, key) for x in by_path], earlier.get(key), name
                )
                for key in contents[0]
            }
            if not objects.is_mutable(first) and all(
                isinstance(pattern, _Same) for pattern in patterns.values()
            ):
                if len(set(map(id, values))) > 1:
                    self._lookalikes[id(first)] = values
                return _Same(first)
            self._rebuilt[identities] = _Rebuilt(values, patterns, template)
        return self._rebuilt[identities]

    def _exists_before(self, value: Any) -> bool:
        if isinstance(value, (Value, Tile)):
            return value.ir.serial < self._snapshot.first_serial
        if isinstance(value, Line):
            return all(map(self._exists_before, value.lanes))
        return id(value) in self._snapshot.outer or objects.parts(value) is None

    def _in_order(self) -> list[_Pattern]:
        seen: dict[_Pattern, None] = {}
        pending = list(self._patterns.values())
        for pattern in pending:
            if pattern not in seen:
                seen[pattern] = None
                if isinstance(pattern, (_Rebuilt, _Alternatives)):
                    pending += pattern.parts.values()
        return list(seen)

    def signature(self) -> object:
        """Equal for two merges that carry the same things in the same way."""
        number = {pattern: position for position, pattern in enumerate(self._all)}
        return tuple(self._patterns), frozenset(self._lookalikes), tuple(
            (pattern.type, pattern.width, pattern.shape) if isinstance(pattern, _Carried)
            else (type(pattern.template), *map(number.get, pattern.parts.values()))
            if isinstance(pattern, _Rebuilt)
            else tuple((key, number[part]) for key, part in pattern.parts.items())
            if isinstance(pattern, _Alternatives)
            else None
            for pattern in self._all
        )  # fmt: skip

    def operands(self, arrival: IncomingPath) -> list[ir.Value]:
        """What a path hands over. Casts go to the current region."""
        path, known = arrival
        held = {pattern: self._held(slot, path) for slot, pattern in self._patterns.items()}
        operands = []
        for pattern in self._all:
            value = narrowed(held[pattern], known)
            if isinstance(pattern, _Carried):
                operands += _as_carried(False if value is ABSENT else value, pattern)
            elif not isinstance(pattern, _Same):
                contents = self._contents(pattern, value, arrival)
                held.update({part: _part(contents, key) for key, part in pattern.parts.items()})
        return operands

    def _contents(
        self, pattern: _Rebuilt | _Alternatives, value: Any, arrival: IncomingPath
    ) -> Any:
        if value is ABSENT:
            return ABSENT
        if isinstance(pattern, _Rebuilt):
            value = as_choice(value) if isinstance(value, Enum) else value
            return self._parts(value, arrival.changes)
        cases = self._cases(value, arrival.known)
        tag = tag_of(value) if type(value) is Variant else min(cases)
        return dict.fromkeys(pattern.parts, ABSENT) | cases | {_TAG: tag}

    def instantiate(self, op: ir.Op) -> tuple[Changes, list[ir.Value], list[tuple[Any, Any]]]:
        """The joined state, its new IR values, and each (mutable original, its copy)."""
        self.stand_ins = [twins[0] for twins in self._lookalikes.values()]
        made: dict[_Pattern, Any] = {}
        values: list[ir.Value] = []
        twins = (x for x in self._lookalikes.values() if can_change(type(x[0])))
        copies = [(source, first) for first, *others in twins for source in others]
        for pattern in self._all:
            if isinstance(pattern, _Carried) and pattern.shape:
                values.append(ir.Value(pattern.type, op, pattern.name, pattern.shape))
                made[pattern] = Tile.of(values[-1])
            elif isinstance(pattern, _Carried):
                lanes = [
                    ir.Value(pattern.type, op, pattern.name) for _ in range(pattern.width or 1)
                ]
                values += lanes
                wrapped = tuple(map(Value.of, lanes))
                made[pattern] = Line(wrapped) if pattern.width else wrapped[0]

        def build(pattern: _Pattern) -> Any:
            if isinstance(pattern, _Same):
                return pattern.value
            if isinstance(pattern, _Rebuilt) and pattern not in made:
                contents = {key: build(part) for key, part in pattern.parts.items()}
                made[pattern] = objects.rebuilt(pattern.template, contents)
                self.stand_ins.append(made[pattern])
                if can_change(type(made[pattern])):
                    copies.extend((source, made[pattern]) for source in pattern.sources)
            if isinstance(pattern, _Alternatives) and pattern not in made:
                cases = {key: build(part) for key, part in pattern.parts.items()}
                made[pattern] = Variant(self._flow, cases.pop(_TAG), cases)
                self.stand_ins.append(made[pattern])
            return made[pattern]

        return {slot: build(p) for slot, p in self._patterns.items()}, values, copies


def _present(brought: list[Any]) -> list[Any]:
    return [value for value in brought if value is not ABSENT]


def _part(contents: Any, key: Any) -> Any:
    return ABSENT if contents is ABSENT else contents[key]


def _kind(value: Any) -> type:
    """Values of one kind are one case of a variant."""
    if _is_plain_number(value):
        return Value
    return type(value.enum_members[0] if isinstance(value, Choice) else value)


def _are_cases(values: list[Any]) -> bool:
    """Whether they make a variant: None, enums and objects of the user's, with one other kind.

    A number beside a tuple, say, is more likely a mistake.
    """
    samples = {_kind(value): value for value in values}.values()
    others = [value for value in samples if not _is_distinctive(value)]
    are_data = (is_numeric(x) or objects.parts(x) is not None or type(x) is str for x in others)
    is_possible = len(others) <= 1 and all(are_data) and not any(map(callable, samples))
    return len(samples) > 1 and is_possible


def _is_distinctive(value: Any) -> bool:
    if value is None or (isinstance(value, (Enum, Choice)) and not _is_plain_number(value)):
        return True
    return not is_never_rebound(type(value).__module__) and objects.parts(value) is not None


def _as_carried(value: Any, pattern: _Carried) -> list[ir.Value]:
    if pattern.shape:
        return [tile(pattern.shape, DType.of(pattern.type), fill=value).ir]
    lanes = value.lanes if isinstance(value, Line) else [value] * (pattern.width or 1)
    return [arithmetic.cast(unwrap(lane), pattern.type) for lane in lanes]


def _is_plain_number(value: Any) -> bool:
    """A subclass of `int` or `float` with operators of its own would lose them."""
    users = (base for base in type(value).__mro__ if not is_never_rebound(base.__module__))
    names = (name for base in users for name in vars(base))
    return is_numeric(value) and not any(name in _OPERATORS for name in names)


def _equal(a: Any, b: Any) -> bool:
    if a is b or (isinstance(a, Unreadable) and isinstance(b, Unreadable)):
        return True
    if isinstance(a, (Value, Tile)) and isinstance(b, (Value, Tile)):
        return a.ir == b.ir
    is_plain = type(a) is type(b) and isinstance(a, (int, float, complex, str, range))
    return is_plain and repr(a) == repr(b)  # tells 0.0 from -0.0, and lets NaN equal itself


def _carried(values: list[Any], before: Any, name: str) -> _Carried:
    widths = {len(value) for value in values if isinstance(value, Line)}
    if len(widths) > 1:
        raise _MismatchError(f"it is a line of {min(widths)} or of {max(widths)}")
    shapes = list(dict.fromkeys(value.shape for value in values if isinstance(value, Tile)))
    if len(shapes) + len(widths) > 1:
        other = f"of shape {shapes[1]}" if shapes[1:] else "a line"
        raise _MismatchError(f"it is a tile of shape {shapes[0]} or {other}")
    scalars = [
        value.ir
        if isinstance(value, Tile)
        else unwrap(value[0] if isinstance(value, Line) else value)
        for value in values
    ]
    # A variable that had no value before may start as a literal on any of the paths.
    starts = values if isinstance(before, Unreadable) else [before]
    try:
        type = promotion.common_type(scalars)
        for start in starts:
            if isinstance(start, (int, float, complex)):
                type = promotion.accumulator_type(type, start)
        for scalar in scalars:
            if not isinstance(scalar, ir.Value):
                promotion.constant(scalar, type)
    except CompileError as error:
        raise _MismatchError(error.message) from None
    return _Carried(type, max(widths, default=0), name, *shapes)
