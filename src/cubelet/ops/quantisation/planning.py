"""Which kernels a call launches."""

import math
from typing import Any

import cubelet as cl
from cubelet.ops.quantisation import kernels, teams
from cubelet.ops.quantisation.problem import Problem
from cubelet.ops.quantisation.quantised import Shape
from cubelet.ops.quantisation.walks import BlockWalk


@cl.replayed
def quantise(x: Any, values: cl.Array, scales: cl.Array, zeros: Any, block: Shape) -> None:
    problem = Problem.of(x, values, scales, zeros, block)
    if problem.splits_bytes:
        _choose_scales(problem)
        kernels.encode_pairs.over(values.size)(*problem.arrays, problem.block)
        return
    walk = teams.plan(problem.floats, problem.block, values.dtype.lanes)
    if walk.cut or zeros is not None:
        _choose_scales(problem)
        kernels.encode_pieces[walk.geometry](*problem.arrays, walk)
    else:
        kernels.quantise_blocks[walk.geometry](*problem.arrays[:3], walk)


@cl.replayed
def dequantise(out: Any, values: cl.Array, scales: Any, zeros: Any, block: Shape) -> None:
    problem = Problem.of(out, values, scales, zeros, block)
    if problem.splits_bytes:
        kernels.decode_halves.over(problem.floats.size)(*problem.arrays, problem.block)
        return
    walk = teams.plan(problem.floats, problem.block, values.dtype.lanes, is_written=True)
    kernels.decode_pieces[walk.geometry](*problem.arrays, walk)


def _choose_scales(problem: Problem) -> None:
    x, scales, dtype = problem.floats, problem.scales, problem.values.dtype
    walk, signs = teams.plan(x, problem.block), (0,) if problem.zeros is None else (1, -1)
    sources = [_extremes(x, walk, sign) if walk.cut else x for sign in signs]
    if walk.cut:
        walk = teams.plan(sources[0], (*[1] * x.ndim, sources[0].shape[-1]), may_cut=False)
    if problem.zeros is None:
        kernels.choose_scales[walk.geometry](*sources, scales, walk, dtype)
    else:
        kernels.choose_ranges[walk.geometry](*sources, scales, problem.zeros, walk, dtype)


def _extremes(x: cl.Array, walk: BlockWalk, sign: int) -> cl.Array:
    """Those of a block's pieces, along a new last axis. They make a block with the same scale."""
    sizes = cl.empty(walk.count, cl.f32, like=x)
    kernels.measure_pieces[walk.geometry](x, sizes, walk, sign)
    pieces = walk.count // math.prod(walk.grid)
    by_piece: cl.Array = sizes.reshape(pieces, *[walk.grid[axis] for axis in walk.order])
    return by_piece.transpose(*[1 + walk.order.index(axis) for axis in range(x.ndim)], 0)
