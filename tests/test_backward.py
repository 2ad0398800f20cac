"""What `kernel.backward` refuses, and what it does alike on every device."""

import pickle

import numpy as np
import pytest

import cubelet as cl

from .conformance.support import for_each, refused

pytestmark = pytest.mark.usefixtures("on_the_simulator")


@pytest.fixture
def on_the_simulator():
    with cl.device("sim"):
        yield


def differentiate(launch, *others):
    x, out, of_x, of_out = np.ones((4, 8), np.float32)
    launch(x, out, *others, grad_x=of_x, grad_out=of_out)


@cl.kernel
def square(x, out):
    out[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS] ** 2


@for_each("family, count, right", [
    ("functions", 4, 4), ("scalars", 12, 4), ("tiles", 6, 1), ("units", 16, 16), ("products", 2, 2),
])  # fmt: skip
def test_random_kernels_agree_with_autograd(family, count, right):
    pytest.importorskip("torch")
    from .differential_gradients import check_sample

    assert check_sample(family, range(count)) >= right


def test_a_tensor_that_is_read_and_written():
    @cl.kernel
    def accumulate(x, out):
        out[0] += x[0]  # here

    with refused("reads `out`.*also writes it"):
        differentiate(accumulate.backward.over(1))


def test_an_atomic_that_is_no_sum():
    @cl.kernel
    def largest(x, out):
        cl.atomic_max(out, 0, x[0])  # here

    with refused("only sums have a rule"):
        differentiate(largest.backward.over(1))


def test_what_an_atomic_gives():
    @cl.kernel
    def compact(x, out, count):
        out[cl.atomic_add(count, 0, 1)] = x[0]  # here

    with refused("differs by the run"):
        differentiate(compact.backward.over(1), np.zeros(1, np.int32))


def test_units_that_work_together():
    @cl.kernel
    def total(x, out):
        out[cl.UNIT_POS] = cl.plane_sum(x[cl.UNIT_POS])  # here

    with refused("units work together"):
        differentiate(total.backward[1, 8])


def test_a_units_access_among_tiles():
    @cl.kernel
    def mixed(x, out):
        out[cl.UNIT_POS] = x.tiles(8)[0].sum()  # here

    with refused("a single unit's access to `out`"):
        differentiate(mixed.backward[1, 8])


@for_each("function, words", [
    (lambda x: cl.f32(cl.bitcast(x, cl.i32)), "through the bits"),
    (lambda x: abs(x * 1j + 1), "complex"),
])  # fmt: skip
def test_an_operation_with_no_rule(function, words):
    @cl.kernel
    def apply(x, out):
        out[0] = function(x[0])

    with pytest.raises(cl.CompileError, match=words):
        differentiate(apply.backward.over(1))


def test_a_gradient_by_hand_that_leaves_out_a_tensor():
    @cl.func
    def weighed(value, weights):
        return value * weights[1]

    weighed.gradient(lambda value, weights: weights[1])

    @cl.kernel
    def apply(x, out):
        out[0] = weighed(x[0], x)  # here

    with refused("a gradient by hand is for positional scalars"):
        differentiate(apply.backward.over(1))


def test_a_loop_that_carries_too_much():
    @cl.kernel
    def iterate(x, out, count):
        tile = x.tiles(1 << 19)[0]
        for _ in range(count):
            tile = tile * tile
        out.tiles(1 << 19)[0] = tile

    with pytest.raises(cl.UnsupportedError, match="keeps 8 copies of what this loop carries"):
        differentiate(iterate.backward.cubes(1), 2)


def test_a_large_local_array():
    @cl.kernel
    def spill(x, out):
        cells = cl.local(129, cl.f32)
        cells[0] = x[0]  # here
        out[0] = cells[0]

    with refused("up to 128 elements"):
        differentiate(spill.backward.over(1))


def test_arguments_that_would_give_a_wrong_gradient():
    x, out, of_x, of_out = np.ones((4, 8), np.float32)
    repeated = np.lib.stride_tricks.as_strided(np.ones(1, np.float32), (8,), (0,))
    usual = {"x": x, "out": out, "grad_x": of_x, "grad_out": of_out}
    for _ in range(3):  # so that a replay must notice
        square.backward.over(8)(**usual)
    for changes, words in [
        ({"grad_x": None}, "needs the gradient of a tensor that the kernel reads; pass `grad_x`"),
        (
            {"grad_out": None},
            "needs the gradient of a tensor that the kernel writes; pass `grad_out`",
        ),
        ({"out": x[:]}, "writes `out`, which overlaps `x`"),
        ({"out": repeated}, "overlaps itself"),
        ({"grad_x": x[:]}, "`grad_x`.*overlaps `x`"),
        ({"grad_x": of_out[:]}, "`grad_x`.*overlaps `grad_out`"),
        ({"grad_x": repeated}, "its elements overlap"),
        ({"grad_x": of_x[1:]}, r"expected floats of shape \(8,\)"),
        ({"grad_x": np.zeros(8, int)}, "expected floats"),
        ({"grad_x": 1.0}, "a gradient is an array or None"),
        ({"x": np.ones(8, np.complex64)}, "`x` is not a tensor of floats"),
        ({"grad_y": of_x}, "grad_y"),
    ]:
        with pytest.raises(cl.ArgumentError, match=words):
            square.backward.over(8)(**usual | changes)


def test_names():
    assert pickle.loads(pickle.dumps(square.backward)) is square.backward
    with pytest.raises(cl.ArgumentError, match="no backward kernel of its own"):
        _ = square.backward.backward
    with pytest.raises(cl.ArgumentError, match="has a parameter `grad_x`"):
        _ = cl.kernel(lambda x, grad_x: None).backward


def test_a_stray_access_is_reported_at_the_forward_kernels_line():
    with pytest.raises(cl.KernelError, match=r"index 8 is out of bounds"):
        differentiate(square.backward.over(9))


def test_the_disk_cache_tells_the_two_kernels_apart(tmp_path):
    for factor in 2, 3, 2:

        @cl.func
        def scaled(x):
            return x * 5

        scaled.gradient(lambda x, factor=factor: factor)

        @cl.kernel
        def apply(x, out):
            out[0] = scaled(x[0])

        x, out, of_x = np.float32([[1], [0], [0]])
        with cl.device("cpu"), cl.configure(cache_dir=tmp_path):
            apply.over(1)(x, out)
            apply.backward.over(1)(x, out, grad_x=of_x, grad_out=x.copy())
        assert (out[0], of_x[0]) == (5, factor)


def test_it_is_compiled_ahead_of_time(tmp_path):
    x, out, of_x, of_out = np.full((4, 8), 3, np.float32)
    arguments = {"x": x, "out": out, "grad_x": of_x, "grad_out": of_out}
    compiled = square.backward.compile(**arguments, target="cpu", over=1)
    with cl.device("cpu"):
        cl.load(compiled.save(tmp_path)).over(8)(**arguments)
    assert of_x.tolist() == [21] * 8
