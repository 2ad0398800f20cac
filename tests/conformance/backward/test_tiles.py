"""`kernel.backward` of tile kernels."""

import numpy as np
import pytest

import cubelet as cl

from ..support import bfloat16, for_each
from .support import assert_gradients, normal, torch

pytestmark = pytest.mark.cover(at_most=0)


@cl.kernel
def rms_norm(x, weight, out, width: cl.Const[int]):
    row = cl.f32(x[cl.CUBE_POS].tiles(width)[0])
    scale = cl.rsqrt((row * row).sum() / x.shape[1] + 1e-5)
    out[cl.CUBE_POS].tiles(width)[0] = row * scale * weight.tiles(width)[0]


@pytest.mark.cover("cases", at_most=1)
@for_each("dtype, tolerance", [(np.float32, 2e-5), (bfloat16, 1e-2)])
def test_a_norm_whose_weight_all_cubes_load(device, dtype, tolerance):
    rows = 16 * device.multiprocessors + 3  # so that some launched cubes do the work of two
    x, weight = normal((rows, 50), 50, dtype=dtype)
    plain = lambda x, weight: torch.nn.functional.rms_norm(x, [50], weight, 1e-5)  # noqa: E731
    inputs = {"x": x, "weight": weight}
    assert_gradients(rms_norm.backward.cubes(rows), plain, inputs, tolerance, width=64)


def test_cubes_that_share_out_the_work_keep_their_positions(device):
    @cl.kernel
    def by_position(x, weight, out):
        scaled = weight.tiles(8)[0].map(lambda w: w * cl.CUBE_POS_Y / cl.CUBE_COUNT_X)
        out[cl.CUBE_POS_Y].tiles(8)[cl.CUBE_POS_X] = scaled * x[cl.CUBE_POS_X]

    rows = 6 * device.multiprocessors

    def plain(x, weight):
        return (torch.arange(rows)[:, None, None] / 3 * x[:, None] * weight).flatten(1)

    x, weight = normal(3, 8)
    assert_gradients(by_position.backward.cubes((3, rows)), plain, {"x": x, "weight": weight})


def test_a_product_whose_weight_all_cubes_load(device):
    @cl.kernel
    def layer(x, w, out):
        rows = x.tiles((64, 64))[cl.CUBE_POS, 0]
        out.tiles((64, 64))[cl.CUBE_POS, 0] = cl.tanh(rows @ w.tiles((64, 64))[0, 0] / 8)

    cubes = 4 * device.multiprocessors + 1
    x, w = normal((64 * cubes - 5, 64), (64, 56), dtype=np.float16)
    plain = lambda x, w: torch.tanh(x @ w / 8)  # noqa: E731
    assert_gradients(layer.backward.cubes(cubes), plain, {"x": x, "w": w}, 3e-3)


@cl.kernel
def matmul(a, b, out, finish: cl.Const):
    i, j = cl.CUBE_POS_Y, cl.CUBE_POS_X
    left, right = a.tiles((64, 32)), b.tiles((32, 64))
    total = cl.tile((64, 64), cl.f32, fill=0)
    for k in range(left.shape[1]):
        total += left[i, k] @ right[k, j]
    out.tiles((64, 64))[i, j] = finish(total)


@for_each("finish, plain", [(lambda x: x, lambda x: x), (cl.tanh, torch.tanh)])
@for_each("dtype, tolerance", [(np.float32, 2e-5), (bfloat16, 2e-2)])
def test_a_matmul_is_differentiated_by_whole_products(dtype, tolerance, finish, plain):
    a, b = normal((70, 40), (40, 72), dtype=dtype)
    inputs, launch = {"a": a, "b": b}, matmul.backward.cubes((2, 2))
    assert_gradients(launch, lambda a, b: plain(a @ b), inputs, tolerance, finish=finish)


@cl.kernel
def one_product(a, b, out, finish: cl.Const):
    out.tiles((64, 64))[0, 0] = finish(a.tiles((64, 32))[0, 0] @ b.tiles((32, 64))[0, 0])


@pytest.mark.cover("cases", at_most=1)
@for_each("kernel", [matmul, one_product])
@for_each("size", [1e-9, 1e6])
def test_gradients_beyond_the_range_of_f16_operands(kernel, size):
    a, b = normal((64, 32), (32, 64), dtype=np.float16)
    (given,) = normal((64, 64))
    given *= size
    of_a, of_b = np.zeros(a.shape, np.float32), np.zeros(b.shape, np.float32)
    gradients = {"grad_out": given, "grad_a": of_a, "grad_b": of_b}
    kernel.backward.cubes(1)(a, b, np.empty_like(given), lambda x: x, **gradients)
    for found, expected in (of_a, given @ b.T), (of_b, a.T @ given):
        np.testing.assert_allclose(found, expected, rtol=0, atol=0.02 * size)


