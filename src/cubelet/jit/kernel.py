"""`@cl.kernel`."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, overload

from cubelet.errors import ArgumentError, CompileError
from cubelet.jit import devices, fingerprints, launching, recording
from cubelet.jit.binding import Binding
from cubelet.jit.geometry import Geometry, remembered
from cubelet.jit.replay import Replays
from cubelet.jit.specialisation import Specialisation, index_type, specialise
from cubelet.lang import tracing
from cubelet.lang.functions import DeviceFunction
from cubelet.runtime.device import Compiled, Device, Program

_Variant = tuple[Program, Specialisation]


class Kernel:
    """A function that runs on a device. It is compiled for each kind of arguments it meets."""

    def __init__(self, function: DeviceFunction, checked: bool) -> None:
        functools.update_wrapper(self, function.function, updated=())
        self._function = function
        self._checked = checked
        self._variants: dict[Hashable, _Variant] = {}
        self._lock = threading.RLock()
        self._replays = Replays(sees_overlap=False)
        parameters = function.signature.parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._readers = {
            p.name: fingerprints.readers(function.annotations.get(p.name)) for p in named
        }
        self._positional = [self._readers[p.name] for p in named if p.kind is not p.KEYWORD_ONLY]

    def __getitem__(self, sizes: Any) -> Callable[..., None]:
        """`kernel[cube_count, cube_dim]`, with the cubes of a cluster as an optional third."""
        if not isinstance(sizes, tuple) or len(sizes) not in (2, 3):
            raise ArgumentError(f"expected kernel[cube_count, cube_dim], got kernel[{sizes!r}]")
        return functools.partial(self._launch, remembered(Geometry.of_cubes, *sizes))

    def over(self, units: Any) -> Callable[..., None]:
        """Runs exactly that many independent units: an int, or a tuple (x, y, z)."""
        return functools.partial(self._launch, remembered(Geometry.of_units, units))

    def compile(
        self,
        /,
        *args: Any,
        target: str | None = None,
        cube_dim: Any = 256,
        cluster_dim: int = 1,
        **kwargs: Any,
    ) -> Compiled:
        """Compiles for a target such as "cuda:sm_90a", which need not be present."""
        backend, architecture = devices.backend(target or devices.device().target.name)
        description = backend.describe_target(architecture)
        geometry = Geometry.of_cubes(cluster_dim, cube_dim, cluster_dim)
        geometry.require_fit(description)
        binding = Binding(self._function, args, kwargs)
        kernel, _ = specialise(self._function, binding, geometry, description, self._checked)
        compiled: Compiled = backend.compile_kernel(kernel)
        return compiled

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._function.function.__name__
        if tracing.is_compiling():
            raise CompileError(f"`{name}` is a kernel; mark what kernels call with @cl.func")
        raise ArgumentError(
            f"a launch needs a size: {name}[cube_count, cube_dim](...) or {name}.over(n)(...)"
        )

    def __reduce__(self) -> str:
        return self._function.function.__qualname__

    def __repr__(self) -> str:
        return f"<cl.kernel {self._function.function.__qualname__}>"

    def _launch(self, geometry: Geometry, /, *args: Any, **kwargs: Any) -> None:
        inputs: list[Any] = []
        key: Any = None
        try:
            parts = [
                read[type(value)](value, inputs)
                for read, value in zip(self._positional, args, strict=False)
            ]
            for name, value in kwargs.items():
                parts += name, self._readers[name][type(value)](value, inputs)
            if len(args) <= len(self._positional) and not recording.active.get():
                key = (geometry, *parts)
            candidates = self._replays.get(key, ())
        except (KeyError, TypeError, RuntimeError):  # something that has no key
            key, candidates = None, ()
        for replay in candidates:
            if replay.fits(inputs):
                replay.run(inputs)
                return
        # Passed numbers are among the inputs in the order of the arguments.
        given = [*zip(self._readers, args, strict=False), *kwargs.items()] if key else []
        names = [
            name for name, value in given if fingerprints.is_passed(self._readers[name], value)
        ]
        places = [n for n in range(0, len(inputs), 2) if type(inputs[n + 1]) in (int, float)]
        numbers = dict(zip(names, places, strict=False))
        self._replays.record(
            key, inputs, numbers, lambda: self._launch_anew(geometry, args, kwargs)
        )

    def _launch_anew(self, geometry: Geometry, args: Any, kwargs: dict[str, Any]) -> None:
        if tracing.is_compiling():
            raise CompileError("a kernel cannot launch another; mark that one with @cl.func")
        binding = Binding(self._function, args, kwargs)
        device = launching.choose_device(binding)
        geometry.require_fit(device.target)
        launching.launch(device, *self._variant(device, binding, geometry), binding, geometry)

    def _variant(self, device: Device, binding: Binding, geometry: Geometry) -> _Variant:
        key = (
            device,
            *binding.specs.values(),
            index_type(binding, geometry),
            geometry.cube_dim,
            geometry.cluster_dim,
            len(geometry.extents or ()),
            geometry.needs_folding(device.target),
        )
        # Alignment matters only to a kernel that reads or writes lines.
        aligned_key = key, *binding.alignments
        with self._lock:
            for candidate in (key, aligned_key):
                variant = self._variants.get(candidate)
                if variant and variant[1].guards.hold():
                    return variant
            kernel, made = specialise(
                self._function, binding, geometry, device.target, self._checked
            )
            variant = device.load(kernel), made
            self._variants[aligned_key if made.depends_on_alignment else key] = variant
            return variant


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, checked: bool = True) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Callable[..., None] | None = None, /, *, checked: bool = True) -> Any:
    """Marks a kernel. `checked=False` drops its bounds checks, except on the simulator."""
    enclosing = sys._getframe(1).f_locals

    def mark(function: Callable[..., None]) -> Kernel:
        plain = function.function if isinstance(function, DeviceFunction) else function
        return Kernel(DeviceFunction(plain, enclosing), checked)

    return mark if function is None else mark(function)
