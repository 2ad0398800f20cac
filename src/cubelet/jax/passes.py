"""How an operator's forward or backward pass calls the user's kernel."""

import inspect
from typing import Any, TypeAlias

import jax

import cubelet as cl
from cubelet.interop.narrow_sums import NarrowSumError, Sums

Named: TypeAlias = dict[str, Any]


class Pass:
    """Launches a kernel, or calls a function, on XLA's buffers."""

    def __init__(self, kernel: Any, launch: Any, inputs: list[str], only_atomics: bool) -> None:
        self.kernel, self.launch, self.inputs = kernel, launch, inputs
        self._taken = [*parameters("backward", kernel)]
        self._sums = Sums(only_atomics, (cl.f16, cl.bf16), _widened)

    def require_enough_units(self, units: int, written: Named) -> None:
        is_by_default = isinstance(self.kernel, cl.Kernel) and not self.launch
        for name, x in written.items() if is_by_default else ():
            if any(leaf.size > units for leaf in jax.tree.leaves(x)):
                raise cl.ArgumentError(
                    f"`{name}` is larger than the first output, for each of whose {units} elements "
                    "a kernel gets a unit by default; pass `launch`"
                )

    def launcher(self, inputs: Named, units: int) -> Any:
        if not self.launch:
            return self.kernel.over(units)
        return self.launch(self.kernel, *map(inputs.get, self.inputs))

    def run(self, arguments: tuple[Named, Named, int], results: Named) -> None:
        inputs, others, units = arguments
        read = {name: x for name, x in (inputs | others).items() if name in self._taken}
        if not isinstance(self.kernel, cl.Kernel):
            if self.kernel(**read, **results) is not None:
                raise cl.ArgumentError(
                    f"`{self.kernel.__name__}` returned a value; it must write {[*results]}"
                )
            return
        try:
            self._sums.launch(self.launcher(inputs, units), read, results)
        except NarrowSumError:  # before anything ran
            self.run(arguments, results)


def parameters(argument: str, kernel: Any) -> dict[str, inspect.Parameter]:
    if not isinstance(kernel, cl.Kernel) and not inspect.isfunction(kernel):
        raise cl.ArgumentError(
            f"argument `{argument}` is {kernel!r}; expected a @cl.kernel or a Python function"
        )
    declared = dict(inspect.signature(kernel).parameters)
    for parameter in declared.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise cl.ArgumentError(
                f"argument `{argument}`: an operator cannot pass `{parameter}` by name"
            )
    return declared


def _widened(array: cl.Array) -> cl.Array:
    wide: cl.Array = cl.empty(array.shape, cl.f32, like=array)
    wide[...] = array
    return wide
