"""The two ways to an operator's gradients.

`kept` chooses the outputs that the backward pass reads. `gradients` takes the inputs, those, the
outlines of all outputs, the gradients that are `given` for some, and the outlines of the `wanted`.
"""

from typing import Any

import jax

import cubelet as cl
from cubelet.jax.calls import foreign_call
from cubelet.jax.passes import Named, Pass, parameters
from cubelet.jit.backward.kernel import Backward


class Derived:
    def __init__(self, forward: Pass) -> None:
        self._forward, self._kernel = forward, Backward.of_operator(forward.kernel)

    def kept(self, outputs: Named) -> Named:
        return {}

    def gradients(
        self, inputs: Named, _: Named, outputs: Named, given: Named, wanted: Named, units: int
    ) -> Any:
        others = {name: x for name, x in outputs.items() if name not in given}
        return foreign_call(self._run, (inputs, given, units), (others, wanted))[1]

    def _run(self, arguments: tuple[Named, Named, int], results: tuple[Named, Named]) -> None:
        """An output's gradient stands for it, or else an unset array does."""
        (inputs, given, units), (others, wanted) = arguments, results
        launcher = self._kernel.sized_as(self._forward.launcher(inputs, units))
        launcher(**inputs, **given, **others, **_as_gradients(given | wanted))


class ByHand:
    def __init__(self, forward: Pass, kernel: Any, outputs: list[str]) -> None:
        self._declared, own = parameters("backward", kernel), [*forward.inputs, *outputs]
        offered = [*own, *_as_gradients(dict.fromkeys(own))]
        for name, parameter in self._declared.items():
            if name not in offered and parameter.default is parameter.empty:
                raise cl.ArgumentError(
                    f"argument `backward` has a parameter `{name}`; expected any of {offered}"
                )
        self._pass = Pass(kernel, forward.launch, forward.inputs, only_atomics=False)

    def kept(self, outputs: Named) -> Named:
        return self._taken(outputs)

    def gradients(
        self, inputs: Named, kept: Named, outputs: Named, given: Named, wanted: Named, units: int
    ) -> Any:
        for name in _as_gradients(given | wanted).keys() - self._declared.keys():
            raise cl.UnsupportedError(
                f"the backward kernel `{self._pass.kernel.__name__}` has no `{name}`"
            )
        read, written = (
            jax.tree.map(jax.numpy.zeros_like, self._taken(_as_gradients(x)))
            for x in (outputs, inputs)
        )
        self._pass.require_enough_units(units, written)
        arguments = inputs, kept | read | _as_gradients(given), units
        found = foreign_call(self._pass.run, arguments, written)
        return {
            name: jax.tree.map(
                lambda x, y: None if x is None else y,
                x,
                found[f"grad_{name}"],
                is_leaf=lambda x: x is None,
            )
            for name, x in wanted.items()
        }

    def _taken(self, named: Named) -> Named:
        return {name: x for name, x in named.items() if name in self._declared}


def _as_gradients(named: Named) -> Named:
    return {f"grad_{name}": x for name, x in named.items()}
