"""`cubelet::routes` sorts tokens by their experts. `cubelet::route` takes them there and back."""

from typing import Any

import torch

import cubelet as cl
from cubelet.ops.reductions.rules import widened
from cubelet.torch import operands
from cubelet.torch.eager import Rule
from cubelet.torch.registry import register

_TILE_WIDTH = 1024
_CUBE_DIM = 1024


@cl.kernel(dependent_launch=True)
def _sort_choices(
    chosen: cl.Tensor, ends: cl.Tensor, order: cl.Tensor, tokens: cl.Tensor, places: cl.Tensor
) -> None:
    """A stable counting sort. A cube takes one expert, and the last takes choices of no expert."""
    own, experts, total = cl.CUBE_POS, len(ends), chosen.size
    share = cl.ceil_div(total, cl.CUBE_DIM)  # a unit's choices are neighbours
    first = min(cl.UNIT_POS * share, total)
    last, before, count = min(first + share, total), cl.i32(0), cl.i32(0)

    def expert_of(choice: Any) -> Any:
        return cl.select((choice >= 0) & (choice < experts), cl.index(choice), experts)

    for n in range(first, last):
        expert = expert_of(chosen.flat[n])
        before, count = before + cl.i32(expert < own), count + cl.i32(expert == own)
    place = cl.cube_sum(before) + cl.cube_exclusive_sum(count)
    for n in range(first, last):
        if expert_of(chosen.flat[n]) == own:
            order[place], tokens[place, 0], places.flat[n] = n, n // chosen.shape[1], place
            place += 1
    if cl.UNIT_POS == cl.CUBE_DIM - 1 and own < experts:
        ends[own] = place


@cl.replayed(any_length=True)
def _run_routes(chosen: Any, experts: int) -> Any:
    """Where each expert's rows end; each row's choice, and its token; and each choice's row."""
    found = tuple(cl.empty(shape, cl.i64, like=chosen) for shape in _shapes(chosen, experts))
    _sort_choices[experts + 1, _CUBE_DIM](*operands.views(chosen, *found))
    return found


def _shapes(chosen: Any, experts: int) -> tuple[Any, ...]:
    rows = chosen.shape[0] * chosen.shape[1]
    return (experts,), (rows,), (rows, 1), chosen.shape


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


routes = register(
    "routes(Tensor chosen, int experts) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_routes, lambda x, n: tuple(x.new_empty(y, dtype=torch.int64) for y in _shapes(x, n)),
    None, autocast=False,
)  # fmt: skip
route = register(
    "route(Tensor rows, Tensor places, Tensor returns) -> Tensor",
    _run, lambda rows, places, _: rows.new_empty((places.shape[0], rows.shape[1])),
    Rule(lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]), _backward), autocast=False,
)  # fmt: skip
