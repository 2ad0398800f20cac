"""Builds the atomic updates and asynchronous copies that a target lacks from what it has."""

from cubelet import ir
from cubelet.errors import UnsupportedError
from cubelet.ir import Feature, opcodes
from cubelet.lang.values import Value
from cubelet.passes.rewriting import inline, rewrite
from cubelet.polyfills import atomics

_COPY_BYTES = (4, 8, 16)


def emulate_atomics(kernel: ir.Kernel) -> None:
    """Every target can compare and swap."""
    target = kernel.target

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode not in (opcodes.ATOMIC, opcodes.ATOMIC_LOAD):
            return None
        kind, element = op.attributes.get("kind", "load"), op.buffer.element.part
        for feature, is_needed in (
            (Feature.WIDE_ATOMICS, element.bits == 64),
            (Feature.ORDERED_ATOMICS, op.attributes["order"] != "relaxed"),
        ):
            if is_needed and not target.supports(feature):
                raise UnsupportedError(f"{target.name} has no {feature.value}", op.location)
        if element.is_float and kind != "exchange":
            is_native = kind == "add" and element in target.atomic_sums
            is_native &= op.buffer.space is ir.Space.GLOBAL or target.supports(
                Feature.SHARED_FLOAT_SUMS
            )
        else:
            is_native = element.bits >= 32 or target.supports(Feature.NARROW_ATOMICS)
        if is_native or kind in ("cas", "load"):
            return None
        operands = map(Value.of, op.operands)
        return [
            inline(
                kernel, builder, atomics.update, op.buffer, *operands, *op.attributes.values()
            ).ir
        ]

    rewrite(kernel, rule)


def emulate_copies(kernel: ir.Kernel) -> None:
    """A copy that is too narrow or misaligned for the hardware is made at once."""
    has_copies = kernel.target.supports(Feature.ASYNC_COPIES)

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode in (opcodes.COPY_COMMIT, opcodes.COPY_WAIT) and not has_copies:
            return []
        if op.opcode is not opcodes.COPY:
            return None
        (to, source), count = op.buffers, op.attributes["count"]
        alignment, byte_count = op.attributes["alignment"], count * to.element.bytes
        if has_copies and byte_count in _COPY_BYTES and alignment >= byte_count:
            return None
        results = [to.element] * count
        load = builder.emit(
            opcodes.LOAD, *op.operands[2:], results=results, buffers=[source], alignment=alignment
        )
        builder.emit(
            opcodes.STORE, *op.operands[:2], *load.results, buffers=[to], alignment=alignment
        )
        return []

    rewrite(kernel, rule)
