"""`cubelet.jax` under `jit`, `grad` and `vmap`, against JAX's own functions."""

import os
import re

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from .conformance.support import for_each
from .devices import open_or_skip

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402

import cubelet.jax as cj  # noqa: E402

pytestmark = pytest.mark.cover("cases", at_most=1)
only_with_all = pytest.mark.cover(at_most=0)


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def place(request):
    open_or_skip(request.param)
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield request.param


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape).astype(dtype)) for shape in shapes]


def assert_agree(ours, theirs, *inputs, tolerance=1e-4):
    """In their results and in all gradients, for cotangents that differ at each element."""

    def both_ways(function, *inputs):
        results, pull_back = jax.vjp(function, *inputs)
        given = jax.tree.map(
            lambda x: jnp.cos(jnp.arange(x.size)).reshape(x.shape).astype(x.dtype), results
        )
        return results, pull_back(given)

    actual, expected = (jax.jit(both_ways, static_argnums=0)(f, *inputs) for f in (ours, theirs))
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, complex), np.asarray(y, complex)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * abs(y).max(initial=1))


def plain_matmul(a, b, bias=None):
    return a @ b if bias is None else a @ b + bias


@for_each("shapes", [
    [(2, 5, 8), (8, 3), (3,)], [(5, 8), (8, 3)], [(8,), (8,), ()], [(8,), (2, 8, 3), (3,)],
    [(2, 5, 8), (8,), (2, 1)], [(2, 1, 5, 8), (3, 8, 4), (5, 1)], [(0, 8), (8, 3)],
    [(5, 0), (0, 3), (3,)],
])  # fmt: skip
def test_matmul(shapes):
    assert_agree(cj.matmul, plain_matmul, *normal(*shapes))


@only_with_all
def test_matmul_of_other_types():
    a, b, c, d = normal((136, 64), (64, 264), (136, 64), (64, 264))
    assert_agree(cj.matmul, plain_matmul, *(x.astype("bfloat16") for x in (a, b)), tolerance=2e-2)
    assert_agree(cj.matmul, plain_matmul, a + 1j * c, b - 1j * d)
    assert_agree(cj.matmul, plain_matmul, a.astype("float16"), b, tolerance=2e-3)


@only_with_all
@for_each("axes", [(0, None, None), (None, 1, None), (0, 0, 0), (None, None, 0)])
def test_matmul_under_vmap(axes):
    shapes = [
        x if n is None else (*x[:n], 2, *x[n:])
        for x, n in zip([(5, 8), (8, 3), (3,)], axes, strict=True)
    ]
    assert_agree(jax.vmap(cj.matmul, axes), jax.vmap(plain_matmul, axes), *normal(*shapes))


@only_with_all
def test_matmul_has_a_second_derivative():
    ours, theirs = (
        jax.grad(lambda a, b, f=f: jnp.sin(f(a, b)).sum(), (0, 1)) for f in (cj.matmul, jnp.matmul)
    )
    assert_agree(ours, theirs, *normal((5, 8), (8, 3)))


def test_a_call_is_in_xlas_program_with_no_copy_and_in_its_order(place):
    side = 2048 if place == "cuda" else 32
    a, b = (x.round() for x in normal((side, side), (side, side)))
    text = jax.jit(cj.matmul).lower(a, b).compile().as_text()
    assert set(re.findall(r" ([\w-]+)\(", text[text.index("ENTRY") :])) == {
        "parameter",
        "custom-call",
    }
    ours, theirs = (
        jax.jit(lambda a, f=f: jax.lax.fori_loop(0, 8, lambda _, x: f(x @ b % 3, b) % 5, a))
        for f in (cj.matmul, jnp.matmul)
    )
    assert (ours(a) == theirs(a)).all()


def plain_conv(x, w, bias, layout):
    names = ("NCHW", "OIHW", "NCHW") if layout == "channels_first" else ("NHWC", "OHWI", "NHWC")
    result = jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), names, 2)
    return result + (bias[:, None, None] if layout == "channels_first" else bias)


@only_with_all
@for_each("layout, axes", [
    ("channels_last", None), ("channels_first", None), ("channels_last", (0, None, None)),
    ("channels_last", (None, 0, 0)),
])  # fmt: skip
def test_conv(layout, axes):
    options = {"stride": (2, 1), "padding": "same", "dilation": (1, 2), "groups": 2}
    ours = lambda *operands: cj.conv(*operands, layout=layout, **options)  # noqa: E731
    theirs = lambda *operands: plain_conv(*operands, layout)  # noqa: E731
    shapes = [(2, 4, 7, 4), (6, 2, 3, 2), (6,)]
    if axes:
        ours, theirs = jax.vmap(ours, axes), jax.vmap(theirs, axes)
        shapes = [x if n is None else (3, *x) for x, n in zip(shapes, axes, strict=True)]
    assert_agree(ours, theirs, *normal(*shapes))


