"""Arguments bind as in Python, and a launch with a bad one writes nothing."""

import numpy as np
import pytest

import cubelet as cl

from ..devices import needs_f64
from .support import (
    POISON,
    TYPES,
    assert_same,
    edge_values,
    for_each,
    i32,
    poisoned,
    store,
)


@for_each("dtype", TYPES)
def test_a_scalar_is_typed_by_its_annotation_or_by_its_own_type(dtype):
    scalar_type = TYPES[dtype]

    @cl.kernel
    def echo(annotated: scalar_type, from_numpy, from_cubelet, out: cl.Tensor):
        assert annotated.dtype == from_numpy.dtype == from_cubelet.dtype == scalar_type
        store(out, annotated, from_numpy, from_cubelet)

    for value in edge_values(dtype):
        out = poisoned(3, dtype)
        echo[1, 1](value.item(), value, scalar_type(value.item()), out)
        assert_same(out, [value] * 3)


def test_python_scalars_are_an_index_the_kernels_float_and_a_bool():
    @cl.kernel
    def echo(count, scale, flag, widened: cl.f32, out: cl.Tensor):
        assert (count.dtype, scale.dtype, flag.dtype) == (cl.index, cl.f32, cl.bool_)
        store(out, count, scale, flag, widened / 2)

    out = poisoned(4, np.float32)
    echo[1, 1](-3, 0.25, True, 5, out)
    assert out.tolist() == [-3, 0.25, 1, 2.5]


@needs_f64
def test_scalars_of_mixed_sizes_arrive_intact():
    @cl.kernel
    def echo(a: cl.i8, b: cl.i64, c: cl.f16, out: cl.Tensor, d: cl.bool_, e: cl.f64, f: cl.u16):
        store(out, a, b, c, d, e, f)

    out = poisoned(6, np.float64)
    echo[1, 1](-1, 2**40, 1.5, out, True, 0.1, 65535)
    assert out.tolist() == [-1, 2**40, 1.5, 1, 0.1, 65535]


def test_a_large_integer_argument_widens_the_index_type():
    @cl.kernel
    def triple(n, out: cl.Tensor):
        out[0] = 3 * n + cl.ABSOLUTE_POS

    out = poisoned(1, np.int64)
    for n in 5, 2**30, -(2**40), 5:
        triple[1, 1](n, out)
        assert out[0] == 3 * n


def test_keywords_and_defaults():
    @cl.kernel
    def echo(out: cl.Tensor, first, second=2, *, third: cl.Const[int] = 3):
        store(out, first, second, third)

    out = poisoned((3, 3))
    echo[1, 1](out[0], 1)
    echo[1, 1](out[1], 4, third=6, second=5)
    echo[1, 1](first=7, out=out[2])
    assert out.tolist() == [[1, 2, 3], [4, 5, 6], [7, 2, 3]]


def test_an_optional_tensor_is_none_at_compile_time():
    @cl.kernel
    def bump(x: cl.Tensor, bias=None):
        x[0] += 1 if bias is None else bias[0]

    x = i32(0)
    bump[1, 1](x)
    bump[1, 1](x, i32(10))
    assert x[0] == 11


@cl.kernel
def scale(out: cl.Tensor, source: cl.Tensor, factor: cl.u8):
    out[0] = 0
    out[1] = source[0] * factor


@for_each(
    "arguments, keywords, named",
    [
        pytest.param((i32(1),), {}, "factor", id="missing"),
        pytest.param((i32(1), 2, 3), {}, "scale", id="too many"),
        pytest.param((i32(1), 2), {"offset": 3}, "offset", id="unknown keyword"),
        pytest.param((i32(1), 2), {"factor": 3}, "factor", id="given twice"),
        pytest.param((1, 2), {}, "source", id="number for a tensor"),
        pytest.param(([1], 2), {}, "source", id="list for a tensor"),
        pytest.param((np.array(["one"]), 2), {}, "source", id="array of strings"),
        pytest.param((i32(1), i32(2, 3)), {}, "factor", id="tensor for a scalar"),
        pytest.param((i32(1), "two"), {}, "factor", id="string for a scalar"),
        pytest.param((i32(1), 2.5), {}, "factor", id="float for an integer"),
        pytest.param((i32(1), 256), {}, "factor", id="integer too large"),
        pytest.param((i32(1), -1), {}, "factor", id="integer too small"),
    ],
)
def test_a_bad_argument_is_named(arguments, keywords, named):
    out = poisoned(2)
    with pytest.raises(cl.ArgumentError, match=named):
        scale[1, 1](out, *arguments, **keywords)
    assert (out == POISON).all()


@for_each(
    "count, dim",
    [(-1, 1), (1.5, 1), ((1, 1, 1, 1), 1), (1, 0), (1, -1), (1, 1025), (1, (32, 33)), (1, "32")],
)
def test_a_bad_launch_size_is_an_argument_error(count, dim):
    out = poisoned(2)
    with pytest.raises(cl.ArgumentError):
        scale[count, dim](out, i32(1), 2)
    assert (out == POISON).all()


@for_each("size", [-1, 2.0, (1, 1, 1, 1)])
def test_a_bad_size_for_over_is_an_argument_error(size):
    out = poisoned(2)
    with pytest.raises(cl.ArgumentError):
        scale.over(size)(out, i32(1), 2)
    assert (out == POISON).all()


def test_launch_sizes_may_be_numpy_integers():
    out = poisoned(2)
    scale[np.int64(1), (np.int32(1), 1)](out, i32(21), 2)
    assert out.tolist() == [0, 42]


@pytest.mark.cover(at_most=5)
def test_more_arguments_than_any_device_has_bindings_for():
    @cl.kernel
    def weigh(arrays, weights, out):
        out[cl.UNIT_POS] = sum([x[cl.UNIT_POS] * w for x, w in zip(arrays, weights)])

    arrays = [cl.asarray(np.full(1 << 19 if n % 8 else 4, n, np.int32)) for n in range(60)]
    out = poisoned(4)
    weigh[1, 4](arrays, list(range(60)), out)
    assert out.tolist() == [sum(n * n for n in range(60))] * 4
