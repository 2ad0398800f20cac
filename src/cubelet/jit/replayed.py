"""`cl.replayed`: a call like an earlier one repeats its launches, and skips its Python."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any, TypeVar, overload

from cubelet.errors import ArgumentError, CompileError
from cubelet.frontend import Dependencies, Guards
from cubelet.frontend.origins import module_of, package_of
from cubelet.interop.dynamo import graph_break
from cubelet.jit import recording
from cubelet.jit.array import Array, borrow
from cubelet.jit.call_reader import is_frozen
from cubelet.jit.code_writer import MISS
from cubelet.jit.forms import CallBinding, CallForm
from cubelet.jit.jax_arrays import adopted, is_jax

_F = TypeVar("_F", bound=Callable[..., Any])

_MOST_FORMS = 32
_MOST_VARIADIC_INPUTS = 64


class Replayed:
    """The recordings of one function, which last while all that it reads stays the same."""

    def __init__(self, function: Any, inputs: Collection[str], any_length: bool) -> None:
        self.forms: list[Callable[..., Any]] = []  # the newest first
        self.guards: Guards | None = None  # unless there are none
        self.function, self.takes_any_length = function, any_length
        self.names: set[str] = set()  # that its code has
        is_function = type(function) is FunctionType
        self.is_ours = is_function and package_of(module_of(function)) == "cubelet"
        self._is_read = self.is_ours  # ours read nothing that changes
        self.inputs: Collection[int | str] = inputs
        if inputs:
            declared = inspect.signature(function).parameters
            kinds = [parameter.kind for parameter in declared.values()]
            if inspect.Parameter.VAR_KEYWORD not in kinds and not declared.keys() >= {*inputs}:
                raise ArgumentError(f"`inputs` must name some of {[*declared]}, not {inputs!r}")
            named = [x.name for x in declared.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
            self.inputs = {*inputs, *(n for n, name in enumerate(named) if name in inputs)}
            if any(x.kind is x.VAR_POSITIONAL and x.name in inputs for x in declared.values()):
                self.inputs |= {*range(len(named), _MOST_VARIADIC_INPUTS)}

    def forget(self) -> None:
        self.forms.clear()
        self.guards, self._is_read = None, False

    def call_anew(self, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if not self._is_read:
                dependencies = Dependencies(skips_logs=True)
                dependencies.read(self.function)
                self.guards, self._is_read = dependencies.guards() or None, True
                self.names = dependencies.users_names()
            form = CallForm(self, binding := CallBinding(args, kwargs))
        except (ArgumentError, CompileError):  # the function names what is wrong, if anything is
            form = None
        if form is None or (result := form.call(args, kwargs)) is MISS:
            return self.function(*args, **kwargs)
        if form.table or is_frozen(tuple(binding.constants)):  # else it keeps them for nothing
            self.forms[:] = [form.call, *self.forms[: _MOST_FORMS - 1]]
        return result

    def is_unchanged(self) -> bool:
        """A run that fills a memo changes it too, but the next one like it will not."""
        return self.guards is None or self.guards.hold()


def _call_with_jax(call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Results are made as Arrays, and become JAX's once their kernels are on a stream."""
    given = [*args, *kwargs.values()]
    values: list[Any] = [borrow(x) if is_jax(type(x)) else x for x in given]
    model = next(x._owner for x, old in zip(values, given, strict=True) if x is not old)
    result = call(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    def returned(array: Any) -> Any:
        as_given = next((old for x, old in zip(values, given, strict=True) if x is array), None)
        if as_given is not None:
            return as_given
        is_new = isinstance(array, Array) and kwargs.get("out") is None
        return adopted(array, model) if is_new else array

    return tuple(map(returned, result)) if type(result) is tuple else returned(result)


@overload
def replayed(function: _F, /) -> _F: ...
@overload
def replayed(*, inputs: Collection[str] = (), any_length: bool = False) -> Callable[[_F], _F]: ...
def replayed(
    function: Any = None, *, inputs: Collection[str] = (), any_length: bool = False
) -> Any:
    """Makes a host function that only allocates arrays and launches kernels cheap to call again.

    What it does may depend on its arrays' shapes, strides, types, overlap and 16-byte alignment,
    and on the values of its other arguments. It returns None, an array or a tuple of arrays.

    `inputs` names numbers that change from call to call. A new value of one repeats the same
    launches, so long as the function only compares it, does arithmetic on it, casts it with a
    dtype, and passes it to kernels. To learn that, the function is now and then run a second time,
    on stand-ins. With `any_length`, the same goes for its arrays' shapes and strides. The function
    must then treat a `cl.Array` as it does the array that it views.
    """
    if isinstance(inputs, str) or not all(isinstance(name, str) for name in inputs):
        raise ArgumentError(f"`inputs` must be a list of parameters' names, not {inputs!r}")
    if function is None:
        return functools.partial(replayed, inputs=inputs, any_length=any_length)
    replays, recorder = Replayed(function, inputs, any_length), recording.active.get
    forms = replays.forms

    @graph_break
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_outermost := recorder() is None:  # else that recording notes the launches
            if replays.guards is not None and not replays.guards.hold():
                replays.forget()
            for form in forms:
                if (result := form(args, kwargs)) is not MISS:
                    return result
        if "jax" in sys.modules and any(is_jax(type(x)) for x in (*args, *kwargs.values())):
            return _call_with_jax(call, args, kwargs)
        return replays.call_anew(args, kwargs) if is_outermost else function(*args, **kwargs)

    return call
