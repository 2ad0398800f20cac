"""`ops.compress`: it counts what each tile keeps, sums the counts, and then moves the elements."""

import math
from typing import Any

import cubelet as cl
from cubelet.ops import axes, operands
from cubelet.ops.copies.plans import copy
from cubelet.ops.copies.views import flattened
from cubelet.ops.scans.entry import cumsum

_TILE_SIZE = 2048


@cl.kernel(checked=False, dependent_launch=True)
def count_kept(mask: cl.Tensor, counts: cl.Tensor) -> None:
    counts[cl.CUBE_POS] = mask.tiles(_TILE_SIZE)[cl.CUBE_POS].sum()


@cl.kernel(checked=False, dependent_launch=True)
def move_kept(mask: cl.Tensor, x: cl.Tensor, ends: cl.Tensor, out: cl.Tensor) -> None:
    """The elements meet in shared memory, so that neighbouring units store neighbours."""
    tile, staged = cl.CUBE_POS, cl.shared(_TILE_SIZE, x.dtype)
    start, end = cl.index(ends.get(tile - 1, 0)), cl.index(ends[tile])

    @cl.func
    def stage(is_kept: Any, count: Any, element: Any) -> None:
        if is_kept:
            staged[count - 1] = element

    if start < end:
        kept = mask.tiles(_TILE_SIZE)[tile]
        kept.map(stage, kept.cumsum(), x.tiles(_TILE_SIZE)[tile])
        out[start:end].tiles(_TILE_SIZE)[0] = staged[: end - start].tiles(_TILE_SIZE)[0]


@cl.graph_break
def compress(mask: Any, x: Any, *, out: Any = None) -> Any:
    """`x[mask]`, for a mask of bools with the shape of the first axes of `x`.

    The host waits for the device, to learn the result's length.
    """
    source, chosen = operands.numbers("x", x), operands.array("mask", mask)
    operands.dtype("mask", chosen.dtype, [cl.bool_])
    operands.require_one_device({"x": source, "mask": chosen})
    if chosen.shape != source.shape[: chosen.ndim]:
        raise cl.ArgumentError(
            f"argument `mask` has shape {chosen.shape}; expected the first axes of {source.shape}"
        )
    rest = source.shape[chosen.ndim :]
    each = math.prod(rest) or 1  # flags for each of the mask's
    flags = flattened(chosen[..., None].broadcast_to((*chosen.shape, each)))
    ends = _ends(flags)
    return _compressed(x, flags, ends, int(ends[-1]) // each if ends.size else 0, rest, out=out)


@cl.replayed(inputs=["count"], any_length=True)
def _compressed(
    x: Any, flags: cl.Array, ends: cl.Array, count: int, rest: tuple[int, ...], *, out: Any
) -> Any:
    source = cl.view(x)
    out, result = operands.result(out, x, (count, *rest), source.dtype)
    if size := result.size:
        is_flat = len(axes.merged_shape([result], range(result.ndim))) == 1
        is_direct = is_flat and not (result.overlaps(source) or result.overlaps(flags))
        flat = result.reshape(size) if is_direct else cl.empty(size, source.dtype, like=source)
        move_kept.cubes(ends.size)(flags, flattened(source), ends, flat)
        if not is_direct:
            copy(flat.reshape(result.shape), result)
    return out


@cl.replayed(any_length=True)
def _ends(flags: cl.Array) -> Any:
    """How many elements are kept, up to the end of each tile."""
    tiles = axes.pieces(flags.size, _TILE_SIZE)
    counts = cl.empty(tiles, operands.position_type(flags), like=flags)
    count_kept.cubes(counts.size)(flags, counts)
    return cumsum(counts, dtype=counts.dtype, out=counts)
