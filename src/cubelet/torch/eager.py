"""Eager calls skip PyTorch's dispatcher, which would cost more than all the rest of a call."""

import atexit
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

import cubelet as cl
from cubelet.torch import autocast

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, NoneType})  # of a tensor that may be absent
# By a schema's name for a type, the classes that the dispatcher would pass on as they are.
_CLASSES = {
    "Tensor": PLAIN - {NoneType},
    "List[int]": {list, tuple, torch.Size},
    "List[Tensor]": {list, tuple},
    "List[number]": {list, tuple},
    "int": {int},
    "float": {float},
    "bool": {bool},
    "number": {bool, int, float, complex},
    "str": {str},
}
# This thread's hooks for the tensors that autograd saves, as under checkpointing, or None.
saving_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


class Rule(NamedTuple):
    """How autograd differentiates an operator."""

    save: Callable[..., None] | None
    backward: Callable[..., Any]


def is_watched() -> Any:
    """Whether a tracer, a mode or a transform needs to see this thread's operators."""
    return (
        is_dynamo_compiling()
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _python_dispatch._is_in_torch_dispatch_mode  # also for those that run before dispatch
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_transformed(grad: Any) -> bool:
    """Whether a backward pass is batched or in forward mode, although its forward pass was not."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not is_dynamo_compiling() and torch._C._functorch.is_legacy_batchedtensor(grad)


def is_usual_backward(grad: Any, a: Any, b: Any) -> bool:
    """Whether nothing watches or differentiates it, so that one replay may give all gradients."""
    return not (is_watched() or is_grad_enabled()) and {type(grad), type(a), type(b)} <= PLAIN


def attempt(name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """None if it refuses. The dispatcher then mends the arguments, or says what is wrong."""
    try:
        if not profiler._is_profiler_enabled:
            return function(*args)
        with profiled(name, args):
            return function(*args)
    except cl.OutOfMemoryError as error:  # programs that search for a batch size expect PyTorch's
        raise torch.OutOfMemoryError(str(error)) from error
    except (cl.ArgumentError, RuntimeError):
        return None


def profiled(name: str, args: Sequence[Any]) -> Any:
    """A range that `torch.profiler` shows as it does an operator."""
    return torch._C._profiler._RecordFunctionFast(name, [*filter(torch.is_tensor, args)])


def skip_dispatcher(
    operator: Any,
    run: Callable[..., Any],
    rule: Rule,
    *,
    narrows: bool,
    composite: Callable[..., Any] | None = None,
) -> None:
    """Makes the operator call `run` itself, where the dispatcher would only come to the same.

    It stays the object that PyTorch made, so compiled graphs take this way too. If the dispatcher
    runs a `composite`, so does this under hooks: a checkpoint's two calls must save the same.
    """
    name, dispatch, apply = operator.name(), operator._op, _recording(operator, run, rule)
    parameters = _Parameters(operator._schema)
    if any(str(x.type) == "List[Tensor]" for x in operator._schema.arguments):
        apply = dispatch  # which alone shows autograd the tensors in a list

    @cl.graph_break
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_watched():
            flat = parameters.flat(args, kwargs) if kwargs else args
            if (absent := parameters[tuple(map(type, flat))]) is not None:
                flat += absent
                if narrows and _is_any_autocast_enabled():
                    flat = tuple(map(autocast.narrowed_once, flat))
                function = run
                if is_grad_enabled() and _any_requires_grad(*flat):
                    function = composite if composite and saving_hooks() else apply
                if (result := attempt(name, function, flat)) is not None:
                    return result
        require_dense(name, *args, *kwargs.values())
        return dispatch(*args, **kwargs)

    operator._op = call


def require_dense(name: str, *args: Any) -> None:
    for x in args:
        if isinstance(x, torch.Tensor) and not is_dense(x):
            raise cl.ArgumentError(f"`{name}` takes no sparse or nested tensor; make it dense")


def is_dense(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


class _Parameters(dict[tuple[type, ...], tuple[None, ...] | None]):
    """By a call's classes: the defaults that complete it, or None if it is for the dispatcher."""

    def __init__(self, schema: Any) -> None:
        self._names = [x.name for x in schema.arguments]
        self._types = [str(x.type) for x in schema.arguments]
        self._required = sum(not x.has_default_value() for x in schema.arguments)

    def __missing__(self, classes: tuple[type, ...]) -> tuple[None, ...] | None:
        if not self._required <= len(classes) <= len(self._types):
            return None
        if not all(map(_fits, classes, self._types)):
            return None
        return self.setdefault(classes, (None,) * (len(self._types) - len(classes)))

    def flat(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """One for each parameter. It is empty if the names do not fit."""
        rest = self._names[len(args) :]
        return (*args, *map(kwargs.get, rest)) if kwargs.keys() <= set(rest) else ()


def _fits(given: type, declared: str) -> bool:
    if declared.startswith("Optional["):
        return given is NoneType or _fits(given, declared[len("Optional[") : -1])
    return given in _CLASSES[declared]


def _recording(operator: Any, run: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    """`run` as a node of autograd's graph."""
    save, backward = rule

    def forward(ctx: Any, *args: Any) -> Any:
        result = run(*args)
        if save:
            save(ctx, args, result)
        return result

    return autograd_node(operator.name(), forward, backward)


def autograd_node(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """What applies a `torch.autograd.Function` with those methods, where nothing is watching."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name, (torch.autograd.Function,), methods)
    # `Function.apply` itself only prepares for transforms, and there are none here.
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


@atexit.register
def _let_autograd_finish() -> None:
    """A GPU's autograd thread may still need the GIL, to drop tensors, after `backward` returns.

    If it first gets the GIL while Python is finalising, it is ended, and C++ aborts the process.
    """
    if torch.cuda.is_initialized():
        time.sleep(0.01)
