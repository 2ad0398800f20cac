"""How autograd calls a user's backward kernel."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

import cubelet as cl
from cubelet.interop.narrow_sums import NarrowSumError
from cubelet.torch import python_passes, schemas
from cubelet.torch.eager import Rule
from cubelet.torch.forward import Forward, as_list, as_return_value
from cubelet.torch.guarded import GuardedKernel
from cubelet.torch.registry import register
from cubelet.torch.schemas import REQUIRED, Parameter


class Backward:
    """A second operator. It takes the first's inputs, its outputs, and their gradients."""

    def __init__(self, forward: Forward, kernel: Any, saved: Sequence[str] = ()) -> None:
        own = [*forward.inputs, *forward.outputs]
        if clashes := [name for name in forward.tensors + forward.outputs if _grad(name) in own]:
            raise cl.ArgumentError(
                f"argument `kernel` has a parameter `{_grad(clashes[0])}`, "
                f"which `backward` would take for the gradient of `{clashes[0]}`"
            )
        offered = [*own, *(_grad(x) for x in forward.tensors + forward.outputs if x not in saved)]
        declared = schemas.parameters("backward", kernel)
        for name, _, default in declared.values():
            if name not in offered and default is REQUIRED:
                raise cl.ArgumentError(
                    f"argument `backward` has a parameter `{name}`; expected any of {offered}"
                )
        self.forward, self.kernel, self.saved = forward, kernel, saved
        self.needed = [name for name in declared if name in offered]
        self.differentiated = [name for name in forward.tensors if _grad(name) in self.needed]
        self.ignored = [name for name in forward.outputs if _grad(name) not in self.needed]
        self.guarded = None
        if isinstance(kernel, cl.Kernel):
            written = [*map(_grad, self.differentiated)]
            self.guarded = GuardedKernel(kernel, written, only_atomics=False)
        self.given = [*forward.inputs, *forward.outputs, *map(_grad, forward.outputs)]
        if not self.differentiated:
            raise cl.ArgumentError(
                f"argument `backward` writes no gradient, such as `{_grad(forward.tensors[0])}`"
            )

    def register(self, name: str) -> Rule:
        forward = self.forward
        parameters = [
            *(Parameter(x.name, f"{x.kind or 'Scalar'}?") for x in forward.inputs.values()),
            *(Parameter(x, "Tensor?") for x in forward.outputs),
            *(Parameter(_grad(x), "Tensor?") for x in forward.outputs),
        ]
        schema = schemas.schema(name, parameters, len(self.differentiated))
        self.operator = register(schema, self.run, self.fake, None, autocast=False)
        return Rule(self.save, self.differentiate)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        forward = self.forward
        given = dict.fromkeys(forward.inputs) | dict(zip(forward.inputs, inputs, strict=False))
        results = zip(forward.outputs, as_list(output), strict=True)
        ctx.save_for_backward(
            *(self._kept(name, given.pop(name)) for name in forward.tensors),
            *(x if name in self.needed else None for name, x in results),
        )
        ctx.scalars = given
        if self.saved:
            ctx.mark_non_differentiable(
                *(as_list(output)[forward.outputs.index(x)] for x in self.saved)
            )
        if self.ignored:  # to tell a gradient that never arrived from one of zeros
            ctx.set_materialize_grads(False)
            ctx.outlines = [(x.shape, x.dtype, x.device) for x in as_list(output)]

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
        if self.ignored:
            self._fill_in(known, ctx.outlines)
        found = as_list(self.operator(*(known[name] for name in self.given)))
        by_input = dict(zip(self.differentiated, found, strict=True))
        return tuple(None if known[x] is None else by_input.get(x) for x in forward.inputs)

    def _fill_in(self, known: dict[str, Any], outlines: list[Any]) -> None:
        """Zeros for the absent gradients that the kernel reads, and the size of the launch."""
        outputs = self.forward.outputs
        for name, (shape, dtype, device) in zip(outputs, outlines, strict=True):
            if known[_grad(name)] is not None:
                continue
            if name not in self.ignored:
                known[_grad(name)] = torch.zeros(shape, dtype=dtype, device=device)
            elif name == outputs[0] and known[name] is None:
                known[name] = torch.empty((), dtype=dtype, device=device).expand(shape)

    def _require_zeros(self, name: str, grad: Any) -> None:
        """Only values can tell: a compiled graph passes zeros for an output that was not used."""
        message = (
            f"a gradient arrived for the output `{name}` of `{self.forward.name}`, but its "
            f"backward kernel has no `{_grad(name)}`. Add that parameter, or detach the output"
        )
        if grad.is_cuda and torch.cuda.is_current_stream_capturing():  # the host cannot wait
            torch._assert_async(~grad.any(), message)
        elif grad.any():
            raise cl.UnsupportedError(message)

    def fake(self, *arguments: Any) -> Any:
        inputs = self.forward.named(arguments)
        first, like = inputs[self.forward.first_tensor], map(inputs.get, self.differentiated)
        # An operator cannot return None.
        return as_return_value(
            [first.new_empty(0) if x is None else x.new_zeros(x.shape) for x in like]
        )

    def run(self, *arguments: Any) -> Any:
        forward, made = self.forward, as_list(self.fake(*arguments))
        inputs = forward.named(arguments)
        given = dict(zip_longest(self.given, arguments))  # the dispatcher leaves out a last None
        for name in self.ignored:
            if name not in self.saved and given[_grad(name)] is not None:
                self._require_zeros(name, given[_grad(name)])
        gradients = {
            _grad(name): None if inputs[name] is None else gradient
            for name, gradient in zip(self.differentiated, made, strict=True)
        }
        read = {name: x for name, x in (given | inputs).items() if name in self.needed}
        if self.guarded is None:
            python_passes.call(self.kernel, read, gradients)
            return as_return_value(made)
        first = forward.outputs[0]
        like_first = given[first] if given[_grad(first)] is None else given[_grad(first)]
        units = like_first.numel()
        forward.require_enough_units(units, gradients)
        launcher, is_own = forward.launcher(self.kernel, self.guarded, inputs.values(), units)
        try:
            self.guarded.launch(launcher, is_own, read, gradients)
        except NarrowSumError:
            return self.run(*arguments)
        return as_return_value(made)


def _grad(name: str) -> str:
    return f"grad_{name}"
