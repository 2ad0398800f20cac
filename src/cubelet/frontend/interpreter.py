"""Inlines functions. This is the top of the interpreter, and the front end's entry."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import Parameter
from types import FunctionType
from typing import Any

from cubelet.errors import CompileError, Error, Location
from cubelet.frontend import objects, source
from cubelet.frontend.dependencies import Dependencies
from cubelet.frontend.flow import Join, PathEnded
from cubelet.frontend.frames import Frame
from cubelet.frontend.loops import Loops
from cubelet.frontend.state import LexicalScope, stand_ins
from cubelet.frontend.type_tests import Disguised
from cubelet.lang import tracing
from cubelet.lang.functions import DeviceFunction, is_const
from cubelet.lang.values import DType, is_run_time, resolved


def compile_call(
    trace: tracing.Trace,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    dependencies: Dependencies | None = None,
    constants: Sequence[Any] = (),
) -> Any:
    """Appends the code of one call to the trace's builder, and returns the call's value.

    `constants` are the objects among the arguments that are the caller's own, and not copies.
    """
    assert isinstance(function, DeviceFunction)
    interpreter = _Interpreter(trace, dependencies or Dependencies())
    trace.inline, trace.is_unconditional = interpreter.inline, interpreter.flow.is_unconditional
    trace.repeatedly = interpreter.flow.repeatedly
    outer = trace.builder.locate

    def locate() -> Location | None:
        interpreter.count_operation()
        return interpreter.location() or outer()

    trace.builder.locate = locate
    token = stand_ins.set({})
    try:
        with trace.active(), interpreter.supervisor.ready(), suppress(PathEnded):
            for constant in constants:
                interpreter.flow.capture(constant)
            interpreter.dependencies.take_arguments([*args, *kwargs.values()])
            return interpreter.inline(function, args, kwargs)
    except Error as error:
        code = function.function.__code__
        error.location = error.location or Location(
            code.co_filename, code.co_firstlineno, code.co_name
        )
        # The error holds the kernel's own chain of calls, which the interpreter's would bury.
        raise error.with_traceback(None) from error.__cause__
    finally:
        trace.builder.locate = outer
        stand_ins.reset(token)


@dataclass(frozen=True, eq=False)
class _Code(objects.FrontEndObject):
    node: source.FunctionNode
    function: FunctionType  # the marked function that it is, or is written in
    signature: inspect.Signature
    annotations: dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class _Closure(Disguised):
    """A function or lambda that is defined inside device code."""

    code: _Code
    scope: LexicalScope
    defaults: tuple[Any, ...]  # which the signature has too, where no snapshot would look

    python_type = FunctionType

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return tracing.in_kernel().inline(self, args, kwargs)

    def __repr__(self) -> str:
        return f"the function of line {self.code.node.lineno}"


class _Interpreter(Loops):
    def inline(
        self, callee: DeviceFunction | _Closure, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(callee, _Closure):
            code, parent = callee.code, callee.scope
        else:
            node = source.definition(callee)
            self.dependencies.enter(callee)
            code, parent = _Code(node, callee.function, callee.signature, callee.annotations), None
        name = getattr(code.node, "name", "<lambda>")
        try:
            bound = code.signature.bind(*map(resolved, args), **kwargs)
        except TypeError as error:
            raise CompileError(f"{name}(): {error}") from None
        bound.apply_defaults()
        scope = LexicalScope(source.assigned_names(code.node), parent)
        for parameter, value in bound.arguments.items():
            annotation = code.annotations.get(parameter)
            if is_const(annotation) and is_run_time(value):
                raise CompileError(f"`{parameter}` of {name}() is a cl.Const, but gets {value!r}")
            scope.variables[parameter] = _as_annotated(value, annotation)
        caller = self.trace.builder.locate()
        with self.entered(Frame(code.function, name, scope, code.node, caller)):
            result = self._run(code.node)
            self.check_native_effects()
            if len(self.frames) == 1:  # what no statement was seen to do
                self.flow.hazards.require_unchanged()
            return _as_annotated(result, code.annotations.get("return"))

    def _run(self, node: source.FunctionNode) -> Any:
        if isinstance(node, ast.Lambda):
            return self.evaluate(node.body)

        def body(returns: Join | None) -> Any:
            self.frame.returns = returns
            last = node.body[-1]
            if not isinstance(last, ast.Return):
                return self.execute(node.body)
            self.execute(node.body[:-1])
            return last.value and self.evaluate(last.value)

        if source.returns_early(node):
            return self.flow.block(body, dying=self.frame.scope.variables)
        return body(None)

    def _evaluate_Lambda(self, node: source.FunctionNode) -> _Closure:
        arguments = node.args
        positional = [(arg, Parameter.POSITIONAL_ONLY) for arg in arguments.posonlyargs]
        positional += [(arg, Parameter.POSITIONAL_OR_KEYWORD) for arg in arguments.args]  # type: ignore[misc]
        defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
        declared: list[tuple[ast.arg | None, Any, ast.expr | None]] = [
            *(
                (arg, kind, default)
                for (arg, kind), default in zip(positional, defaults, strict=True)
            ),
            (arguments.vararg, Parameter.VAR_POSITIONAL, None),
            *(
                (arg, Parameter.KEYWORD_ONLY, default)
                for arg, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            ),
            (arguments.kwarg, Parameter.VAR_KEYWORD, None),
        ]
        parameters = [
            Parameter(arg.arg, kind, default=self.evaluate(default) if default else Parameter.empty)
            for arg, kind, default in declared
            if arg
        ]
        annotated = {arg.arg: arg.annotation for arg, _, _ in declared if arg}
        annotated["return"] = getattr(node, "returns", None)
        annotations = {name: self.evaluate(hint) for name, hint in annotated.items() if hint}
        code = _Code(node, self.frame.function, inspect.Signature(parameters), annotations)
        return _Closure(code, self.frame.scope, tuple(x.default for x in parameters))

    def _execute_FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators: list[Callable[..., Any]] = [self.evaluate(d) for d in node.decorator_list]
        function: Any = self._evaluate_Lambda(node)
        for decorator in reversed(decorators):
            function = self.call(decorator, [function], {})
        self.store(node.name, function)


def _as_annotated(value: Any, annotation: Any) -> Any:
    return annotation(value) if isinstance(annotation, DType) else value
