"""Executes statements, loops aside."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cubelet.errors import CompileError, Error
from cubelet.frontend import source
from cubelet.frontend.comparisons import negation
from cubelet.frontend.expressions import IN_PLACE, Expressions
from cubelet.frontend.frames import unsupported
from cubelet.frontend.hazards import reshape_error
from cubelet.frontend.matching import PatternMatcher
from cubelet.frontend.state import UNSET
from cubelet.frontend.variants import Variant, per_case
from cubelet.lang import messages
from cubelet.lang.matrices import Matrix
from cubelet.lang.rows import Rows
from cubelet.lang.values import DType, Line, NamedLanes, as_accumulator, is_run_time


class Statements(Expressions):
    def execute(self, statements: list[ast.stmt]) -> None:
        frame = self.frame
        outer = frame.node
        try:
            for node in statements:
                frame.node = node
                self.count_step()
                handler = getattr(self, f"_execute_{type(node).__name__}", None)
                if handler is None:
                    raise unsupported(node)
                handler(node)
                self.check_native_effects()
        except Exception as error:
            raise self.located(error) from self._cause(error)
        finally:
            frame.node = outer

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            if isinstance(value, Rows) and not any(isinstance(x, ast.Starred) for x in target.elts):
                value = value._with_length(len(target.elts))
            self._unpack(target.elts, list(value))
        else:
            _, write = self._place(target)
            write(value)

    def _unpack(self, targets: list[ast.expr], values: list[Any]) -> None:
        for position, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(values) >= len(targets) - 1:
                end = len(values) - (len(targets) - position - 1)
                values[position:end] = [values[position:end]]
        if len(values) != len(targets):
            raise CompileError(f"cannot unpack {len(values)} values into {len(targets)} targets")
        for target, value in zip(targets, values, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, value)

    def _place(self, target: ast.expr) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        """How to read and write a target, whose parts are evaluated once, here."""
        if isinstance(target, ast.Name):
            return partial(self.load, target.id), partial(self.store, target.id)
        assert isinstance(target, (ast.Attribute, ast.Subscript))
        write_owner = None
        if isinstance(target.value, (ast.Name, ast.Attribute, ast.Subscript)):
            read_owner, write_owner = self._place(target.value)
            owner = self.at(target.value, read_owner)
        else:
            owner = self.evaluate(target.value)
        if isinstance(target, ast.Subscript):
            key = self.evaluate(target.slice)
        elif isinstance(owner, NamedLanes) and target.attr in owner.NAMES:
            key = owner._lane_named(target.attr)
        else:
            read = partial(self.get_attribute, owner, target.attr)
            write = partial(self._set, setattr, owner, target.attr)
            return partial(self.at, target, read), partial(self.at, target, write)
        if isinstance(owner, (Line, Matrix)) and write_owner:  # a value: its holder gets a new one
            return partial(owner.__getitem__, key), lambda lane: write_owner(
                owner.replace(key, lane)
            )
        read, write = (
            partial(operator.getitem, owner, key),
            partial(self._set, operator.setitem, owner, key),
        )
        return partial(self.at, target, read), partial(self.at, target, write)

    def _set(self, setter: Callable[..., None], owner: Any, key: Any, value: Any) -> None:
        if type(owner) is Variant:
            with self.flow.holding(value):
                per_case(lambda case: self._set(setter, case, key, value), owner)
            return
        self.flow.hazards.require_writable(owner)
        is_shared = isinstance(owner, (np.ndarray, type, type(ast)))
        if is_shared and (is_run_time(value) or not self.flow.is_unconditional()):
            raise CompileError(
                f"this {type(owner).__name__} exists only at compile time, so the device cannot "
                "write it; use cl.local or a line such as `cl.line(0.0, 0.0, 0.0)`, or pass an "
                "array as an argument"
            )
        if isinstance(owner, dict) and key not in owner and self.flow.is_outer(owner):
            raise reshape_error(owner)
        setter(owner, key, value)

    def _execute_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _execute_Pass(self, node: ast.stmt) -> None:
        pass

    _execute_Nonlocal = _execute_Global = _execute_Pass  # these only shape the scope

    def _execute_Assign(self, node: ast.Assign) -> None:
        outer, self.self_reads = self.self_reads, source.self_reads(node)
        try:
            value = self.evaluate(node.value)
        finally:
            self.self_reads = outer
        for target in node.targets:
            self.assign(target, value)

    def _execute_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            value, annotation = self.evaluate(node.value), self.evaluate(node.annotation)
            self.assign(node.target, annotation(value) if isinstance(annotation, DType) else value)

    def _execute_AugAssign(self, node: ast.AugAssign) -> None:
        read, write = self._place(node.target)
        held = read()
        operand = self.evaluate(node.value)
        result = IN_PLACE[type(node.op)](as_accumulator(held, operand), operand)
        self.flow.hazards.require_unchanged([held])
        if result is not held or not isinstance(held, Rows):  # which has stored it already
            write(result)

    def _execute_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.store(target.id, UNSET)
            elif isinstance(target, ast.Subscript):
                del self.evaluate(target.value)[self.evaluate(target.slice)]
            else:
                raise unsupported(node)

    def _execute_If(self, node: ast.If) -> None:
        sides = (partial(self.execute, side) for side in (node.body, node.orelse))
        self.flow.branch(self.condition(node.test), *sides)

    def _execute_Match(self, node: ast.Match) -> None:
        with self.flow.holding(subject := self.evaluate(node.subject)):
            self._try_cases(node.cases, subject)

    def _try_cases(self, cases: list[ast.match_case], subject: Any) -> None:
        if not cases:
            return
        case, matcher = cases[0], PatternMatcher(self)
        matches = matcher.test(case.pattern, subject)

        def bind() -> None:
            for name, value in matcher.bindings.items():
                self.store(name, value)

        def test_guard(guard: ast.expr) -> Any:
            bind()
            return self.condition(guard)

        def run_body() -> None:
            if case.guard is None:
                bind()
            self.execute(case.body)

        if case.guard and (is_run_time(matches) or matches):
            held = {name: self.frame.scope.variables.get(name, UNSET) for name in matcher.bindings}
            # A name that is already set keeps its value where the pattern fails.
            for name, value in matcher.bindings.items():
                if held[name] is UNSET:
                    self.store(name, value)
            matches = self.flow.branch(matches, partial(test_guard, case.guard), bool)
        self.flow.branch(matches, run_body, lambda: self._try_cases(cases[1:], subject))

    def _execute_Assert(self, node: ast.Assert) -> None:
        def message() -> str | messages.Message:
            text = (
                messages.formatted(self.evaluate(node.msg)) if node.msg else ast.unparse(node.test)
            )
            return "assertion failed: " + text

        holds = self.condition(node.test)
        # `assert False` under run-time control flow says that the path is never taken.
        is_literal = isinstance(node.test, ast.Constant) and not self.flow.is_unconditional()
        if not is_run_time(holds) and not holds and not is_literal:
            text = message()
            raise CompileError(text if isinstance(text, str) else "assertion failed")
        self.flow.branch(negation(holds), lambda: messages.report("fault", message()), lambda: None)
        self.flow.assume(holds)

    def _execute_Raise(self, node: ast.Raise) -> None:
        error = self.evaluate(node.exc) if node.exc else None
        error = error() if isinstance(error, type) else error
        if isinstance(error, Error):
            raise error
        advice = "" if self.flow.is_unconditional() else "; for a check at run time, use `assert`"
        raise CompileError(f"{type(error).__name__} raised at compile time: {error}{advice}")

    def _execute_Return(self, node: ast.Return) -> None:
        assert self.frame.returns is not None
        self.flow.leave(self.frame.returns, node.value and self.evaluate(node.value))
