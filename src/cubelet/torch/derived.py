"""How autograd calls `kernel.backward`, for an operator with `backward="auto"`."""

from collections.abc import Sequence
from typing import Any

import torch

import cubelet as cl
from cubelet.jit.backward.kernel import AUTO, Backward
from cubelet.torch import schemas
from cubelet.torch.eager import Rule
from cubelet.torch.forward import Forward, as_list, as_return_value
from cubelet.torch.registry import register
from cubelet.torch.schemas import Parameter


class DerivedBackward:
    """A second operator. It takes the first's inputs, and a tensor like each of its outputs.

    Those at the places `given` are gradients. It returns those of the inputs that are `wanted`.
    """

    needed = AUTO

    def __init__(self, forward: Forward, saved: Sequence[str]) -> None:
        self._forward, self._saved = forward, saved
        self._kernel = Backward.of_operator(forward.kernel)
        self._names = [*forward.inputs]
        self._allocates_constants: set[tuple[int, ...]] = set()  # whatever those inputs hold

    def register(self, name: str) -> Rule:
        forward = self._forward
        parameters = [
            *(
                Parameter(f"input{n}", f"{x.kind or 'Scalar'}?")
                for n, x in enumerate(forward.inputs.values())
            ),
            *(Parameter(f"output{n}", "Tensor") for n in range(len(forward.outputs))),
            Parameter("given", "int[]"),
            Parameter("wanted", "int[]"),
        ]
        schema = schemas.schema(name, parameters, len(forward.tensors))
        self.operator = register(schema, self._run, self._fake, None, autocast=False)
        return Rule(self._save, self._differentiate)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        forward, outputs = self._forward, as_list(output)
        ctx.inputs = dict.fromkeys(self._names) | dict(zip(self._names, inputs, strict=False))
        ctx.save_for_backward(*(ctx.inputs.pop(name) for name in forward.tensors))
        ctx.outlines = [(x.shape, x.dtype, x.device) for x in outputs]
        ctx.mark_non_differentiable(*(outputs[forward.outputs.index(x)] for x in self._saved))
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        forward, outputs, given = self._forward, [], []
        inputs = dict(zip(forward.tensors, ctx.saved_tensors, strict=True)) | ctx.inputs
        for n, (grad, (shape, dtype, device)) in enumerate(zip(grads, ctx.outlines, strict=True)):
            is_whole = not (dtype.is_floating_point or dtype.is_complex)
            if grad is None or is_whole or forward.outputs[n] in self._saved:
                outputs.append(torch.empty(shape, dtype=dtype, device=device))
            else:
                outputs.append(grad.contiguous())
                given.append(n)
        wanted = [n for n, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
        if not given:
            return (None,) * len(self._names)
        found = self.operator(*map(inputs.get, self._names), *outputs, given, wanted)
        by_name = dict(zip(forward.tensors, as_list(found), strict=True))
        return tuple(by_name[x] if n in wanted else None for n, x in enumerate(self._names))

    def _fake(self, *arguments: Any) -> Any:
        """An operator gives a fixed number of tensors, so those that are not wanted are empty."""
        *_, output, _, wanted = arguments
        places = map(self._names.index, self._forward.tensors)
        made = [
            torch.empty_like(arguments[n]) if n in wanted else output.new_empty(0) for n in places
        ]
        return as_return_value(made)

    def _run(self, *arguments: Any) -> Any:
        forward, names, made = self._forward, self._names, self._fake(*arguments)
        inputs = forward.completed(arguments)
        *outputs, given, wanted = arguments[len(names) :]
        if forward.allocate and tuple(wanted) not in self._allocates_constants:
            self._require_constant_outputs(inputs, wanted)
        gradients = dict(zip(forward.tensors, as_list(made), strict=True))
        named = dict(zip([*names, *forward.outputs], [*inputs, *outputs], strict=True))
        named |= {f"grad_{forward.outputs[n]}": outputs[n] for n in given}
        named |= {f"grad_{names[n]}": gradients[names[n]] for n in wanted}
        if forward.launch:
            self._kernel.sized_as(forward.launch(forward.kernel, *inputs))(**named)
        else:
            self._kernel.over(outputs[0].numel())(**named)
        return made

    def _require_constant_outputs(self, inputs: list[Any], wanted: Sequence[int]) -> None:
        """If `allocate` is `x.clone()`, part of the gradient of `x` is outside the kernel."""
        watched = [
            x.detach().requires_grad_(n in wanted) if torch.is_tensor(x) else x
            for n, x in enumerate(inputs)
        ]
        recording = torch._C.DispatchKey.AutogradFunctionality
        with torch._C._SetExcludeDispatchKeyGuard(recording, False), torch.enable_grad():
            outputs = self._forward.new_outputs(watched)
        for name, output in zip(self._forward.outputs, outputs, strict=True):
            if output.requires_grad:
                raise cl.UnsupportedError(
                    f'`backward="{AUTO}"` differentiates only the kernel, but `allocate` computes '
                    f"`{name}` from an input; start from zeros, and add the input afterwards"
                )
        self._allocates_constants.add(tuple(wanted))
