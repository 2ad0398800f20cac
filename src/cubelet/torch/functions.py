"""How a function and its arguments pass through an operator, whose schema has no such type."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cubelet as cl

_PROCESS = os.urandom(4).hex()  # so that a graph from elsewhere finds no other function of its name
_NAMED: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_IN_GRAPHS: dict[str, Any] = {}  # which may outlive the caller's own reference
_TRACED: list[Any] = []  # for a moment, under Dynamo's lock


def name_of(function: Callable[..., Any]) -> str:
    """It serves for as long as the function lives."""
    if not torch.compiler.is_dynamo_compiling():
        return _registered(function, torch.compiler.is_compiling())
    from torch._dynamo.comptime import comptime

    comptime(_note_traced)
    return _traced_name()


def _registered(function: Callable[..., Any], is_traced: bool) -> str:
    name = f"{_PROCESS}:{id(function):x}"
    _NAMED[name] = function
    if is_traced:
        _IN_GRAPHS[name] = function
    return name


def _note_traced(context: Any) -> None:
    """Dynamo runs this as it traces. Left alone, it would guard only on a function's code."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.variables import NestedUserFunctionVariable, UserDefinedObjectVariable

    cells = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    own = context.get_local("function")._i_will_not_complain_if_bc_breaks_VariableTracker()
    found = [own := own.realize()]
    for variable in found:
        if isinstance(variable := variable.realize(), NestedUserFunctionVariable):
            # It was made in the graph, but may hold functions that were not.
            held = [cells.load_cell(x) for x in getattr(variable.closure, "items", ())]
            held += getattr(variable.defaults, "items", ())
            found += [x for x in held if not any(x is seen for seen in found)]
        elif variable.source and "__call__" in dir(variable.python_type()):
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    is_object = isinstance(own, UserDefinedObjectVariable) and own.source
    _TRACED.append(own.value if is_object else own.as_python_constant())


def _traced_name() -> str:
    return _registered(_TRACED.pop(), is_traced=True)


_traced_name._dynamo_marked_constant = True  # type: ignore[attr-defined]  # called, and never traced


def named(name: str | None) -> Any:
    if name is not None and name not in _NAMED:
        raise cl.UnsupportedError(
            "this graph calls a Python function of the process that traced it; trace it again here"
        )
    return name and _NAMED[name]


def split_arguments(arguments: Sequence[Any]) -> tuple[list[Any], list[Any], str]:
    """The tensors, the numbers, and a letter for each argument that says which it is."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    numbers = [x for x in arguments if not isinstance(x, torch.Tensor)]
    return (
        tensors,
        numbers,
        "".join(["t" if isinstance(x, torch.Tensor) else "n" for x in arguments]),
    )


def join_arguments(tensors: Sequence[Any], numbers: Sequence[Any], kinds: str) -> tuple[Any, ...]:
    remaining = {"t": iter(tensors), "n": iter(numbers)}
    return tuple(next(remaining[kind]) for kind in kinds)
