"""Divisions by one number share its reciprocal on some targets, and must keep every bit."""

import numpy as np
import pytest

import cubelet as cl

from ..support import (
    all_pairs,
    assert_same,
    bfloat16,
    edge_values,
    for_each,
    has_ieee_floats,
    poisoned,
)
from .support import assert_as_numpy


@cl.kernel
def by_rows(x, divisors, out, shape: cl.Const):
    at = cl.CUBE_POS, 0
    out.tiles(shape)[at] = x.tiles(shape)[at] / divisors.tiles((shape[0], 1))[at]


def hard_pairs():
    """Every size, with more where a quotient or a remainder leaves the normal numbers."""
    rng, edges = np.random.default_rng(0), edge_values(np.float32)
    powers = np.float32(2) ** np.array([-149, -140, -127, -126, -121, -101, -24, 0, 24, 126, 127])
    sizes = np.outer(powers, [1, -1.5, 3 / 2**0.9, 2 - 2**-23]).astype(np.float32).ravel()
    anywhere = rng.integers(0, 2**32, (2, 3000), np.uint32).view(np.float32)
    ordinary = rng.standard_normal((2, 3000), np.float32)
    if not has_ieee_floats():
        return ordinary
    return np.hstack([all_pairs(*[np.concatenate([edges, sizes])] * 2), anywhere, ordinary])


def test_a_lines_quotients_are_rounded_once():
    dividends, divisors = hard_pairs()
    x = np.repeat(divisors[:, None], 8, 1)  # so that no neighbour sends the line the slow way
    x[np.arange(len(x)), np.arange(len(x)) % 8] = dividends
    out = poisoned(x.shape, np.float32)
    by_rows.cubes(cl.ceil_div(len(x), 256))(x, divisors[:, None], out, (256, 8))
    with np.errstate(all="ignore"):
        assert_same(out, x / divisors[:, None], ulps=0 if has_ieee_floats() else 3)


@pytest.mark.cover(at_most=1)
@for_each("shape", [(1, 1024), (6, 20), (16, 64), (3, 7)])
def test_each_row_of_a_tile_has_its_own_divisor(shape):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((2 * shape[0], shape[1]), np.float32).clip(min=0)
    divisors = rng.random((len(x), 1), np.float32) + 0.5
    out = poisoned(x.shape, np.float32)
    by_rows.cubes(2)(x, divisors, out, shape)
    assert_same(out, x / divisors, ulps=0 if has_ieee_floats() else 3)


@pytest.mark.cover(at_most=1)
def test_a_quotient_may_be_divided_again():
    def twice(x, divisor):
        return 1 + x / divisor / (divisor + 2), divisor / (x + 1)

    x = np.arange(8 * 256, dtype=np.float32).reshape(8, 256)
    assert_as_numpy(twice, x, x[:, :1] + 2, ulps=0 if has_ieee_floats() else 8)


@pytest.mark.cover(at_most=1)
@for_each("dtype", [np.float16, bfloat16])
def test_narrow_quotients_are_rounded_once(dtype):
    rng = np.random.default_rng(2)
    x, divisors = (rng.uniform(0.5, 9, (64, n)).astype(dtype) for n in (64, 1))
    out = poisoned(x.shape, np.float32)
    by_rows.cubes(1)(x, divisors, out, x.shape)
    expected = (x.astype(float) / divisors.astype(float)).astype(dtype)
    assert_same(out.astype(dtype), expected, ulps=0 if has_ieee_floats() else 1)
    assert (out == out.astype(dtype)).all()
