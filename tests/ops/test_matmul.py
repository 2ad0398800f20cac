"""`ops.matmul` against NumPy: exactly on small integers, and against float64 on random data."""

import math

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import (
    FLOATS,
    INTEGERS,
    POISON,
    assert_same,
    bfloat16,
    for_each,
    guarded,
    poisoned,
)  # fmt: skip
from ..devices import is_software_driver, only_where
from .support import LAYOUTS, product, small

pytestmark = [pytest.mark.usefixtures("product_device"), pytest.mark.cover("cases")]


@pytest.mark.cover(at_most=6)
@for_each("dtype", FLOATS | INTEGERS)
def test_every_type(dtype):
    low = 0 if np.dtype(dtype).kind == "u" else -2
    a, b = small(33, 21, dtype=dtype, low=low), small(21, 70, dtype=dtype, low=low)
    result = ops.matmul(a, b)
    widened = {np.int8: np.int32, np.uint8: np.int32, np.int16: np.int32, np.uint16: np.uint32}
    assert result.dtype == widened.get(dtype, dtype)
    assert_same(result + 0, product(a, b) + 0)


def test_bools_and_mixed_bytes():
    a, b = small(9, 3, low=0) == 0, small(3, 9, low=0) == 0
    assert_same(ops.matmul(a, b), a @ b)
    a, b = np.full((2, 300), -128, np.int8), np.full((300, 2), 255, np.uint8)
    assert_same(ops.matmul(a, b), product(a, b))


@pytest.mark.cover(at_most=2)
@for_each("dtype", FLOATS)
def test_random_data_is_within_rounding(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in [(136, 200), (200, 72)])
    error = np.abs(ops.matmul(a, b).astype(np.float64) - product(a, b))
    summed = 200 * np.finfo(np.float64 if dtype is np.float64 else np.float32).eps
    stored = {np.float16: 2**-11, bfloat16: 2**-8}.get(dtype, 0)
    assert (error <= summed * product(abs(a), abs(b)) + stored * abs(product(a, b))).all()


def test_f32_is_not_rounded_to_tf32():
    assert ops.matmul(np.float32([[1024.5]]), np.float32([[1]])) == 1024.5


@for_each("m, n, k", [(1, 1, 1), (64, 64, 16), (65, 63, 17), (300, 260, 9), (2200, 70, 3)])
def test_sizes_around_the_tiles(m, n, k):
    a, b = small(m, k), small(k, n)
    with guarded(m, n, dtype=np.float32) as out:
        assert ops.matmul(a, b, out=out) is out
        assert (out == product(a, b)).all()


@for_each("dtype", [np.float32, np.float16])
def test_any_strides(dtype):
    a, b = small(40, 90, dtype=dtype)[::-2, 1::3], np.broadcast_to(small(50, dtype=dtype), (30, 50))
    whole = poisoned((100, 41), dtype)
    ops.matmul(a, b, out=whole.T[1::2, ::-2])
    expected = poisoned((100, 41), dtype)
    expected.T[1::2, ::-2] = product(a, b)
    assert (whole == expected).all()


@pytest.mark.cover(at_most=6)
@for_each("dtype", [np.float32, bfloat16])
@for_each(
    "a_shape, b_shape",
    [
        ((16,), (16,)),
        ((16,), (3, 16, 8)),
        ((3, 8, 16), (16,)),
        ((3, 8, 16), (16, 24)),
        ((2, 1, 8, 16), (3, 16, 8)),
        ((2, 1, 2, 2, 8, 8), (2, 1, 1, 8, 8)),
    ],
)
def test_vectors_and_batches_follow_numpy(a_shape, b_shape, dtype):
    a, b = small(*a_shape, dtype=dtype), small(*b_shape, dtype=dtype, low=-1)
    result = ops.matmul(a, b)
    assert result.shape == product(a, b).shape
    assert (result == product(a, b)).all()


@for_each("dtype", [np.float32, bfloat16])
def test_nothing_to_do(dtype):
    assert ops.matmul(small(0, 8, dtype=dtype), small(8, 8, dtype=dtype)).shape == (0, 8)
    a, b, bias = small(8, 0, dtype=dtype), small(0, 8, dtype=dtype), small(8, dtype=dtype)
    assert (
        ops.matmul(a, b, bias=bias, epilogue=lambda x: x + 1) == np.tile(bias + 1, (8, 1))
    ).all()


