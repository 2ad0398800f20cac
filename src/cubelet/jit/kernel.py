"""`@cl.kernel`."""

from __future__ import annotations

import functools
import logging
import math
import sys
import time
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, overload

from cubelet.errors import ArgumentError
from cubelet.frontend import Guards
from cubelet.interop.dynamo import graph_break
from cubelet.ir import Hints
from cubelet.ir.types import U32
from cubelet.jit import owners, recording
from cubelet.jit.array import Array
from cubelet.jit.binding import Binding
from cubelet.jit.geometry import Geometry
from cubelet.jit.launchable import Launchable
from cubelet.jit.recording import KernelInstance, dry_run
from cubelet.jit.specialisation import Options, index_type
from cubelet.jit.stored.entries import found_or_traced
from cubelet.lang.dtypes import f32
from cubelet.lang.functions import DeviceFunction, by_name
from cubelet.lang.topology import ABSOLUTE_POS
from cubelet.runtime import settings
from cubelet.runtime.device import CountInMemory, Device
from cubelet.runtime.lowering import collector_paused, compiling

if TYPE_CHECKING:
    from cubelet.jit.exported.compiling import Exportable, Request

_CUBES_PER_MULTIPROCESSOR = 16
_MOST_BINDINGS = 8  # instances that differ only in the globals that they read
_log = logging.getLogger("cubelet.compile")


class Kernel(Launchable):
    """A function that runs on a device. It is compiled for each kind of arguments it meets."""

    def __init__(self, function: DeviceFunction, options: Options) -> None:
        super().__init__(function.function.__name__, function.signature)
        functools.update_wrapper(self, function.function, updated=())
        self._function = function
        self._options = options
        self._instances: dict[Hashable, list[KernelInstance]] = {}

    def compile(
        self,
        /,
        *args: Any,
        target: str | None = None,
        cube_dim: Any = None,
        cluster_dim: int = 1,
        over: int | None = None,
        **kwargs: Any,
    ) -> Exportable:
        """Compiles for a target such as "cuda:sm_90a", which need not be present.

        With no `cube_dim`, a tile kernel is compiled for `cubes`, whose hints `planes` and `stages`
        this takes too, and any other for 256 units. `over=2` is for launches by `over((x, y))`.
        """
        from cubelet.jit.exported.compiling import compile_ahead

        return compile_ahead(self._request(args, kwargs, target, cube_dim, cluster_dim, over))

    def source(
        self,
        /,
        *args: Any,
        target: str | None = None,
        cube_dim: Any = None,
        cluster_dim: int = 1,
        over: int | None = None,
        **kwargs: Any,
    ) -> str:
        """The `source` of what `compile` gives. It needs no NVRTC, hiprtc or LLVM."""
        from cubelet.jit.exported.compiling import generate_source

        return generate_source(self._request(args, kwargs, target, cube_dim, cluster_dim, over))

    def _request(
        self,
        args: Any,
        kwargs: dict[str, Any],
        target: str | None,
        cube_dim: Any,
        cluster_dim: int,
        over: int | None,
    ) -> Request:
        from cubelet.jit.exported.compiling import Request, geometry_of

        parameters = self._function.signature.parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        names = () if takes_any else {*Hints._fields} & kwargs.keys() - parameters.keys()
        geometry = geometry_of(cube_dim, cluster_dim, over, {x: kwargs.pop(x) for x in names})
        return Request(self._function, self._options, self._bind(args, kwargs), geometry, target)

    @functools.cached_property
    def backward(self) -> Kernel:
        """The kernel that works out this one's gradients, with the same launch and arguments.

        It also takes `grad_NAME` for each float tensor of interest. It reads the gradients of the
        tensors that this kernel writes, and adds to those of the tensors that it reads.
        """
        from cubelet.jit.backward.kernel import Backward

        return Backward(self)

    def __reduce__(self) -> Any:
        return by_name(self, self._function.function) or (Kernel, (self._function, self._options))

    def __repr__(self) -> str:
        return f"<cl.kernel {self._function.function.__qualname__}>"

    @graph_break
    def _launch_counted(self, counts: Array, cubes: Geometry, /, *args: Any, **kwargs: Any) -> None:
        if not counts.dtype.is_integer or counts.ndim > 1 or not 1 <= counts.size <= 3:
            raise ArgumentError(f"cube_count must be one to three integers, not {counts!r}")
        counts, device = counts.reshape(-1), counts.device
        if counts._owner.device is None or device.uses_host_memory or cubes.cluster_dim > 1:
            super()._launch_counted(counts, cubes, *args, **kwargs)
            return
        copy = Array(*owners.allocate(device, counts.shape, counts.dtype.element))
        _copy.over(counts.size)(counts, copy)  # since the kernel may write the counts
        resident = _CUBES_PER_MULTIPROCESSOR * device.multiprocessors
        geometry = cubes.with_count(device.most_indirect_cubes or resident)
        if device.most_indirect_cubes:
            launched = Array(*owners.allocate(device, (3,), U32))
            _cubes_to_launch.over(1)(copy, launched, device.most_indirect_cubes)
            geometry = geometry._replace(count_in_memory=CountInMemory(launched.address))
            recording.forbid_replay()
        self._launch_anew(geometry, args, kwargs, copy)

    def _bind(self, args: Any, kwargs: dict[str, Any]) -> Binding:
        return Binding.of(self._function, args, kwargs)

    def _instance(self, device: Device, binding: Binding, geometry: Geometry) -> KernelInstance:
        chosen = settings.current
        sizes = index_type(binding, geometry), geometry.compiled_part(device.target)
        options = chosen.optimise, chosen.dump_dir, chosen.cpu_debug_dir
        key = device, options, *binding.specs.values(), *sizes
        # Alignment matters only to a kernel that reads or writes lines.
        aligned_key = key, *binding.alignments
        with compiling:
            for instance in self._instances.get(key, []) + self._instances.get(aligned_key, []):
                if instance[1].guards.hold():
                    return instance
            if dry_run():
                raise recording.DivergedError
            start = time.perf_counter()
            with collector_paused():
                program, made = found_or_traced(
                    device, self._function, binding, geometry, self._options
                )
            name = binding.kernel_name
            instance = made.launchable(device, program, name), made
            _log.info("compiled %s for %s in %.3f s", name, device, time.perf_counter() - start)
            rivals = self._instances.setdefault(
                aligned_key if made.depends_on_alignment else key, []
            )
            if len(rivals) == _MOST_BINDINGS - 1:
                _warn_of_changes(name, rivals[0][1].guards)
            rivals[:] = [instance, *rivals[: _MOST_BINDINGS - 1]]
            return instance


