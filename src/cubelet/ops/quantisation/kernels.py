"""The kernels. A walk keeps every index in bounds, so none is checked."""

from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.axes import unravelled
from cubelet.ops.quantisation import elements
from cubelet.ops.quantisation.scales import ScaleDivisor, choose, choose_range, magnitude, multiply
from cubelet.ops.quantisation.walks import BlockWalk, Piece


@cl.kernel(checked=False, dependent_launch=True)
def quantise_blocks(x: cl.Tensor, values: cl.Tensor, scales: cl.Tensor, walk: BlockWalk) -> None:
    """One pass over memory: a block waits for its scale in registers, or else in the cache."""
    piece, source = Piece(walk), x.lines(walk.team.width)
    if walk.team.steps:
        held = piece.hold(source)
        largest = piece.team_max(max([magnitude(line) for line in held]))
    else:
        largest = piece.largest(magnitude, source)
    scale = choose(largest, values.dtype, scales.dtype)
    if piece.leads:
        scales[piece.block] = scale
    if walk.team.steps:
        piece.store(_lines(values, walk), _encoder(scale, values.dtype), held)
    else:
        piece.convert(_lines(values, walk), _encoder(scale, values.dtype), source)


@cl.kernel(checked=False, dependent_launch=True)
def measure_pieces(x: cl.Tensor, sizes: cl.Tensor, walk: BlockWalk, sign: cl.Const[int]) -> None:
    piece = Piece(walk)
    largest = piece.largest(partial(magnitude, sign=sign), x.lines(walk.team.width))
    if piece.leads:
        size = cl.bitcast(largest, cl.f32)
        sizes[piece.number] = -size if sign < 0 else size


@cl.kernel(checked=False, dependent_launch=True)
def choose_scales(
    x: cl.Tensor, scales: cl.Tensor, walk: BlockWalk, dtype: cl.Const[cl.DType]
) -> None:
    piece = Piece(walk)
    largest = piece.largest(magnitude, x.lines(walk.team.width))
    if piece.leads:
        scales[piece.block[: scales.ndim]] = choose(largest, dtype, scales.dtype)


@cl.kernel(checked=False, dependent_launch=True)
def choose_ranges(
    highs: Any, lows: Any, scales: Any, zeros: Any, walk: BlockWalk, dtype: cl.Const[cl.DType]
) -> None:
    piece = Piece(walk)
    above = piece.largest(partial(magnitude, sign=1), highs.lines(walk.team.width))
    below = piece.largest(partial(magnitude, sign=-1), lows.lines(walk.team.width))
    if piece.leads:
        block = piece.block[: scales.ndim]
        scales[block], zeros[block] = choose_range(above, below, dtype, scales.dtype)


@cl.kernel(checked=False, dependent_launch=True)
def encode_pieces(x: Any, values: Any, scales: Any, zeros: Any, walk: BlockWalk) -> None:
    piece = Piece(walk)
    encoder = _encoder(scales[piece.block], values.dtype, _of_block(zeros, piece.block))
    piece.convert(_lines(values, walk), encoder, x.lines(walk.team.width))


@cl.kernel(checked=False, dependent_launch=True)
def decode_pieces(out: Any, values: Any, scales: Any, zeros: Any, walk: BlockWalk) -> None:
    piece = Piece(walk)
    scale, zero = _of_block(scales, piece.block), _of_block(zeros, piece.block)
    piece.convert(
        out.lines(walk.team.width),
        lambda line: multiply(elements.decode(line), scale, zero, values.dtype, out.dtype),
        _lines(values, walk),
    )


@cl.kernel(checked=False, dependent_launch=True)
def encode_pairs(x: Any, values: Any, scales: Any, zeros: Any, block: tuple[int, ...]) -> None:
    """A byte for each unit, where its halves may lie in two blocks, or one past the end."""
    *row, byte = unravelled(cl.ABSOLUTE_POS, values.shape)
    pair = cl.u32(0)
    for half in (0, 1):
        place = (*row, 2 * byte + half)
        if place[-1] < x.shape[-1]:
            at = _block_of(place, block)
            divisor = ScaleDivisor(scales[at], values.dtype, _of_block(zeros, at))
            code = elements.code(divisor.divide(x[place]), values.dtype.part, may_overflow=True)
            pair |= cl.select(divisor.is_nan, 0, code) << 4 * half
    values[(*row, byte)] = cl.bitcast(cl.u8(pair), values.dtype)


@cl.kernel(checked=False, dependent_launch=True)
def decode_halves(out: Any, values: Any, scales: Any, zeros: Any, block: tuple[int, ...]) -> None:
    """The inverse of `encode_pairs`, with an element for each unit."""
    place = unravelled(cl.ABSOLUTE_POS, out.shape)
    pair = elements.decode(values.lines(1)[(*place[:-1], place[-1] // 2)])
    value = cl.select(place[-1] % 2 == 0, pair[0], pair[1])
    scale, zero = (_of_block(x, _block_of(place, block)) for x in (scales, zeros))
    out[place] = multiply(value, scale, zero, values.dtype, out.dtype)


def _lines(values: Any, walk: BlockWalk) -> Any:
    return values.lines(walk.team.width // values.dtype.lanes)


def _of_block(grid: Any, block: tuple[Any, ...]) -> Any:
    return None if grid is None else grid[block]


def _encoder(scale: Any, dtype: cl.DType, zero: Any = None) -> Any:
    divisor = ScaleDivisor(scale, dtype, zero)
    return lambda line: elements.encode(line, divisor, dtype)


def _block_of(place: tuple[Any, ...], block: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(n // extent for n, extent in zip(place, block, strict=True))
