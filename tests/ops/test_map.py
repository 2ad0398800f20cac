"""`ops.map` and `cl.Array`'s arithmetic, against NumPy."""

import operator

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.ops.elementwise import entry

from ..conformance.support import assert_same, bfloat16, for_each, guarded
from .support import random_shape, scattered, small

pytestmark = pytest.mark.cover("cases", at_most=1)


@cl.func
def doublings(value, limit):
    """It would never end on padding of 0."""
    count = 0
    while value < limit:
        value, count = value * 2, count + 1
    return count, value


def test_a_function_that_loops_and_gives_two_results(device):
    x = small(3, 2100, low=1)
    count, value = ops.map(doublings, x, 20.0)
    assert_same(count, np.ceil(np.log2(20 / x)).astype(np.int32))
    assert_same(value, x * np.float32(2) ** count.astype(np.float32))


@pytest.mark.cover(at_most=0)
@for_each("seed", range(6))
def test_any_strides_and_broadcasts(quick_device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(3):
        shape = random_shape(rng)
        a = scattered(rng, small(*shape))
        b = scattered(rng, small(*[rng.choice([1, n]) for n in shape[rng.integers(2) :]]))
        assert_same(ops.map(lambda x, y: x * 3 - y, a, b), np.asarray(a * 3 - b))
        with guarded(*shape, 1, dtype=np.int16) as out:
            ops.map(operator.mul, b, a, out=out[..., 0])
            assert_same(out[..., 0], np.asarray(a * b).astype(np.int16))


def test_out_may_overlap(quick_device):
    x = small(5000)
    expected = (x + x[::-1]) * 2
    ops.map(operator.add, x, x[::-1], out=x)
    assert ops.map(operator.add, x, x, out=x) is x
    assert_same(x, expected)


def test_types_follow_the_function():
    x = small(4, dtype=bfloat16)
    for f, dtype in (cl.exp, bfloat16), (lambda v: v > 0, bool), (cl.i8, np.int8):
        assert ops.map(f, x[:0]).dtype == dtype
    assert ops.map(lambda v: 1.5, x).tolist() == [1.5] * 4


def test_the_type_follows_what_the_function_reads():
    kinds, x = [cl.i8], small(4)

    def converted(value):
        return kinds[0](value)

    for kinds[0] in cl.i8, cl.i8, cl.i8, cl.f16:
        x = x[1:]
        assert ops.map(converted, x).dtype == kinds[0]


def test_a_number_that_changes_stops_being_traced(monkeypatch):
    x, traces = small(7), []
    monkeypatch.setattr(entry, "result_types", lambda *_: traces.append(0) or cl.f32)
    for step in range(20):
        assert_same(ops.map(operator.sub, x, step + 0.5), x - (step + 0.5))
        assert_same((cl.view(x) * (step + 0.5)).numpy(), x * (step + 0.5))
    assert len(traces) < 10


def test_bad_calls():
    x = small(3)
    for words, arguments, out in [
        ("expected a function", (x, x), None),
        ("no array", (abs, 1.0), None),
        ("does not broadcast", (operator.add, x, small(2)), None),
        ("has 2 arrays", (abs, x), (x, small(3))),
        ("overlap", (lambda v: (v, v), x), (x, x)),
        ("imaginary", (lambda v: cl.c64(v, v), x), x),
    ]:
        with pytest.raises(cl.ArgumentError, match=words):
            ops.map(*arguments, out=out)
    with pytest.raises(cl.CompileError, match="must return a number"):
        ops.map(lambda v: None, x)


def test_arithmetic_of_arrays(device):
    x, y = small(3, 5, dtype=np.float16), small(5, dtype=np.int8)
    a, b = cl.asarray(x, device=device), cl.asarray(y, device=device)
    assert_same((1 - a * 0.5).numpy(), 1 - x * 0.5)
    assert_same((-b % 3 >= 1).numpy(), -y % 3 >= 1)
    assert_same((b / 256 < 300).numpy(), np.ones(5, bool))
    same = a
    a += b
    assert a is same
    assert_same(a.numpy(), x + y)
    with pytest.raises(cl.ArgumentError, match="in place"):
        b /= 2
    with pytest.raises(cl.ArgumentError, match="does not fit"):
        b + 300


def test_assignment_to_an_array(device):
    expected = small(4, 6)
    a = cl.asarray(expected.copy(), device=device)
    before = a.copy()
    for x in a, expected:
        x[1:] = x[:-1]
        x[0, ::2] = [7, 8, 9]
        x[:, 1] = np.arange(4, dtype=np.int16)
        x[2].fill(2.5)
        x[3, 3] = -1
    assert_same(a.numpy(), expected)
    assert_same(before.numpy(), small(4, 6))
    assert (a[2, 0].item(), int(a[3, 3]), float(a[2, :1])) == (2.5, -1, 2.5)
    with pytest.raises(cl.ArgumentError, match="does not compare"):
        _ = cl.empty(2) == np.float32(0)
    with pytest.raises(cl.ArgumentError, match="not one number"):
        a.item()
    with pytest.raises(cl.ArgumentError, match="does not broadcast"):
        a[0] = a
