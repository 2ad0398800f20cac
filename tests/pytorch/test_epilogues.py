"""`cubelet.torch.linear` and `conv` with an epilogue, against PyTorch in float64."""

import pytest

import cubelet as cl

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import cubelet.torch as ct  # noqa: E402

from .test_rows import check, leaf  # noqa: E402

pytestmark = pytest.mark.cover("cases", at_most=1)


def gated(total, slope, gate, is_kept):
    return cl.select(is_kept, cl.tanh(total * slope) * gate, 0)


def fused(x, weight, bias, gate):
    is_kept = torch.arange(len(weight), device=x.device) % 3 > 0
    return ct.linear(x, weight, bias, epilogue=gated, epilogue_args=(0.125, gate, is_kept))


def unfused(x, weight, bias, gate):
    is_kept = torch.arange(len(weight), device=x.device) % 3 > 0
    return torch.tanh(functional.linear(x, weight, bias) * 0.125) * gate * is_kept


def inputs_of(place, rows, gate, dtype=torch.float32):
    return [leaf(place, *shape, dtype=dtype) for shape in ((*rows, 8), (24, 8), (24,), gate)]


@for_each("rows, gate, dtype", [
    ((2, 5), (24,), torch.float32), ((70,), (70, 24), torch.bfloat16), ((), (), torch.float64),
    ((0,), (24,), torch.float32),
])  # fmt: skip
def test_results_and_gradients(place, rows, gate, dtype):
    inputs = inputs_of(place, rows, gate, dtype)
    check(fused, unfused, *inputs)
    with torch.no_grad():
        plain = fused(*inputs)
    assert plain.equal(fused(*inputs))


@pytest.mark.cover(at_most=0)
def test_only_an_argument_requires_grad(place):
    *others, gate = inputs_of(place, (5,), (5, 1))
    others = [x.detach() for x in others]
    check(lambda y: fused(*others, y), lambda y: unfused(*[x.double() for x in others], y), gate)
    (grad,) = torch.autograd.grad(fused(*others, gate).sum(), gate, create_graph=True)
    with pytest.raises(cl.UnsupportedError, match="no backward kernel"):
        grad.sum().backward()


@pytest.mark.cover(at_most=0)
def test_under_autocast_it_compiles_to_one_graph(place):
    def block(x, weight, bias, gate):
        return ct.linear(fused(x, weight, bias, gate), weight.T, epilogue=cl.tanh)

    inputs, found = inputs_of(place, (2, 5), (24,)), []
    for f in block, torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True):
        with torch.autocast(place, torch.bfloat16):
            result = f(*inputs)
        found.append((result, *torch.autograd.grad(result.sum(), inputs)))
    assert found[0][0].dtype == torch.bfloat16
    assert_close(*found, rtol=0.02, atol=0.02)


def fused_conv(x, weight, bias, gate):
    options = {"epilogue": lambda v, g, n: cl.tanh(v / n) * g, "epilogue_args": (gate, 16)}
    return ct.conv(x, weight, bias, 2, 1, **options)


def unfused_conv(x, weight, bias, gate):
    return torch.tanh(functional.conv2d(x, weight, bias, 2, 1) / 16) * gate


@pytest.mark.cover(at_most=0)
@for_each("images, gate, dtype", [
    ((2,), (16, 1, 1), torch.float32), ((2,), (2, 16, 3, 4), torch.bfloat16),
    ((), (), torch.float32),
])  # fmt: skip
def test_a_convolution(place, images, gate, dtype):
    shapes = (*images, 8, 6, 7), (16, 8, 3, 3), (16,), gate
    x, *others = (leaf(place, *shape, dtype=dtype) for shape in shapes)
    x = x.contiguous(memory_format=torch.channels_last) if images else x
    with torch.backends.cudnn.flags(allow_tf32=False):
        check(fused_conv, unfused_conv, x, *others)
        with torch.no_grad():
            plain = fused_conv(x, *others)
        assert plain.equal(fused_conv(x, *others)) and (not images or plain.stride(1) == 1)


@pytest.mark.cover(at_most=0)
def test_a_convolution_compiles_to_one_graph(place):
    inputs = [leaf(place, *shape) for shape in ((2, 8, 6, 7), (16, 8, 3, 3), (16,), (16, 1, 1))]
    inputs[1] = inputs[1].contiguous(memory_format=torch.channels_last)

    def block(x, weight, bias, gate):
        return ct.conv(x, weight, bias, epilogue=gated, epilogue_args=(0.125, gate, gate > 0))

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (block, compiled)))


def test_bad_calls():
    x = torch.zeros(2, 2)
    for words, options in [
        ("`epilogue` is None", {"epilogue_args": (1,)}),
        ("`epilogue` is 'relu'", {"epilogue": "relu"}),
        ("tensors and numbers", {"epilogue": max, "epilogue_args": ("a",)}),
        ("tensors and numbers", {"epilogue": max, "epilogue_args": x}),
        ("broadcast", {"epilogue": max, "epilogue_args": (torch.zeros(3),)}),
    ]:
        with pytest.raises(cl.ArgumentError, match=words):
            ct.linear(x, x, **options)
        with pytest.raises(cl.ArgumentError, match=words):
            ct.conv(x[None], x[:, :, None], **options)
