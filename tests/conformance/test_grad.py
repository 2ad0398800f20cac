"""`cl.grad`, against PyTorch's autograd in f64."""

import dataclasses
import math

import numpy as np
import pytest
import scipy.special

import cubelet as cl

from ..derivatives import TORCH, autograd, check_random_function
from ..devices import needs_f64, only_where
from .support import all_pairs, bfloat16, elementwise, for_each, poisoned, refused

pytestmark = pytest.mark.cover(at_most=1)


def on_device(function, *operands, rows=1, dtype=None):
    out = poisoned((rows, len(operands[0])), dtype or operands[0].dtype)
    elementwise.over(out.shape[1])(function, operands, out)
    return out


def assert_close(actual, expected, rtol=1e-11):
    np.testing.assert_allclose(actual, expected, rtol, rtol * 1e-2)


def floats(*values):
    return np.array(values, np.float32)


ANYWHERE = np.array([-7.3, -2.5, -1.0, -0.6, -1e-3, 0.0, 1e-3, 0.3, 1.0, 2.0, 4.5])
POSITIVE, WITHIN_1 = ANYWHERE[ANYWHERE >= 0], ANYWHERE[abs(ANYWHERE) < 1]
UNARY = {
    **dict.fromkeys(["exp", "exp2", "expm1", "sin", "cos", "tan", "arctan", "sinh"], ANYWHERE),
    **dict.fromkeys(["cosh", "tanh", "arcsinh", "erf", "erfc", "sigmoid", "square"], ANYWHERE),
    **dict.fromkeys(["floor", "ceil", "trunc", "rint", "sign", "degrees", "radians"], ANYWHERE),
    **dict.fromkeys(["sqrt", "log1p"], POSITIVE),
    **dict.fromkeys(["rsqrt", "cbrt", "log", "log2", "log10", "reciprocal"], POSITIVE[1:]),
    **dict.fromkeys(["arcsin", "arccos", "arctanh"], WITHIN_1),
    "arccosh": POSITIVE[1:] + 1,
    "conj": ANYWHERE,
}
PAIRS = all_pairs(ANYWHERE, ANYWHERE)
DIVISIBLE = all_pairs(np.array([-7.25, -4, -0.5, 0, 2, 5.5]), np.array([-2, -0.75, 0.5, 3]))
BINARY = {
    "maximum": (lambda m, a, b: m.maximum(a, b), PAIRS),
    "minimum": (lambda m, a, b: m.minimum(a, b), PAIRS),
    "fmax": (lambda m, a, b: m.fmax(a, b), PAIRS),
    "fmin": (lambda m, a, b: m.fmin(a, b), PAIRS),
    "copysign": (lambda m, a, b: m.copysign(a, b), PAIRS),
    "arctan2": (lambda m, a, b: m.arctan2(a, b), PAIRS),
    "logaddexp": (lambda m, a, b: m.logaddexp(a, b), PAIRS),
    "abs": (lambda m, a, b: abs(a) * -b, PAIRS),
    "fma": (lambda m, a, b: m.fma(a, b, a - b), PAIRS),
    "select": (lambda m, a, b: m.select(a < b, a * b, b), PAIRS),
    "clip": (lambda m, a, b: m.clip(a, b, b + 1), PAIRS),
    "norm": (lambda m, a, b: m.norm(m.line(a, b)) + m.dot(m.line(a, b), m.line(b, b)), PAIRS),
    "whole powers": (lambda m, a, b: a**2 + b**3 + a**4 * b**0, PAIRS),
    "power": (lambda m, a, b: m.power(a, b), all_pairs(POSITIVE, POSITIVE)),
    "negative power": (lambda m, a, b: a**b, all_pairs(POSITIVE[1:], ANYWHERE)),
    "hypot": (lambda m, a, b: m.hypot(a, b), DIVISIBLE),
    "fmod": (lambda m, a, b: m.fmod(a, b), DIVISIBLE),
    "division": (lambda m, a, b: a / b + a % b, DIVISIBLE),
}


@needs_f64
@pytest.mark.cover(at_most=2)
@for_each("name", UNARY)
def test_first_and_second_derivatives_of_each_function(name):
    x, slope = UNARY[name], cl.grad(getattr(cl, name))
    first, second = on_device(lambda v: (slope(v), cl.grad(slope)(v)), x, rows=2)
    assert_close(first, autograd(getattr(TORCH, name), [x])[0])
    is_finite = np.isfinite(first)
    expected = autograd(getattr(TORCH, name), [x], order=2)[0]
    assert_close(second[is_finite], expected[is_finite])


@needs_f64
@pytest.mark.cover(at_most=2)
@for_each("name", BINARY)
def test_both_slopes_of_each_function_of_two_also_at_kinks(name):
    function, operands = BINARY[name]
    actual = on_device(cl.grad(lambda a, b: function(cl, a, b), (0, 1)), *operands, rows=2)
    assert_close(actual, autograd(lambda a, b: function(TORCH, a, b), operands))


