"""Transposed convolutions, as a function and as layers."""

import copy
import pickle

import pytest

import cubelet as cl

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import cubelet.torch as ct  # noqa: E402

LAYERS = {
    "plain": (lambda: nn.ConvTranspose1d(2, 3, 2, 2), (2, 2, 4)),
    "one image": (lambda: nn.ConvTranspose1d(2, 3, 2, 2, bias=False), (2, 4)),
    "groups": (lambda: nn.ConvTranspose2d(4, 6, (3, 2), (2, 1), 1, (1, 0), 2), (2, 4, 3, 5)),
    "padded past a stride": (lambda: nn.ConvTranspose1d(2, 3, 2, 1, 1, 2, dilation=3), (2, 2, 4)),
    "complex": (lambda: nn.ConvTranspose1d(2, 3, 2, dtype=torch.complex128), (2, 2, 4)),
    "volumes": (lambda: nn.ConvTranspose3d(2, 2, 2), (1, 2, 2, 3, 2)),
}


def pair(place, name="plain"):
    make, shape = LAYERS[name]
    plain = make().to(place)
    plain = plain if plain.weight.is_complex() else plain.double()
    x = torch.randn(shape, dtype=plain.weight.dtype, device=place, requires_grad=True)
    return ct.accelerate(copy.deepcopy(plain), everywhere=True), plain, x


@pytest.mark.cover("cases", at_most=1)
@for_each("name", LAYERS)
def test_a_layer_and_its_gradients(place, name):
    ours, plain, x = pair(place, name)
    results = []
    for layer in ours, plain:
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.sin().abs().sum(), [x, *layer.parameters()])])
    assert_close(*results)
    assert ct.coverage(ours) == {}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_size_a_script_and_a_pickle():
    ours, plain, x = pair("cpu")
    assert_close(ours(x, output_size=[9]), plain(x, [9]))
    assert "output_size" in ct.coverage(ours)[""]
    assert_close(torch.jit.script(ours)(x, [9]), plain(x, [9]))
    assert_close((loaded := pickle.loads(pickle.dumps(ours)))(x), plain(x))
    assert ct.coverage(loaded) == {}


@pytest.mark.cover(at_most=0)
def test_second_derivatives_and_compiling(place):
    ours, plain, x = pair(place)
    arguments = x, ours.weight, ours.bias
    assert torch.autograd.gradgradcheck(lambda *xs: ct.conv_transpose(*xs, 2), arguments)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(x).sin().sum(), x) for f in (compiled, plain)))


def test_refusals():
    x, weight = torch.ones(1, 2, 4), torch.ones(2, 3, 2)
    for reason, arguments in {
        "`output_padding` is 1": (x, weight, None, 1, 0, 1),
        "expected C channels in both": (x[:, :1], weight),
        "and an output": (x, weight, None, 1, 3),
        r"expected \(3,\)": (x, weight, torch.ones(2)),
        r"\(C, K, \*taps\)": (x[0, 0], weight),
    }.items():
        with pytest.raises(cl.ArgumentError, match=reason):
            ct.conv_transpose(*arguments)
