"""The kernel that `kernel.backward` is."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NoReturn

from cubelet import ir
from cubelet.errors import ArgumentError, CompileError
from cubelet.interop.dynamo import graph_break
from cubelet.jit import launching, recording
from cubelet.jit.array import Array
from cubelet.jit.backward import overlaps
from cubelet.jit.backward.layouts import LayoutFacts
from cubelet.jit.backward.plans import make_plan
from cubelet.jit.backward.running import PlanExecution, is_narrow
from cubelet.jit.backward.signatures import LAYOUTS, BackwardFunction, PairedBinding
from cubelet.jit.backward.surveys import Survey
from cubelet.jit.binding import Binding
from cubelet.jit.geometry import Geometry
from cubelet.jit.kernel import Kernel
from cubelet.jit.launchable import Launchable
from cubelet.jit.replayed import replayed
from cubelet.jit.specialisation import index_type
from cubelet.lang import tracing
from cubelet.passes.gradients.program import PREFIX
from cubelet.runtime.lowering import collector_paused, compiling

AUTO = "auto"  # an operator's `backward`


class Backward(Kernel):
    """One that `is_for_operator` sets the gradients that it finds, so they need no clearing.

    An operator's outputs were new, so any array of the same shape and type may stand for one.
    """

    def __init__(self, forward: Kernel, is_for_operator: bool = False) -> None:
        self._reversed: Any = BackwardFunction(forward._function)
        super().__init__(self._reversed, forward._options)
        self.__name__ = self._name = f"{forward._name}.backward"
        self._forward, self._is_for_operator = forward, is_for_operator
        self._surveys: dict[Hashable, Survey] = {}

        def run(sizes: Any, hints: Any, /, *args: Any, **kwargs: Any) -> None:
            self._run(Geometry(*sizes)._replace(hints=hints and ir.Hints(*hints)), args, kwargs)

        self._replayed = replayed(run)

    @classmethod
    def of_operator(cls, forward: Any) -> Backward:
        if not isinstance(forward, Kernel):
            raise ArgumentError(
                f'`backward="{AUTO}"` is for a @cl.kernel, and `{forward.__name__}` is a function'
            )
        return cls(forward, is_for_operator=True)

    @property
    def backward(self) -> NoReturn:
        raise ArgumentError(f"`{self._name}` has no backward kernel of its own; see cl.grad")

    def __reduce__(self) -> Any:
        return getattr, (self._forward, "backward")

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}.backward>"

    def sized_as(self, launcher: Any) -> Callable[..., None]:
        """Its own launch, for one of the forward kernel's."""
        method = launcher.func if type(launcher) is partial else None
        if getattr(method, "__self__", None) is not self._forward:
            raise ArgumentError(
                f'`backward="{AUTO}"` differentiates one launch, so `launch` must return '
                f"`kernel[...]`, `kernel.over(...)` or `kernel.cubes(...)` itself, not {launcher!r}"
            )
        return partial(getattr(self, launcher.func.__name__), *launcher.args)

    @graph_break
    def _launch(self, shortcuts: Any, geometry: Geometry, /, *args: Any, **kwargs: Any) -> None:
        if tracing.is_compiling():
            raise CompileError("a kernel cannot launch another; mark that one with @cl.func")
        hints = geometry.hints and tuple(geometry.hints)  # a replay's key takes plain tuples
        self._replayed(geometry._replace(hints=None)[:], hints, *args, **kwargs)

    _launch_counted = Launchable._launch_counted  # since a plan needs the count

    def _run(self, geometry: Geometry, args: Any, kwargs: dict[str, Any]) -> None:
        if recording.dry_run():  # a plan holds for one set of sizes
            raise recording.DivergedError
        binding = PairedBinding(self._reversed, args, kwargs)
        binding.add(LAYOUTS, LayoutFacts.of(binding.tensors, binding.gradients), is_constant=True)
        geometry.require_fit(target := launching.choose_device(binding).target)
        survey = self._survey(binding, geometry, target)
        if recorder := recording.active.get():
            recorder.minds_any_overlap = True
            recorder.guards.append(survey.guards)
        if not self._is_for_operator:
            overlaps.require_values_kept(survey, binding)
        plan = make_plan(survey, binding, geometry, adds=not self._is_for_operator)
        bind = partial(PairedBinding, self._reversed, args, kwargs)
        PlanExecution(plan, binding).run(geometry, bind, self._launch_bound)

    def _survey(self, binding: PairedBinding, geometry: Geometry, target: ir.Target) -> Survey:
        sizes = index_type(binding, geometry), geometry.compiled_part(target)
        key = target, binding.float_type, *binding.specs.values(), *sizes
        with compiling, collector_paused():
            if key not in self._surveys or not self._surveys[key].guards.hold():
                self._surveys[key] = Survey(
                    self._reversed, binding, geometry, target, self._options
                )
            return self._surveys[key]

    def _bind(self, args: Any, kwargs: dict[str, Any]) -> Binding:
        """For `compile`, which makes one kernel for any sizes. That sums in no less than f32."""
        given, wide = PairedBinding(self._reversed, args, kwargs), {}
        for name, gradient in given.gradients.items():
            if is_narrow(gradient):
                view = gradient._view._replace(element=ir.types.F32, address=2 * gradient.address)
                wide[PREFIX + name] = Array(view, gradient._owner)
        return PairedBinding(self._reversed, args, kwargs, wide)
