"""The interpreter's call stack: names, positions in the source, limits and errors."""

from __future__ import annotations

import ast
import builtins
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from cubelet.errors import CompileError, Error, Location
from cubelet.frontend.dependencies import Dependencies
from cubelet.frontend.explanations import explained
from cubelet.frontend.flow import Flow, Join, LimitError
from cubelet.frontend.objects import FrontEndObject
from cubelet.frontend.origins import MISSING, is_never_rebound
from cubelet.frontend.state import UNSET, LexicalScope, Unreadable
from cubelet.frontend.supervision import Supervisor
from cubelet.frontend.variants import narrowed
from cubelet.lang.functions import is_generated_code
from cubelet.lang.tensors import Tensor
from cubelet.lang.tracing import Trace
from cubelet.lang.values import TileOperand, Value, resolved

MAX_CALL_DEPTH = 32
MAX_STEPS = 100_000
MAX_OPERATIONS = 500_000


@dataclass
class Frame(FrontEndObject):
    function: FunctionType  # supplies globals and closure cells, also to what is nested in it
    name: str
    scope: LexicalScope
    node: Any  # the syntax being evaluated
    caller: Location | None
    returns: Join | None = None
    breaks: list[Join | None] = field(default_factory=list)
    continues: list[Join | None] = field(default_factory=list)


def _is_of_tiles(frame: Frame) -> bool:
    return str(frame.function.__module__).startswith("cubelet.lang.tiles.")


class CallStack(FrontEndObject):
    def __init__(self, trace: Trace, dependencies: Dependencies) -> None:
        self.trace = trace
        self.dependencies = dependencies
        self.frames: list[Frame] = []
        self.flow = Flow(trace.builder, lambda: (frame.scope for frame in self.frames))
        self.supervisor = Supervisor(self.flow.is_unconditional)
        dependencies.on_capture = self.flow.capture
        dependencies.on_reach = self.supervisor.consider
        self.flow.on_stand_in = self.supervisor.consider
        self.flow.on_rewind = self.supervisor.resume
        self._steps = self._operations = 0

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def location(self) -> Location | None:
        if not self.frames:
            return None
        # What a tile's own methods do is reported at the line that called them.
        outside = (x for x in reversed(self.frames) if not _is_of_tiles(x))
        frame = next(outside, self.frames[-1])
        node = frame.node
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        filename = frame.function.__code__.co_filename
        return Location(filename, node.lineno, frame.name, node.col_offset, end, frame.caller)

    @contextmanager
    def entered(self, frame: Frame) -> Iterator[None]:
        if len(self.frames) > MAX_CALL_DEPTH:
            raise LimitError(
                f"calls are nested past the limit of {MAX_CALL_DEPTH}. Every call is inlined, so "
                "recursion has to end on a compile-time value; otherwise write a loop"
            )
        self.frames.append(frame)
        try:
            yield
        except Exception as error:
            raise self.located(error) from self._cause(error)
        finally:
            self.frames.pop()

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise LimitError(
                f"compiling this kernel passed the limit of {MAX_STEPS:,} statements and "
                "comprehension items; unroll less, or compute the values on the host"
            )

    def count_operation(self) -> None:
        """This limit holds in functions that Python runs too, whose statements are not counted."""
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise LimitError(
                f"compiling this kernel passed the limit of {MAX_OPERATIONS:,} operations. Python "
                "unrolls every loop of a function that is not marked; mark it with @cl.func"
            )

    def check_native_effects(self) -> None:
        """Refuses what code that Python ran has done, and nothing could stop at the time."""
        self.dependencies.draws.require_none()
        self.supervisor.require_no_swallowed_refusal()

    def located(self, error: Exception) -> Error:
        """`error` as one of ours, pointing at the innermost line that the user wrote."""
        if isinstance(error, Error) and error.location is not None:
            return error
        location = self.location()
        for entry in traceback.walk_tb(error.__traceback__):
            code = entry[0].f_code
            if not is_never_rebound(entry[0].f_globals.get("__name__")) and not is_generated_code(
                code
            ):
                location = Location(code.co_filename, entry[1], code.co_name, caller=location)
        if isinstance(error, RecursionError):
            return LimitError("recursion passed Python's limit at compile time", location)
        if not isinstance(error, Error):
            return CompileError(explained(error), location)
        error.location = location
        return error

    @staticmethod
    def _cause(error: Exception) -> BaseException | None:
        return error.__cause__ if isinstance(error, (Error, RecursionError)) else error

    def load(self, name: str) -> Any:
        frame = self.frame
        if (scope := frame.scope.owner(name)) is not None:
            value = scope.variables.get(name, UNSET)
            if isinstance(value, Unreadable):
                raise CompileError(f"`{name}` {value.reason}")
            self.flow.hazards.require_unspoiled(value)
            return narrowed(value)
        if (value := self.dependencies.load(frame.function, name)) is MISSING:
            value = vars(builtins).get(name, MISSING)
        if value is MISSING:
            raise CompileError(f"name `{name}` is not defined")
        return resolved(value)

    def store(self, name: str, value: Any) -> None:
        scope = self.frame.scope.owner(name)
        if scope is None:
            raise CompileError(f"a kernel cannot assign to `{name}`, which lives outside it")
        scope.variables[name] = value
        named = (
            value.ir
            if isinstance(value, (Value, TileOperand))
            else value.buffer
            if isinstance(value, Tensor)
            else None
        )
        if named is not None and not named.name:
            named.name = name


def unsupported(node: ast.AST) -> CompileError:
    word = {
        ast.ClassDef: "class",
        ast.ImportFrom: "import",
        ast.YieldFrom: "yield",
        ast.Delete: "del",
    }.get(type(node))
    word = word or type(node).__name__.lower()
    return CompileError(f"`{word}` has no meaning in a kernel; do this outside it")
