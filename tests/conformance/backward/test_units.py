"""`kernel.backward` of kernels whose units work alone."""

import numpy as np
import pytest

import cubelet as cl

from ..support import bfloat16, for_each
from .support import assert_gradients, normal, slopes, torch

pytestmark = pytest.mark.cover("cases", at_most=1)


@cl.kernel
def apply(x, out, function: cl.Const):
    out[cl.ABSOLUTE_POS] = function(x[cl.ABSOLUTE_POS])


@cl.func
def root_if_positive(x):
    if x > 0:
        return cl.sqrt(x)
    return -x


@cl.func
def quantised(x, step):
    return cl.rint(x / step) * step


@quantised.gradient
def _(x, step):
    return 1.0


@pytest.mark.cover("cases", at_most=3)
@for_each("function, points, expected", [
    (root_if_positive, [-4, 0, 4], [-1, -1, 0.25]),
    (lambda x: cl.select(x > 0, cl.log(x), 0), [-1, 0, 2], [0, 0, 0.5]),
    (lambda x: cl.sqrt(cl.maximum(x, 0)), [-1, 4], [0, 0.25]),
    (lambda x: abs(x) + cl.maximum(x, 0) + 4 * cl.clip(x, -1, 0), [0, -1, 1], [4.5, 3, 2]),
    (cl.sigmoid, [-200, 0, 200], [0, 0.25, 0]),
    (lambda x: quantised(x, 0.25) * x, [0.625], [1.125]),
    (cl.grad(lambda x: x * x * x), [2], [12]),
    (lambda x: cl.f32(cl.i32(x)) * cl.f16(x), [2.5], [2]),
])  # fmt: skip
def test_kinks_and_paths_that_are_not_taken(function, points, expected):
    assert slopes(apply, points, function) == pytest.approx(expected)


def test_gathers_scatters_and_sums():
    @cl.kernel
    def graph(x, weights, out, edges):
        source, destination = edges[cl.ABSOLUTE_POS, 0], edges[cl.ABSOLUTE_POS, 1]
        cl.atomic_add(out, destination, cl.tanh(x[source]) * weights[cl.ABSOLUTE_POS])
        cl.atomic_sub(out, source, x.get(destination - 1, 5))

    edges = np.random.default_rng(0).integers(7, size=(300, 2))
    source, destination = torch.tensor(edges.T)

    def plain(x, weights):
        before = torch.cat([x.new_full([1], 5), x])[destination]
        return (
            x.new_zeros(7)
            .index_add(0, destination, x[source].tanh() * weights)
            .index_add(0, source, -before)
        )

    x, weights = normal(7, 300)
    assert_gradients(graph.backward.over(300), plain, {"x": x, "weights": weights}, edges=edges)


def test_only_the_last_store_to_an_element_counts():
    @cl.kernel
    def overwritten(x, out, count):
        for k in range(count):
            out[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS] * k
        cl.atomic_add(out, cl.ABSOLUTE_POS, x[cl.ABSOLUTE_POS])

    assert slopes(overwritten, [1, 2], 4) == [4, 4]


@cl.kernel
def swing(x, out, counts, limit):
    i = cl.ABSOLUTE_POS
    angle, speed = x[i], 0.0
    for _ in range(counts[i]):
        speed -= 0.01 * cl.sin(angle)
        angle += 0.01 * speed
        if angle < limit:
            break
    out[i] = angle


@pytest.mark.cover("devices", at_most=2)
def test_a_loop_of_any_length_is_exact():
    """The counts lie on both sides of the number of states that are kept."""
    counts, x = np.array([0, 1, 63, 64, 65, 130, 300, 300]), np.float32([1] * 7 + [-0.4])

    def plain(x):
        angle, speed, is_done = x, torch.zeros_like(x), torch.zeros(8, dtype=bool)
        for step in range(300):
            is_on = ~is_done & torch.tensor(step < counts)
            speed = speed - 0.01 * angle.sin() * is_on
            angle = angle + 0.01 * speed * is_on
            is_done = is_done | (angle < -0.5)
        return angle

    assert_gradients(swing.backward.over(8), plain, {"x": x}, counts=counts, limit=-0.5)


@pytest.mark.cover(at_most=0)
@pytest.mark.only_where.with_args(lambda device: device.name.startswith(("cpu", "cuda")))
def test_a_loop_of_a_million_steps_needs_no_more_memory():
    @cl.kernel
    def decay(x, out, count):
        value = x[0]
        for _ in range(count):
            value -= 1e-6 * value * value
        out[0] = value

    found = np.zeros(1)
    decay.backward.over(1)(np.ones(1), np.ones(1), 10**6, grad_x=found, grad_out=np.ones(1))
    assert found[0] == pytest.approx(0.25, 1e-5)  # that of x / (1 + x)


