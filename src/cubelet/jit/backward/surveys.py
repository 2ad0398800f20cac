"""What is known of a forward kernel, for all launches that specialise alike."""

from __future__ import annotations

from collections.abc import Container

from cubelet import ir
from cubelet.jit.backward.signatures import BackwardFunction, PairedBinding
from cubelet.jit.geometry import Geometry
from cubelet.jit.specialisation import EmptyKernel, Options
from cubelet.lang.tensors import row_major_strides
from cubelet.passes.gradients import footprints, products, sharing
from cubelet.passes.gradients.activity import LOADS, STORES, WRITES, varying_values
from cubelet.passes.gradients.sizes import Sizes
from cubelet.passes.gradients.tile_rules import only_moves


class Survey:
    def __init__(
        self,
        function: BackwardFunction,
        binding: PairedBinding,
        geometry: Geometry,
        target: ir.Target,
        options: Options,
    ) -> None:
        start = EmptyKernel.of(binding, geometry, target, options)
        self.program = program = function.recorded(start)
        varying_values(program.body, program.gradients)  # for its refusals
        self.guards, self._params = start.dependencies.guards(), start.kernel.params
        self.buffers = {buffer.name: buffer for buffer in program.tensors}
        self.read, self.written, self.stored = (
            {buffer.name for buffer in program.accessed(*kinds) if buffer in program.tensors}
            for kinds in (LOADS, WRITES, STORES)
        )
        self.accesses = footprints.accesses(program)
        self.products = products.find(program) if geometry.hints else []
        self.common_loads = [
            op for op in sharing.common_ops(program) if geometry.hints and op.opcode in LOADS
        ]

    def sizes(self, binding: PairedBinding, geometry: Geometry) -> Sizes:
        """As if each tensor that is not tied were dense, with its unit axis last."""
        values = zip(self._params, [*binding.values, *geometry.own_sizes], strict=True)
        numbers: dict[ir.Value, int] = {
            x: n for x, n in values if isinstance(x, ir.Param) and x.type.is_whole
        }
        for buffer in self.program.gradients.keys() - self.program.tied:
            order, shape = self.order(buffer.name), binding.named[buffer.name].shape
            strides = dict(zip(order, row_major_strides([shape[n] for n in order]), strict=True))
            numbers |= {x: strides[axis] for x, axis in self.program.strides_of(buffer).items()}
        launch = geometry.extents or (*geometry.cube_count, *geometry.cube_dim)
        return Sizes(self.program, numbers, launch)

    def loads_used_beside(self, multiplications: Container[ir.Op]) -> set[ir.Op]:
        """Those that reach anything but these products."""
        ops = [op for op in ir.walk(self.program.body) if op not in multiplications]
        used = {x for op in ops if not only_moves(op) for x in op.operands}
        for op in reversed(ops):
            if only_moves(op) and op.result in used:
                used.update(op.operands)
        return {op for op in ops if op.opcode in LOADS and used.intersection(op.results)}

    def is_tied(self, name: str) -> bool:
        return self.buffers[name] in self.program.tied

    def order(self, name: str) -> list[int]:
        """Its axes, with the unit axis last."""
        tensor = self.program.tensors[self.buffers[name]]
        return sorted(range(tensor.ndim), key=lambda axis: type(tensor.strides[axis]) is int)
