"""Schedules a launch's units.

Most kernels run many cubes in lockstep, where a barrier has nothing to do. If planes can wait for
each other in other ways, each plane is a strand of its own and runs until it has to wait.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.backends.sim import (  # noqa: F401
    barriers,
    control,
    copies,
    debugger,
    fragments,
    group_mma,
    memory,
    operations,
)
from cubelet.backends.sim.state import Cubes, LaunchState, Steps, Strand, Wait
from cubelet.errors import KernelError
from cubelet.runtime.device import Dim3

_RESIDENT_CUBES = 132  # as many as may wait for each other
_BATCH_UNITS = 1 << 15
_BATCH_BYTES = 1 << 26


def simulate(kernel: ir.Kernel, cube_count: Dim3, arguments: Sequence[Any]) -> KernelError | None:
    """Runs a launch to its end, or to a fault that hardware would not survive."""
    with np.errstate(all="ignore"):
        launch = LaunchState(kernel, cube_count, arguments)
        has_own_strands = bool(launch.spins) or any(
            op.opcode.feature for op in ir.walk(kernel.body)
        )
        batch = kernel.cluster_dim if has_own_strands else _lockstep_batch(launch)
        if launch.spins and kernel.target.forward_progress and kernel.cluster_dim == 1:
            batch = _RESIDENT_CUBES
        positions = range(math.prod(cube_count))
        try:
            for first in positions[::batch]:
                cubes = Cubes(launch, positions[first : first + batch])
                (_run_planes if has_own_strands else _run_in_lockstep)(cubes)
        except KernelError as fatal:
            return launch.faults.first or fatal
    return launch.faults.first


def _lockstep_batch(launch: LaunchState) -> int:
    kernel = launch.kernel
    local_bytes = sum(buffer.bytes for buffer in kernel.buffers(ir.Space.LOCAL))
    cube_bytes = launch.shared_bytes + local_bytes * kernel.cube_dim
    return max(min(_BATCH_UNITS // kernel.cube_dim, _BATCH_BYTES // cube_bytes), 1)


def _run_in_lockstep(cubes: Cubes) -> None:
    cube_dim = cubes.launch.kernel.cube_dim
    cube, unit = np.divmod(np.arange(len(cubes.positions) * cube_dim), cube_dim)
    for _ in control.run(Strand(cubes, cube, unit, is_plane=False)):
        raise AssertionError("nothing waits in lockstep")


def _run_planes(cubes: Cubes) -> None:
    kernel = cubes.launch.kernel
    planes = np.split(
        np.arange(kernel.cube_dim), range(0, kernel.cube_dim, kernel.target.plane_dim)[1:]
    )
    strands = [
        Strand(cubes, np.full(len(units), cube), units, is_plane=True)
        for cube in range(len(cubes.positions))
        for units in planes
    ]
    running: dict[Strand, Steps] = {strand: control.run(strand) for strand in strands}
    waits: dict[Strand, Wait] = {}
    while running:
        ready = [strand for strand in running if strand not in waits or waits[strand].is_over()]
        if not ready:
            if not cubes.copies_in_flight:
                raise _deadlock(cubes, waits)
            cubes.copies_in_flight.popleft()()  # as late as possible, so that a missing wait shows
        for strand in ready:
            if wait := next(running[strand], None):
                waits[strand] = wait
                continue
            del running[strand]
            waits.pop(strand, None)
            copies.require_stores_finished(strand)
            if all(other.cube[0] != strand.cube[0] for other in running):
                cubes.finished.add(int(strand.cube[0]))
    for complete in cubes.copies_in_flight:
        complete()


def _deadlock(cubes: Cubes, waits: dict[Strand, Wait]) -> KernelError:
    planes: defaultdict[ir.Op, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for strand, wait in waits.items():
        plane = int(strand.unit[0]) // cubes.launch.kernel.target.plane_dim
        planes[wait.op][cubes.positions[strand.cube[0]]].append(plane)
    lines = ["deadlock: every plane is waiting, and nothing is left to wake one."]
    for op, by_cube in planes.items():
        who = "; ".join(f"planes {numbers} of cube {cube}" for cube, numbers in by_cube.items())
        lines += [f"In `{op.opcode.name}`, {who}:", op.location.traceback() if op.location else ""]
    return KernelError(f"in kernel `{cubes.launch.kernel.name}`: " + "\n".join(lines))
