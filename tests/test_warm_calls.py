"""A call like an earlier one is replayed, and must do what a first call would."""

import copy
import functools
import math
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.jit import creation

from .conformance.support import counting

pytestmark = pytest.mark.usefixtures("device")


@cl.kernel
def axpy(x: cl.Tensor, out: cl.Tensor, scale, shift: cl.u8 = 0):
    out[cl.ABSOLUTE_POS] = scale * x[cl.ABSOLUTE_POS] + shift


@pytest.fixture(params=[np.asarray, cl.asarray], ids=["host", "device"])
def place(request):
    return request.param


def test_new_arrays_and_numbers_take_effect(place):
    for step, scale in enumerate([1.0, 2.5, -0.0, 3, 2**40, 1e300, True]):
        x, out = counting(4, dtype=np.float32) + step, place(np.zeros(4, np.float32))
        axpy.over(4)(place(x), out, shift=step, scale=scale)
        with np.errstate(over="ignore"):
            assert (np.asarray(out) == np.float32(scale) * x + step).all()


def test_bad_arguments_are_still_refused():
    x, out = np.ones(4), np.ones(4)
    axpy.over(4)(x, out, 1, 1)
    for shift in 256, -1, 1.0:
        with pytest.raises(cl.ArgumentError, match="`shift`"):
            axpy.over(4)(x, out, 1, shift)
    out.flags.writeable = False
    with pytest.raises(cl.ArgumentError, match="read-only"):
        axpy.over(4)(x, out, 1, 1)


def test_arrays_that_were_one_may_be_two(place):
    x, y = place(counting(4)), place(counting(4))
    axpy.over(4)(x, x, 2)
    axpy.over(4)(x, y, 3)
    assert np.asarray(x).tolist() == [2, 4, 6, 8] and np.asarray(y).tolist() == [6, 12, 18, 24]
    rows = place(counting(3, 4))
    for row in 1, 2:
        axpy.over(4)(rows[0], rows[row], row + 1)
    assert (np.asarray(rows) == np.outer([1, 2, 3], [1, 2, 3, 4])).all()


@pytest.mark.cover(at_most=2)
def test_arrays_that_were_apart_may_overlap(place):
    values = counting(80, 80, dtype=np.float32) % 3
    a, b = place(values.copy()), place(values.copy())
    for out in place(values.copy()), place(values.copy()), a[:]:
        assert ops.matmul(a, b, out=out) is out
        assert (np.asarray(out) == values @ values).all()


def test_each_call_gets_a_result_of_its_own(place):
    a = counting(8, 8, dtype=np.float16) % 3
    results = [ops.matmul(place(a + n), place(a)) for n in range(3)]
    for n, result in enumerate(results):
        assert (np.asarray(result) == (a + n) @ a).all()


def test_a_constant_field_is_compared_by_value():
    @dataclass
    class Lookup:
        table: cl.Const[np.ndarray]
        out: np.ndarray

    @cl.kernel
    def first(lookup):
        lookup.out[0] = lookup.table[0]

    out = np.zeros(1)
    for value in 1, 2:
        first[1, 1](Lookup(np.full(1, value), out))
        assert out[0] == value


def test_the_python_of_a_replayed_function_runs_once():
    runs = []

    @cl.replayed
    def doubled(x):
        runs.append(x.shape)
        out = cl.empty(x.shape, x.dtype, like=x)
        axpy.over(len(x))(x[::-1], out, 2)
        return out

    for n in range(3):
        assert doubled(cl.asarray(counting(3) + n)).numpy().tolist() == [
            6 + 2 * n,
            4 + 2 * n,
            2 + 2 * n,
        ]
    assert len(runs) == 1


def test_no_argument_is_kept_alive(place):
    a = place(np.ones((8, 8), np.float32))
    references = [weakref.ref(a), weakref.ref(ops.matmul(a, a))]
    del a
    assert [reference() for reference in references] == [None, None]