def plain_attention(q, k, v, mask=0.0, sinks=None):
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5 + mask
    scores = jnp.where(
        jnp.tri(*scores.shape[2:], scores.shape[3] - scores.shape[2], dtype=bool), scores, -jnp.inf
    )
    lse = jax.nn.logsumexp(scores.astype("float32"), -1)
    lse = lse if sinks is None else jnp.logaddexp(lse, sinks[:, None])
    return jnp.exp(scores - lse[..., None]).astype(q.dtype) @ v, lse


@only_with_all
def test_attention():
    q, k, v, mask, sinks = normal((2, 4, 9, 16), (2, 2, 20, 16), (2, 2, 20, 8), (9, 20), (4,))

    def ours(q, k, v, mask, sinks):
        return cj.attention(q, k, v, causal=True, mask=mask, sinks=sinks, return_lse=True)

    assert_agree(ours, plain_attention, q, k, v, mask, sinks)


@only_with_all
@for_each("axes, dtype", [((0, 0, 0), "bfloat16"), ((0, None, None), "float32")])
def test_attention_under_vmap(axes, dtype):
    shapes = [(1, 2, 70, 64) if n is None else (3, 1, 2, 70, 64) for n in axes]
    assert_agree(
        jax.vmap(lambda *inputs: cj.attention(*inputs, causal=True), axes),
        jax.vmap(lambda *inputs: plain_attention(*inputs)[0], axes),
        *normal(*shapes, dtype=dtype), tolerance=3e-2 if dtype == "bfloat16" else 1e-4,
    )  # fmt: skip


@cl.kernel
def weigh(x: cl.Tensor, w: cl.Tensor, out: cl.Tensor, power: float = 2.0):
    i = cl.ABSOLUTE_POS
    out.flat[i] = cl.tanh(x.flat[i] * power) * w[i % len(w)]


@cl.kernel
def weigh_backward(x, w, power: float, grad_out, grad_x, grad_w):
    i = cl.ABSOLUTE_POS
    y = cl.tanh(x.flat[i] * power)
    grad_x.flat[i] = grad_out.flat[i] * w[i % len(w)] * power * (1 - y * y)
    cl.atomic_add(grad_w, i % len(w), grad_out.flat[i] * y)


def plain_weigh(x, w, power=2.0):
    return jnp.tanh(x * power) * w


@pytest.mark.cover("cases")
@for_each("backward", ["auto", weigh_backward])
def test_an_operator_under_grad_and_vmap(backward):
    ours = cj.operator(weigh, backward)
    x, w = normal((2, 5, 3), (3,))
    np.testing.assert_allclose(ours(x[0], w, power=-0.5), plain_weigh(x[0], w, -0.5), 1e-5)
    assert_agree(jax.vmap(ours, (0, None)), plain_weigh, x, w)


@only_with_all
@for_each("backward", ["auto", weigh_backward])
def test_a_narrow_gradient_is_summed_in_f32(backward):
    x, w = jnp.full((4096, 2), 9, "bfloat16"), jnp.ones(2, "bfloat16")
    ours = cj.operator(weigh, backward)
    assert jax.grad(lambda w: ours(x, w).sum())(w).tolist() == [4096, 4096]


@only_with_all
def test_an_operator_in_a_scan_that_is_checkpointed_in_f64():
    def repeated(layer):
        step = jax.checkpoint(lambda x, w: (layer(x, w), None))
        return lambda x, weights: jax.lax.scan(step, x, weights)[0]

    with jax.enable_x64():
        inputs = normal((5, 3), (4, 3), dtype=np.float64)
        assert_agree(
            repeated(cj.operator(weigh, "auto")), repeated(plain_weigh), *inputs, tolerance=1e-13
        )


@cl.kernel
def gather_and_count(tables, places, sums, largest):
    i = cl.ABSOLUTE_POS
    value = tables["left"][places[i]] * tables["right"][0][i] * tables["right"][1]
    cl.atomic_add(sums, i % 2, value)
    largest[i] = value > 0


