"""Complex numbers, against NumPy."""

import cmath
import math

import numpy as np
import pytest

import cubelet as cl

from ..devices import needs_f64
from .support import elementwise, for_each, needs, refused, store

TYPES = [np.complex64, np.complex128]


def random(count, dtype, seed=0):
    return (np.random.default_rng(seed).standard_normal((count, 2)) * 2 @ [1, 1j]).astype(dtype)


def everything(z, w, m):
    arithmetic = z + w, z - 2, z * w, z / w, -z, 1j * z.real, z**2, z**w, z.conjugate(), abs(z)
    functions = m.exp, m.log, m.sqrt, m.sin, m.cos, m.sinh, m.cosh, m.tanh, m.angle
    return *arithmetic, z == w, z != w, *[function(z) for function in functions]


@pytest.mark.cover("cases")
@for_each("dtype", TYPES)
def test_operations(dtype):
    z, w = random(200, dtype), random(200, dtype, 1)
    w[0] = z[0]
    expected = np.array(everything(z.astype(complex), w.astype(complex), np))
    out = np.zeros(expected.shape, dtype)
    elementwise.over(200)(lambda z, w: everything(z, w, cl), [z, w], out)
    assert (abs(out - expected) <= 32 * np.finfo(dtype).eps * abs(expected)).all()


CMATH = [getattr(cmath, x) for x in "tan log10 asin acos atan asinh acosh atanh sqrt exp".split()]


def from_cmath(z):
    length, angle = cmath.polar(z)
    others = cmath.rect(length, angle), cmath.log(z, 2), cmath.sqrt(-abs(z)), cmath.isfinite(z)
    others += math.log(length, 3), math.pow(length, 2)
    return *others, cmath.phase(z), *[function(z) for function in CMATH]


@pytest.mark.cover("cases")
@for_each("dtype", TYPES)
def test_cmath_gives_what_it_does_in_python(dtype):
    cuts = [
        complex(*pair[::turn])
        for x in (-3, 3)
        for pair in [(x, 0.0), (x, -0.0)]
        for turn in (1, -1)
    ]
    z = np.array([*random(100, dtype), *cuts, 1e-9 + 1e-12j, 1.0001 + 1e-9j, 3 + 1e6j], dtype)
    expected = np.array([from_cmath(complex(x)) for x in z]).T
    out = np.zeros(expected.shape, dtype)
    elementwise.over(len(z))(cl.func(from_cmath), [z], out)
    is_right = abs(out - expected) <= 32 * np.finfo(dtype).eps * abs(expected)
    assert is_right.all(), np.argwhere(~is_right)


def test_division_does_not_overflow_on_the_way():
    z, out = np.complex64([1e30 + 1e30j, 1]), np.zeros((1, 2), np.complex64)
    elementwise.over(2)(lambda z, w: z / w, [z, z * np.float32([2, 0])], out)
    assert out[0, 0] == 0.5 and np.isinf(out[0, 1].real)


@for_each("dtype", TYPES)
@pytest.mark.also_without_f64
def test_they_go_wherever_other_numbers_do(dtype):
    table = np.array([1j, -1], dtype)

    @cl.kernel
    def mix(x, out, scale):
        shared, total = cl.shared(cl.CUBE_DIM, x.dtype), 0
        for pair in x[cl.UNIT_POS].lines(2):
            total += pair.sum() if cl.UNIT_POS % 2 else pair[1]
        shared[cl.UNIT_POS] = total * scale * table[cl.UNIT_POS % 2]
        cl.sync_cube()
        cl.atomic_add(out, 0, shared[3 - cl.UNIT_POS])
        out[1] = cl.plane_sum(complex(cl.UNIT_POS, 1))

    x = np.rint(random(24, dtype)).reshape(4, 6)
    for scale in 2 - 1j, 3j:
        out = np.zeros(2, dtype)
        with needs(wide_atomics=dtype is np.complex128):
            mix[1, 4](x, out, scale)
            assert out.tolist() == [(x[::2, 1::2].sum() * 1j - x[1::2].sum()) * scale, 6 + 4j]


@needs_f64
def test_promotion():
    @cl.kernel
    def types(z, wide: cl.f64):
        assert (z[0] * 2.0).dtype is (z[0] + cl.UNIT_POS).dtype is (cl.f16(z[0].real) * 1j).dtype
        assert (z[0] * wide).dtype is cl.c128 and abs(z[0]).dtype is cl.f32
        store(z, cl.c64(1, wide))

    z = np.zeros(1, np.complex64)
    types[1, 1](z, 2)
    assert z[0] == 1 + 2j


def test_printing(capsys):
    cl.kernel(lambda z: print(z[0]))[1, 1](np.complex64([1.5 - 0.1j]))
    assert capsys.readouterr().out == "(1.5-0.1j)\n"


def test_the_imaginary_part_is_never_dropped():
    @cl.kernel
    def narrow(z, out):
        out[0] = z[0]  # here

    with refused("cannot hold a complex"):
        narrow[1, 1](np.ones(1, np.complex64), np.ones(1))


@for_each("function", [lambda z: z < 1, lambda z: z // 2, cl.floor, lambda z: max(z, 0), int])
def test_what_needs_an_order_is_refused(function):
    with pytest.raises(cl.CompileError):
        elementwise.over(1)(
            cl.func(lambda z: function(z)), [np.complex64([1])], np.complex64([[1]])
        )


def test_a_load_whose_value_is_unused():
    @cl.kernel
    def ignore(z, out):
        out[0] = z[0].dtype.itemsize

    ignore[1, 1](np.ones(1, np.complex64), out := np.zeros(1, np.int32))
    assert out[0] == 8
