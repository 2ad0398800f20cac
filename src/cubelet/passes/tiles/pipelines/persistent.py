"""Makes each cube that is launched run many of those that are meant, so that its ring runs on."""

from __future__ import annotations

from collections.abc import Collection

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import maths, tracing
from cubelet.lang.dtypes import index
from cubelet.lang.topology import CUBE_COUNT_X, CUBE_POS_X
from cubelet.lang.values import Value
from cubelet.passes.rewriting import rewrite
from cubelet.passes.tiles import barriers
from cubelet.passes.tiles.pipelines import cube_orders, reciprocals


def repeat_for_each_cube(kernel: ir.Kernel, loads: Collection[ir.Op]) -> list[ir.Param]:
    """Wraps the kernel's body. Returns the new parameters, which are the cube counts."""
    params = [ir.Param(kernel.index_type, f"cubes_{axis}", is_extent=True) for axis in "xyz"]
    counts, builder = list(map(Value.of, params)), tracing.current().builder
    wrapped: ir.Region = []
    with builder.inside(wrapped):
        resident, own, total = (
            index(CUBE_COUNT_X),
            index(CUBE_POS_X),
            counts[0] * counts[1] * counts[2],
        )
        loop = builder.construct(opcodes.LOOP, index(0).ir)
        loop.params = [ir.Value(kernel.index_type, loop, "wave")]
        with builder.inside(loop.regions[0]):
            # Back and forth, which evens out work that grows along an axis.
            wave = Value.of(loop.params[0])
            number = wave * resident + maths.select(wave % 2 == 0, own, resident - 1 - own)
            _leave_if(number >= total, loop)
            positions = cube_orders.position(kernel.body, loads, number, counts, resident)
            answers = {opcodes.CUBE_POS: positions, opcodes.CUBE_COUNT: counts}
            rewrite(
                kernel,
                lambda op, _: (
                    [answers[op.opcode][op.attributes["axis"]].ir] if op.opcode in answers else None
                ),
            )
            barriers.mark_new_cube()
            builder.region += kernel.body
            builder.jump(opcodes.REPEAT, loop, [(wave + 1).ir])
    kernel.body = wrapped
    reciprocals.use_reciprocals(kernel)
    return params


def _leave_if(condition: Value, loop: ir.Op) -> None:
    builder = tracing.current().builder
    test = builder.construct(opcodes.IF, condition.ir)
    for region, target in zip(test.regions, (loop, test), strict=True):
        with builder.inside(region):
            builder.jump(opcodes.EXIT, target)
