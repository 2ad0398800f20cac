"""Stores a product's sums through shared memory and a tensor map, so that units go on at once."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.nodes import written
from cubelet.lang import hardware as hw
from cubelet.lang import tracing
from cubelet.lang.dtypes import index
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType
from cubelet.passes.tiles import windows
from cubelet.passes.tiles.adding_stores import adds
from cubelet.passes.tiles.barriers import GLOBAL, memory_of
from cubelet.passes.tiles.control import Variable, both_branches, when
from cubelet.passes.tiles.graph import DefUseGraph
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.multipliers.groups import GroupMultiplier, planes_boxes
from cubelet.passes.tiles.pipelines import boxes, slices
from cubelet.passes.tiles.planning import TilePlan
from cubelet.passes.tiles.windows import Window


class BoxStore:
    def __init__(
        self, op: ir.Op, layout: hw.SharedLayout, described: boxes.Boxes, planes: int
    ) -> None:
        self._op, self.layout, self.boxes = op, layout, described
        self.bytes = planes * hw.BoxWriter.BUFFERS * layout.bytes

    @classmethod
    def find_all(cls, plan: TilePlan, arguments: Mapping[ir.Buffer, Tensor]) -> list[BoxStore]:
        """Nothing orders such a store with later accesses, so none may meet it."""
        stores = list(filter(slices.writes_global_memory, plan.graph.ops))
        ops = [op for op in stores if _meets_nothing(plan, op)]
        ops += [op for op in stores[-1:] if op not in ops and _ends_its_cube(plan.graph, op)]
        return list(filter(None, (cls._of(op, plan, arguments) for op in ops)))

    @classmethod
    def _of(
        cls, op: ir.Op, plan: TilePlan, arguments: Mapping[ir.Buffer, Tensor]
    ) -> BoxStore | None:
        tile, ways = op.operands[0], plan.multipliers.values()
        layout, row_bytes = plan.layouts[tile], tile.shape[-1] * tile.type.bytes
        is_sums = any(isinstance(x, GroupMultiplier) and x.layout == layout for x in ways)
        is_exact = tuple(axis.size for axis in layout) == tile.shape and row_bytes % 32 == 0
        is_taken = DType.of(tile.type) in hw.TensorMap.ADDED_TYPES or not adds(op)
        if not (is_sums and is_exact and is_taken and tile.type.bytes in (2, 4)):
            return None
        box = hw.BoxWriter.box_layout(DType.of(tile.type), math.gcd(row_bytes, 128))
        described = boxes.describe(Window.of(op), 1, box, arguments)
        planes = plan.units // plan.target.plane_dim
        return None if isinstance(described, str) else cls(op, box, described, planes)

    def attach(self, lowering: Lowering, writer: hw.BoxWriter, next_box: Variable) -> None:
        self._writer, self._next_box = writer, next_box
        lowering.instead[self._op] = lambda: self._store(lowering)

    def _store(self, lowering: Lowering) -> None:
        team, window = lowering.team, Window.of(self._op)
        share, plane = lowering.share(self._op.operands[0]), team.unit // team.target.plane_dim
        graph, is_sum = lowering.plan.graph, adds(self._op)
        if not _meets_nothing(lowering.plan, self._op):
            if sum(map(slices.writes_global_memory, graph.ops)) > 1:
                tracing.emit(opcodes.FENCE_ASYNC, covers_global=True)
            team.touch(writes=[GLOBAL])
        for has_map in both_branches(self.boxes.is_valid & (self.boxes.is_cut(window) == 0)):
            if not has_map:
                windows.store(team, window, share, is_sum)
                continue
            with when(window.is_valid):
                self._writer.next_box = self._next_box.value
                for values, steps in planes_boxes(team, share, self.layout.depth):
                    box, corner = self._writer.fill(plane, values), self.boxes.corner(window, steps)
                    self._writer.store(box, self.boxes.map, corner, is_sum)
                self._next_box.value = self._writer.next_box


def attach_writers(stores: list[BoxStore], lowering: Lowering) -> list[hw.BoxWriter]:
    """Stores whose boxes are alike share one."""
    planes = lowering.team.units // lowering.team.target.plane_dim
    writers = {
        layout: (hw.BoxWriter(layout.dtype, planes, layout.swizzle_bytes), Variable(index))
        for layout in dict.fromkeys(store.layout for store in stores)
    }
    for store in stores:
        store.attach(lowering, *writers[store.layout])
    return [writer for writer, _ in writers.values()]


def _ends_its_cube(graph: DefUseGraph, op: ir.Op) -> bool:
    is_read_later = any(
        GLOBAL in memory_of(_read(x)) and graph.may_precede(op, x) for x in graph.ops
    )
    return op.opcode is opcodes.TILE_STORE and not (is_read_later or graph.loops_around(op))


def _meets_nothing(plan: TilePlan, store: ir.Op) -> bool:
    """Whether its order with the cube's other accesses makes no difference."""
    graph = plan.graph
    if store.opcode is not opcodes.TILE_STORE or not (plan.restrict or adds(store)):
        return False
    others = (op for op in graph.ops if not (op.regions or (adds(op) and adds(store))))
    alike = [op for op in others if store.buffer in (*_read(op), *written([op]))]
    return not any(graph.may_precede(op, store) or graph.may_precede(store, op) for op in alike)


def _read(op: ir.Op) -> Collection[ir.Buffer]:
    if function := op.attributes.get("function"):
        return function.read()  # type: ignore[no-any-return]
    return op.buffers if ir.Effect.READS in op.opcode.effects else ()
