"""Run-time control flow: compiles each path from the same state, then merges what they leave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.frontend import objects
from cubelet.frontend.hazards import Hazards, reshape_error, sealed_error
from cubelet.frontend.keys import constant_key
from cubelet.frontend.merging import RESULT, IncomingPath, Merge
from cubelet.frontend.narrowing import Knowledge, Narrowing, joined
from cubelet.frontend.state import (
    Changes,
    LexicalScope,
    Slot,
    Snapshot,
    Unreadable,
    Variables,
    stand_ins,
)
from cubelet.ir import opcodes
from cubelet.lang import arithmetic, promotion
from cubelet.lang.values import TileOperand, Value, is_run_time

MAX_LOOP_PASSES = 32
_OF_ELEMENTS = (
    "what is applied to a tile's elements cannot change {} that outlasts the call; return a value, "
    "and reduce the tile of those"
)


class PathEnded(BaseException):
    """The current path has jumped away, so what follows it is not compiled."""


class LimitError(CompileError):
    """Compilation ran past one of its limits, so no other way of reading the code is tried."""


@dataclass
class _Edge:
    region: ir.Region  # the jump is appended to it once the merge is known
    changes: Changes
    reshaped: Any
    disturbed: dict[int, Hashable]
    made: list[tuple[Any, object]]  # what the path made that cannot be copied, and its key then
    shared: list[Any]  # originals that those lead to, and their copies
    result: Any
    known: Knowledge

    @property
    def arrival(self) -> IncomingPath:
        return IncomingPath(self.changes, self.known)


@dataclass
class Join(objects.FrontEndObject):
    """The point after a construct, and the paths that have reached it so far."""

    op: ir.Op
    snapshot: Snapshot
    edges: list[_Edge] = field(default_factory=list)
    dying: Variables | None = None  # a scope that ends here, so needs no merge


class Flow(objects.FrontEndObject):
    def __init__(self, builder: ir.Builder, scopes: Callable[[], Iterable[LexicalScope]]) -> None:
        self._builder = builder
        self._scopes = scopes
        self._open: list[Join] = []
        self._captured: dict[int, Any] = {}
        self._held: list[Any] = []
        self.hazards = Hazards()
        self.narrowing = Narrowing()
        self.on_stand_in: Callable[[Any], None] = lambda value: None
        self.on_rewind: Callable[[], None] = lambda: None

    def capture(self, value: Any) -> None:
        """Notes an object from outside the kernel, so that changes to it are seen."""
        if id(value) not in self._captured:
            self._captured[id(value)] = value
            for join in self._open:
                join.snapshot.capture([value])

    @contextmanager
    def holding(self, *values: Any) -> Iterator[None]:
        """Sees changes to objects that are in use, though no variable may lead to them."""
        self._held.append(values)
        try:
            yield
        finally:
            self._held.pop()

    def assume(self, condition: Any) -> None:
        """From here on, variants are what a test of them says."""
        if is_run_time(condition):
            self.narrowing.known = self.narrowing.given(condition.ir, True) or self.narrowing.known

    def is_unconditional(self) -> bool:
        return self._run_time_join() is None

    def is_outer(self, value: object) -> bool:
        """Whether `value` is older than the innermost run-time control flow."""
        join = self._run_time_join()
        return join is not None and id(value) in join.snapshot.outer

    def _run_time_join(self) -> Join | None:
        joins = (j for j in reversed(self._open) if j.edges or j.op.opcode is not opcodes.BLOCK)
        return next(joins, None)

    def leave(self, join: Join, result: Any = None) -> NoReturn:
        """Jumps to the end of a construct."""
        join.edges.append(self._edge(join, result))
        raise PathEnded

    def leave_if(self, condition: Any, join: Join) -> None:
        self.branch(condition, lambda: self.leave(join), lambda: None)

    def branch(
        self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        if not is_run_time(condition):
            return if_true() if condition else if_false()
        holds = arithmetic.truth(condition.ir)
        known = [self.narrowing.given(holds, outcome) for outcome in (True, False)]
        if not all(known):  # earlier tests of variants have settled it
            return if_true() if known[0] else if_false()
        op = self._builder.construct(opcodes.IF, holds)
        with self._opened(op, self._snapshot()) as join:
            sides = zip(op.regions, (if_true, if_false), known, strict=True)
            for region, compile_side, known_there in sides:
                self.narrowing.known = known_there
                with self._builder.inside(region), suppress(PathEnded):
                    self.leave(join, compile_side())
                self._restore(join.snapshot)
        return self._close(join)

    def block(self, compile_body: Callable[[Join], Any], dying: Variables | None = None) -> Any:
        """Compiles code that may leave early, as with `return`, `break` and `continue`."""
        op = self._builder.construct(opcodes.BLOCK)
        (body,) = op.regions
        with self._opened(op, self._snapshot()) as join:
            join.dying = dying
            with self._builder.inside(body), suppress(PathEnded):
                self.leave(join, compile_body(join))
        if any(edge.region is not body for edge in join.edges):
            # A change before the first jump is one that every path has made.
            agreed = {
                number
                for number, state in join.snapshot.disturbed().items()
                if all(edge.disturbed.get(number) == state for edge in join.edges)
            }
            for edge in join.edges:
                edge.disturbed = {n: x for n, x in edge.disturbed.items() if n not in agreed}
            self._restore(join.snapshot, agreed)
            return self._close(join)
        # Nothing left it at run time, so the state stands as it is and the block is not needed.
        self._builder.region[-1:] = body
        for edge in (edge for outer in self._open for edge in outer.edges):
            if edge.region is body:
                edge.region = self._builder.region
        if not join.edges:
            raise PathEnded
        return join.edges[0].result

    def loop(
        self,
        compile_body: Callable[[Join, Any], Value | None],
        start: Value | None,
        assigned: Iterable[tuple[Variables, str]],
    ) -> None:
        """Compiles a body until the types of what it carries stop changing.

        The body gets the join for leaving the loop, and the counter, and returns the next counter.
        """
        snapshot = self._snapshot()
        op = self._builder.construct(opcodes.LOOP)
        rewind = self._checkpoint(snapshot)
        held = {Slot(id(variables), name): variables.get(name) for variables, name in assigned}
        # Run-time variables are assumed to change. Literals are first tried as they are, since
        # what they meet gives them their type.
        entry = IncomingPath({}, snapshot.known)
        passes = [entry, entry._replace(changes=_varied(held, Value) | _varied_tiles(held))]
        first_error = None
        for _ in range(MAX_LOOP_PASSES):
            merge = Merge(self, snapshot, passes)
            try:
                join, back, counter = self._loop_pass(op, snapshot, merge, compile_body, start)
            except CompileError as error:
                # A literal's first value may have caused it, as 0 does in `1 / n`.
                literals = _varied(held, int, float, complex)
                if first_error or not literals or isinstance(error, LimitError):
                    raise first_error or error from None
                first_error = error
                passes.append(entry._replace(changes=literals))
            else:
                if back is None:
                    break
                _require_same_shape(back.reshaped)
                for number in back.disturbed:
                    raise sealed_error(snapshot.outer[number])
                changes = back.changes.items()
                kept = {s: v for s, v in changes if not isinstance(snapshot.before(s), Unreadable)}
                passes.append(IncomingPath(kept, back.known))
                if Merge(self, snapshot, passes).signature() == merge.signature():
                    with self._builder.inside(back.region):
                        operands = [*counter, *merge.operands(back.arrival)]
                        self._builder.jump(opcodes.REPEAT, op, operands)
                    break
            rewind()
        else:
            raise LimitError("the variables of this loop never settle on types")
        self._builder.region.pop()
        op.operands = [*([] if start is None else [start.ir]), *merge.operands(entry)]
        self._builder.region.append(op)
        self._restore(snapshot)
        if not any(outer.edges for outer in (*self._open, join)):
            raise CompileError("this loop never ends: no `break` or `return` can be reached")
        self._close(join)

    def _loop_pass(
        self,
        op: ir.Op,
        snapshot: Snapshot,
        merge: Merge,
        compile_body: Callable[[Join, Any], Value | None],
        start: Value | None,
    ) -> tuple[Join, _Edge | None, list[ir.Value]]:
        op.regions = ([],)
        counter = [] if start is None else [ir.Value(start.ir.type, op)]
        _, carried = self._adopt(merge, op, snapshot)
        op.params = [*counter, *carried]
        with self._opened(op, snapshot) as join, self._builder.inside(op.regions[0]):
            try:
                following = compile_body(join, Value.of(counter[0]) if counter else None)
            except PathEnded:
                return join, None, []
            return join, self._edge(join, None), [] if following is None else [following.ir]

    def repeatedly(self, compile_body: Callable[[], Any], refusal: str = _OF_ELEMENTS) -> Any:
        """Compiles what may change no older object, as what runs for each element of a tile."""
        with self._opened(ir.Op(opcodes.LOOP, [], None), self._snapshot()) as join:
            result = compile_body()
            changes, reshaped, disturbed = join.snapshot.difference()
        if changes or disturbed or reshaped is not None:
            names = [f"`{slot.key}`, or anything" for slot in changes if isinstance(slot.key, str)]
            raise CompileError(refusal.format([*names, "anything"][0]))
        return result

    def attempt(self, evaluate: Callable[[], bool]) -> bool:
        """Keeps what `evaluate` did if it succeeds without making device code; else undoes it."""
        rewind = self._checkpoint(self._snapshot())
        scratch: ir.Region = []
        edge_count = sum(len(join.edges) for join in self._open)
        with self._builder.inside(scratch), suppress(PathEnded):
            try:
                succeeded = evaluate()
            except LimitError:
                raise
            except CompileError:
                succeeded = False
            if succeeded and not scratch and edge_count == sum(len(j.edges) for j in self._open):
                return True
        rewind()
        return False

    def _checkpoint(self, snapshot: Snapshot) -> Callable[[], None]:
        edge_counts = [len(join.edges) for join in self._open]

        def rewind() -> None:
            self._restore(snapshot)
            self.on_rewind()
            for join, count in zip(self._open, edge_counts, strict=True):
                del join.edges[count:]

        return rewind

    def _restore(self, snapshot: Snapshot, kept: Container[int] = ()) -> None:
        self.narrowing.known = snapshot.known
        self.hazards.accept(snapshot.restore())
        for value in snapshot.restore_sealed(kept):
            self._spoil(value, snapshot)

    def _spoil(self, value: Any, snapshot: Snapshot) -> None:
        if id(value) in snapshot.captured:  # any function may reach it, unseen
            raise sealed_error(value)
        self.hazards.spoil(value, self._builder.locate())

    def _snapshot(self) -> Snapshot:
        roots = *self._scopes(), *self._held
        return Snapshot(self._captured.values(), roots, self.narrowing.known)

    @contextmanager
    def _opened(self, op: ir.Op, snapshot: Snapshot) -> Iterator[Join]:
        self._open.append(Join(op, snapshot))
        try:
            yield self._open[-1]
        finally:
            self._open.pop()

    def _edge(self, join: Join, result: Any) -> _Edge:
        changes, reshaped, disturbed = join.snapshot.difference()
        self.hazards.require_unchanged(join.snapshot.outer[slot.container_id] for slot in changes)
        changes[RESULT] = result
        copies: dict[int, Any] = {}
        made = []

        def frozen(value: Any) -> Any:
            """Objects made on this path may change later, on the path that did not jump."""
            if (
                id(value) in join.snapshot.outer
                or objects.kind_of(type(value)) is objects.ObjectKind.ATOM
            ):
                return value
            if (contents := objects.parts(value)) is None:
                made.append((value, constant_key(value)))
            if contents is None or callable(value):
                return value
            if id(value) not in copies:
                copy = objects.rebuilt(value, {key: frozen(v) for key, v in contents.items()})
                copies[id(value)] = stand_ins.get()[id(copy)] = copy
                if self.hazards.is_entangled(value):
                    self.hazards.entangle([copy])
            return copies[id(value)]

        kept = {s: frozen(v) for s, v in changes.items() if s.container_id != id(join.dying)}
        if join.op.opcode is opcodes.LOOP:
            del kept[RESULT]
        # A closure or an iterator goes on seeing the original of what was copied.
        held = objects.reachable([value for value, _ in made], {}) if made and copies else ()
        shared = [x for x, _ in held if id(x) in copies and objects.is_mutable(x)]
        shared += [copies[id(value)] for value in shared]
        region, known = self._builder.region, self.narrowing.known
        return _Edge(region, kept, reshaped, disturbed, made, shared, result, known)

    def _close(self, join: Join) -> Any:
        if not join.edges:
            raise PathEnded
        for edge in join.edges:
            _require_same_shape(edge.reshaped)
            for number in edge.disturbed:
                self._spoil(join.snapshot.outer[number], join.snapshot)
            self.hazards.entangle(edge.shared)
            for value, key in edge.made:
                if constant_key(value) != key:
                    self._spoil(value, join.snapshot)
        merge = Merge(self, join.snapshot, [edge.arrival for edge in join.edges])
        for edge in join.edges:
            with self._builder.inside(edge.region):
                self._builder.jump(opcodes.EXIT, join.op, merge.operands(edge.arrival))
        self.narrowing.known = joined(join.snapshot.known, (edge.known for edge in join.edges))
        result, join.op.results = self._adopt(merge, join.op, join.snapshot)
        return result

    def _adopt(self, merge: Merge, op: ir.Op, snapshot: Snapshot) -> tuple[Any, list[ir.Value]]:
        """Makes a merge's outcome the current state."""
        changes, values, copies = merge.instantiate(op)
        result = changes.pop(RESULT, None)
        self.hazards.accept(snapshot.apply(changes))
        alive: dict[int, Any] = {}
        if any(id(source) in snapshot.outer for source, _ in copies):
            roots = [result, *self._captured.values(), *self._scopes()]
            alive = {id(value): value for value, _ in objects.reachable(roots, {})}
        copy_counts = Counter(source for source, _ in {(id(s), id(c)) for s, c in copies})
        tangled = [
            pair
            for pair in copies
            if id(pair[0]) in alive
            or copy_counts[id(pair[0])] > 1
            or self.hazards.is_entangled(pair[0])
        ]
        self.hazards.entangle(value for pair in tangled for value in pair)
        for stand_in in merge.stand_ins:
            stand_ins.get()[id(stand_in)] = stand_in
            self.on_stand_in(stand_in)
        return result, values


def _varied(held: Changes, *kinds: type) -> Changes:
    """A made-up pass of a loop, which gives every variable of those kinds a new value."""
    return {
        slot: Value.of(ir.Value(promotion.common_type([getattr(value, "ir", value)])))
        for slot, value in held.items()
        if isinstance(value, kinds)
    }


def _varied_tiles(held: Changes) -> Changes:
    tiles = {slot: value for slot, value in held.items() if isinstance(value, TileOperand)}
    return {slot: x.of(ir.Value(x.ir.type, shape=x.shape)) for slot, x in tiles.items()}


def _require_same_shape(reshaped: Any) -> None:
    if reshaped is not None:
        raise reshape_error(reshaped)
