"""Finds words that are taken apart and put together again, and uses the word itself.

Drivers keep that arithmetic, and so wait for a load where it stands and not where it is needed.
"""

from typing import TypeAlias

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import U32
from cubelet.passes.rewriting import rewrite

_Byte: TypeAlias = tuple[ir.Value, int] | None  # of a word, or else 0
_Bytes: TypeAlias = tuple[_Byte, ...]
_ZEROS = (None,) * 4


def rejoin_words(kernel: ir.Kernel) -> None:
    known: dict[ir.Value, _Bytes] = {}

    def rule(op: ir.Op, _: ir.Builder) -> list[ir.Value] | None:
        if len(op.operands) != 2 or [x.type for x in op.results] != [U32]:
            return None
        if not (found := _moved(op, [known.get(x) or _own(x) for x in op.operands])):
            return None
        known[op.result] = found
        return [found[0][0]] if found[0] and found == _own(found[0][0]) else None

    rewrite(kernel, rule)


def _own(word: ir.Value) -> _Bytes:
    return tuple((word, n) for n in range(4))


def _moved(op: ir.Op, operands: list[_Bytes]) -> _Bytes | None:
    """The result's bytes, if it only moves or clears whole ones."""
    (first, second), constant = operands, op.operands[1]
    if op.opcode is opcodes.OR:
        pairs = list(zip(first, second, strict=True))
        return None if any(map(all, pairs)) else tuple(a or b for a, b in pairs)
    if not isinstance(constant, ir.Constant):
        return None
    mask = constant.bits.to_bytes(8, "little")
    if op.opcode is opcodes.AND and set(mask) <= {0, 255}:
        return tuple(byte if is_kept else None for byte, is_kept in zip(first, mask, strict=False))
    if op.opcode in (opcodes.MACHINE_SHL, opcodes.MACHINE_SHR) and constant.bits in (8, 16, 24):
        step = constant.bits // 8 * (1 if op.opcode is opcodes.MACHINE_SHR else -1)
        return (*_ZEROS, *first, *_ZEROS)[4 + step :][:4]
    return None
