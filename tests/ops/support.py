"""Arrays with awkward strides, and exact products."""

import itertools

import numpy as np

LAYOUTS = list(itertools.product("CF", repeat=2))


def small(*shape, dtype=np.float32, order="C", low=-2):
    """Integers so small that every type sums them exactly."""
    values = np.random.default_rng([*shape, low + 9]).integers(low, 3, shape)
    return values.astype(dtype, order=order)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def product(a, b):
    return np.matmul(*wide(a, b))


def scattered(rng, values):
    """The same values, in a view with its axes in any order, with gaps, and perhaps reversed."""
    order, steps = rng.permutation(values.ndim), rng.choice([1, 1, 1, 1, -1, 2], values.ndim)
    margins = rng.choice([0, 0, 0, 1, 8], values.ndim)
    extents = np.array(values.shape, int) * abs(steps) + margins
    whole = np.full(extents[order], 113, values.dtype).transpose(np.argsort(order))
    view = whole[(*[slice(margin, None) for margin in margins], ...)]
    view = view[(*[slice(None, None, step) for step in steps], ...)]
    view[...] = values
    return view


def random_shape(rng, most=40_000):
    while True:
        shape = tuple(rng.choice([1, 2, 3, 8, 17, 64, 72, 130, 1100], rng.integers(5)).tolist())
        if np.prod(shape) <= most:
            return shape