@only_with_all
def test_pytrees_integers_and_initial_values():
    ours = cj.operator(
        gather_and_count, "auto", outputs=["sums", "largest"],
        allocate=lambda _, places: (jnp.ones(2), jax.ShapeDtypeStruct(places.shape, "int32")),
        launch=lambda kernel, _, places: kernel.over(len(places)),
    )  # fmt: skip
    places = jnp.array([0, 2, 2, 1, 2, 0])
    assert_agree(
        jax.vmap(lambda x, y: ours({"left": x, "right": (y, 3.0)}, places)[0], (None, 0)),
        jax.vmap(lambda x, y: (x[places] * y * 3).reshape(3, 2).sum(0) + 1, (None, 0)),
        *normal((3,), (2, 6)),
    )  # fmt: skip


@only_with_all
def test_a_function_of_ops_as_an_operator():
    def softmax(x, out):
        ops.softmax(x * 2, out=out)

    def softmax_backward(out, grad_out, grad_x):
        grad_x[...] = 2 * out * (grad_out - ops.sum(grad_out * out, -1, keepdims=True))

    assert_agree(
        cj.operator(softmax, softmax_backward), lambda x: jax.nn.softmax(x * 2), *normal((5, 7))
    )


def test_no_gradient_is_dropped_in_silence():
    @cl.kernel
    def only_x(grad_out, grad_x):
        grad_x[cl.ABSOLUTE_POS] = grad_out[cl.ABSOLUTE_POS]

    x, w = normal((3,), (3,))
    for operator, message in (
        (cj.operator(weigh), "no backward kernel"),
        (cj.operator(weigh, only_x), "has no `grad_w`"),
        (cj.operator(weigh, "auto", allocate=lambda x, w, _: x * w), "`allocate` computes `out`"),
    ):
        with pytest.raises(cl.UnsupportedError, match=message):
            jax.jit(jax.grad(lambda w, f=operator: f(x, w).sum())).trace(w)
    q = jnp.ones((1, 1, 4, 8))
    score = lambda score, batch, head, i, j, slopes: score * slopes[head]  # noqa: E731
    with pytest.raises(cl.UnsupportedError, match="no gradient for `score_args`"):
        jax.jit(
            jax.grad(lambda w: cj.attention(q, q, q, score=score, score_args=(w,)).sum())
        ).trace(w)


def test_a_kernels_error_is_raised_with_its_line():
    @cl.kernel
    def doubled(x, out):
        x[cl.ABSOLUTE_POS] *= 2

    @cl.kernel
    def bits(x, out):
        out[cl.ABSOLUTE_POS] = cl.f32(cl.bitcast(x[cl.ABSOLUTE_POS], cl.i32))

    (x,) = normal((3,))
    errors = jax.errors.JaxRuntimeError, ValueError
    with pytest.raises(errors, match=r"ArgumentError: argument `x`.*read-only"):
        cj.operator(doubled)(x).block_until_ready()
    with pytest.raises(errors, match=r"(?s)CompileError.*through the bits.*cl\.bitcast"):
        jax.grad(lambda x: cj.operator(bits, "auto")(x).sum())(x).block_until_ready()


def test_bad_arguments_are_named_while_tracing():
    x, q = jnp.ones((2, 3)), jnp.ones((1, 1, 4, 8))
    for call, message in (
        (lambda: cj.matmul(x, x), r"`a` has shape \(2, 3\)"),
        (lambda: cj.matmul(x, x.T, x), "`bias` has shape"),
        (lambda: cj.matmul(x.astype(int), x.T.astype(int)), "expected floats"),
        (lambda: cj.matmul(x, [1.0]), "`b` is list"),
        (lambda: cj.conv(q, q[:, :0]), "has 1 channels"),
        (lambda: cj.conv(q, q, layout="interleaved"), "layout"),
        (lambda: cj.attention(x, x, x), "`q` has shape"),
        (lambda: cj.attention(q, q, q, is_causal=True), "`is_causal` is not an option"),
        (lambda: cj.attention(q, q, q, scale=x[0, 0]), "Python number"),
        (lambda: cj.operator(weigh)(x), "missing a required argument"),
        (lambda: cj.operator(weigh)(x, x[0], x[0, 0]), "must be static"),
        (lambda: cj.operator(weigh)(x.astype("float4_e2m1fn"), x[0]), "packs"),
        (lambda: cj.operator(weigh, allocate=lambda *_: 3)(x, x[0]), "`allocate` must return"),
        (lambda: cj.operator(weigh, outputs=["y"]), "`outputs` is"),
        (lambda: cj.operator(weigh, "automatic"), "`backward` is 'automatic'"),
        (lambda: cj.operator(lambda x, out: None, "auto"), "is for a @cl.kernel"),
    ):
        with pytest.raises(cl.ArgumentError, match=message):
            jax.jit(call).trace()
