"""A user's kernel as an operator."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cubelet as cl
from cubelet.jit.tuning.digests import digest
from cubelet.torch import schemas
from cubelet.torch.registry import Rule, register
from cubelet.torch.schemas import REQUIRED, Parameter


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
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    forward = _Forward(kernel, names, allocate, launch)
    gradient = _Backward(forward, backward) if backward is not None else None
    # `torch.compile` keeps graphs on disk by operators' names, so the name says what they assume.
    assumed = forward.inputs, names, allocate, not launch, autocast, gradient and gradient.needed
    name = schemas.unused_name(f"{forward.name}_{digest(assumed)[:8]}")
    schema = schemas.schema(name, forward.inputs.values(), len(names))
    rule = gradient.register(f"{name}_backward") if gradient else None
    return register(schema, forward.run, forward.fake, rule, autocast=autocast)


class _Forward:
    def __init__(
        self,
        kernel: cl.Kernel,
        outputs: list[str],
        allocate: Callable[..., Any] | None,
        launch: Callable[..., Any] | None,
    ) -> None:
        declared = schemas.parameters("kernel", kernel)
        tensors = [name for name, parameter in declared.items() if parameter.kind == "Tensor"]
        required = [x for x in tensors if x not in outputs and declared[x].default is REQUIRED]
        if not outputs or not required or len(set(outputs) & set(tensors)) < len(outputs):
            raise cl.ArgumentError(
                f"argument `outputs` is {outputs}; expected some, but not all, "
                f"of the kernel's tensors {tensors}"
            )
        self.kernel, self.outputs, self.allocate, self.launch = kernel, outputs, allocate, launch
        self.name: str = kernel.__name__  # type: ignore[attr-defined]
        self.inputs = {name: x for name, x in declared.items() if name not in outputs}
        self.tensors = [name for name in tensors if name not in outputs]
        self.first_tensor = required[0]

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The inputs, which lead `arguments`. The dispatcher leaves out the last if it is None."""
        given = dict(zip(self.inputs, arguments, strict=False))
        named = {}
        for name, kind, default in self.inputs.values():
            value = given.get(name)
            if value is None and default is REQUIRED:
                raise cl.ArgumentError(f"argument `{name}` of `{self.name}` is missing")
            if value is not None and not kind:
                raise cl.ArgumentError(
                    f"argument `{name}` of `{self.name}` can only keep its default, {default!r}"
                )
            named[name] = default if value is None else value
        return named

    def launcher(
        self, kernel: cl.Kernel, inputs: dict[str, Any], first_output: Any, written: dict[str, Any]
    ) -> Any:
        if self.launch:
            sized = self.launch(kernel, *inputs.values())
            if not callable(sized) or sized is kernel:
                raise cl.ArgumentError(
                    f"`launch` returned {sized!r}; expected `kernel[...]` or `kernel.over(...)`"
                )
            return sized
        for name, x in written.items():
            if x is not None and x.numel() > first_output.numel():
                raise cl.ArgumentError(
                    f"`{name}` has {x.numel()} elements, but by default a kernel gets a unit "
                    f"for each of the {first_output.numel()} of `{self.outputs[0]}`; pass `launch`"
                )
        return kernel.over(first_output.numel())

    def new_outputs(self, inputs: dict[str, Any]) -> list[Any]:
        if not self.allocate:
            first = inputs[self.first_tensor]
            return [first.new_empty(first.shape) for _ in self.outputs]
        made = _listed(self.allocate(*inputs.values()))
        tensors = filter(torch.is_tensor, inputs.values())
        pairs = itertools.chain(itertools.product(made, tensors), itertools.combinations(made, 2))
        if (
            len(made) != len(self.outputs)
            or not all(map(torch.is_tensor, made))
            or any(itertools.starmap(torch._C._is_alias_of, pairs))
        ):
            raise cl.ArgumentError(
                f"`allocate` must return a new tensor for each of {self.outputs}"
            )
        return made

    def fake(self, *arguments: Any) -> Any:
        return _returned(self.new_outputs(self.named(arguments)))

    def run(self, *arguments: Any) -> Any:
        inputs = self.named(arguments)
        made = self.new_outputs(inputs)
        outputs = dict(zip(self.outputs, made, strict=True))
        self.launcher(self.kernel, inputs, made[0], outputs)(**_read_only(inputs), **outputs)
        return _returned(made)


