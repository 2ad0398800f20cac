"""Which kernels a call launches."""

import math
from typing import Any

import cubelet as cl
from cubelet.ops.quantisation import kernels, teams
from cubelet.ops.quantisation.problem import Problem
from cubelet.ops.quantisation.quantised import Shape


@cl.replayed
def quantise(x: Any, values: cl.Array, scales: cl.Array, block: Shape) -> None:
    problem = Problem.of(x, values, scales, block)
    if problem.splits_bytes:
        _choose_scales(problem)
        kernels.encode_pairs.over(values.size)(*problem.arrays, problem.block)
        return
    walk = teams.plan(problem.floats, problem.block, values.dtype.lanes)
    if walk.cut:
        _choose_scales(problem)
    kernel = kernels.encode_pieces if walk.cut else kernels.quantise_blocks
    kernel[walk.geometry](*problem.arrays, walk)


@cl.replayed
def dequantise(out: Any, values: cl.Array, scales: cl.Array, block: Shape) -> None:
    problem = Problem.of(out, values, scales, block)
    if problem.splits_bytes:
        kernels.decode_halves.over(problem.floats.size)(*problem.arrays, problem.block)
        return
    walk = teams.plan(problem.floats, problem.block, values.dtype.lanes, is_written=True)
    kernels.decode_pieces[walk.geometry](*problem.arrays, walk)


def _choose_scales(problem: Problem) -> None:
    x, scales = problem.floats, problem.scales
    walk = teams.plan(x, problem.block)
    if walk.cut:  # the sizes of a block's pieces make a block with the same scale
        sizes = cl.empty(walk.count, cl.f32, like=x)
        kernels.measure_pieces[walk.geometry](x, sizes, walk)
        pieces, rank = walk.count // math.prod(walk.grid), x.ndim
        by_piece = sizes.reshape(pieces, *[walk.grid[axis] for axis in walk.order])
        x = by_piece.transpose(*[1 + walk.order.index(axis) for axis in range(rank)], 0)
        walk = teams.plan(x, (*[1] * rank, pieces), may_cut=False)
    kernels.choose_scales[walk.geometry](x, scales, walk, problem.values.dtype)
