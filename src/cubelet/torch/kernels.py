"""A user's kernel as an operator."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch

import cubelet as cl
from cubelet.lang.functions import is_const
from cubelet.torch.registry import register

_GRADIENT = "grad_"
_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}


def operator(
    kernel: cl.Kernel,
    backward: cl.Kernel | None = None,
    *,
    outputs: Sequence[str] = ("out",),
    allocate: Callable[..., Any] | None = None,
    launch: Callable[..., Callable[..., None]] | None = None,
    autocast: bool = False,
) -> Any:
    """A PyTorch operator that takes the kernel's other parameters, and returns its `outputs`.

    `allocate(*inputs)` makes the outputs; by default each is shaped as the first tensor is.
    `launch(kernel, *inputs)` gives a kernel its sizes; by default, a unit for each element of the
    first output. `backward` names any of the kernel's parameters that it needs, `grad_NAME` for
    an output's gradient, and `grad_NAME` for each input's that it writes, which starts as zeros.
    """
    wrapped = _Wrapped(
        kernel, backward, [outputs] if isinstance(outputs, str) else outputs, allocate, launch
    )
    return wrapped.register(autocast)


class _Wrapped:
    def __init__(
        self,
        kernel: cl.Kernel,
        backward: cl.Kernel | None,
        outputs: Sequence[str],
        allocate: Callable[..., Any] | None,
        launch: Callable[..., Any] | None,
    ) -> None:
        self.kernel, self.backward, self.outputs = kernel, backward, list(outputs)
        self.allocate, self.launch = allocate, launch
        declared = _declarations("kernel", kernel)
        tensors = [name for name, text in declared.items() if text.startswith("Tensor ")]
        if not outputs or not set(outputs) < set(tensors):
            raise cl.ArgumentError(
                f"argument `outputs` is {self.outputs}; expected some, but not all, "
                f"of the kernel's tensors {tensors}"
            )
        self.inputs = {name: text for name, text in declared.items() if name not in outputs}
        self.tensors = [name for name in tensors if name not in outputs]
        self.needed = list(_declarations("backward", backward)) if backward else []
        gradients = {_GRADIENT + name: name for name in tensors if _GRADIENT + name not in declared}
        if unknown := set(self.needed) - declared.keys() - gradients.keys():
            raise cl.ArgumentError(
                f"argument `backward` has a parameter `{min(unknown)}`; "
                f"expected any of {[*declared, *gradients]}"
            )
        self.differentiated = [
            x for x in self.tensors if gradients.get(_GRADIENT + x) and _GRADIENT + x in self.needed
        ]
        if backward and not self.differentiated:
            raise cl.ArgumentError(
                f"argument `backward` writes no gradient, such as `{_GRADIENT}{self.tensors[0]}`"
            )

    def register(self, autocast: bool) -> Any:
        self.name = _unused_name(self.kernel.__name__)  # type: ignore[attr-defined]
        inputs = list(self.inputs.values())
        if self.backward:
            given = [f"Tensor? {name}, Tensor {_GRADIENT}{name}" for name in self.outputs]
            plain = [text.partition("=")[0] for text in inputs]
            schema = _schema(
                _unused_name(f"{self.name}_backward"), plain + given, len(self.differentiated)
            )
            self.gradients = register(
                schema, self.run_backward, self.fake_backward, None, None, autocast=False
            )
        differentiate = self.differentiate if self.backward else None
        schema = _schema(self.name, inputs, len(self.outputs))
        return register(schema, self.run, self.fake, self.save, differentiate, autocast=autocast)

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out what has its default."""
        defaults = self.kernel._function.signature.parameters
        return {name: defaults[name].default for name in self.inputs} | dict(
            zip(self.inputs, inputs, strict=False)
        )

    def launcher(self, kernel: Any, named: dict[str, Any], first_output: Any) -> Any:
        if self.launch:
            return self.launch(kernel, *(named[name] for name in self.inputs))
        return kernel.over(first_output.numel())

    def fake(self, *inputs: Any) -> Any:
        named = self.named(inputs)
        if not self.allocate:
            model = named[self.tensors[0]]
            return _returned([model.new_empty(model.shape) for _ in self.outputs])
        made = _listed(self.allocate(*named.values()))
        if len(made) != len(self.outputs) or not all(map(torch.is_tensor, made)):
            raise cl.ArgumentError(
                f"`allocate` must return a new tensor for each of {self.outputs}"
            )
        return _returned(made)

    def run(self, *inputs: Any) -> Any:
        named, made = self.named(inputs), _listed(self.fake(*inputs))
        results = dict(zip(self.outputs, made, strict=True))
        self.launcher(self.kernel, named, made[0])(**named, **results)
        return _returned(made)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        named = self.named(inputs)
        results = zip(self.outputs, _listed(output), strict=True)
        kept = [x if name in self.needed else None for name, x in results]
        ctx.save_for_backward(*(named[name] for name in self.tensors), *kept)
        ctx.scalars = {name: x for name, x in named.items() if name not in self.tensors}

    def differentiate(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        for name, is_needed in zip(self.inputs, ctx.needs_input_grad, strict=False):
            if is_needed and name not in self.differentiated:
                raise cl.UnsupportedError(
                    f"the backward kernel of `{self.name}` has no `{_GRADIENT}{name}`"
                )
        saved = dict(zip(self.tensors + self.outputs, ctx.saved_tensors, strict=True)) | ctx.scalars
        pairs = zip(map(saved.get, self.outputs), grads, strict=True)
        found = self.gradients(*map(saved.get, self.inputs), *itertools.chain(*pairs))
        return tuple(
            map(dict(zip(self.differentiated, _listed(found), strict=True)).get, self.inputs)
        )

    def fake_backward(self, *arguments: Any) -> Any:
        named = self.named(arguments)
        return _returned([named[x].new_zeros(named[x].shape) for x in self.differentiated])

    def run_backward(self, *arguments: Any) -> Any:
        names = [*self.inputs, *(prefix + x for x in self.outputs for prefix in ("", _GRADIENT))]
        named, made = (
            dict(zip(names, arguments, strict=True)),
            _listed(self.fake_backward(*arguments)),
        )
        named |= {_GRADIENT + name: x for name, x in zip(self.differentiated, made, strict=True)}
        launch = self.launcher(self.backward, named, named[_GRADIENT + self.outputs[0]])
        launch(**{name: named[name] for name in self.needed})
        return _returned(made)


def _declarations(argument: str, kernel: Any) -> dict[str, str]:
    """Each parameter, as a schema says it. Others, which must have defaults, keep those."""
    if not isinstance(kernel, cl.Kernel):
        raise cl.ArgumentError(f"argument `{argument}` is {kernel!r}; expected a @cl.kernel")
    declared = {}
    for name, parameter in kernel._function.signature.parameters.items():
        has_default = parameter.default is not parameter.empty
        hint = kernel._function.annotations.get(
            name, type(parameter.default) if has_default else cl.Tensor
        )
        kind = _schema_type(hint)
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if kind and is_named and not (has_default and type(parameter.default) not in _SCHEMA_TYPES):
            declared[name] = f"{kind} {name}" + f"={parameter.default!r}" * has_default
        elif not has_default:
            raise cl.ArgumentError(
                f"argument `{argument}`: an operator cannot pass `{name}`; "
                "expected a named tensor, number, bool or str, or a default"
            )
    return declared


def _schema_type(hint: Any) -> str | None:
    if is_const(hint):
        hint = get_args(hint)[0]
        return "int" if hint is int else _SCHEMA_TYPES.get(hint)
    if isinstance(hint, cl.DType) and not hint.is_complex:
        return "float" if hint.is_float else "bool" if hint is cl.bool_ else "SymInt"
    return "Tensor" if hint is cl.Tensor else _SCHEMA_TYPES.get(hint)


def _schema(name: str, inputs: list[str], output_count: int) -> str:
    return f"{name}({', '.join(inputs)}) -> ({', '.join(['Tensor'] * output_count)})"


def _unused_name(wanted: str) -> str:
    """Two kernels of one name must not become one operator."""
    stem = re.sub(r"\W|^_", "", wanted, flags=re.ASCII) or "kernel"
    names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    return next(name for name in names if not hasattr(torch.ops.cubelet, name))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value]


def _returned(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)
