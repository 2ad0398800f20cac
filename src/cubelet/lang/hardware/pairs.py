"""Work on all the bytes or halves of a word at once."""

from typing import Any

from cubelet import ir
from cubelet.errors import CompileError, UnsupportedError
from cubelet.ir import opcodes as op
from cubelet.ir.types import U32
from cubelet.lang import arithmetic, tracing
from cubelet.lang.dtypes import bf16, f16, u32
from cubelet.lang.values import DType, Value


def fma_pairs(a: Any, b: Any, c: Any, dtype: DType) -> Any:
    """`a * b + c`, rounded once, where each u32 word is two numbers of f16 or bf16."""
    if dtype is not f16 and dtype is not bf16:
        raise CompileError(f"fma_pairs takes pairs of f16 or bf16, not of {dtype!r}")
    feature = ir.Feature.F16_PAIRS if dtype is f16 else ir.Feature.PAIRS
    return _on_words(op.PAIR_FMAS[dtype.element], feature, a, b, c)


def permute_bytes(low: Any, high: Any, selector: Any) -> Any:
    """Four of the bytes of two u32 words. Nibble `n` of `selector`, 0 to 7, names byte `n`."""
    return _on_words(op.PERMUTE_BYTES, ir.Feature.PAIRS, low, high, selector)


def _on_words(opcode: ir.Opcode, feature: ir.Feature, *words: Any) -> Any:
    if not (target := tracing.in_kernel().target).supports(feature):
        raise UnsupportedError(f"{target.name} has no {feature.value}")
    return Value.of(arithmetic.compute(opcode, *(u32(word).ir for word in words), type=U32))
