"""Forward kernels as a user would write them, with bounds checks on and no backward code."""

from typing import Any

import cubelet as cl

GATED_TILE = 4, 512


def _silu(value: Any) -> Any:
    return value * cl.sigmoid(value)


@cl.kernel
def gated_by_tiles(gate: cl.Tensor, up: cl.Tensor, out: cl.Tensor) -> None:
    at = cl.CUBE_POS_Y, cl.CUBE_POS_X
    out.tiles(GATED_TILE)[at] = _silu(cl.f32(gate.tiles(GATED_TILE)[at])) * up.tiles(GATED_TILE)[at]


@cl.kernel
def gated_by_units(gate: cl.Tensor, up: cl.Tensor, out: cl.Tensor) -> None:
    i = cl.ABSOLUTE_POS
    out.flat[i] = _silu(cl.f32(gate.flat[i])) * up.flat[i]


@cl.kernel
def rms_norm(x: cl.Tensor, weight: cl.Tensor, out: cl.Tensor, width: cl.Const[int]) -> None:
    row: Any = cl.f32(x[cl.CUBE_POS].tiles(width)[0])
    scale = cl.rsqrt((row * row).sum() / x.shape[1] + 1e-5)
    out[cl.CUBE_POS].tiles(width)[0] = row * scale * weight.tiles(width)[0]


@cl.kernel
def matmul(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor, is_gated: cl.Const[bool] = False) -> None:
    i, j = cl.CUBE_POS_Y, cl.CUBE_POS_X
    left, right = a.tiles((128, 64)), b.tiles((64, 256))
    total = cl.tile((128, 256), cl.f32, fill=0)
    for k in range(left.shape[1]):
        total += left[i, k] @ right[k, j]
    out.tiles((128, 256))[i, j] = _silu(total) if is_gated else total
