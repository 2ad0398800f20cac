"""Keeps fragments that no matrix unit multiplies in ordinary registers.

NVIDIA's driver has crashed on a shader whose only cooperative matrices were of that kind.
"""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL
from cubelet.passes.rewriting import rewrite
from cubelet.passes.shaders.bits import apply

_TRUE = ir.Constant(BOOL, True)


def hold_idle_fragments_plainly(kernel: ir.Kernel) -> None:
    """The lanes take the elements in turn."""
    products = (op for op in ir.walk(kernel.body) if op.opcode is opcodes.FRAGMENT_MULTIPLY)
    multiplied = {buffer for op in products for buffer in op.buffers}
    idle = {x: x.matrix for x in kernel.buffers(ir.Space.LOCAL) if x.matrix and x not in multiplied}
    width, index = kernel.target.plane_dim, kernel.index_type

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        fragment = next((buffer for buffer in op.buffers if buffer in idle), None)
        if fragment is None or op.opcode in (opcodes.LOAD, opcodes.STORE):
            return None

        def place(buffer: ir.Buffer, register: int) -> ir.Value:
            if buffer is fragment:
                return ir.Constant(index, register)
            unit = builder.emit(opcodes.UNIT_POS, results=[index]).result
            lane = apply(builder, opcodes.AND, unit, width - 1)
            number, offset = apply(builder, opcodes.ADD, lane, register * width), op.operands[0]
            steps = (op.attributes["pitch"], 1)[:: -1 if op.attributes["is_column_major"] else 1]
            for part, step in zip((opcodes.QUOTIENT, opcodes.REMAINDER), steps, strict=True):
                position = apply(builder, part, number, idle[fragment][2])
                distance = builder.cast(apply(builder, opcodes.MUL, position, step), offset.type)
                offset = apply(builder, opcodes.ADD, offset, distance)
            return offset

        destination, *sources = op.buffers
        for register in range(fragment.count):
            value = op.operands[0]  # of a fill
            for source in sources:
                at, types = place(source, register), [source.element]
                value = builder.emit(
                    opcodes.LOAD, at, _TRUE, results=types, buffers=[source]
                ).result
            at = place(destination, register)
            builder.emit(opcodes.STORE, at, _TRUE, value, buffers=[destination])
        return []

    if idle:
        rewrite(kernel, rule)
    for fragment in idle:
        fragment.matrix = None
