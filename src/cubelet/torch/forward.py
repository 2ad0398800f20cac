"""How an operator calls a user's kernel."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

import cubelet as cl
from cubelet.interop.narrow_sums import NarrowSumError
from cubelet.torch import python_passes, schemas
from cubelet.torch.guarded import GuardedKernel
from cubelet.torch.schemas import REQUIRED

_ROW_MAJOR = torch.contiguous_format


class Forward:
    def __init__(
        self,
        kernel: Any,
        outputs: list[str],
        allocate: Callable[..., Any] | None,
        launch: Callable[..., Any] | None,
        writes: Sequence[str] = (),
    ) -> None:
        declared = schemas.parameters("kernel", kernel)
        tensors = [name for name, parameter in declared.items() if parameter.kind == "Tensor"]
        required = [x for x in tensors if x not in outputs and declared[x].default is REQUIRED]
        if (
            not (outputs or writes)
            or not required
            or len(set(outputs) & set(tensors)) < len(outputs)
        ):
            raise cl.ArgumentError(
                f"argument `outputs` is {outputs}; expected some, but not all, "
                f"of the kernel's tensors {tensors}"
            )
        self.kernel, self.outputs, self.allocate, self.launch = kernel, outputs, allocate, launch
        self.name: str = kernel.__name__
        self.inputs = {name: x for name, x in declared.items() if name not in outputs}
        self.tensors = [name for name in tensors if name not in outputs]
        self.first_tensor = required[0]
        if not set(writes) <= set(self.tensors):
            raise cl.ArgumentError(
                f"argument `writes` is {[*writes]}; expected some of the inputs {self.tensors}"
            )
        self.writes, self._guarded = writes, None
        if isinstance(kernel, cl.Kernel):
            if not (outputs or launch):
                raise cl.ArgumentError("a kernel with no `outputs` needs `launch`")
            self._guarded = GuardedKernel(kernel, [*outputs, *writes], only_atomics=True)
        names = [*self.inputs]
        self._first = names.index(self.first_tensor)
        # The schema lets these be None: the first that has a default, and all after it.
        defaults = itertools.dropwhile(lambda x: x.default is REQUIRED, self.inputs.values())
        self._optional = [(names.index(x.name), x) for x in defaults]
        order = operator.itemgetter(*map([*names, *outputs].index, declared))
        self._in_order = order if self._guarded and not writes and kernel._plain_arity > 0 else None

    def completed(self, arguments: Sequence[Any]) -> list[Any]:
        """The inputs, which lead `arguments`. The dispatcher leaves out the last if it is None."""
        count = len(self.inputs)
        inputs = [*arguments[:count], *[None] * (count - len(arguments))]
        for position, (name, kind, default) in self._optional:
            if inputs[position] is None:
                if default is REQUIRED:
                    raise cl.ArgumentError(f"argument `{name}` of `{self.name}` is missing")
                inputs[position] = default
            elif not kind:
                raise cl.ArgumentError(
                    f"argument `{name}` of `{self.name}` can only keep its default, {default!r}"
                )
        return inputs

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.inputs, self.completed(arguments), strict=True))

    def launcher(
        self, kernel: cl.Kernel, guarded: GuardedKernel, inputs: Iterable[Any], units: int
    ) -> tuple[Callable[..., None], bool]:
        """A launch with its sizes, and whether it is one of the guarded copy."""
        if not self.launch:
            return guarded.over(units), True
        sized = self.launch(kernel, *inputs)
        if not callable(sized) or sized is kernel:
            raise cl.ArgumentError(
                f"`launch` returned {sized!r}; expected `kernel[...]`, `kernel.over(...)` or "
                "`kernel.cubes(...)`"
            )
        adopted = guarded.adopted(sized)
        return adopted or sized, adopted is not None

    def require_enough_units(self, units: int, written: dict[str, Any]) -> None:
        for name, x in () if self.launch else written.items():
            if x is not None and x.numel() > units:
                raise cl.ArgumentError(
                    f"`{name}` has {x.numel()} elements, but by default a kernel gets a unit "
                    f"for each of the {units} of `{self.outputs[0]}`; pass `launch`"
                )

    def new_outputs(self, inputs: Sequence[Any]) -> list[Any]:
        if not self.allocate:
            made = []
            for _ in self.outputs:
                made.append(torch.empty_like(inputs[self._first], memory_format=_ROW_MAJOR))
            return made
        made = as_list(self.allocate(*inputs))
        tensors = filter(torch.is_tensor, inputs)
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
        return as_return_value(self.new_outputs(self.completed(arguments)))

    def run(self, *arguments: Any) -> Any:
        inputs = self.completed(arguments) if self._optional else arguments
        made, guarded = self.new_outputs(inputs), self._guarded
        if guarded is None:
            python_passes.call(self.kernel, *self._read_and_written(arguments, made))
            return as_return_value(made)
        units = made[0].numel() if made else 0
        if self.allocate and len(made) > 1:
            self.require_enough_units(units, dict(zip(self.outputs, made, strict=True)))
        launcher, is_own = self.launcher(self.kernel, guarded, inputs, units)
        try:
            if is_own and self._in_order and not guarded.may_sum:  # quicker than by name
                launcher(*self._in_order((*inputs, *made)))
            else:
                guarded.launch(launcher, is_own, *self._read_and_written(arguments, made))
        except NarrowSumError:
            return self.run(*arguments)
        return as_return_value(made)

    def _read_and_written(
        self, arguments: Sequence[Any], made: list[Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        read = self.named(arguments)
        written = {name: read.pop(name) for name in self.writes}
        for name, x in written.items():
            if x is not None and x.requires_grad:
                raise cl.ArgumentError(
                    f"`{self.name}` writes `{name}`, which requires grad; detach it"
                )
        return read, written | dict(zip(self.outputs, made, strict=True))


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value]


def as_return_value(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values) or None
