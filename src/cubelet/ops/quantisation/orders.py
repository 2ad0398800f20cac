"""Moves columns between their own order and the one in which reordered values are stored."""

import cubelet as cl
from cubelet.ops.axes import unravelled


def in_stored_order(x: cl.Array, order: cl.Array) -> cl.Array:
    out: cl.Array = cl.empty(x.shape, x.dtype, like=x)
    reorder_columns.over(x.size)(x, out, order, True)
    return out


def restore_order(stored: cl.Array, out: cl.Array, order: cl.Array) -> None:
    reorder_columns.over(out.size)(stored, out, order, False)


@cl.kernel(checked=False, dependent_launch=True)
def reorder_columns(
    x: cl.Tensor, out: cl.Tensor, order: cl.Tensor, gathers: cl.Const[bool]
) -> None:
    *row, place = unravelled(cl.ABSOLUTE_POS, x.shape)
    stored, own = (*row, place), (*row, cl.index(order[place]))
    out[stored if gathers else own] = x[own if gathers else stored]
