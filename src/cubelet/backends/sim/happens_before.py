"""What barriers have shown each unit: up to which time another unit's accesses came before."""

from __future__ import annotations

import numpy as np

from cubelet import ir
from cubelet.ir.semantics import Array


class LockstepOrdering:
    """For whole cubes in one strand, which have only the barriers of cubes and planes."""

    def __init__(self, kernel: ir.Kernel, numbers: Array) -> None:
        self._kernel, self._numbers = kernel, numbers
        self._plane = np.zeros(len(numbers), np.int64)
        self._cube = {space: self._plane.copy() for space in (ir.Space.SHARED, ir.Space.GLOBAL)}

    def sync_plane(self, mask: Array, now: int) -> None:
        self._plane[mask] = now

    def sync_cube(self, mask: Array, now: int, orders_global: bool) -> None:
        self._cube[ir.Space.SHARED][mask] = now
        self._cube[ir.Space.GLOBAL][mask & orders_global] = now

    def horizon(self, space: ir.Space, lanes: Array, others: Array) -> Array:
        (cube, unit), (other_cube, other) = (
            np.divmod(numbers, self._kernel.cube_dim) for numbers in (self._numbers[lanes], others)
        )
        is_one_plane = (
            unit // self._kernel.target.plane_dim == other // self._kernel.target.plane_dim
        )
        known = np.maximum(self._cube[space][lanes], self._plane[lanes] * is_one_plane)
        return np.asarray(known * (cube == other_cube))


class PlaneOrdering:
    """For one plane: a vector clock over the planes of the cubes that run beside it."""

    def __init__(self, kernel: ir.Kernel, cubes: range, number: int) -> None:
        self._kernel, self._cubes = kernel, cubes
        self._planes = -(-kernel.cube_dim // kernel.target.plane_dim)  # of a cube
        self._clock = np.zeros(
            len(cubes) * self._planes + 1, np.int64
        )  # the last is for all others
        self._own = int(self._plane_of(np.array(number)))

    def _plane_of(self, numbers: Array) -> Array:
        cube, unit = np.divmod(numbers, self._kernel.cube_dim)
        plane = (cube - self._cubes.start) * self._planes + unit // self._kernel.target.plane_dim
        return np.where(cube >= self._cubes.start, plane, -1)

    def sync_plane(self, mask: Array, now: int) -> None:
        self._clock[self._own] = now

    def published(self, now: int) -> Array:
        """What this plane passes on by arriving at a barrier."""
        clock = self._clock.copy()
        clock[self._own] = now
        return clock

    def learn(self, clock: Array | int) -> None:
        np.maximum(self._clock, clock, out=self._clock)

    def horizon(self, space: ir.Space, lanes: Array, others: Array) -> Array:
        return np.asarray(self._clock[self._plane_of(others)])
