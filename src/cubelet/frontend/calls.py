"""Makes the calls that Python runs, having seen to it that their effects will be known."""

from __future__ import annotations

import ast
import operator
import time
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from functools import partial, reduce
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from cubelet.frontend import callees, comparisons, purity
from cubelet.frontend.bytecode import LOOKUPS, names_used
from cubelet.frontend.frames import CallStack
from cubelet.frontend.hazards import reshape_error, sealed_error
from cubelet.frontend.origins import is_never_rebound, module_of, package_of
from cubelet.frontend.sealed import is_unknowable
from cubelet.frontend.state import within_reach
from cubelet.frontend.type_tests import Disguised, is_instance, type_of
from cubelet.frontend.variants import Variant, per_case
from cubelet.lang.choices import Choice, for_member
from cubelet.lang.functions import DeviceFunction
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType, Value, is_run_time, resolved

# These hide no code that has not been watched already.
_COMMON = frozenset({Value, int, bool, str, type(None), DType, DeviceFunction, Tensor})
_BY_IDENTITY = (id, hash, set, frozenset, Counter)
# What Python would answer by itself for a run-time value, if it were left to `map` and its like.
_QUESTIONS: dict[int, Callable[..., Any]] = {
    id(type): type_of,
    id(isinstance): is_instance,
    id(operator.is_): comparisons.COMPARISONS[ast.Is],
    id(operator.is_not): comparisons.COMPARISONS[ast.IsNot],
}


class Calls(CallStack):
    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A marked function comes back to us through the trace."""
        given = (*args, *kwargs.values())
        if any(type(x) is Variant for x in given) and not _takes_variants(callee):
            return per_case(partial(self._call_flat, len(args), tuple(kwargs)), callee, *given)
        choice = next((x for x in given if isinstance(x, Choice)), None)
        if choice is not None and _needs_real_members(callee):
            return for_member(
                choice,
                lambda member: self.call(
                    callee,
                    [member if x is choice else x for x in args],
                    {name: member if x is choice else x for name, x in kwargs.items()},
                ),
            )
        receiver = (
            callee.__self__ if isinstance(callee, (MethodType, BuiltinFunctionType)) else None
        )
        for value in (callee, receiver, *given):
            if type(value) not in _COMMON:
                self.dependencies.watch(value)
                self.require_fresh(value)
        self.flow.hazards.require_unspoiled(callee, *given)
        if not (is_ours := _is_ours(callee)):
            self._require_known(callee, receiver, given)
        size = len(receiver) if isinstance(receiver, (list, dict, set)) else None
        if isinstance(receiver, dict) and args:
            args = [comparisons.as_key(args[0], receiver), *args[1:]]
        elif not _is_marked(callee) and not _tests_identity(callee):
            args = [callees.as_argument(arg) for arg in args]
        if _applies_functions(callee):
            args = [_QUESTIONS.get(id(x), x) for x in args]
            kwargs = {name: _QUESTIONS.get(id(x), x) for name, x in kwargs.items()}
        result = _QUESTIONS.get(id(callee), callees.extended(callee))(*args, **kwargs)
        if isinstance(receiver, Sized) and size is not None and size != len(receiver):
            self.flow.hazards.require_writable(receiver)
            if self.flow.is_outer(receiver):
                raise reshape_error(receiver)
        if hasattr(type(callee), "cache_info") and not is_never_rebound(callee.__module__):
            self.flow.capture(result)  # the next call gives the same object
        elif isinstance(result, ModuleType):
            self.dependencies.watch(result)
        elif not is_ours and purity.is_setting(callee) and not any(map(is_run_time, given)):
            self.dependencies.ask_again(partial(callee, **kwargs) if kwargs else callee, args)
        self.flow.hazards.require_unchanged(within_reach(callee, *given))
        self.check_native_effects()
        return resolved(result)

    def _call_flat(self, count: int, keywords: tuple[str, ...], callee: Any, *given: Any) -> Any:
        return self.call(callee, given[:count], dict(zip(keywords, given[count:], strict=True)))

    def _require_known(self, callee: Any, receiver: Any, given: Sequence[Any]) -> None:
        name = callee.__name__ if type(callee) is BuiltinFunctionType else ""
        if (callee is getattr or callee is hasattr) and len(given) > 1:
            self.dependencies.read_attribute(*given[:2])
        if name in LOOKUPS and isinstance(receiver, Sized):
            whole = [receiver] * (name != "pop")
            searched = list(dict.keys(receiver)) if isinstance(receiver, dict) else whole
            comparisons.require_no_lookup_by_identity([*given[:1], *searched])
        elif any(callee is builtin for builtin in _BY_IDENTITY):
            comparisons.require_no_lookup_by_identity(given)
        # A kernel that reads the clock itself cannot mean the time of its compilation.
        is_once = self.flow.is_unconditional() and receiver is not time
        if error := purity.call_error(callee, bool(given), is_once):
            raise error
        for passed_on in (x for x in given if callable(x) and not isinstance(x, type)):
            if error := purity.call_error(passed_on, True, is_once):
                raise error

    def require_fresh(self, value: Any) -> None:
        """Refuses to touch what cannot be put back as it was before run-time control flow."""
        if (hasattr(type(value), "__next__") or is_unknowable(value)) and self.flow.is_outer(value):
            raise sealed_error(value)


def _function_of(callee: Any) -> Any:
    return callee.__func__ if isinstance(callee, MethodType) else callee


def _is_ours(callee: Any) -> bool:
    function = _function_of(callee)
    if isinstance(function, FunctionType):
        return package_of(module_of(function)) == "cubelet"
    return isinstance(function, (DeviceFunction, DType))


def _is_marked(callee: Any) -> bool:
    return isinstance(_function_of(callee), DeviceFunction)


def _applies_functions(callee: Any) -> bool:
    is_itertools = isinstance(callee, type) and callee.__module__ == "itertools"
    return is_itertools or any(callee is x for x in (map, filter, sorted, partial, reduce))


def _takes_variants(callee: Any) -> bool:
    """Whether it knows of them, or usually only stores them. Others get one case at a time."""
    is_constructor = isinstance(callee, type) and not is_never_rebound(callee.__module__)
    is_container = type(callee) is BuiltinFunctionType and type(callee.__self__) in (list, dict)
    is_ours = _is_marked(callee) or isinstance(callee, Disguised)
    is_builtin = any(callee is x for x in (isinstance, type, dict, setattr))
    return is_constructor or is_container or is_ours or is_builtin


def _tests_identity(callee: Any) -> bool:
    function = _function_of(callee)
    is_users = isinstance(function, FunctionType) and not is_never_rebound(module_of(function))
    return is_users and names_used(function.__code__).tests_identity


def _needs_real_members(callee: Any) -> bool:
    """Whether Python, in making this call, could tell a run-time enum from a member."""
    return _tests_identity(callee) or any(callee is x for x in (str, repr, format, print))
