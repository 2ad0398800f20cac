"""`cubelet.testing`, against NumPy and Python's integers."""

import ml_dtypes
import numpy as np
import pytest

import cubelet as cl
from cubelet import ir
from cubelet.testing import assert_close, device_matmul, reference_matmul

from .conformance.support import for_each

SHAPES = [
    ((5, 7), (7, 3)),
    ((2, 1, 4, 3), (5, 3, 2)),
    ((7,), (2, 7, 3)),
    ((2, 5, 7), (7,)),
    ((7,), (7,)),
    ((3, 0), (0, 2)),
    ((0, 4), (4, 2)),
]


def small_integers(shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).integers(-4, 5, shape).astype(dtype)


def is_close(actual, expected, **tolerances):
    try:
        assert_close(actual, expected, **tolerances)
    except AssertionError:
        return False
    return True


@for_each("multiply", [reference_matmul, device_matmul])
@for_each("shapes", SHAPES)
def test_shapes_follow_numpy(multiply, shapes):
    a, b = map(small_integers, shapes)
    np.testing.assert_array_equal(multiply(a, b), np.asarray(a @ b, np.float64), strict=True)


@for_each("multiply", [reference_matmul, device_matmul])
def test_sums_are_wide(multiply):
    a = np.array([256, 1, -256], ml_dtypes.bfloat16)
    assert multiply(a, np.array([2**20, 1, 2**20], np.float32)) == 1
    big = np.array([2**31 - 1, 1], np.int32)
    assert multiply(big, big).item() == (2**31 - 1) ** 2 + 1
    assert multiply(np.array([2**63 + 1], np.uint64), np.ones(1, np.uint8)).item() == 2**63 + 1


@for_each("multiply", [reference_matmul, device_matmul])
def test_tensors_are_read_as_they_are_meant(multiply):
    torch = pytest.importorskip("torch")
    a = torch.tensor([[1 + 2j, 3j]], requires_grad=True).conj()
    b = torch.tensor([[2], [1]], dtype=torch.bfloat16)
    result = multiply(a, b)
    assert result.tolist() == [[2 - 7j]]
    assert isinstance(result, np.ndarray if multiply is reference_matmul else torch.Tensor)


@for_each("dtype", [np.float16, ml_dtypes.float8_e4m3fn, np.int8, np.complex64])
def test_the_plain_kernel_on_each_device(device, dtype):
    a, b = small_integers((2, 6, 10), dtype), small_integers((4, 5), dtype)
    if dtype is np.complex64:
        a, b = a + 1j * a[::-1], b - 2j
    result = device_matmul(cl.asarray(a)[:, ::-1, ::2], cl.asarray(b).T)
    expected = a[:, ::-1, ::2].astype(complex) @ b.T.astype(complex)
    assert result.device is device and np.array_equal(result.numpy(), expected)
    assert result.dtype.part.bits == (64 if device.target.has_native(cl.f64) else 32)


def test_a_chosen_accumulator():
    a = np.array([2**24, 1, -(2**24)], np.float32)
    result = device_matmul(a, np.ones(3, np.float32), acc_dtype=cl.f32)
    assert result.dtype == np.float32 and result == 0
    for operand, accumulator in [(a, cl.i32), (a * 1j, cl.f64), (a, "wide")]:
        with pytest.raises(cl.ArgumentError, match="acc_dtype"):
            device_matmul(operand, a, acc_dtype=accumulator)


@for_each("multiply", [reference_matmul, device_matmul])
@for_each("a", [np.ones((2, 4)), np.ones((3, 2, 3)), np.ones(()), "text", None])
def test_bad_operands(multiply, a):
    with pytest.raises(cl.ArgumentError, match="`a`"):
        multiply(a, np.ones((2, 3, 2)))


@for_each("name", [element.name for element in ir.types.ELEMENT_TYPES])
def test_every_type_passes_its_rounding_and_fails_an_error(name):
    dtype = cl.dtype(name)
    exact = np.linspace(1, 1.99, 8) if dtype.part.is_float else np.ones(8)
    rounded = cl.pack(exact, dtype)
    assert_close(rounded, exact)
    exact[3] = 5
    with pytest.raises(AssertionError, match=r"1 of 8 elements .* at \(3,\), .* expected 5.0"):
        assert_close(rounded, exact)


def test_the_worst_element_is_named():
    with pytest.raises(AssertionError, match=r"2 of 4 .* at \(1, 0\), is 9.0, expected 3.0"):
        assert_close([[1, 2.5], [9, 4]], [[1.0, 2], [3, 4]])


def test_integers_are_exact():
    big = np.array([2**62 + 1, -(2**63)])
    assert is_close(big, big) and not is_close(big, big - [1, 0])
    assert is_close(big, big - [1, 0], atol=1) and not is_close(big, big - [2, 0], atol=1)
    assert not is_close(big, big.astype(float)) and is_close(big - [1, 0], big.astype(float))
    assert not is_close(np.uint64(2**64 - 1), -1) and is_close(np.uint64(2**62 + 1), 2**62 + 1)
    assert not is_close(True, False) and not is_close(1, 1 + 1e-15)


@for_each("tolerances", [{}, {"rtol": 10, "atol": 1e308}])
def test_values_that_are_not_finite_match_in_place(tolerances):
    values = [np.nan, np.inf, -np.inf, 1e308, complex(1, np.inf), complex(1, np.nan)]
    for i, actual in enumerate(values):
        for j, expected in enumerate(values):
            assert is_close(actual, expected, **tolerances) == (i == j)


def test_sums_that_cancel_pass():
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    assert_close(a @ b, reference_matmul(a, b))
    assert_close(np.maximum(a @ b, 0), np.maximum(reference_matmul(a, b), 0))
    assert_close(np.eye(4, dtype=np.float32) + 1e-7, np.eye(4))
    assert not is_close(a @ b, reference_matmul(a, b), atol=0)


@for_each("expected", [[1e30, 1], [1e30, 0, 0], [-1e9, -1e9, -1e9, 2, 1], [np.inf, 1]])
def test_huge_elements_hide_nothing(expected):
    actual = np.array(expected, np.float32)
    assert_close(actual, expected)
    actual[-1] += 0.01
    assert not is_close(actual, expected)


def test_subnormals_round_in_steps():
    assert_close(np.float16(1e-7), 1e-7)
    assert not is_close(np.float16(1e-7), 1e-7, rtol=0)


def test_shapes_do_not_broadcast():
    assert not is_close(np.ones((1, 3)), np.ones(3)) and not is_close(np.ones(3), 1)
    assert_close(np.ones((0, 3)), np.ones((0, 3)))


@for_each("value", [-1, np.nan, np.inf, "1", True, np.ones(2)])
@for_each("name", ["rtol", "atol"])
def test_bad_tolerances(name, value):
    with pytest.raises(cl.ArgumentError, match=name):
        assert_close(1.0, 1.0, **{name: value})


@for_each("value", [None, "1", [[1], [1, 2]], np.ma.masked_array([1.0], [True])])
def test_what_is_not_an_array_of_numbers(value):
    with pytest.raises(cl.ArgumentError, match="`expected`"):
        assert_close([1.0], value)
