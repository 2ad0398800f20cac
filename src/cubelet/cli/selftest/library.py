"""Checks of the library, with the algorithms that it chooses on the device."""

from collections.abc import Iterator

import numpy as np

import cubelet as cl
from cubelet import ops, testing
from cubelet.cli.selftest.check import Check, assert_equal, for_types, small


def checks(target: cl.Target) -> Iterator[Check]:
    dtypes = cl.f16, cl.bf16, cl.f32, cl.f64, cl.i8, cl.c64
    yield from for_types("matmul", _matmul, dtypes, target)
    yield from for_types("convolution and its gradients", _conv, [cl.f16], target)
    yield Check("transposes, reductions and softmax", _arrays)


def _matmul(dtype: cl.DType) -> None:
    """The variant for a large product, on one that is quick to check."""
    large = cl.empty(2048, dtype).broadcast_to((2048, 2048))
    (variant, *_) = ops.matmul_algorithms(large, large.T)[0].variants
    a, b = small(dtype, 136, 80), small(dtype, 72, 80).T
    assert_equal(ops.matmul(a, b, algorithm=variant), testing.reference_matmul(a, b))


def _conv(dtype: cl.DType) -> None:
    x, w, dy = (small(dtype, *shape) for shape in [(2, 24, 9, 7), (16, 24, 3, 3), (2, 16, 9, 7)])
    assert_equal(ops.conv(x, w, padding=1), testing.reference_conv(x, w, padding=1))
    dx = ops.conv_dgrad(dy, w, x.shape, padding=1)
    assert_equal(dx, testing.reference_conv_dgrad(dy, w, x.shape, padding=1))
    dw = ops.conv_wgrad(dy, x, w.shape, padding=1)
    assert_equal(dw, testing.reference_conv_wgrad(dy, x, w.shape, padding=1))


def _arrays() -> None:
    x = small(cl.f32, 70, 300)
    assert_equal(ops.contiguous(x.T), x.T)
    assert_equal(ops.sum(x, axis=0), x.sum(0))
    assert_equal(ops.max(x, axis=1), x.max(1))
    powers = np.exp(x.astype(np.float64))
    testing.assert_close(ops.softmax(x, axis=1), powers / powers.sum(1, keepdims=True))