def test_lines_local_arrays_and_nested_loops():
    @cl.kernel
    def mix(x, out, rounds):
        cells = cl.local(4, cl.f32)
        for n, lane in enumerate(x.lines(4)[cl.UNIT_POS]):
            cells[n] = lane
        for outer in range(rounds):
            n = 0
            while n <= outer:
                cells[n] = cl.sin(cells[n] * cells[(n + 1) % 4])
                n += 1
        out.lines(4)[cl.UNIT_POS] = cl.line(*cells)

    def plain(x):
        cells = list(x.reshape(-1, 4).T)
        for n in 0, 0, 1, 0, 1, 2:
            cells[n] = torch.sin(cells[n] * cells[n + 1])
        return torch.stack(cells, 1).flatten()

    assert_gradients(mix.backward[1, 5], plain, {"x": normal(20)[0]}, rounds=3)


@for_each("dtype", [bfloat16, np.float16])
def test_a_narrow_gradient_is_summed_in_f32(dtype):
    @cl.kernel
    def spread(x, out):
        out[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS % 2]

    x, found, given = np.ones(2, dtype), np.full(2, 4096, dtype), np.ones(8192, dtype)
    spread.backward.over(8192)(x, given.copy(), grad_x=found, grad_out=given)
    assert found.tolist() == [8192, 8192]


@cl.kernel
def product(x, y, out):
    i = cl.ABSOLUTE_POS
    out.flat[i] = x.flat[i] * y.flat[i]


def test_gradients_have_layouts_of_their_own_and_may_be_one_array():
    x, given = np.float32(np.arange(24).reshape(2, 3, 4))
    launch = product.backward.over(12)
    for _ in range(3):  # the last is replayed
        of_x, of_y = np.zeros((4, 3), np.float32).T, np.zeros((3, 8), np.float32)[:, ::-2]
        launch(x, x + 1, x.copy(), grad_x=of_x, grad_y=of_y, grad_out=given)
        assert (of_x == (x + 1) * given).all() and (of_y == x * given).all()
    for is_shared in False, False, False, True:
        of_x = np.zeros_like(x)
        of_y = of_x[::-1][::-1] if is_shared else np.zeros_like(x)
        launch(x, x + 1, x.copy(), grad_x=of_x, grad_y=of_y, grad_out=given)
    assert (of_x == (2 * x + 1) * given).all()


def test_a_kernel_that_reads_a_stride_gets_the_real_one():
    @cl.kernel
    def by_stride(x, y, out):
        i = cl.ABSOLUTE_POS
        out[i] = x[i, 0] * y[i * x.strides[0]]

    x, y, given = (
        np.float32([[1, 2, 3], [4, 5, 6]]).T,
        np.float32([7, 8, 9]),
        np.ones(3, np.float32),
    )
    launch, of_x, of_y = by_stride.backward.over(3), np.zeros_like(x), np.zeros_like(y)
    launch(x, y, given.copy(), grad_x=of_x, grad_y=of_y, grad_out=given)
    assert of_x[:, 0].tolist() == [7, 8, 9] and of_y.tolist() == [1, 2, 3]
    repeated = np.broadcast_to(np.float32([2, 0]), (3, 2))
    with pytest.raises(cl.ArgumentError, match="reads the strides of `x`"):
        launch(repeated, y, given.copy(), grad_x=repeated.copy(), grad_y=of_y, grad_out=given)


def test_a_view_that_a_branch_chooses():
    @cl.kernel
    def either(x, out):
        i = cl.ABSOLUTE_POS
        row = x[0] if i % 2 else x[2]
        out[i] = row[i] * row[i]

    plain = lambda x: x[[2, 0, 2, 0], range(4)] ** 2  # noqa: E731
    assert_gradients(either.backward.over(4), plain, {"x": normal((3, 4))[0]})
    x, given = normal((3, 4), 4)
    with pytest.raises(cl.ArgumentError, match="same strides"):
        either.backward.over(4)(
            x, given.copy(), grad_x=np.zeros((3, 8), np.float32)[:, :4], grad_out=given
        )


def test_a_changed_global_or_gradient_takes_effect():
    @cl.func
    def scaled(x):
        return x * factor

    for factor in 2, 2, 2, 3:
        assert slopes(apply, [1], scaled) == [factor]
    scaled.gradient(lambda x: 7.0)
    assert slopes(apply, [1], scaled) == [7]


def test_views_of_a_tensor():
    @cl.kernel
    def stencil(x, out):
        i = cl.ABSOLUTE_POS
        left, right = x[1].windows(2)[i]
        turned = x.view(12, lambda n: (n % 2, n // 2))
        out[i] = left * right + x.T.reshape(3, 4)[i % 3, 1] * turned[i] + x[0, ::-1][i]

    def plain(x):
        return (
            x[1, :5] * x[1, 1:]
            + x.T.reshape(3, 4)[[0, 1, 2, 0, 1], 1] * x.T.flatten()[:5]
            + x[0].flip(0)[:5]
        )

    assert_gradients(stencil.backward.over(5), plain, {"x": normal((2, 6))[0]})


def test_nothing_to_do():
    assert slopes(apply, [], abs) == []
