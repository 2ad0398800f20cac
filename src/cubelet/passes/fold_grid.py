"""Numbers all cubes along x, for launches with more along y or z than the target can count."""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.passes.rewriting import rewrite


def fold_grid(kernel: ir.Kernel) -> None:
    """The true counts become the kernel's last three parameters."""
    counts = [ir.Param(kernel.index_type, f"cubes_{axis}", is_extent=True) for axis in "xyz"]
    kernel.params += counts
    prologue: ir.Region = []
    builder = ir.Builder(prologue)
    rest = builder.emit(opcodes.CUBE_POS, results=[kernel.index_type], axis=0).result
    positions = []
    for count in counts:
        positions.append(builder.compute(opcodes.MOD, rest, count))
        rest = builder.compute(opcodes.FLOOR_DIV, rest, count)
    answers = {opcodes.CUBE_POS: positions, opcodes.CUBE_COUNT: list[ir.Value](counts)}

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        return [answers[op.opcode][op.attributes["axis"]]] if op.opcode in answers else None

    rewrite(kernel, rule)
    kernel.body[:0] = prologue
