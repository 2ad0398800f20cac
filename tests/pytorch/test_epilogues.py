"""`cubelet.torch.linear` with an epilogue, against PyTorch in float64."""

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
