"""Stores a product's sums through shared memory and a tensor map, so that units go on at once."""

from __future__ import annotations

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
from cubelet.passes.tiles.control import Variable, sides, when
from cubelet.passes.tiles.graph import Graph
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.multipliers.groups import GroupMultiplier, planes_boxes
from cubelet.passes.tiles.ordering import GLOBAL, memory_of
from cubelet.passes.tiles.pipelines import boxes, slices
from cubelet.passes.tiles.planning import Plan
from cubelet.passes.tiles.summing import adds
from cubelet.passes.tiles.windows import Window


class BoxStore:
    def __init__(
        self, op: ir.Op, layout: hw.SharedLayout, described: boxes.Boxes, planes: int
    ) -> None:
        self._op, self._layout, self.boxes, self._planes = op, layout, described, planes
        self.bytes = planes * hw.BoxWriter.BUFFERS * layout.bytes

    @classmethod
    def find_all(cls, plan: Plan, arguments: Mapping[ir.Buffer, Tensor]) -> list[BoxStore]:
        """Nothing orders such a store with later accesses, so it is a cube's last, or a sum."""
        graph = plan.graph
        stores = list(filter(slices.writes_global_memory, graph.ops))
        ops = [op for op in stores if adds(op) and _is_only_added_to(graph, op.buffer)]
        ops += [op for op in stores[-1:] if op not in ops and _ends_its_cube(graph, op)]
        return list(filter(None, (cls._of(op, plan, arguments) for op in ops)))

    @classmethod
    def _of(cls, op: ir.Op, plan: Plan, arguments: Mapping[ir.Buffer, Tensor]) -> BoxStore | None:
        tile, ways = op.operands[0], plan.multipliers.values()
        layout, row_bytes = plan.layouts[tile], tile.shape[-1] * tile.type.bytes
        is_sums = any(isinstance(x, GroupMultiplier) and x.layout == layout for x in ways)
        is_exact = tuple(axis.size for axis in layout) == tile.shape and row_bytes % 32 == 0
        is_taken = DType.of(tile.type) in hw.TensorMap.ADDED_TYPES or not adds(op)
        if not (is_sums and is_exact and is_taken and tile.type.bytes in (2, 4)):
            return None
        box = hw.BoxWriter.box_layout(DType.of(tile.type), min(row_bytes & -row_bytes, 128))
        described = boxes.describe(Window.of(op), 1, box, arguments)
        planes = plan.units // plan.target.plane_dim
        return None if isinstance(described, str) else cls(op, box, described, planes)

    def attach(self, lowering: Lowering) -> None:
        self._writer = hw.BoxWriter(self._layout.dtype, self._planes, self._layout.swizzle_bytes)
        self._next_box = Variable(index)
        lowering.instead[self._op] = lambda: self._store(lowering)

    def finish(self) -> None:
        self._writer.finish()

    def _store(self, lowering: Lowering) -> None:
        team, window = lowering.team, Window.of(self._op)
        share, plane = lowering.share(self._op.operands[0]), team.unit // team.target.plane_dim
        graph, is_sum = lowering.plan.graph, adds(self._op)
        if not (is_sum and _is_only_added_to(graph, window.buffer)):
            if sum(map(slices.writes_global_memory, graph.ops)) > 1:
                tracing.emit(opcodes.FENCE_ASYNC, covers_global=True)
            team.touch(writes=[GLOBAL])
        for has_map in sides(self.boxes.is_valid & (self.boxes.is_cut(window) == 0)):
            if not has_map:
                windows.store(team, window, share, is_sum)
                continue
            with when(window.is_valid):
                self._writer.next_box = self._next_box.value
                for values, steps in planes_boxes(team, share, self._layout.depth):
                    box, corner = self._writer.fill(plane, values), self.boxes.corner(window, steps)
                    self._writer.store(box, self.boxes.map, corner, is_sum)
                self._next_box.value = self._writer.next_box


def _ends_its_cube(graph: Graph, op: ir.Op) -> bool:
    is_read_later = any(
        GLOBAL in memory_of(_read(x)) and graph.may_precede(op, x) for x in graph.ops
    )
    return op.opcode is opcodes.TILE_STORE and not (is_read_later or graph.loops_around(op))


def _is_only_added_to(graph: Graph, buffer: ir.Buffer) -> bool:
    others = (op for op in graph.ops if not (op.regions or adds(op)))
    return not any(buffer in _read(op) or buffer in written([op]) for op in others)


def _read(op: ir.Op) -> Collection[ir.Buffer]:
    if function := op.attributes.get("function"):
        return function.read()  # type: ignore[no-any-return]
    return op.buffers if ir.Effect.READS in op.opcode.effects else ()
