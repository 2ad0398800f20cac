"""A call of each library kernel that `cubelet selftest` leaves out."""

import numpy as np

import cubelet as cl
from cubelet import ops

from .convolutions import Case
from .support import product, small


def check_the_rest_of_the_library():
    a, b, c = (small(*shape, dtype=np.float16) for shape in [(40, 72), (72, 24), (24, 8)])
    assert (ops.matmul(a, b, split_k=2) == product(a, b)).all()
    assert (ops.matmul(a[:1], b, algorithm="matvec") == product(a[:1], b)).all()
    assert (ops.chained_matmul(a, b, c) == product(product(a, b), c)).all()
    _, second = ops.grouped_matmul([a, a[:9, :24]], [b, c])
    assert (second == product(a[:9, :24], c)).all()
    weights = ops.quantise(b.T.copy(), cl.i4x2, block=8)
    assert np.allclose(ops.dequantise(weights, dtype=cl.f32), b.T, atol=0.15)
    assert np.allclose(ops.matmul(a, weights.T), product(a, ops.dequantise(weights).T), atol=0.1)
    Case((1, 8, 6, 6), (8, 1, 3, 3), 1, 1, groups=8).check(np.float16)
    assert (ops.argmax(a, axis=1) == a.argmax(1)).all()
    assert abs(ops.random.normal(4096, seed=1).numpy().std() - 1) < 0.05
