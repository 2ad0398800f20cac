"""Checks of what a back end translates for itself, and of its driver."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.cli.selftest.check import Check, assert_equal, for_types, small
from cubelet.testing import assert_close

_UNITS, _CUBE_DIM = 1024, 128
_PRODUCTS: list[tuple[cl.DType, cl.DType]] = [
    *((operand, cl.f32) for operand in (cl.f16, cl.bf16, cl.tf32, cl.f32, cl.e4m3)),
    *((operand, cl.i32) for operand in (cl.i8, cl.u8, cl.i4, cl.u4)),
    *((both, both) for both in (cl.f16, cl.f64)),
]


def checks(target: cl.Target) -> Iterator[Check]:
    yield Check("copies, streams and events", _streams)
    yield from for_types("integers", _integers, [cl.i8, cl.u16, cl.i32, cl.u32, cl.i64], target)
    yield from for_types("casts and extremes", _casts, [cl.f16, cl.bf16, cl.e4m3], target)
    yield from for_types("functions", _functions, [cl.f32, cl.f64], target)
    yield Check("loops that diverge", _loops)
    yield from for_types("lines and shared memory", _shared, [cl.u8, cl.f16, cl.f32], target)
    yield Check("planes", _planes)
    yield from for_types("atomics", _atomics, [cl.u8, cl.i32, cl.f32], target)
    yield Check("a store out of bounds", _fault)
    native = [(x, *pair) for pair in _PRODUCTS for x in target.fragment_shapes(*pair)]
    for shape, operand, sums in native or [((8, 8, 8), cl.f16, cl.f32)]:
        name = f"fragments, {'x'.join(map(str, shape))}, {operand.name} into {sums.name}"
        yield Check(name, partial(_fragments, shape, operand, sums))


@cl.kernel
def _apply(function: cl.Const[Any], out: cl.Tensor, *operands: cl.Tensor) -> None:
    i = cl.ABSOLUTE_POS
    for row, result in enumerate(function(*[operand[i] for operand in operands])):
        out[row, i] = result


def _applied(function: Any, expected: Any, *operands: Any) -> Any:
    """A row for each result of the function, which each unit calls on its own elements."""
    out = np.full_like(expected, 113)
    _apply[_UNITS // _CUBE_DIM, _CUBE_DIM](function, out, *operands)
    return out


def _streams() -> None:
    values, x = np.arange(_UNITS, dtype=np.int32), cl.empty(_UNITS, cl.i32)
    out, back = cl.empty((1, _UNITS), cl.i32), cl.pinned((1, _UNITS), cl.i32)
    with cl.Stream() as first:
        start = first.record()
        x.copy_from(values)
        _apply.over(_UNITS)(lambda v: [3 * v], out, x)
    with cl.Stream():
        done = out.copy_to(back)
    if not done.seconds_since(start) >= 0 or not done.is_done():
        raise AssertionError("events are out of order")
    assert_equal(back[0], 3 * values)


def _integers(dtype: cl.DType) -> None:
    def compute(a: Any, b: Any) -> Any:
        return [a + b, a * b, a // (b | 1), a % (b | 1), a >> (b & 7), a << (b & 7), a ^ ~b]

    random = np.random.default_rng(0)
    a, b = random.integers(int(dtype.min) + 1, int(dtype.max), (2, _UNITS), dtype.numpy)
    expected = np.array(compute(a, b))
    assert_equal(_applied(compute, expected, a, b), expected)


def _casts(dtype: cl.DType) -> None:
    def compute(a: Any, b: Any) -> Any:
        x, y = dtype(a), dtype(b)
        return [x, cl.minimum(x, y), cl.maximum(x, y), cl.i32(y)]

    a, b = np.random.default_rng(0).uniform(-99, 99, (2, _UNITS)).astype(np.float32)
    a[0] = np.nan
    x, y = (values.astype(dtype.numpy).astype(np.float32) for values in (a, b))
    expected = np.array([x, np.minimum(x, y), np.maximum(x, y), np.trunc(y)])
    assert_equal(_applied(compute, expected, a, b), expected)


def _functions(dtype: cl.DType) -> None:
    def compute(x: Any) -> Any:
        return [1 / x, np.sqrt(x), np.exp(x), np.log(x), np.sin(x), np.tanh(x), np.floor(x)]

    x = np.random.default_rng(0).uniform(0.01, 9, _UNITS).astype(dtype.numpy)
    expected = np.array(compute(x.astype(np.longdouble))).astype(dtype.numpy)
    assert_close(_applied(compute, expected, x), expected, rtol=4 * float(dtype.eps), atol=0)


def _collatz(n: Any) -> Any:
    steps = 0
    while n != 1:
        if steps == 50:
            break
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return [steps, n]


def _loops() -> None:
    starts = np.arange(1, _UNITS + 1, dtype=np.int32)
    expected = np.array([_collatz(int(n)) for n in starts], np.int32).T
    assert_equal(_applied(cl.func(_collatz), expected, starts), expected)


@cl.kernel
def _reverse(x: cl.Tensor, out: cl.Tensor) -> None:
    stage = cl.shared(4 * int(cl.CUBE_DIM), x.dtype)
    stage.lines(4)[cl.UNIT_POS] = x.lines(4)[cl.CUBE_POS, cl.UNIT_POS]
    cl.sync_cube()
    for i in range(cl.UNIT_POS, len(stage), cl.CUBE_DIM):
        out[cl.CUBE_POS, i] = stage[len(stage) - 1 - i]


def _shared(dtype: cl.DType) -> None:
    for cube_dim in 25, _CUBE_DIM:
        x = (np.arange(12 * cube_dim).reshape(3, -1) % 251).astype(dtype.numpy)
        _reverse[len(x), cube_dim](x, out := np.zeros_like(x))
        assert_equal(out, x[:, ::-1])


def _planes() -> None:
    def compute(v: Any) -> Any:
        votes, last = cl.popcount(cl.plane_ballot(v > 0)), cl.plane_broadcast(v, cl.PLANE_DIM - 1)
        return [cl.plane_sum(v), cl.plane_max(v), cl.plane_inclusive_sum(v), votes, last]

    x = small(cl.i32, _UNITS).reshape(-1, cl.target().plane_dim)
    wholes = [x.sum(1), x.max(1), (x > 0).sum(1), x[:, -1]]
    sums, most, votes, last = (np.repeat(values, x.shape[1]) for values in wholes)
    expected = np.array([sums, most, x.cumsum(1).ravel(), votes, last], np.int32)
    assert_equal(_applied(compute, expected, x.ravel()), expected)


@cl.kernel
def _count(bins: cl.Tensor, counts: cl.Tensor, most: cl.Tensor) -> None:
    own, i = cl.shared(8, counts.dtype, fill=0), cl.ABSOLUTE_POS
    cl.sync_cube()
    cl.atomic_add(own, bins[i], 1)
    cl.atomic_max(most, bins[i], i % 251)
    cl.sync_cube()
    if cl.UNIT_POS < 8:
        cl.atomic_add(counts, cl.UNIT_POS, own[cl.UNIT_POS])


def _atomics(dtype: cl.DType) -> None:
    bins = np.random.default_rng(0).integers(0, 8, _UNITS, np.int32)
    counts, most = np.zeros(8, dtype.numpy), np.zeros(8, dtype.numpy)
    _count[_UNITS // _CUBE_DIM, _CUBE_DIM](bins, counts, most)
    assert_equal(counts, np.bincount(bins))
    assert_equal(most, [(np.flatnonzero(bins == n) % 251).max() for n in range(8)])


def _fault() -> None:
    whole = cl.zeros((1, _UNITS), cl.i32)
    try:
        _apply.over(_UNITS)(lambda v: [v], whole[:, :-1], cl.asarray(np.ones(_UNITS, np.int32)))
        cl.device().synchronize()
    except cl.KernelError as error:
        if str(_UNITS - 1) not in str(error):
            raise
    else:
        raise AssertionError("it was not reported")
    assert_equal(whole[0, -1], 0)


@cl.kernel
def _multiply(
    a: cl.Tensor, b: cl.Tensor, out: cl.Tensor, shape: cl.Const[Any], sums: cl.Const[Any]
) -> None:
    left, right = cl.Fragment("a", shape, a.dtype), cl.Fragment("b", shape, b.dtype)
    total = cl.Fragment("accumulator", shape, sums, fill=1)
    left.load(a)
    right.load(b)
    total.multiply(left, right)
    total.cast(cl.f32).store(out)


def _fragments(shape: tuple[int, int, int], operand: cl.DType, sums: cl.DType) -> None:
    m, n, k = shape
    a, b = (small(cl.i32, *sides) for sides in [(m, k), (n, k + 1)])
    a, b = (x if operand.is_signed else x & 1 for x in (a, b[:, :k].T))
    packed, out = (cl.pack(x, operand) for x in (a, b)), np.zeros((m, n), np.float32)
    _multiply[1, cl.target().plane_dim](*packed, out, shape, sums)
    assert_equal(out, a @ b + 1)
