"""The ways to launch a kernel, whether it is compiled here or loaded from a file."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from inspect import Parameter, Signature
from numbers import Integral
from typing import Any, NoReturn

from cubelet.errors import ArgumentError, CompileError
from cubelet.interop import tracers
from cubelet.interop.dynamo import bind_substituted, graph_break, traced_as
from cubelet.jit import launching, recording
from cubelet.jit.array import Array, borrow
from cubelet.jit.binding import Binding
from cubelet.jit.code_writer import MISS
from cubelet.jit.geometry import Geometry
from cubelet.jit.inputs import Input
from cubelet.jit.recording import KernelInstance, dry_run
from cubelet.jit.shortcuts import Shortcut, make_shortcut
from cubelet.lang import tracing
from cubelet.runtime.device import Device

_MOST_SHORTCUTS = 32  # for one form of launch
_recorder = recording.active.get  # which is quicker to ask than `dry_run`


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