@cl.func
def leaky(x, slope, gate):
    if x < 0:
        return x * slope
    return x * gate


@pytest.mark.cover(at_most=2)
@for_each("order", "CF")
@for_each("dtype", [np.float32, np.float16])
def test_every_term_of_the_epilogue(dtype, order):
    a, b = small(2, 72, 40, dtype=dtype), small(40, 88, dtype=dtype)
    bias, c, gate = small(88, dtype=dtype), small(2, 72, 88, dtype=dtype), small(72, 1)
    out = poisoned((2, 72, 88), dtype) if order == "C" else poisoned((2, 88, 72), dtype).mT
    options = {"epilogue": leaky, "epilogue_args": (0.25, gate), "out": out}
    ops.matmul(a, b, bias=bias, c=c, alpha=0.5, beta=-2, **options)
    linear = 0.5 * product(a, b) - 2 * c + bias
    assert (out == np.where(linear < 0, linear * 0.25, linear * gate)).all()


def test_the_result_is_rounded_once():
    a, b = np.full((8, 8), 16, bfloat16), np.full((8, 8), 16, bfloat16)
    a[:, 0] = 16.125  # the sum is 2050, which bf16 cannot hold
    assert (ops.matmul(a, b, bias=np.full(8, -2048, bfloat16)) == 2).all()


def test_c_is_not_read_when_beta_is_zero():
    a = small(8, 8)
    assert (ops.matmul(a, a, c=np.full((8, 8), np.nan, np.float32)) == product(a, a)).all()


def test_integer_outputs_round_to_even_and_saturate():
    a, one = np.int8([[1], [3], [5], [-3], [127], [-128]]), np.int8([[1]])
    assert ops.matmul(a, one, alpha=0.5, out_dtype=cl.i8)[:, 0].tolist() == [0, 2, 2, -2, 64, -64]
    assert ops.matmul(a, one, alpha=3, out_dtype=np.uint8)[:, 0].tolist() == [3, 9, 15, 0, 255, 0]


def test_a_wider_accumulator():
    a, ones = np.float32([[2**24, 1, 1, -(2**24)]]), np.ones((4, 1), np.float32)
    assert ops.matmul(a, ones, acc_dtype=cl.f64) == 2
    assert ops.matmul(np.int32([[2**30]]), np.int32([[8]]), acc_dtype=cl.i64) == 2**33


@pytest.mark.cover(at_most=1)
@for_each("dtype", [np.float32, np.float16])
def test_out_may_overlap_the_inputs(dtype):
    a, b = small(72, 72, dtype=dtype), small(72, 72, dtype=dtype, low=-1)
    expected = product(a, b)
    assert (ops.matmul(a, b, out=a.copy()) == expected).all()
    c = b.copy()
    assert (ops.matmul(a, b, c=c, beta=1, out=c) == expected + b).all()
    c = b.copy()
    assert (ops.matmul(a, b, c=c.T, beta=1, out=c) == expected + b.T).all()
    assert (ops.matmul(a, b, out=a) == expected).all()


def test_arrays_give_an_array(product_device):
    a = small(24, 24)
    result = ops.matmul(cl.asarray(a), cl.asarray(a).T)
    assert isinstance(result, cl.Array) and result.device is product_device
    assert (result.numpy() == product(a, a.T)).all()


@pytest.mark.cover(at_most=4)
@for_each("a_order, b_order", LAYOUTS)
@for_each("dtype", [np.float32, np.float64])
@only_where(lambda device: device.name.startswith("cpu"))
def test_packed_panels_cross_every_edge_of_their_blocks(dtype, a_order, b_order):
    for m, n, k in (1045, 531, 387), (13, 1, 192), (1, 33, 193), (29, 47, 200):
        a, b = small(m, k, dtype=dtype, order=a_order), small(k, n, dtype=dtype, order=b_order)
        with guarded(m, n, dtype=dtype) as out:
            ops.matmul(a, b, out=out, algorithm="packed_panels")
            assert (out == product(a, b)).all()


