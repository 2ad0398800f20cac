"""`cubelet.torch.linear` with quantised weights, beside PyTorch's with the same numbers."""

import pytest

import cubelet as cl
from cubelet import ops

torch = pytest.importorskip("torch")
import cubelet.torch  # noqa: E402


def layer(place, dtype=torch.float32):
    weight = ops.quantise(torch.randn(24, 64, device=place), cl.u4, block=32, symmetric=False)
    x, bias = (torch.randn(s, device=place, dtype=dtype) for s in [(2, 3, 64), (24,)])
    return x, ops.prepack(weight), ops.dequantise(weight, dtype), bias


def test_the_input_and_the_bias_get_gradients(place):
    x, weight, wide, bias = layer(place)
    inputs, grad = (x.requires_grad_(), bias.requires_grad_()), torch.randn(2, 3, 24, device=place)
    results = cubelet.torch.linear(x, weight, bias), torch.nn.functional.linear(x, wide, bias)
    ours, theirs = ((y, *torch.autograd.grad(y, inputs, grad)) for y in results)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.cover(at_most=0)
@pytest.mark.parametrize("is_trained", [False, True])
def test_an_epilogue(place, is_trained):
    x, weight, wide, bias = layer(place)
    gate = torch.randn(2, 1, 24, device=place, requires_grad=is_trained)
    y = cubelet.torch.linear(x, weight, bias, epilogue=lambda y, g: y * g, epilogue_args=(gate,))
    sums = torch.nn.functional.linear(x, wide, bias)
    torch.testing.assert_close(y, sums * gate, rtol=1e-4, atol=1e-4)
    if is_trained:
        (found,) = torch.autograd.grad(y.sum(), gate)
        torch.testing.assert_close(found, sums.sum(1, keepdim=True), rtol=1e-4, atol=1e-4)


@pytest.mark.cover(at_most=0)
def test_under_autocast_and_torch_compile(place):
    x, weight, wide, bias = layer(place)
    compiled = torch.compile(lambda x: cubelet.torch.linear(x + 1, weight, bias), backend="eager")
    with torch.autocast(place, torch.bfloat16):
        y, expected = compiled(x), torch.nn.functional.linear(x + 1, wide, bias)
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.2)


def test_a_wrong_shape_is_named():
    x, weight, _, _ = layer("cpu")
    with pytest.raises(cl.ArgumentError, match=r"expected \(\.\.\., K\) and \(N, K\)"):
        cubelet.torch.linear(x[..., :60], weight)
