"""`@cl.kernel`."""

from __future__ import annotations

import functools
import logging
import math
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from inspect import Parameter, Signature
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, overload

from cubelet.errors import ArgumentError, CompileError
from cubelet.frontend import Guards
from cubelet.interop import tracers
from cubelet.interop.dynamo import bind_substituted, graph_break, traced_as
from cubelet.ir import Hints
from cubelet.ir.types import U32
from cubelet.jit import launching, owners, recording
from cubelet.jit.array import Array, borrow
from cubelet.jit.binding import Binding
from cubelet.jit.code_writer import MISS
from cubelet.jit.geometry import Geometry
from cubelet.jit.inputs import Input
from cubelet.jit.recording import KernelInstance, dry_run
from cubelet.jit.shortcuts import Shortcut, make_shortcut
from cubelet.jit.specialisation import Options, index_type
from cubelet.jit.stored.entries import found_or_traced
from cubelet.lang import tracing
from cubelet.lang.dtypes import f32
from cubelet.lang.functions import DeviceFunction, by_name
from cubelet.lang.topology import ABSOLUTE_POS
from cubelet.runtime import settings
from cubelet.runtime.device import CountInMemory, Device
from cubelet.runtime.lowering import collector_paused, compiling

if TYPE_CHECKING:
    from cubelet.jit.exported.compiling import Exportable, Request

_CUBES_PER_MULTIPROCESSOR = 16
_MOST_SHORTCUTS = 32  # for one form of launch
_MOST_BINDINGS = 8  # instances that differ only in the globals that they read
_recorder = recording.active.get  # which is quicker to ask than `dry_run`
_log = logging.getLogger("cubelet.compile")


class _Shortcuts:
    """Not a list, whose length `torch.compile` would guard in a launcher that it is given."""

    newest_first: tuple[Shortcut, ...] = ()