def test_integer_epilogues_keep_their_arguments_types():
    a, mask = np.int8([[100], [-100]]), np.array([[True], [False]])
    options = {"epilogue": lambda x, keep: cl.select(keep, x, 0), "epilogue_args": (mask,)}
    result = ops.matmul(a, a[:1], bias=np.uint32([7]), **options)
    assert result.tolist() == [[10007], [0]]


@pytest.mark.cover(at_most=0)
@only_where(lambda device: not device.target.is_simulated and not is_software_driver(device))
def test_a_large_problem():
    a, b = small(4100, 1032, dtype=np.float16), small(1032, 4360, dtype=np.float16)
    for algorithm in None, "register_tiles":
        assert (ops.matmul(a, b, algorithm=algorithm) == product(a, b)).all()


@for_each(
    "named, changes",
    [
        ("a", {"a": [[1.0]]}),
        ("a", {"a": np.float32(1).reshape(())}),
        ("b", {"b": None}),
        ("b", {"b": small(5, 3)}),
        ("b", {"b": small(4, 3, dtype=np.float64)}),
        ("b", {"a": small(2, 2, 4), "b": small(3, 4, 3)}),
        ("b", {"b": small(4, 3).astype(np.complex128)}),
        ("bias", {"bias": small(2)}),
        ("c", {"c": small(3, 2), "beta": 1}),
        ("beta", {"beta": 1}),
        ("alpha", {"alpha": "2"}),
        ("epilogue", {"epilogue": "gelu"}),
        ("epilogue", {"epilogue": lambda x, y: x}),
        ("out", {"out": np.broadcast_to(small(2, 3), (2, 3))}),
        ("epilogue_args", {"epilogue_args": (1,)}),
        (r"epilogue_args\[0\]", {"epilogue": max, "epilogue_args": (small(7),)}),
        ("out", {"out": small(3, 2)}),
        ("out", {"out": np.lib.stride_tricks.as_strided(small(3), (2, 3), (0, 4))}),
        ("out", {"out_dtype": cl.f16}),
        ("acc_dtype", {"acc_dtype": cl.i32}),
        ("precision", {"precision": "fast"}),
        ("algorithm", {"algorithm": "best"}),
        ("algorithm", {"algorithm": "group_mma"}),
        ("algorithm", {"algorithm": 3}),
        ("algorithm", {"algorithm": "register_tiles size=3"}),
        ("algorithm", {"algorithm": "register_tiles cluster=2"}),
        ("algorithm", {"algorithm": "register_tiles tile=96x96x8"}),
        ("algorithm", {"algorithm": "register_tiles tile=4096x4096x64"}),
        ("tile", {"algorithm": "register_tiles tile=64x64"}),
        ("loader", {"algorithm": "register_tiles loader=best"}),
        ("split_k", {"split_k": 0}),
        ("split_k", {"split_k": 2.0}),
        ("split_k_mode", {"split_k_mode": "atomic"}),
        ("out", {"out": (small(2, 3),) * 2, "epilogue": lambda x: (x, x)}),
        ("out", {"epilogue": lambda x: (x, x)}),
        ("out_dtype", {"out_dtype": (cl.f32, cl.f32)}),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(named, changes):
    out = poisoned((2, 3), np.float32)
    with pytest.raises(cl.ArgumentError, match=f"argument `{named}`"):
        ops.matmul(**{"a": small(2, 4), "b": small(4, 3), "out": out} | changes)
    assert (out == POISON).all()


def test_an_error_in_the_epilogue_points_at_it():
    def broken(x):
        return x + math.nope

    with pytest.raises(cl.CompileError, match=r"math\.nope"):
        ops.matmul(small(2, 2), small(2, 2), epilogue=broken)


def test_whole_scales_and_mixed_signs_are_exact():
    with cl.device("cpu"):
        odd, one = np.uint32([[2**24 + 1]]), np.uint32([[1]])
        assert ops.matmul(odd, one, c=2 * one, beta=-1) == 2**24 - 1
        assert ops.matmul(odd, one, alpha=-1, out_dtype=cl.i64) == -(2**24) - 1
        assert (
            ops.matmul(odd.astype(np.uint64), one.astype(np.uint64), bias=np.int64([-1])) == 2**24
        )