@needs_f64
def test_logaddexp_is_smooth_where_its_operands_are_equal():
    curvature = cl.grad(cl.grad(cl.logaddexp), 1)
    expected = [[-0.25, -math.e / (1 + math.e) ** 2]]
    assert_close(on_device(curvature, np.array([2.0, 1]), np.array([2.0, 2])), expected)


@only_where(lambda device: not device.target.is_shader)  # lavapipe is slow to compile so much f64
@pytest.mark.cover(at_most=2)
@for_each("seed", range(40))
def test_a_random_function(seed):
    check_random_function(seed)


def test_what_is_not_chosen_contributes_nothing_not_even_nan():
    @cl.func
    def by_branch(x):
        y = 0.0
        if x > 0:
            y = x
        return cl.sqrt(y)

    @cl.func
    def by_loop(x):
        y = 0.0
        for _ in range(int(x)):
            y = cl.sqrt(y) ** 2 + x / int(x)
        return cl.sqrt(y)

    functions = (
        by_branch,
        by_loop,
        lambda x: cl.sqrt(cl.maximum(x, 0)),
        lambda x: cl.select(x > 0, cl.sqrt(x), 0),
        lambda x: cl.sqrt(cl.floor(abs(x) / 8)) + cl.sqrt(cl.clip(x, 0, 9)),
    )
    actual = on_device(lambda x: [cl.grad(f)(x) for f in functions], floats(-1, 4), rows=5)
    assert_close(actual, [[0, 0.25]] * 5, 1e-6)


def test_a_loop_whose_count_depends_on_the_variable():
    @cl.func
    def newton(x, most):
        root = x
        for _ in range(most):
            if abs(root * root - x) < 1e-6 * x:
                break
            root = (root + x / root) / 2
        return root

    x = floats(0.3, 2, 50, 4000)
    actual = on_device(lambda v: (cl.grad(newton)(v, 99), cl.grad(newton)(v, most=0)), x, rows=2)
    assert_close(actual, [0.5 / np.sqrt(x), np.ones(4)], 1e-4)


def test_other_uses_of_the_argument_and_reads_of_tensors_are_constants():
    table = floats(3, 5, 7)

    @cl.kernel
    def slopes(x, weights, out):
        i = cl.ABSOLUTE_POS
        v = x[i]
        for n in range(2):

            def score(s, other, n=n):
                scratch = cl.local(2, cl.f32, fill=weights[i])
                assert s == s
                return s * other * v + s * scratch[n] + table[int(s)] * s

            out[n, i] = cl.grad(score)(v, v)
        out[2, i] = cl.grad(lambda a: a * cl.grad(lambda b: a + b)(a))(v)
        out[3, i] = cl.grad(cl.square)(3) + cl.grad(lambda a: 7)(v)

    x, weights, out = floats(0.5, 2.5), floats(10, 20), poisoned((4, 2), np.float32)
    slopes.over(2)(x, weights, out)
    assert_close(out, [*[x * x + weights + [3, 7]] * 2, [1, 1], [6, 6]])


@for_each("dtype", [np.float16, bfloat16])
def test_a_narrow_derivative_is_rounded_once(dtype):
    @cl.func
    def many_steps(x):
        total = x
        for _ in range(4095):
            total += x
        return cl.f32(cl.e4m3(total))

    slope = cl.grad(many_steps)
    actual = on_device(lambda v: (slope(v), slope(v).dtype == v.dtype), np.ones(1, dtype), rows=2)
    assert actual.tolist() == [[4096], [1]]


@for_each("is_mapped", [False, True])
def test_tiles_are_differentiated_element_by_element(is_mapped):
    @cl.func
    def score(s, row, cap):
        return cap * cl.tanh(s / cap) * row if s > 0 else s

    @cl.kernel
    def slopes(x, out):
        t, rows, slope = x.tiles(x_shape)[0, 0], cl.indices(x_shape)[0], cl.grad(score)
        out.tiles(x_shape)[0, 0] = t.map(slope, rows, 2.0) if is_mapped else slope(t, rows, cap=2.0)

    x_shape = 3, 5
    x, out = np.linspace(-2, 5, 15, dtype="f4").reshape(x_shape), poisoned(x_shape, "f4")
    slopes.cubes(1)(x, out)
    assert_close(out, np.where(x > 0, np.arange(3)[:, None] / np.cosh(x / 2) ** 2, 1), 1e-5)


# By hand


@cl.func
def doubled_power(x, scale, unused=0.0):
    """scale * 2 ** x for a whole x, by way of its bits."""
    return scale * cl.bitcast((cl.bitcast(cl.f32(x) + 12582912.0, cl.i32) + 127) << 23, cl.f32)


@doubled_power.gradient
def _(x, scale, unused=0.0):
    if x > 100:
        return 0, 0
    return doubled_power(x, scale) * math.log(2), doubled_power(x, 1.0)


@cl.intrinsic(cuda="__saturatef(x)")
def saturated(x: cl.f32) -> cl.f32:
    return cl.clip(x, 0, 1)


saturated.gradient(lambda x: 3)


