"""The peers of the benchmarks on a GPU. Importing this needs Triton."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 1024
jit: Any = triton.jit


def _saxpy(a: Any, x: Any, y: Any, out: Any, count: Any, block: tl.constexpr) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, a * tl.load(x + i, i < count) + tl.load(y + i, i < count), i < count)


def _gelu(x: Any, out: Any, count: Any, block: tl.constexpr) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    v = tl.load(x + i, i < count)
    inner = 0.7978845608028654 * (v + 0.044715 * v * v * v)
    tl.store(out + i, 0.5 * v * (1 + libdevice.tanh(inner)), i < count)


def _add(a: Any, b: Any, out: Any, count: Any, block: tl.constexpr) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, tl.load(a + i, i < count) + tl.load(b + i, i < count), i < count)


saxpy, gelu, add = map(jit, (_saxpy, _gelu, _add))
