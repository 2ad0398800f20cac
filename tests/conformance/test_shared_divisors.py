"""Divisions by one number share its reciprocal on some targets, and must keep every bit."""

import numpy as np
import pytest

import cubelet as cl

from .support import all_pairs, assert_same, edge_values, for_each, has_ieee_floats, poisoned


@cl.kernel
def by_lines(x, divisors, out):
    row = cl.ABSOLUTE_POS
    out.lines(4)[row, 0] = x.lines(4)[row, 0] / divisors[row]


@cl.kernel
def by_rows(x, divisors, out, shape: cl.Const):
    at = cl.CUBE_POS, 0
    out.tiles(shape)[at] = 1 + x.tiles(shape)[at] / divisors.tiles((shape[0], 1))[at]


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
    x = np.repeat(divisors[:, None], 4, 1)  # so that no neighbour sends the line the slow way
    x[np.arange(len(x)), np.arange(len(x)) % 4] = dividends
    out = poisoned(x.shape, np.float32)
    by_lines.over(len(x))(x, divisors, out)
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
    assert_same(out, 1 + x / divisors, ulps=0 if has_ieee_floats() else 3)


def test_a_quotient_may_be_divided_again():
    @cl.kernel
    def repeatedly(x, divisor, out):
        value = x[0]
        for _ in cl.unroll(range(5)):
            value /= divisor
        out.lines(4)[0] = x.lines(4)[0] * value / divisor / divisor

    out = poisoned(4, np.float32)
    repeatedly.over(1)(np.float32([64, 2, 0, -4]), 2.0, out)
    assert_same(out, [32, 1, 0, -2], ulps=0 if has_ieee_floats() else 8)
