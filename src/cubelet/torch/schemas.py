"""A kernel's parameters, as an operator's schema says them."""

import inspect
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

import torch

import cubelet as cl
from cubelet.lang.functions import is_const

REQUIRED = inspect.Parameter.empty
# For a `float`, PyTorch would take a tensor too, and drop its gradient.
_KINDS = {bool: "bool", int: "SymInt", float: "Scalar", str: "str"}


class Parameter(NamedTuple):
    name: str
    kind: str
    default: Any = REQUIRED


def parameters(argument: str, kernel: Any) -> dict[str, Parameter]:
    """Those that an operator can pass. The others must have defaults, and keep them."""
    if not isinstance(kernel, cl.Kernel):
        raise cl.ArgumentError(f"argument `{argument}` is {kernel!r}; expected a @cl.kernel")
    found = {}
    for name, declared in kernel._function.signature.parameters.items():
        is_required = declared.default is REQUIRED
        implied = cl.Tensor if is_required else type(declared.default)
        kind = _kind(kernel._function.annotations.get(name, implied))
        is_named = declared.kind in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY)
        if kind and is_named and (is_required or type(declared.default) in _KINDS):
            found[name] = Parameter(name, kind, declared.default)
        elif is_required:
            raise cl.ArgumentError(
                f"argument `{argument}`: an operator cannot pass `{name}`; "
                "expected a named tensor, number, bool or str, or a default"
            )
    return found


def _kind(hint: Any) -> str | None:
    if is_const(hint):
        hint = get_args(hint)[0]
        return "int" if hint is int else _KINDS.get(hint)
    if isinstance(hint, cl.DType) and not hint.is_complex:
        return _KINDS[float if hint.is_float else bool if hint is cl.bool_ else int]
    return "Tensor" if hint is cl.Tensor else _KINDS.get(hint)


def schema(name: str, inputs: Iterable[Parameter], output_count: int) -> str:
    """None stands for a default, since a schema cannot spell them all."""
    declarations, is_optional = [], False
    for input in inputs:
        is_optional |= input.default is not REQUIRED
        form = "{kind}? {name}=None" if is_optional else "{kind} {name}"
        declarations.append(form.format(kind=input.kind, name=input.name))
    return f"{name}({', '.join(declarations)}) -> ({', '.join(['Tensor'] * output_count)})"


def unused_name(wanted: str) -> str:
    """Two kernels of one name must not become one operator."""
    stem = "kernel_" + re.sub(r"\W", "", wanted, flags=re.ASCII)
    names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    return next(name for name in names if not hasattr(torch.ops.cubelet, name))
