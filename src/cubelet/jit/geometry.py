"""How many units a launch runs, and how they are grouped."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.errors import ArgumentError, UnsupportedError
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.jit import recording
from cubelet.runtime.device import CountInMemory, Dim3

_INDEPENDENT_CUBE_DIMS = {1: (256, 1, 1), 2: (32, 8, 1), 3: (32, 4, 2)}
_MOST_CHOSEN_UNITS = 1024
_SHORTEST_ROW = 16  # a shorter last axis would leave most of a cube idle, so the launch is flat
_MOST_AXES = 64  # as NumPy has


class Geometry(NamedTuple):
    cube_count: Dim3
    cube_dim: Dim3
    cluster_dim: int = 1
    extents: tuple[int, ...] | None = None  # under `over`
    count_in_memory: CountInMemory | None = None  # then `cube_count` is its upper limit
    hints: ir.Hints | None = None  # under `cubes`, where `cube_dim` is the most that may be chosen
    merged: tuple[int, ...] | None = None  # the axes of a shape that share the last of `extents`

    @classmethod
    def of_cubes(cls, cube_count: Any, cube_dim: Any, cluster_dim: Any = 1) -> Geometry:
        (cluster,) = _sizes("cluster_dim", cluster_dim, 1, most_axes=1)
        dim = _padded(_sizes("cube_dim", cube_dim, 1))
        return cls((0, 1, 1), dim, cluster).with_count(cube_count)

    @classmethod
    def of_whole_cubes(cls, cube_count: Any, planes: Any = None, stages: Any = None) -> Geometry:
        hints = (
            0 if hint is None else _sizes(f"the hint `{name}`", hint, 1, most_axes=1)[0]
            for name, hint in zip(ir.Hints._fields, (planes, stages), strict=True)
        )
        dim = _MOST_CHOSEN_UNITS, 1, 1
        return cls((0, 1, 1), dim, hints=ir.Hints(*hints)).with_count(cube_count)

    @classmethod
    def of_units(cls, units: Any) -> Geometry:
        extents = _sizes("the size given to over()", units, 0)
        cube_dim = _INDEPENDENT_CUBE_DIMS[len(extents)]
        counts = tuple(-(-n // side) for n, side in zip(extents, cube_dim, strict=False))
        return cls(_padded(counts), cube_dim, 1, extents)

    @classmethod
    def of_indices(cls, given: Any) -> Geometry:
        is_scalar = isinstance(given, (tuple, list)) and not given
        shape = () if is_scalar else _sizes("the shape of over_indices()", given, 0, _MOST_AXES)
        is_flat = len(shape) < 2 or shape[-1] < _SHORTEST_ROW
        merged = shape if is_flat else shape[: max(len(shape) - 2, 1)]
        geometry = cls.of_units((*shape[len(merged) :][::-1], math.prod(merged)))
        return geometry if len(merged) == 1 else geometry._replace(merged=merged)

    @property
    def own_sizes(self) -> tuple[int, ...]:
        """What a launch of independent units passes to the kernel, after its arguments."""
        return (*(self.extents or ()), *(self.merged or ()))

    @property
    def _ranks(self) -> tuple[int, int | None]:
        return len(self.extents or ()), None if self.merged is None else len(self.merged)

    def with_count(self, cube_count: Any) -> Geometry:
        count, cluster = _padded(_sizes("cube_count", cube_count, 0)), self.cluster_dim
        if cluster > 1 and count[0] % cluster:
            raise ArgumentError(f"cluster_dim {cluster} must divide cube_count {count[0]} along x")
        return Geometry(count, *self[1:])

    @property
    def unit_count(self) -> int:
        return math.prod(self.cube_count) * math.prod(self.cube_dim)

    @property
    def form(self) -> Hashable:
        """Launches of one form specialise alike, and may share a shortcut."""
        (x, y, z), (width, height, depth), cluster_dim, _, _, hints, _ = self
        units = x * y * z * width * height * depth
        sizes = bool(units), units < INDEX32_LIMIT, y * z == 1
        return width, height, depth, cluster_dim, self._ranks, sizes, hints

    def compiled_part(self, target: ir.Target) -> Hashable:
        """What a kernel's code depends on, besides the width of its indices."""
        return self.cube_dim, self.cluster_dim, self._ranks, self.hints, self.needs_folding(target)

    def require_fit(self, target: ir.Target) -> None:
        if self.cluster_dim > 1 and not target.supports(ir.Feature.CLUSTERS):
            raise UnsupportedError(f"{target.name} has no {ir.Feature.CLUSTERS.value}")
        for name, size, limit in (
            ("cube_dim", 1 if self.hints else math.prod(self.cube_dim), target.max_cube_dim),
            ("cluster_dim", self.cluster_dim, target.max_cluster_dim),
            ("cube_count", math.prod(self.cube_count), target.max_cube_count[0]),
        ):
            if size > limit:
                raise ArgumentError(f"{name} is {size} in all; {target.name} takes at most {limit}")

    def needs_folding(self, target: ir.Target) -> bool:
        """Whether an axis has more cubes than the target can number along it."""
        return any(map(operator.gt, self.cube_count, target.max_cube_count))


def _sizes(name: str, given: Any, lowest: int, most_axes: int = 3) -> tuple[int, ...]:
    if type(given) is int and given >= lowest:
        return (given,)
    index = operator.index if lowest else recording.as_size  # only a count may vary
    try:
        sizes = tuple(map(index, given if isinstance(given, (tuple, list)) else [given]))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= most_axes or any(size < lowest for size in sizes):
        tuples = f", or a tuple of up to {most_axes}" if most_axes > 1 else ""
        raise ArgumentError(
            f"{name} must be an integer of at least {lowest}{tuples}, not {given!r}"
        )
    return sizes


def _padded(sizes: tuple[int, ...]) -> Dim3:
    return (*sizes, 1, 1)[:3]  # type: ignore[return-value]
