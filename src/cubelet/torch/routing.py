"""The operator `cubelet::route`, which takes tokens to their experts and back."""

from typing import Any

import cubelet as cl
from cubelet.ops.reductions.rules import widened
from cubelet.torch import operands
from cubelet.torch.eager import Rule
from cubelet.torch.registry import register

_TILE_WIDTH = 1024


@cl.kernel(dependent_launch=True)
def _sum_rows(rows: cl.Tensor, places: cl.Tensor, out: cl.Tensor) -> None:
    own, step = cl.CUBE_POS_X, cl.CUBE_POS_Y
    wide = widened(rows.dtype)
    total = cl.tile((_TILE_WIDTH,), wide, fill=0)
    for n in range(places.shape[1]):
        total += wide(rows[cl.index(places[own, n])].tiles((_TILE_WIDTH,))[step])
    out[own].tiles((_TILE_WIDTH,))[step] = total


@cl.replayed(any_length=True)
def _run(rows: Any, places: Any, returns: Any) -> Any:
    """Row `i` is the sum of `rows[places[i]]`. `returns[j]` lists the sums that have `rows[j]`."""
    out = cl.empty((places.shape[0], rows.shape[1]), rows.dtype, like=rows)
    cubes = places.shape[0], cl.ceil_div(rows.shape[1], _TILE_WIDTH)
    _sum_rows.cubes(cubes, planes=4)(*operands.views(rows, places, out))
    return out


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    """It gathers too, so it needs no atomics."""
    places, returns = ctx.saved_tensors
    return route(grad, returns, places), None, None


route = register(
    "route(Tensor rows, Tensor places, Tensor returns) -> Tensor",
    _run, lambda rows, places, _: rows.new_empty((places.shape[0], rows.shape[1])),
    Rule(lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]), _backward), autocast=False,
)  # fmt: skip
