"""The error of each maths function, in units in the last place, as docs/language.md states it."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import cubelet as cl

from ..devices import needs_f64
from .support import (
    all_pairs,
    assert_same,
    edge_values,
    elementwise,
    for_each,
    has_ieee_floats,
    is_subnormal,
)

_MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text("utf-8")
MOST_ULPS = {
    name: float(bound)
    for bound, names in re.findall(r"^\| ([\d.]+) ULP \| `(.*)` \|", _MANUAL, re.MULTILINE)
    for name in names.split()
}
ORACLES = {
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
}
BINARY = {"power": lambda a, b: a**b, "arctan2": cl.arctan2, "hypot": cl.hypot, "fmod": cl.fmod}


def samples(dtype, seed):
    """Every size that the type has, and more of those near 1."""
    rng, word = np.random.default_rng(seed), f"u{np.dtype(dtype).itemsize}"
    anywhere = rng.integers(0, np.iinfo(word).max, 4000, word).view(dtype)
    scales = np.repeat([0.5, 3, 30, 1000], 2000)
    return np.concatenate([anywhere, (rng.standard_normal(8000) * scales).astype(dtype)])


@for_each("dtype", [np.float32, np.float64])
@for_each("name", MOST_ULPS)
def test_error_is_within_the_documented_bound(name, dtype):
    edges = edge_values(dtype)
    special = all_pairs(edges, edges) if name in BINARY else [edges]
    operands = [np.concatenate([x, samples(dtype, n)]) for n, x in enumerate(special)]
    out = np.empty((1, len(operands[0])), dtype)
    elementwise.over(out.size)(BINARY.get(name) or getattr(cl, name), operands, out)
    is_oracle_rounded = name in ("erf", "erfc") or np.finfo(np.longdouble).nmant < 60
    wide = np.float64 if is_oracle_rounded else np.longdouble
    with np.errstate(all="ignore"):
        exact = (ORACLES.get(name) or getattr(np, name))(*(x.astype(wide) for x in operands))
        rounded, got = exact.astype(dtype), out[0]
        if not has_ieee_floats():
            is_kept = ~np.any([is_subnormal(x) for x in (*operands, rounded)], 0)
            exact, rounded, got, *operands = (x[is_kept] for x in (exact, rounded, got, *operands))
        is_ordinary = np.isfinite(rounded) & (exact != 0)
        step = np.spacing(np.minimum(abs(rounded), np.finfo(dtype).max / 1.5))
        errors = np.where(is_ordinary, abs(got - exact) / step, 0)
    assert_same(
        got[~is_ordinary], rounded[~is_ordinary], operands=[x[~is_ordinary] for x in operands]
    )
    worst, slack = errors.argmax(), 2 * (is_oracle_rounded and dtype is np.float64)
    slack += 2.5 * (name == "sqrt" and not has_ieee_floats())
    assert errors[worst] <= MOST_ULPS[name] + slack, [x[worst] for x in operands]


@for_each("dtype", [np.float32, np.float64])
def test_lgamma_is_within_its_bound(dtype):
    x = np.concatenate([edge_values(dtype), np.arange(-9, 10, dtype=dtype), samples(dtype, 0)])
    x = x[~is_subnormal(x)]
    out = np.empty((1, len(x)), dtype)
    elementwise.over(len(x))(cl.lgamma, [x], out)
    with np.errstate(all="ignore"):
        exact, mirrored = (scipy.special.gammaln(v.astype(float)) for v in (x, abs(x)))
        exact[np.isinf(x)] = np.inf
        is_ordinary = np.isfinite(exact.astype(dtype)) & (exact != 0)
        scale = np.maximum.reduce([abs(exact), abs(mirrored), np.ones_like(exact)])
        errors = (abs(out[0] - exact) / np.spacing(scale.astype(dtype)))[is_ordinary]
        assert_same(out[0, ~is_ordinary], exact.astype(dtype)[~is_ordinary])
    assert errors.max() <= 8, x[is_ordinary][errors.argmax()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_cases_are_exact(dtype):
    x, out = np.arange(-20, 21).astype(dtype), np.empty((4, 41), dtype)

    def identities(n):
        return cl.log2(cl.exp2(n)), cl.tanh(n * 100), cl.exp(n * 0), cl.sqrt(n * n)

    elementwise.over(41)(identities, [x], out)
    assert (out == [x, np.sign(x), np.ones(41), abs(x)]).all()


@needs_f64
def test_cube_root_is_within_its_bound_where_glibcs_is_not():
    x, out = np.array([-3.2352914200251197]), np.empty((1, 1))
    elementwise.over(1)(cl.cbrt, [x], out)
    np.testing.assert_array_max_ulp(out[0, 0], -1.4790100849308774, MOST_ULPS["cbrt"])
