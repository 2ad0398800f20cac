"""The backward kernel's parameters, and the checks of their arguments."""

from __future__ import annotations

from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from cubelet.errors import ArgumentError
from cubelet.jit import specs
from cubelet.jit.array import Array
from cubelet.jit.backward.layouts import LayoutFacts
from cubelet.jit.binding import Binding, find_unit_axis
from cubelet.jit.specialisation import DerivedFunction, EmptyKernel
from cubelet.lang.functions import DeviceFunction, is_const
from cubelet.lang.values import DType
from cubelet.passes.gradients import sharing
from cubelet.passes.gradients.derivation import Method, derive
from cubelet.passes.gradients.program import PREFIX, ForwardProgram

# Arguments that a launch adds, by names that no parameter can have.
METHOD, SUMS, CUBES, SHARES = "the method", "the sums", "the cubes", "the shares"
LAYOUTS = "the layouts"


class BackwardFunction(DerivedFunction):
    """The forward function, with a keyword for the gradient of each parameter."""

    __slots__ = ("forward", "keywords")

    def __init__(self, forward: DeviceFunction) -> None:
        super().__init__(forward.function, {})
        self.forward, self.source_lines = forward, forward.source_lines
        self.annotations, given = forward.annotations, forward.signature.parameters
        self.keywords = [PREFIX + x for x in given if not is_no_tensor(self.annotations.get(x))]
        if clashes := [name for name in self.keywords if name in given]:
            raise ArgumentError(
                f"`{forward.function.__name__}` has a parameter `{clashes[0]}`, which its backward "
                f"kernel would take for the gradient of `{clashes[0].removeprefix(PREFIX)}`"
            )
        added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in self.keywords]
        ordered = sorted([*given.values(), *added], key=lambda parameter: parameter.kind)
        self.signature = forward.signature.replace(parameters=ordered)

    def recorded(self, start: EmptyKernel) -> ForwardProgram:
        start.arguments.get(LAYOUTS, LayoutFacts()).declare(start)
        with start.trace.active():
            return ForwardProgram.record(lambda: start.compile_call(self.forward), start.tensors)

    def compile_body(self, start: EmptyKernel) -> Any:
        program, given = self.recorded(start), start.arguments
        if start.trace.may_run_cubes and program.has_tiles and not program.names_units:
            start.kernel.body += program.body  # which shows that it is to be made again, for cubes
            return None
        method = given.get(METHOD, Method())
        for buffer in (x for x in program.tied if x.name not in method.tied):
            raise ArgumentError(f"`{PREFIX}{buffer.name}`: {tie_complaint(buffer.name)}")
        with start.trace.active():
            sums, shares = given.get(SUMS, {}), given.get(SHARES, {})
            derive(program, method, sums, given.get(CUBES), shares)
        if CUBES in given and sharing.is_streaming(program):
            start.kernel.resident_units = sharing.RESIDENT_UNITS
            start.kernel.restrict = True  # gradients that overlap are only ever added to
        return program.returned


def tie_complaint(name: str) -> str:
    return (
        f"the kernel reads the strides of `{name}`, or chooses among its views at run time, so the "
        "two must be dense and have the same strides; choose an index instead"
    )


def is_no_tensor(annotation: Any) -> bool:
    is_number = isinstance(annotation, DType) or annotation in (int, float, complex, bool, str)
    return is_number or is_const(annotation)


class PairedBinding(Binding):
    """A tensor and its gradient share their offsets' code, so they share their unit axis too."""

    def __init__(
        self,
        function: BackwardFunction,
        args: Any,
        kwargs: dict[str, Any],
        substitutes: Mapping[str, Array] | None = None,
    ) -> None:
        self._keywords, self._substitutes = tuple(function.keywords), substitutes or {}
        self._without_unit_axis: set[str] = set()
        self.tensors: dict[str, Array] = {}  # the forward kernel's
        name = f"{function.function.__name__}_backward"
        super().__init__(name, function.signature, function.annotations, args, kwargs)
        self.named = {bound.name: bound.array for bound in self.arrays}
        self.gradients = {
            x[len(PREFIX) :]: y for x, y in self.named.items() if self._is_gradient(x)
        }
        self._require_pairs()
        for tensor, gradient in self.gradients.items():
            axes = {find_unit_axis(x.shape, x.strides) for x in (self.named[tensor], gradient)}
            if len(axes) > 1:
                self._without_unit_axis |= {tensor, PREFIX + tensor}
        if self._without_unit_axis:
            super().__init__(name, function.signature, function.annotations, args, kwargs)

    def add(self, name: str, value: Any, is_constant: bool = False) -> None:
        float_type = self.float_type
        self.specs[name] = (
            specs.ConstSpec(value, value) if is_constant else self._bind(name, value, None)
        )
        self.float_type, self.allows_shortcut = float_type, False

    def _is_gradient(self, name: str) -> bool:
        return name.replace("[", ".").partition(".")[0] in self._keywords

    def _require_pairs(self) -> None:
        for name, gradient in self.gradients.items():
            tensor = self.named.get(name)
            if tensor is None or not tensor.dtype.is_float:
                raise self.error(PREFIX + name, f"`{name}` is not a tensor of floats")
            if gradient.shape != tensor.shape or not gradient.dtype.is_float:
                wanted = f"expected floats of shape {tensor.shape}, as `{name}` has"
                raise self.error(PREFIX + name, f"{wanted}, got {gradient!r}")

    def _scalar(self, name: str, value: Any, kind: Any) -> specs.Spec:
        if self._is_gradient(name):
            raise self.error(name, f"a gradient is an array or None, not {value!r}")
        return super()._scalar(name, value, kind)

    def _tensor(self, name: str, array: Array) -> specs.Spec:
        array, float_type = self._substitutes.get(name, array), self.float_type
        axis = find_unit_axis(array.shape, array.strides)
        spec = self._tensor_along(name, array, None if name in self._without_unit_axis else axis)
        if self._is_gradient(name):  # which must not change what the forward kernel means
            self.float_type = float_type
        else:
            self.tensors[name] = array
        return spec
