"""Operators with `backward="auto"`."""

import pickle

import pytest

import cubelet as cl

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch.testing import assert_close  # noqa: E402

import cubelet.torch as ct  # noqa: E402

from .test_rows import check, leaf  # noqa: E402

pytestmark = pytest.mark.cover("cases", at_most=1)


@cl.kernel
def weigh(x: cl.Tensor, w: cl.Tensor, out: cl.Tensor, bias: cl.Tensor = None, power: float = 0.5):
    i = cl.ABSOLUTE_POS
    value = cl.sigmoid(x.flat[i] * power) * w[i % len(w)]
    out.flat[i] = value if bias is None else value + bias[()]


weighed = ct.operator(weigh, "auto")


def test_gradients_of_the_inputs_that_need_them(place):
    x, w, bias = (leaf(place, *shape, dtype=torch.float64) for shape in ((3, 4), (4,), ()))
    check(weighed, lambda x, w: (x / 2).sigmoid() * w, x, w)
    check(
        lambda x, b: weighed(x.T, w[:3].detach(), b, 2.0),
        lambda x, b: (x.T * 2).sigmoid() * w[:3].detach() + b,
        x,
        bias,
    )
    assert pickle.loads(pickle.dumps(weighed)) is weighed


def test_a_narrow_gradient_is_summed_in_f32(place):
    w = torch.ones(2, dtype=torch.bfloat16, device=place, requires_grad=True)
    weighed(w.new_zeros(8192, 2), w).sum().backward()
    assert w.grad.tolist() == [4096, 4096]


@pytest.mark.cover(at_most=0)
def test_the_given_gradient_may_be_an_input_or_a_batch(place):
    x, w = leaf(place, 4), leaf(place, 4)
    assert_close(
        *(torch.autograd.grad(y, [x, w], x) for y in (weighed(x, w), (x / 2).sigmoid() * w))
    )
    jacobian = torch.autograd.functional.jacobian(lambda w: weighed(x, w), w, vectorize=True)
    assert_close(jacobian, (x / 2).sigmoid().diag())


@cl.kernel
def norm(x, weight, out, scales, largest, width: cl.Const[int]):
    row = cl.f32(x[cl.CUBE_POS].tiles(width)[0])
    scales[cl.CUBE_POS] = scale = cl.rsqrt((row * row).sum())
    largest[cl.CUBE_POS] = abs(row).argmax()
    out[cl.CUBE_POS].tiles(width)[0] = row * scale * weight.tiles(width)[0]


def norm_outputs(x, *_):
    return torch.empty_like(x), x.new_empty(x.shape[0]), x.new_empty(x.shape[0], dtype=torch.int32)


def normalised(**options):
    launch = lambda kernel, x, *_: kernel.cubes(x.shape[0])  # noqa: E731
    outputs = ["out", "scales", "largest"]
    return ct.operator(
        norm, "auto", outputs=outputs, allocate=norm_outputs, launch=launch, **options
    )


@pytest.mark.cover(at_most=0)
@for_each("dtype", [torch.float32, torch.bfloat16])
@for_each("used", [0, 1])
def test_a_tile_kernel_with_several_outputs(place, dtype, used):
    operator, rows = normalised(), 20 * cl.device(place).multiprocessors

    def plain(x, weight):
        return (x / x.norm(dim=1, keepdim=True) * weight, 1 / x.norm(dim=1) + 0 * weight[0])[used]

    inputs = leaf(place, rows, 40, dtype=dtype), leaf(place, 40, dtype=dtype)
    check(lambda x, weight: operator(x, weight, 64)[used], plain, *inputs)


@pytest.mark.cover(at_most=0)
@for_each("saved", [(), ["scales"]])
def test_it_compiles_to_one_graph(place, saved):
    operator = normalised(saved=saved)

    def block(x, weight):
        out, scales, largest = operator(x, weight, 8)
        return weighed(out * scales[:, None], weight), scales, largest

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True)
    inputs = leaf(place, 5, 8), leaf(place, 8)
    assert_close(*(torch.autograd.grad(f(*inputs)[0].sum(), inputs) for f in (block, compiled)))
    assert operator(*inputs, 8)[1].requires_grad == (not saved)


@cl.kernel
def accumulate(x, y, out):
    cl.atomic_add(out, 0, y[cl.ABSOLUTE_POS])


def test_no_gradient_is_dropped_in_silence():
    def twice(kernel, *_):
        return lambda **named: [kernel.over(4)(**named) for _ in range(2)]

    x, y = leaf("cpu", 4), leaf("cpu", 4)
    for options, error, words in [
        ({"allocate": lambda x, y: x.clone()}, cl.UnsupportedError, "`allocate` computes `out`"),
        ({"launch": twice}, cl.ArgumentError, "differentiates one launch"),
    ]:
        with pytest.raises(error, match=words):
            ct.operator(accumulate, "auto", **options)(x, y).sum().backward()
    with pytest.raises(cl.ArgumentError, match="not a tensor of floats"):
        ct.operator(accumulate, "auto")(x * 1j, y * 1j).real.sum().backward()
    (grad,) = torch.autograd.grad(weighed(x, y).sum(), x, create_graph=True)
    with pytest.raises(cl.UnsupportedError, match="no backward kernel"):
        grad.sum().backward()


def test_bad_calls():
    with pytest.raises(cl.ArgumentError, match=r"is for a @cl\.kernel"):
        ct.operator(lambda x, out: None, "auto")
    with pytest.raises(cl.ArgumentError, match="`backward` is 'automatic'"):
        ct.operator(weigh, "automatic")
