"""Fills an array with one number, in a launch that the next kernel may overlap."""

import cubelet as cl


@cl.kernel(checked=False, dependent_launch=True)
def _fill(x: cl.Tensor, value: float) -> None:
    x.flat[cl.ABSOLUTE_POS] = x.dtype(value)


def fill(x: cl.Array, value: float) -> None:
    if x.size:
        _fill.over(x.size)(x, value)