@pytest.mark.cover(at_most=1)
def test_random_calls_agree_with_numpy(device):
    """A shortcut restates the rules of binding, so this keeps the two from drifting apart."""

    @cl.kernel
    def scale(x, out, factor):
        out.flat[cl.ABSOLUTE_POS] = x.flat[cl.ABSOLUTE_POS] * factor

    rng = np.random.default_rng(0)

    def array(shape, dtype):
        steps = rng.choice([1, 1, 1, -1, 2], len(shape))
        values = rng.integers(9, size=abs(steps) * shape).astype(
            dtype, order=rng.choice(["C", "C", "F"])
        )
        return values[tuple(slice(None, None, step) for step in steps)]

    for _ in range(200):
        shape, dtype = rng.integers(0, 4, rng.integers(1, 3)), rng.choice(["f4", "i2"])
        x, out, factor = array(shape, dtype), array(shape, dtype), [3, 2.0][rng.integers(2)]
        scale.over(x.size)(x, out, factor)
        assert (out == x * factor).all()


def counted(function=None, **options):
    """A replayed function, and a list with an entry for each time that its Python ran."""
    runs = []

    @functools.wraps(function)
    def logged(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return cl.replayed(logged, **options), runs


def scaled(x, factor=2.0, shift=0):
    out = cl.empty(x.shape, x.dtype, like=x)
    axpy.over(len(x))(x, out, factor, shift)
    return out


def ones(count=4):
    return cl.asarray(np.ones(count, np.float32))


def test_each_length_runs_the_python_once_and_takes_the_warm_launch(monkeypatch):
    call, runs = counted(scaled)
    call(ones())
    monkeypatch.setattr(cl.Kernel, "_launch_anew", None)
    for length in [5, 6, 4, 5, 6] * 2:
        assert call(ones(length)).numpy().tolist() == [2] * length
    assert len(runs) == 3


def test_a_full_table_drops_only_its_oldest_recording(monkeypatch):
    monkeypatch.setattr("cubelet.jit.forms._MOST_KEYS", 3)
    call, runs = counted(scaled)
    for length in 1, 2, 3, 4, 2, 3, 4:
        call(ones(length))
    assert len(runs) == 4
    assert call(ones(1)).numpy().tolist() == [2] and len(runs) == 5


def test_a_function_may_depend_on_its_numbers():
    call, runs = counted(lambda x, factor: scaled(x, math.copysign(3, factor)))
    results = [call(ones(), factor).numpy()[0] for factor in (0.0, -0.0, 0.0, -0.0)]
    assert results == [3, -3, 3, -3] and len(runs) == 2


def test_an_input_takes_new_values_without_a_new_recording():
    def function(x, factor, seed=0):
        return scaled(x, cl.f32(-factor if factor < 0 else factor * 2), seed >> 40)

    call, runs = counted(function, inputs=["factor", "seed"])
    for factor, seed in (1.5, 1), (2.5, 7), (-1.0, 3), *((n - 9.0, n) for n in range(0, 256, 5)):
        expected = (-factor if factor < 0 else factor * 2) + seed
        assert call(ones(), factor, seed=seed << 40).numpy().tolist() == [expected] * 4
    assert len(runs) == 5  # three on numbers, and one on stand-ins for each sign
    with pytest.raises(cl.ArgumentError, match="`shift`"):
        call(ones(), 1.0, seed=256 << 40)


@cl.kernel
def fill_with_constant(out: cl.Tensor, value: cl.Const[float]):
    out[cl.ABSOLUTE_POS] = value


@pytest.mark.cover("cases")
@pytest.mark.parametrize(
    "use",
    [float, round, math.sqrt, np.float32, lambda n: n**2, lambda n: {4.0: 1.0, 9.0: 5.0}[n],
     lambda n: np.float32(2) * n, lambda n: n.real, lambda n: float(f"{n:.1f}"), cl.i32],
)  # fmt: skip
def test_any_other_use_of_an_input_ties_the_replay_to_its_value(use):
    call = cl.replayed(lambda x, number: scaled(x, use(number)), inputs=["number"])
    for number in 4.0, 9.0, 4.0, 9.0:
        assert call(ones(), number).numpy()[0] == float(use(number))


@cl.kernel
def put(out: cl.Tensor, value: float):
    out[0] = value


def or_else(function, otherwise):
    try:
        return function()
    except (ArithmeticError, cl.CompileError):
        return otherwise


FLOATS = [0.5, 1.0, 0.1, 0.3, 0.0, 0.0, -0.0, 0.7, 1e30, math.inf]


@pytest.mark.cover("cases")
@pytest.mark.parametrize(
    ("use", "numbers"),
    [
        (cl.bf16, FLOATS),
        (cl.f32, [*FLOATS, 1e300]),
        (lambda n: cl.f64(cl.f16(n)), FLOATS),
        (lambda n: or_else(lambda: cl.u8(n), -1), [3, 4, 5, 300, 301, 302, -1, 6]),
        (lambda n: or_else(lambda: 1 / n, 7), [1.0, 0.0, 2.0, 4.0, 0.0]),
        (lambda n: or_else(lambda: (1 / n, 3)[1], 7), FLOATS),
        (lambda n: or_else(lambda: (n * 0.5, 3)[1], 7), [1, 2, 3, 10**400]),
        (lambda n: np.float32(2) * n, FLOATS),
        (lambda n: np.array([n, 2]).itemsize * n, FLOATS),
        (np.sqrt, FLOATS),
        (lambda n: n if type(n) is float else 1.0, FLOATS),
        (lambda n: copy.deepcopy({"rate": n})["rate"], FLOATS),
    ],
)
def test_an_input_gives_what_the_plain_function_does(device, use, numbers):
    wide = np.float64 if device.uses_host_memory else np.float32

    def function(out, number):
        put.over(1)(out, use(number))

    call = cl.replayed(function, inputs=["number"])
    for number in numbers * 2:
        expected, actual = (cl.asarray(np.zeros(1, wide)) for _ in range(2))
        function(expected, number)
        call(actual, number)
        assert actual.numpy().tobytes() == expected.numpy().tobytes(), number


def test_a_function_with_inputs_gets_arrays_of_its_own_library():
    def function(x, factor):
        return scaled(scaled(x, factor), float(x.strides[0]))

    with cl.device("cpu"):
        call, runs = counted(function, inputs=["factor"])
        assert [call(np.ones(4, "f4"), n + 0.5)[0] for n in range(9)] == [*range(2, 38, 4)]
    assert len(runs) == 3


def test_memory_like_a_view_is_an_array_only_if_it_is_returned(monkeypatch):
    @cl.replayed(any_length=True)
    def doubled_twice(x):
        scratch, out = (cl.empty(x.shape, cl.f32, like=cl.view(x)) for _ in range(2))
        ops.map(double, x, out=scratch)
        ops.map(double, scratch, out=out)
        return out

    def double(value):
        return 2 * value

    viewed, views = creation._viewed, []
    monkeypatch.setattr(creation, "_viewed", lambda *x: views.append(x) or viewed(*x))
    for length in 40, 40, 40, 44, 48, 52, 56, 56, 56:
        views.clear()
        with cl.device("cpu"):
            out = doubled_twice(x := np.arange(length, dtype=np.float32))
        assert isinstance(out, cl.Array) and out.numpy().tolist() == (4 * x).tolist()
    assert len(views) == 1


def test_a_function_that_changes_what_it_reads_runs_each_time():
    state, steps, log = SimpleNamespace(steps=0), 0, []

    def in_a_field(x):
        state.steps += 1
        return scaled(x, float(state.steps))

    def in_a_cell(x):
        nonlocal steps
        steps += 1
        return scaled(x, float(steps))

    def in_a_list(x):
        log.append(1.0)
        return scaled(x, sum(log))

    for call in map(cl.replayed, (in_a_field, in_a_cell, in_a_list)):
        assert [call(ones()).numpy()[0] for _ in range(4)] == [1, 2, 3, 4]


def test_a_function_that_fills_a_memo_or_calls_another_is_replayed():
    memo, inner = {}, cl.replayed(scaled)

    def function(x):
        if len(x) not in memo:
            memo[len(x)] = 3.0
        return ops.sum(inner(x, memo[len(x)]), keepdims=True)

    call, runs = counted(function)
    assert [call(ones()).numpy()[0] for _ in range(6)] == [12] * 6
    assert len(runs) == 2


def test_a_function_may_depend_on_whether_arrays_that_it_only_reads_overlap():
    call = cl.replayed(lambda a, b: scaled(a, 1.0 if cl.view(a).overlaps(cl.view(b)) else 2.0))
    with cl.device("cpu"):
        x = np.ones(4, np.float32)
        assert [call(x, b)[0] for b in (x[:], x[:], x.copy(), x.copy(), x[:])] == [1, 1, 2, 2, 1]


def test_an_input_may_be_compiled_in():
    call = cl.replayed(lambda x, n: fill_with_constant.over(4)(x, n), inputs=["n"])
    for number in 1.0, 2.0, 1.0, 2.0:
        call(x := ones(), number)
        assert x.numpy().tolist() == [number] * 4


def test_inputs_must_name_parameters():
    for inputs in "factor", ["scale"], [1]:
        with pytest.raises(cl.ArgumentError, match="`inputs`"):
            cl.replayed(scaled, inputs=inputs)


def test_what_a_function_captures_is_read_again_when_it_changes():
    number, options, listed = 1.0, SimpleNamespace(factor=1.0), [1.0]

    def read_later():
        return listed[0]

    call, runs = counted(lambda x, read: scaled(x, number * options.factor * read()))

    def check(expected):
        assert [call(ones(), read_later).numpy()[0] for _ in range(3)] == [expected] * 3

    check(1)
    number = 2.0
    check(2)
    options.factor = 3.0
    check(6)
    listed[0] = 5.0
    check(30)
    assert len(runs) == 4


@cl.replayed
def doubled_into(x, out):
    axpy.over(out.shape[0])(x, out, 2)


def test_a_replay_tells_numpy_arrays_apart_by_all_that_matters():
    whole, out = counting(16, dtype=np.float32), np.zeros(4, np.float32)
    equal_dtype = copy.deepcopy(whole[4:8].view(np.dtype("f4", metadata={})))
    others = whole[1:5], whole[::4], whole[::-4], whole[:4].astype(np.int32), equal_dtype
    for x in others:
        for warm in whole[:4], whole[:4], whole[:4], x, x, x:
            doubled_into(warm, out)
            assert (out == 2 * warm).all()
    for wrong in whole[:4].astype(">f4"), np.ma.array(whole[:4]):
        with pytest.raises(cl.ArgumentError):
            doubled_into(wrong, out)
    out.flags.writeable = False
    with pytest.raises(cl.ArgumentError, match="read-only"):
        doubled_into(whole[:4], out)


@pytest.mark.cover(at_most=2)
def test_a_replay_raises_its_kernels_fault():
    @cl.kernel
    def look_up(table, positions, out):
        out[0] = table[positions[0]]

    run = cl.replayed(lambda *arrays: look_up.over(1)(*arrays))
    table, out = counting(4), np.zeros(1, counting(1).dtype)
    for position in range(4):
        run(table, np.array([position], np.int32), out)
        assert out[0] == table[position]
    with pytest.raises(cl.KernelError, match="out of bounds"):
        run(table, np.array([4], np.int32), out)


@pytest.mark.cover(at_most=1)
def test_a_new_array_that_is_returned_twice_is_one_array():
    @cl.replayed
    def tripled(x):
        out = cl.empty(4, like=cl.view(x))
        axpy.over(4)(x, out, 3.0)
        return out, x, out

    for step in range(3):
        first, given, last = tripled(x := counting(4, dtype=np.float32) + step)
        assert first is last and given is x
        assert (first.numpy() == 3 * x).all()
