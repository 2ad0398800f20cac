"""Cooperative matrices, whose layout only the driver knows. Their sums are added to a known one."""

from __future__ import annotations

import itertools
import math
from typing import Any

from cubelet import ir
from cubelet.ir.layouts import Axis, Digit, Layout
from cubelet.lang.fragments import Fragment
from cubelet.lang.values import DType
from cubelet.passes.tiles import exchanges
from cubelet.passes.tiles.control import counted_loop
from cubelet.passes.tiles.multipliers import matrices
from cubelet.passes.tiles.multipliers.parts import Multiplier, Product
from cubelet.passes.tiles.multipliers.plain import PaddedForm, PaddedStage
from cubelet.passes.tiles.shares import LINE_BYTES, Share
from cubelet.passes.tiles.team import SCRATCH, Team
from cubelet.passes.tiles.windows import lanes

_MORE_SCRATCH_BYTES = 3 * 1024  # than one fragment for each plane


def shape_for(product: Product, target: ir.Target) -> tuple[int, int, int] | None:
    for shape, *types in () if product.batch else target.opaque_products:
        (m, n, k), width = shape, target.plane_dim
        is_shared_evenly = not any(size % width for size in (m * n, m * k, k * n))
        is_aligned = min(shape) * product.operands[0].bytes % LINE_BYTES == 0
        if tuple(types) == product.types and is_shared_evenly and is_aligned and n.bit_count() == 1:
            return shape
    return None


class FragmentMultiplier(Multiplier):
    can_postpone = True

    def __init__(self, product: Product, units: int, target: ir.Target) -> None:
        shape, width = shape_for(product, target), target.plane_dim
        assert shape is not None
        self.product, self._shape, self._width, (m, n, self.depth_step) = (
            product,
            shape,
            width,
            shape,
        )
        self._planes = down, across = matrices.plane_grid(*product[1:3], shape, units // width)
        self.own_bytes = down * across * m * n * product.sums.bytes
        # The lanes take runs of a fragment's elements in turn, so that stores can be wide.
        self._run = run = math.gcd(m * n // width, n)
        columns = Axis.of(Digit(run), Digit(min(n // run, width), 1)).covering(n)
        rows = Axis.of(Digit(max(width * run // n, 1), n // run)).covering(m)
        self._block = rows.registers, columns.registers
        self.layout: Layout = (
            matrices.over_planes(rows, product.rows, down, width * across),
            matrices.over_planes(columns, product.columns, across, width),
        )
        self._sums: dict[tuple[int, ...], Fragment] = {}

    def form(self, operand: int, depth: int) -> PaddedForm:
        shape = self.layout[operand].size, matrices.rounded_up(depth, self.depth_step)
        axis = int(self.product.are_k_major[operand] != bool(operand))
        element = self.product.operands[operand]
        return PaddedForm(shape[:: -1 if operand else 1], axis, element, LINE_BYTES)

    def begin(self) -> None:
        counts = (axis.registers // n for axis, n in zip(self.layout, self._block, strict=True))
        self._sums = {
            block: Fragment("accumulator", self._shape, DType.of(self.product.sums), fill=0)
            for block in itertools.product(*map(range, counts))
        }

    def multiply(
        self, team: Team, a: PaddedStage, b: PaddedStage, sums: Share | None, result: Share
    ) -> None:
        if sums is not None:
            exchanges.copy(team, sums, result)
        for cell in team.cells(result.layout) if sums is None else ():
            result[cell.registers] = 0
        (m, n, k), (last_row, last_column) = self._shape, max(self._sums)
        down, across = divmod(team.unit // self._width, self._planes[1])
        tops = [(down * (last_row + 1) + i) * m for i in range(last_row + 1)]
        lefts = [(across * (last_column + 1) + j) * n for j in range(last_column + 1)]
        # Lavapipe, whose planes are vector registers, takes long to compile each product.
        steps, is_rolled = a.form.shape[1] // k, team.target.confuses_barriers
        for step in counted_loop(steps, unrolls=False) if is_rolled else range(steps):
            first = step * k
            rights = [self._loaded("b", b, first, left) for left in lefts]
            for i, top in enumerate(tops):
                fragment = self._loaded("a", a, top, first)
                for j, right in enumerate(rights):
                    self._sums[i, j].multiply(fragment, right)

    def _loaded(self, role: Any, stage: PaddedStage, top: Any, left: Any) -> Fragment:
        fragment = Fragment(role, self._shape, stage.memory.dtype)
        fragment.load(stage.matrix(top, left))
        return fragment

    def finish(self, team: Team, result: Share) -> None:
        """Fragments leave through scratch memory, of which more would keep other cubes out."""
        (m, n, _), (rows, columns), blocks = self._shape, self._block, list(self._sums)
        more = team.scratch_bytes if team.target.confuses_barriers else _MORE_SCRATCH_BYTES
        at_once = min(len(blocks), 1 + min(more, team.scratch_bytes) // self.own_bytes)
        (memory,) = team.scratch(((team.units // self._width, at_once, m, n), self.product.sums))
        (plane, lane), across = divmod(team.unit, self._width), blocks[-1][1] + 1
        for first in range(0, len(blocks), at_once):
            batch = blocks[first : first + at_once]
            team.touch(writes=[SCRATCH])
            for slot, block in enumerate(batch):
                self._sums[block].store(memory[plane, slot])
            team.touch(reads=[SCRATCH])
            for slot in counted_loop(len(batch), unrolls=True):
                i, j = divmod(first + slot, across)
                runs, turns = memory[plane, slot].flat.lines(self._run), rows * columns // self._run
                values = (x for n in range(turns) for x in lanes(runs[n * self._width + lane]))
                for number, value in enumerate(values):
                    result[i * rows + number // columns, j * columns + number % columns] += value