class Launchable:
    """The ways to launch, and the warm path. A subclass binds a call, and finds its program."""

    def __init__(self, name: str, signature: Signature) -> None:
        self._name = name
        bind_substituted(self, "over", "over_indices", "cubes")
        self._shortcuts: dict[Hashable, _Shortcuts] = defaultdict(_Shortcuts)  # by form
        remembered = functools.lru_cache(maxsize=256, typed=True)
        self._of_cubes = remembered(functools.partial(self._of_integers, Geometry.of_cubes))
        self._of_units = remembered(functools.partial(self._of_integers, Geometry.of_units))
        self._of_indices = remembered(functools.partial(self._of_integers, Geometry.of_indices))
        self._of_whole_cubes = remembered(
            functools.partial(self._of_integers, Geometry.of_whole_cubes)
        )
        self._flatten = _flattener(signature)
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        is_plain = kinds <= {Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD}
        self._plain_arity = len(signature.parameters) if is_plain else -1

    # Dynamo only carries the sizes along, so that `kernel[...](...)` breaks its graph once.
    def _with_sizes_deferred(self, sizes: Any) -> Callable[..., None]:
        return functools.partial(_launch_later, self, "__getitem__", sizes, {})

    def _with_units_deferred(self, units: Any) -> Callable[..., None]:
        return functools.partial(_launch_later, self, "over", units, {})

    def _with_shape_deferred(self, shape: Any) -> Callable[..., None]:
        return functools.partial(_launch_later, self, "over_indices", shape, {})

    def _with_cubes_deferred(self, count: Any, **hints: Any) -> Callable[..., None]:
        return functools.partial(_launch_later, self, "cubes", count, hints)

    @traced_as(_with_sizes_deferred)
    def __getitem__(self, sizes: Any) -> Callable[..., None]:
        """`kernel[cube_count, cube_dim]`, with the cubes of a cluster as an optional third.

        The count may be an array of one to three integers, which is read when the kernel starts.
        """
        if not isinstance(sizes, tuple) or len(sizes) not in (2, 3):
            raise ArgumentError(f"expected kernel[cube_count, cube_dim], got kernel[{sizes!r}]")
        if not (_recorder() and dry_run()):  # whose inputs a key would fix
            try:
                return self._of_cubes(*sizes)
            except TypeError:
                pass
        return self._of_any_count(Geometry.of_cubes, *sizes)

    @traced_as(_with_units_deferred)
    def over(self, units: Any) -> Callable[..., None]:
        """Runs exactly that many independent units: an int, or a tuple (x, y, z)."""
        if not (_recorder() and dry_run()):
            try:
                return self._of_units(units)
            except TypeError:
                tracers.refuse_proxies(units)
        return self._sized(Geometry.of_units(units))

    @traced_as(_with_shape_deferred)
    def over_indices(self, shape: Any) -> Callable[..., None]:
        """Runs an independent unit for each index of a shape of any rank, which is `cl.INDEX`."""
        if not (_recorder() and dry_run()):
            try:
                return self._of_indices(shape)
            except TypeError:
                tracers.refuse_proxies(shape)
        return self._sized(Geometry.of_indices(shape))

    @traced_as(_with_cubes_deferred)
    def cubes(
        self, count: Any, *, planes: int | None = None, stages: int | None = None
    ) -> Callable[..., None]:
        """Runs the body once for each of that many cubes: an int, or a tuple (x, y, z).

        Cubelet chooses how many `planes` hold the tiles, and how many `stages` their loads run
        ahead, unless it is given those hints. The count may be an array, as for `kernel[...]`.
        """
        if not (_recorder() and dry_run()):
            try:
                return self._of_whole_cubes(count, planes, stages)
            except TypeError:
                pass
        return self._of_any_count(Geometry.of_whole_cubes, count, planes, stages)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._name
        if tracing.is_compiling():
            raise CompileError(f"`{name}` is a kernel; mark what kernels call with @cl.func")
        raise ArgumentError(
            f"a launch needs a size: {name}[cube_count, cube_dim](...), {name}.over(n)(...) or "
            f"{name}.cubes(cube_count)(...)"
        )

    def _of_any_count(
        self, geometry: Callable[..., Geometry], count: Any, *rest: Any
    ) -> Callable[..., None]:
        tracers.refuse_proxies(count, rest)
        if type(count) is Input or (counts := borrow(count)) is None:
            return self._sized(geometry(count, *rest))
        return functools.partial(self._launch_counted, counts, geometry(0, *rest))

    def _of_integers(self, geometry: Callable[..., Geometry], *sizes: Any) -> Callable[..., None]:
        """It raises TypeError for sizes that cannot be a key, as a tensor, which may change."""
        for size in sizes:
            for n in size if isinstance(size, tuple) else (size,):
                if type(n) is not int and n is not None and not issubclass(type(n), Integral):
                    raise TypeError
        return self._sized(geometry(*sizes))

    def _sized(self, geometry: Geometry) -> Callable[..., None]:
        return functools.partial(self._launch, self._shortcuts[geometry.form], geometry)

    @graph_break
    def _launch(
        self, shortcuts: _Shortcuts, geometry: Geometry, /, *args: Any, **kwargs: Any
    ) -> None:
        is_flat = len(args) == self._plain_arity and not kwargs
        arguments = args if is_flat else self._flatten(args, kwargs)
        for shortcut in shortcuts.newest_first:
            if shortcut(geometry, arguments) is not MISS:
                return
        self._launch_anew(geometry, args, kwargs)

    @graph_break
    def _launch_counted(self, counts: Array, cubes: Geometry, /, *args: Any, **kwargs: Any) -> None:
        """`cubes` has all but the count."""
        self._sized(cubes.with_count(counts.numpy().tolist()))(*args, **kwargs)

    def _launch_anew(
        self, geometry: Geometry, args: Any, kwargs: dict[str, Any], counts: Array | None = None
    ) -> None:
        """The full path."""
        if tracing.is_compiling():
            raise CompileError("a kernel cannot launch another; mark that one with @cl.func")
        binding = self._bind(args, kwargs)
        if counts is not None:
            binding.add_cube_count(counts)
        self._launch_bound(binding, geometry)

    def _launch_bound(self, binding: Binding, geometry: Geometry) -> None:
        device = launching.choose_device(binding)
        geometry.require_fit(device.target)
        instance = self._instance(device, binding, geometry)
        if dry := dry_run():
            dry.launch(instance, binding, geometry)
            return
        launching.launch(device, instance, binding, geometry)
        if shortcut := make_shortcut(device, instance, binding, geometry):
            shortcuts = self._shortcuts[geometry.form]
            shortcuts.newest_first = shortcut, *shortcuts.newest_first[: _MOST_SHORTCUTS - 1]

    def _bind(self, args: Any, kwargs: dict[str, Any]) -> Binding:
        raise NotImplementedError

    def _instance(self, device: Device, binding: Binding, geometry: Geometry) -> KernelInstance:
        raise NotImplementedError


@graph_break
def _launch_later(
    kernel: Launchable, way: str, sizes: Any, hints: Any, /, *args: Any, **kwargs: Any
) -> None:
    getattr(kernel, way)(sizes, **hints)(*args, **kwargs)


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


def _flattener(signature: Signature) -> Callable[[Any, dict[str, Any]], Any]:
    """What turns a call's arguments into one for each parameter, at the speed of a call."""
    parameters = signature.parameters
    bare = [Parameter(name, parameter.kind) for name, parameter in parameters.items()]
    bind = eval(f"lambda {str(Signature(bare))[1:-1]}: [{', '.join(parameters)}]")
    optional = [x for x in parameters.values() if x.default is not x.empty]
    bind.__defaults__ = tuple(x.default for x in optional if x.kind is not x.KEYWORD_ONLY)
    bind.__kwdefaults__ = {x.name: x.default for x in optional if x.kind is x.KEYWORD_ONLY}

    def flatten(args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return bind(*args, **kwargs)
        except TypeError:
            return [None] * (len(parameters) + 1)  # which no shortcut takes

    return flatten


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