def test_a_gradient_by_hand_is_used_at_any_depth_and_order():
    def outer(x):
        return doubled_power(2 * x, scale=x) + doubled_power(1.0, 1.0) + 10 * saturated(x)

    x, first = floats(-1, 0.5, 2), cl.grad(outer)
    second = cl.grad(first)
    actual = on_device(lambda v: (first(v), second(v), cl.grad(second)(v)), x, rows=3)
    expected = [autograd(lambda t: t * 4**t + 30 * t, [x], order=n)[0] for n in (1, 2, 3)]
    assert_close(actual, expected, 1e-5)


def test_a_methods_gradient_sees_its_object_as_it_was_at_the_call():
    @dataclasses.dataclass
    class Rounding:
        slope: float

        @cl.func
        def apply(self, x):
            return cl.rint(x)

        @apply.gradient
        def _(self, x):
            return self.slope

    @cl.func
    def twice(x, slope):
        rounding = Rounding(slope)
        first = rounding.apply(x)
        rounding.slope = 100.0
        return first + rounding.apply(x)

    assert on_device(cl.grad(twice), floats(0.3), floats(2)).tolist() == [[102]]


# Refusals


def run(function):
    on_device(cl.grad(function), floats(1))


def test_bits_are_refused_at_their_line_also_in_an_unmarked_function():
    def magnitude(x):
        bits = cl.bitcast(x, cl.u32)  # here
        return cl.bitcast(bits & 0x7FFFFFFF, cl.f32)

    for function in magnitude, cl.func(magnitude):
        with refused("through the bits of a number"):
            run(function)


def test_a_value_that_passes_through_memory_is_refused():
    @cl.func
    def stored(x):
        cells = cl.local(2, cl.f32)
        cells[0] = x * x  # here
        return cells[0]

    with refused("passes through memory"):
        run(stored)


@for_each(
    "effect",
    [
        lambda out, cells: out.__setitem__(0, 1),
        lambda out, cells: cells.__setitem__(0, 1),
        lambda out, cells: cl.atomic_add(out, 0, 1),
        lambda out, cells: cl.plane_sum(out[0]),
        lambda out, cells: cl.sync_cube(),
        lambda out, cells: cl.tile((2,), cl.f32),
    ],
)
def test_effects_are_refused(effect):
    @cl.kernel
    def impure(out):
        cells = cl.local(1, cl.f32)
        out[0] = cl.grad(lambda x: (effect(out, cells), x)[1])(out[0])

    with pytest.raises(cl.CompileError, match="must be a pure one") as caught:
        impure[1, 2](floats(1))
    assert caught.value.line == effect.__code__.co_firstlineno


def test_a_change_to_an_older_object_is_refused():
    @cl.kernel
    def impure(out):
        calls = 0

        def counted(x):
            nonlocal calls
            calls += 1
            return x

        out[0] = cl.grad(counted)(out[0])  # here

    with refused("cannot change `calls`"):
        impure.over(1)(floats(1))


def test_an_intrinsic_needs_a_gradient_on_every_target():
    @cl.intrinsic(cuda="__sinf(x)")
    def sine(x: cl.f32) -> cl.f32:
        return cl.sin(x)

    def wave(x):
        return sine(x)  # here

    with refused(r"the intrinsic sine\(\); give it a gradient with @sine.gradient"):
        run(wave)
    run(lambda x: x * sine(cl.floor(x)))


@cl.func
def first_of(pair):
    return pair[0]


first_of.gradient(lambda pair: 1)
(straight_through := cl.func(lambda x: cl.rint(x))).gradient(lambda x: 1)


@for_each(
    "function, complaint",
    [
        (lambda x: doubled_power(1.0, 1.0, x), "argument 2, for which its gradient gives nothing"),
        (lambda x: first_of((x, x)), "is for positional scalars"),
        (lambda x: saturated(cl.line(x, x))[0], "is for positional scalars"),
        (lambda x: straight_through(cl.line(x, x))[0], "is for positional scalars"),
        (lambda x: abs(cl.c64(x, 1)), "complex numbers"),
        (lambda x: int(x), "gives one float, not a run-time index"),
        (lambda x: (x, x), "gives one float"),
        (lambda x: cl.grad(cl.sin)(int(x)), "argument 0 is a run-time index"),
        (lambda x: cl.grad(cl.sin)(cl.line(x, x)), "argument 0 is a line"),
        (lambda x: cl.grad(cl.sin, 1)(x), "by argument 1, but only 1 was passed"),
    ],
)
def test_nothing_gives_zero_in_silence(function, complaint):
    with pytest.raises(cl.CompileError, match=complaint):
        run(function)


@needs_f64
@pytest.mark.cover(at_most=1)
def test_derivatives_of_lgamma():
    """PyTorch's second one has only nine digits."""
    x, slope = np.array([-7.3, -2.5, -0.6, 1e-3, 0.3, 1, 2, 4.5, 300]), cl.grad(cl.lgamma)
    found = on_device(lambda v: (slope(v), cl.grad(slope)(v)), x, rows=2)
    assert_close(found, [scipy.special.polygamma(order, x) for order in (0, 1)])
