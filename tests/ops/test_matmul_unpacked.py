"""The CPU's `matvec`, across the edges of its blocks, its stretches of K and its registers."""

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import bfloat16, for_each
from ..devices import open_or_skip
from . import test_weights
from .support import product, small
from .test_matmul_algorithms import check

pytestmark = pytest.mark.cover(at_most=1)


@pytest.fixture(params=["cpu", "cpu:avx2"])
def cpu(request):
    with open_or_skip(request.param) as opened:
        yield opened


@for_each("orders", ["CF", "CC", "FF"])
@for_each("m, dtype", [(1, bfloat16), (3, np.float64), (7, np.float16), (19, np.float32)])
def test_every_edge(cpu, m, dtype, orders):
    for n, k in (301, 1061), (4130, 9), (20, 1), (32, 0):
        check("matvec", m, n, k, dtype, orders)


@for_each(
    "m, dtype, block, zeros",
    [
        (1, cl.i4x2, 128, None),
        (2, cl.u4x2, 32, np.uint8),
        (11, cl.e2m1x2, 16, None),
        (1, cl.i4x2, 333, None),
        (1, cl.u4x2, 7, np.float16),
        (1, cl.i8, 96, None),
        (3, cl.u8, 333, np.uint8),
        (1, cl.e4m3, (16, 64), None),
        (1, cl.e5m2, 256, None),
        (1, cl.e2m3, 32, None),
    ],
)
def test_quantised_weights(cpu, m, dtype, block, zeros):
    options = {"algorithm": "matvec tile=32x2x256", "batch": (2,)} if m == 2 else {}
    test_weights.check(m, 37, 333, dtype, block, zeros, **options)


@for_each("order", "CF")
def test_conjugated_vectors(cpu, order):
    x, w = (small(*shape) + 1j * small(*shape, low=0) for shape in [(3, 45), (45, 37)])
    x, w = x.astype(np.complex64), w.astype(np.complex64, order=order)
    assert (ops.matmul(x, w, conjugate=(True, False), algorithm="matvec") == x.conj() @ w).all()


@for_each("order", "CF")
def test_an_infinity_at_an_edge_meets_no_padding(cpu, order):
    x, w = np.ones((3, 35), np.float32), np.ones((35, 21), np.float32, order=order)
    x[2, -1] = w[-1, -1] = np.inf
    np.testing.assert_array_equal(ops.matmul(x, w, algorithm="matvec"), product(x, w))


@for_each("order", "CF")
def test_slices_of_k_in_the_simulator(order):
    with open_or_skip("sim:neon"):
        check("matvec tile=8x2x64", 3, 13, 75, np.float32, "C" + order, split_k=2)


def test_large_matrices_are_packed_only_for_many_rows():
    def chosen(rows, w):
        return ops.matmul_algorithms(small(rows, 1024), w)[0].name

    with open_or_skip("cpu"):
        w = np.zeros((1024, 1024), np.float32)
        assert [chosen(rows, w.T) for rows in (1, 32, 64)] == ["matvec", "matvec", "packed_panels"]
        assert chosen(64, ops.quantise(w, cl.i4, block=32).T) == "matvec"


@pytest.mark.cover(at_most=2)
@for_each("name", ["cpu", "cpu:avx2", "sim:neon"])
def test_a_narrow_product_reads_a_column_major_a_where_it_lies(name):
    """Its last tile overlaps the one before, whose rows must not be added to twice."""
    with open_or_skip(name):
        for m, k in (13, 203), (16, 3), (5, 9):
            a, b, c = np.asfortranarray(small(m, k)), small(k, 19), small(m, 19)
            expected = product(a, b) + c
            ops.matmul(a, b, c=c, beta=1, out=c, algorithm="packed_panels")
            np.testing.assert_array_equal(c, expected)


def test_signed_nibbles_keep_every_digit_of_a_vector_of_any_size(cpu):
    w = small(9, 320, low=-7)
    w[:, ::64] = 7  # which makes each scale 1
    q = ops.quantise(w, cl.i4, block=64)
    for power in -146, -120, -61, -59, 0, 100:
        x = np.ldexp(small(1, 320) * 37 + 1, power)
        np.testing.assert_array_equal(ops.matmul(x, q.T), product(x, w.T))


@pytest.mark.cover(at_most=1)
def test_a_long_sum_down_the_columns_keeps_its_digits():
    """In one chain of additions, each small term would be rounded away."""
    x, w = np.full((1, 2**14), 2.0**-25, np.float32), np.ones((2**14, 40), np.float32)
    x[0, 0] = 1
    with cl.device("cpu"):
        np.testing.assert_allclose(ops.matmul(x, w)[0], x.sum(dtype=np.float64), rtol=1e-5)
