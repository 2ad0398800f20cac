"""The peers of the benchmarks on a GPU. Importing this needs Triton."""

# mypy: allow-incomplete-defs, allow-untyped-defs
# Triton gives annotations a meaning of its own.

import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 1024


def _saxpy(a, x, y, out, count, block: tl.constexpr) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, a * tl.load(x + i, i < count) + tl.load(y + i, i < count), i < count)


def _gelu(x, out, count, block: tl.constexpr) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    v = tl.load(x + i, i < count)
    inner = 0.7978845608028654 * (v + 0.044715 * v * v * v)
    tl.store(out + i, 0.5 * v * (1 + libdevice.tanh(inner)), i < count)


def _add(a, b, out, count, block: tl.constexpr) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, tl.load(a + i, i < count) + tl.load(b + i, i < count), i < count)


saxpy, gelu, add = map(triton.jit, (_saxpy, _gelu, _add))
