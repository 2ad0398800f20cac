"""The parameters that a driver adds to a launch's, and the reading of all from packed words."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import U32
from cubelet.passes.rewriting import rewrite
from cubelet.passes.shaders.bits import apply, from_words, to_words

_TRUE = ir.Constant(ir.types.BOOL, True)


def pass_tables(kernel: ir.Kernel) -> None:
    """A driver may copy a shader's own constant array for every unit."""
    tables = {
        buffer: replace(buffer, space=ir.Space.GLOBAL, name="table")
        for buffer in kernel.buffers(ir.Space.CONSTANT)
    }
    kernel.params += tables.values()
    for op in ir.walk(kernel.body):
        op.buffers = tuple(tables.get(buffer, buffer) for buffer in op.buffers)


def write_records(kernel: ir.Kernel, logs: Mapping[str, tuple[int, int, int]], head: int) -> None:
    """A log is its cursor's number, its start and its capacity. `head` bytes come before all."""
    sites = {
        op: n for n, op in enumerate(x for x in ir.walk(kernel.body) if x.opcode is opcodes.REPORT)
    }
    log, first_site = ir.Buffer(ir.Space.GLOBAL, U32, "log"), ir.Param(U32, "first_site")
    kernel.params += [log, first_site] if sites else []

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode is not opcodes.REPORT:
            return None

        def on_cursor(opcode: ir.Opcode, *values: ir.Value, **kind: str) -> ir.Value:
            operands = ir.Constant(U32, number), _TRUE, *values
            options: dict[str, Any] = {
                "results": [U32],
                "buffers": [log],
                "order": "relaxed",
                **kind,
            }
            return builder.emit(opcode, *operands, **options).result

        number, start, capacity = logs[op.attributes["site"].kind]
        record = [apply(builder, opcodes.ADD, first_site, sites[op]), *op.operands]
        # Once a log is full, its cursor is only read, so that it cannot wrap.
        with builder.when(apply(builder, opcodes.LE, on_cursor(opcodes.ATOMIC_LOAD), capacity)):
            first = on_cursor(opcodes.ATOMIC, ir.Constant(U32, len(record)), kind="add")
            with builder.when(apply(builder, opcodes.LE, first, capacity - len(record))):
                offset = apply(builder, opcodes.MUL, first, 2)
                for position, value in enumerate(record, start):
                    words, at = to_words(builder, value), head // 4 + 2 * position
                    builder.emit(
                        opcodes.STORE, offset, _TRUE, *words, buffers=[log], displacement=at
                    )
        return []

    rewrite(kernel, rule)


def split_dispatch(kernel: ir.Kernel) -> None:
    """A launch may be several dispatches along x."""
    extra = {
        opcodes.CUBE_POS: ir.Param(U32, "cubes_before"),
        opcodes.CUBE_COUNT: ir.Param(U32, "cubes_outside"),
    }
    kernel.params += extra.values()

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode not in (*extra, opcodes.UNIT_POS) or op.result.type is U32:
            return None
        value = builder.emit(op.opcode, results=[U32], **op.attributes).result
        if op.attributes.get("axis") == 0:
            value = apply(builder, opcodes.ADD, value, extra[op.opcode])
        return [builder.cast(value, op.result.type)]

    rewrite(kernel, rule)


def argument_offsets(kernel: ir.Kernel) -> tuple[dict[Any, int], int]:
    """In bytes, as in a C struct, and the end of the last."""
    offsets, end = {}, 0
    for param in kernel.params:
        size = param.type.bytes if isinstance(param, ir.Param) else 8
        offsets[param] = end + -end % size
        end = offsets[param] + size
    return offsets, end


def read_argument(builder: ir.Builder, offset: int, type: ir.ScalarType) -> ir.Value:
    numbers = range(offset // 4, (offset + type.bytes + 3) // 4)
    words = [builder.emit(opcodes.ARGUMENT, results=[U32], word=n).result for n in numbers]
    words[0] = apply(builder, opcodes.MACHINE_SHR, words[0], offset % 4 * 8)
    return from_words(builder, words, type)


def read_arguments(kernel: ir.Kernel) -> None:
    builder, values = ir.Builder([]), dict[ir.Value, ir.Value]()
    for param, offset in argument_offsets(kernel)[0].items():
        if isinstance(param, ir.Param):
            values[param] = read_argument(builder, offset, param.type)
            values[param].name = param.name
    for op in ir.walk(kernel.body):
        op.operands = [values.get(operand, operand) for operand in op.operands]
    kernel.body[:0] = builder.region
