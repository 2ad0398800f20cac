"""Watches the functions that Python runs, for what a run-time value cannot refuse by itself.

A value can refuse `bool(x)` or `str(x)`. It never hears of `type(x)`, `x is True`, or a call to
`time.time()` in a loop. So once a function that does such things comes within reach, a trace
function stops before each of them, and `questions` looks at the operands.
"""

from __future__ import annotations

import builtins
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

from cubelet.errors import CompileError
from cubelet.frontend import bytecode, objects, purity, questions
from cubelet.frontend.bytecode import Asks, Path, Question, TypeOf
from cubelet.frontend.origins import (
    is_foreign,
    is_never_rebound,
    module_of,
    package_of,
    real_globals,
)
from cubelet.frontend.variants import Variant
from cubelet.lang.functions import is_generated, is_generated_code


class Supervisor(objects.FrontEndObject):
    def __init__(self, is_unconditional: Callable[[], bool]) -> None:
        self._is_unconditional = is_unconditional
        self._is_on = self._has_functions = self._has_false_equality = False
        self._refusal: CompileError | None = None
        # A signal's handler or a finaliser may run too, and is no part of the kernel.
        self._users_code: set[CodeType] = set()
        self._has_variants = False
        self._recent_variants: dict[FrameType, Variant] = {}  # made while each frame was running

    @contextmanager
    def ready(self) -> Iterator[None]:
        """A debugger's own trace function waits for as long as ours is needed."""
        earlier = sys.gettrace()
        try:
            yield
        finally:
            if self._is_on:
                sys.settrace(earlier)

    def consider(self, value: Any) -> None:
        """Starts if `value`, which Python may now meet, makes that necessary."""
        if isinstance(value, FunctionType) and not is_never_rebound(module_of(value)):
            self._users_code.update(bytecode.nested(value.__code__))
        if type(value) is Variant:
            self._has_variants = self._has_false_equality = True
            self._join_running_functions(value)
        if self._is_on:
            return
        if not isinstance(value, FunctionType):
            self._has_false_equality |= questions.has_unreliable_equality(value)
        elif is_foreign(module_of(value)):
            codes = bytecode.nested(value.__code__)
            if module_of(value) != "dataclasses" and any(map(_foreign_questions, codes)):
                self._start()
        elif not is_never_rebound(module_of(value)) and not is_generated(value):
            self._has_functions = True
            namespace = real_globals(value.__globals__)
            if any(_is_risky(code, namespace) for code in bytecode.nested(value.__code__)):
                self._start()
        if self._has_functions and self._has_false_equality:
            self._start()

    def _join_running_functions(self, variant: Variant) -> None:
        """One that has called a marked function may get a variant back."""
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code in self._users_code:
                self._start()
                self._recent_variants[frame] = variant
                frame.f_trace, frame.f_trace_opcodes = self._on_step, True

    def _start(self) -> None:
        self._is_on = True
        sys._getframe().f_trace_opcodes = True  # Python 3.12 must be told before it is asked
        sys.settrace(self._on_call)

    def resume(self) -> None:
        """After an error that the front end has dealt with. One of ours ends the tracing."""
        self._refusal = None
        if self._is_on:
            self._start()

    def require_no_swallowed_refusal(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        module = frame.f_globals.get("__name__")
        if package_of(module) == "cubelet" or is_generated_code(frame.f_code):
            return None
        is_users = frame.f_code in self._users_code
        if not is_users and not (_foreign_questions(frame.f_code) and self._is_for_user(frame)):
            return None
        frame.f_trace = self._on_step
        frame.f_trace_opcodes = True
        return self._on_step

    def _is_for_user(self, frame: FrameType) -> bool:
        """Cubelet knows what it gives a library. A library's helpers serve what it was asked."""
        if (caller := frame.f_back) is None:
            return False
        is_interpreter = caller.f_globals.get("__name__") == "cubelet.frontend.calls"
        return is_interpreter or caller.f_code in self._users_code

    def _on_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        is_users = code in self._users_code
        if event == "opcode":
            asked = bytecode.reading(code).questions if is_users else _foreign_questions(code)
            for question in asked.get(frame.f_lasti, ()):
                if error := self._wrong_answer(question, frame, is_users):
                    self._refusal = error
                    raise error
        elif event == "exception" and is_users and _swallows_refusals(code):
            self._refusal = argument[1] if isinstance(argument[1], CompileError) else self._refusal
        return self._on_step

    def _wrong_answer(
        self, question: Question, frame: FrameType, is_users: bool
    ) -> CompileError | None:
        recent = self._recent_variants.get(frame)
        if self._has_variants and (error := questions.variant_error(question, frame, recent)):
            return error
        return questions.wrong_answer(question, frame, is_users, self._is_unconditional)


def _foreign_questions(code: CodeType) -> dict[int, list[Question]]:
    """A library's tests of identity are for its own ends, as `deepcopy`'s are."""
    if "isinstance" not in code.co_names and "__class__" not in code.co_names:
        return {}
    wanted = (
        (Asks.INSTANCE, Asks.TYPE) if "singledispatch" in code.co_qualname else (Asks.INSTANCE,)
    )
    found = bytecode.reading(code).questions.items()
    return {
        offset: kept for offset, asked in found if (kept := [x for x in asked if x.asks in wanted])
    }


def _swallows_refusals(code: CodeType) -> bool:
    """Unless it names them, and so means to."""
    is_meant = CompileError.__name__ in code.co_names or "Error" in code.co_names
    return bytecode.reading(code).catches_errors and not is_meant


def _is_risky(code: CodeType, namespace: dict[str, Any]) -> bool:
    for asks, subject, other in itertools.chain(*bytecode.reading(code).questions.values()):
        if asks is Asks.CASE:  # the first variant starts the supervision
            continue
        if asks is not Asks.CALL:
            if asks is not Asks.EQUALITY or TypeOf in (type(subject), type(other)):
                return True
        elif isinstance(subject, Path) and subject.is_global:
            root = namespace.get(subject.root, vars(builtins).get(subject.root))
            callees = questions.followed([root], subject.steps) or ()
            if any(purity.call_error(x, other is not None, False) for x in callees):
                return True
    imports = bytecode.names_used(code).imports
    return _swallows_refusals(code) or not all(map(purity.is_pure_module, imports))