class _Backward:
    """A second operator. It takes the first's inputs, its outputs, and their gradients."""

    def __init__(self, forward: _Forward, kernel: cl.Kernel) -> None:
        own = [*forward.inputs, *forward.outputs]
        if clashes := [name for name in forward.tensors + forward.outputs if _grad(name) in own]:
            raise cl.ArgumentError(
                f"argument `kernel` has a parameter `{_grad(clashes[0])}`, "
                f"which `backward` would take for the gradient of `{clashes[0]}`"
            )
        offered = [*own, *map(_grad, forward.tensors + forward.outputs)]
        declared = schemas.parameters("backward", kernel)
        for name, _, default in declared.values():
            if name not in offered and default is REQUIRED:
                raise cl.ArgumentError(
                    f"argument `backward` has a parameter `{name}`; expected any of {offered}"
                )
        self.forward, self.kernel = forward, kernel
        self.needed = [name for name in declared if name in offered]
        self.differentiated = [name for name in forward.tensors if _grad(name) in self.needed]
        self.given = [*forward.inputs, *forward.outputs, *map(_grad, forward.outputs)]
        if not self.differentiated:
            raise cl.ArgumentError(
                f"argument `backward` writes no gradient, such as `{_grad(forward.tensors[0])}`"
            )

    def register(self, name: str) -> Rule:
        forward = self.forward
        # The outputs' gradients come last, since the dispatcher would leave out a last None.
        parameters = [
            *(Parameter(x.name, f"{x.kind or 'Scalar'}?") for x in forward.inputs.values()),
            *(Parameter(x, "Tensor?") for x in forward.outputs),
            *(Parameter(_grad(x), "Tensor") for x in forward.outputs),
        ]
        schema = schemas.schema(name, parameters, len(self.differentiated))
        self.operator = register(schema, self.run, self.fake, None, autocast=False)
        return Rule(self.save, self.differentiate)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        forward = self.forward
        given = dict.fromkeys(forward.inputs) | dict(zip(forward.inputs, inputs, strict=False))
        results = zip(forward.outputs, _listed(output), strict=True)
        ctx.save_for_backward(
            *(self._kept(name, given.pop(name)) for name in forward.tensors),
            *(x if name in self.needed else None for name, x in results),
        )
        ctx.scalars = given

    def _kept(self, name: str, x: Any) -> Any:
        """Only the shape of an input that nothing reads, so that it can be freed or overwritten."""
        if x is None or name in self.needed or self.forward.launch:
            return x
        return x.new_empty(()).expand(x.shape)

    def differentiate(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        forward = self.forward
        for name, is_needed in zip(forward.inputs, ctx.needs_input_grad, strict=False):
            if is_needed and name not in self.differentiated:
                raise cl.UnsupportedError(
                    f"the backward kernel of `{forward.name}` has no `{_grad(name)}`"
                )
        tensors = [*forward.tensors, *forward.outputs, *map(_grad, forward.outputs)]
        known = dict(zip(tensors, (*ctx.saved_tensors, *grads), strict=True)) | ctx.scalars
        found = _listed(self.operator(*(known[name] for name in self.given)))
        by_input = dict(zip(self.differentiated, found, strict=True))
        return tuple(None if known[x] is None else by_input.get(x) for x in forward.inputs)

    def fake(self, *arguments: Any) -> Any:
        inputs = self.forward.named(arguments)
        absent = inputs[self.forward.first_tensor].new_empty(0)  # an operator cannot return None
        like = (absent if inputs[name] is None else inputs[name] for name in self.differentiated)
        return _returned([x.new_zeros(x.shape) for x in like])

    def run(self, *arguments: Any) -> Any:
        forward, made = self.forward, _listed(self.fake(*arguments))
        inputs, given = forward.named(arguments), dict(zip(self.given, arguments, strict=True))
        gradients = {
            _grad(name): None if inputs[name] is None else gradient
            for name, gradient in zip(self.differentiated, made, strict=True)
        }
        read = {name: x for name, x in (given | inputs).items() if name in self.needed}
        launcher = forward.launcher(
            self.kernel, inputs, given[_grad(forward.outputs[0])], gradients
        )
        launcher(**_read_only(read), **gradients)
        return _returned(made)


def _grad(name: str) -> str:
    return f"grad_{name}"


def _read_only(arguments: dict[str, Any]) -> dict[str, Any]:
    """PyTorch takes an operator at its word that it writes no input."""
    views = {name: cl.view(x) for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    for view in views.values():
        view._owner.is_writable = False
    return arguments | views


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value]


def _returned(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)
