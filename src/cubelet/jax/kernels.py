"""A user's kernel or Python function as a function of JAX's arrays."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

import cubelet as cl
from cubelet.jax.backward import ByHand, Derived
from cubelet.jax.calls import foreign_call, is_array
from cubelet.jax.gradients import differentiable, shape_and_type
from cubelet.jax.passes import Named, Pass, parameters
from cubelet.jit.backward.kernel import AUTO
from cubelet.jit.backward.signatures import is_no_tensor


def operator(
    kernel: cl.Kernel | Callable[..., None],
    backward: cl.Kernel | Callable[..., None] | str | None = None,
    *,
    outputs: Sequence[str] = ("out",),
    allocate: Callable[..., Any] | None = None,
    launch: Callable[..., Callable[..., None]] | None = None,
) -> Callable[..., Any]:
    """A function that takes the kernel's other parameters, and returns its `outputs`.

    `allocate(*inputs)` gives a `jax.ShapeDtypeStruct` for each output, or an array of the values
    that it starts with; by default each is shaped as the first array is. `launch(kernel, *inputs)`
    gives a kernel its sizes; by default, a unit for each element of the first output. `backward` is
    "auto", or a kernel as for `cubelet.torch.operator`.
    """
    names = [outputs] if isinstance(outputs, str) else [*outputs]
    return _Operator(kernel, backward, names, allocate, launch)


class _Operator:
    def __init__(
        self, kernel: Any, backward: Any, outputs: list[str], allocate: Any, launch: Any
    ) -> None:
        declared = parameters("kernel", kernel)
        if not outputs or not {*outputs} < declared.keys() or len({*outputs}) < len(outputs):
            raise cl.ArgumentError(
                f"argument `outputs` is {outputs}; expected some, but not all, of {[*declared]}"
            )
        functools.update_wrapper(self, kernel, updated=())
        self._kernel, self._outputs, self._allocate, self._launch = (
            kernel,
            outputs,
            allocate,
            launch,
        )
        inputs = [x for x in declared.values() if x.name not in outputs]
        self.__signature__ = inspect.Signature(inputs)
        self._forward = Pass(kernel, launch, [x.name for x in inputs], only_atomics=True)
        self._backward: Any = None
        if isinstance(backward, str) and backward == AUTO:
            self._backward = Derived(self._forward)
        elif backward is not None:
            self._backward = ByHand(self._forward, backward, outputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._bound(args, kwargs)
        outlines = self._new_outputs(inputs)
        # An output's initial value is an argument, to learn whether a gradient is wanted for it.
        initial = {n: x for n, x in outlines.items() if not isinstance(x, jax.ShapeDtypeStruct)}
        outlines = {name: shape_and_type(x) for name, x in outlines.items()}
        units = outlines[self._outputs[0]].size
        self._forward.require_enough_units(units, outlines)

        def forward(arguments: Any, _: bool) -> tuple[Named, Any]:
            inputs, initial = arguments
            found = foreign_call(self._forward.run, (inputs, {}, units), outlines | initial)
            return found, self._backward and self._backward.kept(found)

        def backward(arguments: Any, kept: Named, given: Named, wanted: Any) -> Any:
            if self._backward is None:
                raise cl.UnsupportedError(
                    f"the operator `{self._kernel.__name__}` has no backward kernel"
                )
            for name in _with_arrays(wanted[1]):
                raise cl.UnsupportedError(
                    f"`allocate` computes `{name}` from what is differentiated, and a backward "
                    "kernel cannot follow that; start from zeros, and add the rest afterwards"
                )
            given, wanted = _with_arrays(given), _with_arrays(wanted[0])
            return self._backward.gradients(arguments[0], kept, outlines, given, wanted, units)

        found = differentiable(forward, backward, (inputs, initial))
        return found[self._outputs[0]] if len(found) == 1 else tuple(map(found.get, self._outputs))

    def _bound(self, args: Any, kwargs: Named) -> Named:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise cl.ArgumentError(f"{self._kernel.__name__}(): {error}") from None
        bound.apply_defaults()
        hints = self._kernel._function.annotations if isinstance(self._kernel, cl.Kernel) else {}
        for name in _with_arrays(bound.arguments):
            if is_no_tensor(hints.get(name)):
                raise cl.ArgumentError(
                    f"argument `{name}` is an array, but its parameter is no tensor. A number must "
                    "be static in jax.jit; take one that changes as a cl.Tensor with no axes"
                )
        return bound.arguments

    def _new_outputs(self, inputs: Named) -> Named:
        if self._allocate:
            made = self._allocate(*inputs.values())
            made = list(made) if isinstance(made, (tuple, list)) else [made]
        else:
            first = next(filter(is_array, jax.tree.leaves([*inputs.values()])), None)
            made = [] if first is None else [shape_and_type(first)] * len(self._outputs)
        if len(made) != len(self._outputs) or not all(map(is_array, made)):
            raise cl.ArgumentError(
                "`allocate` must return a jax.ShapeDtypeStruct or an array for each of "
                f"{self._outputs}"
            )
        return dict(zip(self._outputs, made, strict=True))


def _with_arrays(named: Named) -> Named:
    return {name: x for name, x in named.items() if any(map(is_array, jax.tree.leaves(x)))}