def _warn_of_changes(name: str, guards: Guards) -> None:
    warnings.warn(
        f"kernel `{name}` has been compiled {_MOST_BINDINGS} times, because what it reads from "
        f"outside keeps changing: {', '.join(guards.changes())}. Pass that as an argument",
        RuntimeWarning,
        stacklevel=1,
    )


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *,
    checked: bool = True,
    fast_math: bool = False,
    dependent_launch: bool = False,
    restrict: bool = False,
    delays_products: bool = True,
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    checked: bool = True,
    fast_math: bool = False,
    dependent_launch: bool = False,
    restrict: bool = False,
    delays_products: bool = True,
) -> Any:
    """Marks a kernel.

    `checked=False` drops its bounds checks, except on the simulator. `fast_math=True` allows
    approximate division and maths functions, and subnormal numbers that flush to 0.
    `dependent_launch=True` lets it start while the kernel before it finishes, where the target can.
    `restrict=True` promises that no argument which it writes overlaps another.
    `delays_products=False` keeps each product of tiles in its own step of a loop.
    """
    enclosing = sys._getframe(1).f_locals

    def mark(function: Callable[..., None]) -> Kernel:
        plain = function.function if isinstance(function, DeviceFunction) else function
        return Kernel(
            DeviceFunction(plain, enclosing),
            Options(checked, fast_math, dependent_launch, restrict, delays_products),
        )

    return mark if function is None else mark(function)


@kernel
def _copy(source: Any, destination: Any) -> None:
    destination[ABSOLUTE_POS] = source[ABSOLUTE_POS]


@kernel
def _cubes_to_launch(counts: Any, launched: Any, most: int) -> None:
    """At least one, which reports a count that is not valid."""
    total = math.prod([f32(counts.get(axis, 1)) for axis in range(3)])
    launched[0], launched[1], launched[2] = max(min(total, most), 1), 1, 1