@cl.kernel
def attention(q, k, v, out):
    i, shape = cl.CUBE_POS, (32, 16)
    queries, keys, values = q.tiles(shape)[i, 0], k.tiles(shape), v.tiles(shape)
    total, weight = cl.tile(shape, cl.f32, fill=0), cl.tile((32, 1), cl.f32, fill=0)
    most = cl.tile((32, 1), cl.f32, fill=cl.f32.min)
    rows, columns = cl.indices((32, 32))
    for j in range(i + 1):
        scores = queries @ keys[j, 0].T * 0.25
        if j == i:
            scores = cl.select(columns <= rows, scores, cl.f32.min)
        new = cl.maximum(most, scores.max(axis=1, keepdims=True))
        p, decay = cl.exp(scores - new), cl.exp(most - new)
        weight = weight * decay + p.sum(axis=1, keepdims=True)
        total = total * decay + q.dtype(p) @ values[j, 0]
        most = new
    out.tiles(shape)[i, 0] = total / weight


@for_each("dtype, tolerance", [(np.float32, 2e-5), (np.float16, 4e-3)])
def test_attention_whose_loop_carries_tiles(dtype, tolerance):
    def plain(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)

    inputs = dict(zip("qkv", normal(*[(70, 16)] * 3, dtype=dtype), strict=True))
    assert_gradients(attention.backward.cubes(3), plain, inputs, tolerance)


@cl.kernel
def apply(x, out, function: cl.Const):
    out.tiles((4, 8))[0, 0] = function(x.tiles((4, 8))[0, 0])


@cl.func
def straight_through(x):
    return cl.rint(x)


straight_through.gradient(lambda x: 1.0)


def linear_recurrence(t):
    return cl.tanh(t).scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), 1, others=[t])[1]


def plain_recurrence(x):
    found = [x[:, 0]]
    for n in range(1, 8):
        found.append(found[-1] * x[:, n].tanh() + x[:, n])
    return torch.stack(found, 1)


CASES = {
    "ties": (
        lambda t: t * t.max() + t.min(1, keepdims=True),
        lambda x: x * x.amax() + x.amin(1, True),
    ),
    "prod": (lambda t: t + t.prod(0), lambda x: x + x.prod(0)),
    "mean": (lambda t: t.cumsum(1) * t.mean(), lambda x: x.cumsum(1) * x.mean()),
    "sort": (lambda t: t.sort(1), lambda x: x.sort(dim=1, stable=True).values),
    "shapes": (lambda t: t.T.reshape(4, 8) * t[1:2], lambda x: x.T.reshape(4, 8) * x[1:2]),
    "scan": (linear_recurrence, plain_recurrence),
    "by hand": (
        lambda t: straight_through(t / 3) * t,
        lambda x: (x / 3 + ((x / 3).round() - x / 3).detach()) * x,
    ),
}


@pytest.mark.cover("cases", at_most=1)
@for_each("name", CASES)
def test_along_an_axis(name):
    x = np.random.default_rng(0).integers(-2, 3, (4, 8)).astype(np.float32)
    ours, plain = CASES[name]
    assert_gradients(apply.backward.cubes(1), plain, {"x": x}, function=ours)


def test_rows_of_padding_spoil_no_sum():
    """They are 0 / 0 here."""

    @cl.kernel
    def normalised(x, w, out):
        rows = x.tiles((16, 16))[0, 0]
        rows = rows / cl.sqrt((rows * rows).sum(1, keepdims=True))
        out.tiles((16, 16))[0, 0] = rows @ w.tiles((16, 16))[0, 0] + rows * w[0, 0]

    def plain(x, w):
        rows = x / x.norm(dim=1, keepdim=True)
        return rows @ w + rows * w[0, 0]

    x, w = normal((5, 16), (16, 16))
    assert_gradients(normalised.backward.cubes(1), plain, {"x": x, "w": w})


def test_masked_scores_spoil_no_scale():
    @cl.kernel
    def tempered(x, w, out):
        row = x[cl.CUBE_POS]
        padded = row.tiles(4, pad=-np.inf)[0] * cl.exp(w[0])
        masked = cl.select(cl.indices(4)[0] < 2, row.tiles(4)[0], -np.inf) / cl.exp(w[1])
        out[cl.CUBE_POS] = cl.log(cl.exp(padded).sum()) + cl.log(cl.exp(masked).sum())

    def plain(x, w):
        return (x * w[0].exp()).logsumexp(1) + (x[:, :2] / w[1].exp()).logsumexp(1)

    x, w = normal((2, 3), (2,))
    assert_gradients(tempered.backward.cubes(2), plain, {"x": x, "w": w})


def test_gathers_and_sums_into_a_grid():
    @cl.kernel
    def embed(table, out, tokens):
        columns = cl.indices(8)[0]
        rows = table[tokens.tiles(4)[cl.CUBE_POS][:, None], columns]
        cl.atomic_add(out.tiles((4, 8)), (0, 0), rows * rows)

    tokens = np.array([0, 2, 2, 1, 2, 4, 0, 0])
    plain = lambda table: (table[tokens] ** 2).reshape(2, 4, 8).sum(0)  # noqa: E731
    assert_gradients(embed.backward.cubes(2), plain, {"table": normal((5, 8))[0]}, tokens=tokens)
