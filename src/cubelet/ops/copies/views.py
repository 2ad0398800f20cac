"""Copies that an op makes only when an argument's place in memory leaves it no choice."""

import math
from typing import Any

import cubelet as cl
from cubelet.ops import axes, operands
from cubelet.ops.copies.plans import copy


def duplicate(x: cl.Array) -> cl.Array:
    """A row-major copy."""
    made: cl.Array = cl.empty(x.shape, x.dtype, like=x)
    copy(x[None], made[None])
    return made


def unaliased(x: Any, *results: cl.Array | None, may_coincide: bool = True) -> Any:
    """`x`, or a copy if writing the results could change it before it is read. None stays None."""
    for out in results:
        is_shared = x is not None and out is not None and out.overlaps(x)
        if is_shared and not (may_coincide and operands.coincide(x, out)):  # type: ignore[arg-type]
            return duplicate(operands.distinct(x)).broadcast_to(x.shape)
    return x


def flattened(x: cl.Array) -> cl.Array:
    """With one axis, in row-major order."""
    extents = axes.merged_shape([x], range(x.ndim))
    return (duplicate(x) if extents[1:] else x).reshape((math.prod(extents),))
