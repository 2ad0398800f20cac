"""A fused layer is probed before it is taken, and works wherever the plain one did."""

import copy

import pytest

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import cubelet.torch as ct  # noqa: E402

from .test_accelerate import (  # noqa: E402
    NOT_OURS,
    hook,
    ranges,
    reloaded,
)
from .test_switching import checkpointed_gradients  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning",
    "ignore::torch.jit.TracerWarning",
)  # fmt: skip
slow = pytest.mark.cover(at_most=0)


class RMSNorm(nn.Module):
    def __init__(self, change=None):
        super().__init__()
        self.weight, self.eps, self.change = nn.Parameter(torch.randn(16)), 1e-5, change

    def forward(self, x):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        if not torch.jit.is_scripting() and self.change is not None:
            return self.change(self, x, scale)
        return x * scale * self.weight


class MLP(nn.Module):
    def __init__(self, activation=None, limit=float("inf")):
        super().__init__()
        self.w3, self.w1, self.w2 = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)
        self.activation, self.limit = activation or nn.SiLU(), limit

    def forward(self, x):
        return self.w2(self.activation(self.w1(x).clamp(max=self.limit)) * self.w3(x))


class ScaledMLP(MLP):
    """Its scale is 1 until a checkpoint is loaded."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        return super().forward(x) * self.scale


class PenalisedMLP(MLP):
    def forward(self, x):
        inner = self.activation(self.w1(x)) * self.w3(x)
        self.penalty = inner.abs().mean()
        return self.w2(inner)


class CountingMLP(MLP):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(16, 1, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]


def block(place="cpu"):
    """An accelerated model, the same in plain PyTorch, and an input."""
    torch.manual_seed(0)
    plain = nn.Sequential(RMSNorm(), SelfAttention(), nn.LayerNorm(16), MLP())
    plain, x = plain.to(place, torch.float64), torch.randn(2, 3, 16).to(place, torch.float64)
    return ct.accelerate(copy.deepcopy(plain), everywhere=True), plain, x


def is_fused(model, x):
    return {"cubelet::norm", "cubelet::attention", "cubelet::swiglu"} <= ranges(model, x)


DIFFERENT = {
    "eps outside the root": lambda: RMSNorm(
        lambda own, x, _: x / (x.square().mean(-1, keepdim=True).sqrt() + own.eps) * own.weight
    ),
    "a detached scale": lambda: RMSNorm(lambda own, x, scale: x * scale.detach() * own.weight),
    "dropout": lambda: RMSNorm(
        lambda own, x, scale: functional.dropout(x * scale * own.weight, 0.1, own.training)
    ),
    "a wider result": lambda: RMSNorm(lambda own, x, scale: (x * scale * own.weight).float()),
    "another axis": lambda: RMSNorm(lambda own, x, scale: x * scale * own.weight[:, None, None]),
    "two axes": lambda: nn.LayerNorm([3, 16]),
    "a clamp": lambda: MLP(limit=7),
    "exact GELU": lambda: MLP(nn.GELU()),
    "a learnt activation": lambda: MLP(nn.PReLU()),
    "a buffer that is neutral for now": ScaledMLP,
    "an attribute that it sets": PenalisedMLP,
    "a buffer that it writes": CountingMLP,
}


@for_each("difference", DIFFERENT)
def test_a_layer_that_differs_is_left(difference):
    layer, state = DIFFERENT[difference]().eval(), torch.get_rng_state()
    before, weights = dict(vars(layer)), copy.deepcopy(layer.state_dict())
    assert [*ct.coverage(ct.accelerate(layer, everywhere=True))] == [""]
    assert torch.equal(state, torch.get_rng_state()) and before.items() <= vars(layer).items()
    assert_close(layer.state_dict(), weights)


def test_probes_ignore_the_callers_modes():
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        model = ct.accelerate(nn.Sequential(RMSNorm(), MLP(nn.GELU("tanh"))), everywhere=True)
    assert ct.coverage(model) == {}


def test_by_default_small_inputs_stay_with_pytorchs_own_norms(monkeypatch):
    model, x = ct.accelerate(nn.Sequential(nn.LayerNorm(16), RMSNorm())), torch.randn(2, 16)
    model(x)
    assert ["faster on the CPU" in why for why in ct.coverage(model).values()] == [True, True]
    monkeypatch.setattr("cubelet.torch.rules._device_or_type_objection", lambda *_: None)
    ct.accelerate(model)[0](x)
    assert "so small an input" in ct.coverage(model)["0"]


@slow
def test_a_norm_keeps_its_results_order_and_follows_changes(place):
    plain = RMSNorm(lambda own, x, scale: x * scale * (1 + own.weight)).to(place)
    layer, x = ct.accelerate(copy.deepcopy(plain), everywhere=True), torch.randn(2, 3, 4, 16)
    layer.eps = plain.eps = 0.5
    x = x.to(place).permute(2, 0, 1, 3)
    assert_close(layer(x), plain(x), check_stride=True)
    assert ct.coverage(layer) == {}
    assert_close(layer(x.bfloat16()), plain(x.bfloat16()))
    assert "differ in type" in ct.coverage(layer)[""]


@slow
@for_each("reason", [*NOT_OURS][:-1])
def test_pytorch_takes_what_is_not_ours(place, reason):
    model, plain, x = block(place)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_close(NOT_OURS[reason](model, x), NOT_OURS[reason](plain, x))
    left = ct.coverage(model)
    assert all(reason in left[name] for name in ("0", "1.inner", "2", "3"))


@slow
@for_each("counted_pass", ["forward", "backward"])
def test_a_checkpoint_with_a_mode_in_one_pass(place, counted_pass):
    *models, x = block(place)
    found = [checkpointed_gradients(m, x, [*m.parameters()], counted_pass) for m in models]
    assert_close(*found, rtol=1e-5, atol=1e-5)


@slow
def test_copies_scripts_exports_and_offload_hooks():
    model, plain, x = block()
    expected, hooked = plain(x), copy.deepcopy(plain)
    for layer in hooked.modules():
        if not isinstance(layer, nn.MultiheadAttention | nn.SiLU):  # that has nothing to offload
            hook(layer)
    for each in copy.deepcopy(model), reloaded(model), ct.accelerate(hooked, everywhere=True):
        assert_close(each(x), expected)
        assert is_fused(each, x) and ct.coverage(each) == {}
    assert not any("cubelet" in name for name in ranges(plain, x))
    for each in model, plain:
        assert_close(torch.jit.script(each)(x), expected)
        for is_strict in False, True:
            assert_close(torch.export.export(each, (x,), strict=is_strict).module()(x), expected)


@slow
def test_hooks_and_patches_are_followed(monkeypatch):
    *models, x = block()
    for each in models:
        each[3].activation.register_forward_hook(lambda layer, inputs, y: 2 * y)
        each[0].forward = torch.neg
    for name in "layer_norm", "scaled_dot_product_attention":
        stock = getattr(functional, name)
        monkeypatch.setattr(functional, name, lambda *args, f=stock: 2 * f(*args))
    assert_close(*(each(x) for each in models))
    left = ct.coverage(models[0])
    assert [*left] == ["0", "1.inner", "2", "3"] and "hooks" in left["3"]


def multihead_calls(place, is_batch_first):
    def random(batch, length, width):
        x = torch.randn(batch, length, width, device=place)
        return x if is_batch_first else x.transpose(0, 1)

    x, memory = random(2, 3, 32), random(2, 5, 32)
    padding = torch.arange(5, device=place) >= torch.tensor([[5], [3]], device=place)
    future = torch.ones(3, 3, dtype=torch.bool, device=place).triu(1)
    yield (x, x, x), {"attn_mask": future, "is_causal": True}
    yield (x, x, x), {"attn_mask": future, "key_padding_mask": padding[:, 1:4]}
    yield (x, memory, memory), {"key_padding_mask": padding}
    yield (x, memory, 2 * memory), {"attn_mask": torch.randn(4, 3, 5, device=place)}


@slow
@for_each("is_batch_first", [False, True])
def test_multihead_attention(place, is_batch_first):
    plain = nn.MultiheadAttention(32, 2, batch_first=is_batch_first, device=place)
    nn.init.normal_(plain.in_proj_bias)
    layer = ct.accelerate(copy.deepcopy(plain), everywhere=True)
    for args, options in multihead_calls(place, is_batch_first):
        found = []
        for each in layer, plain:
            y, _ = each(*args, need_weights=False, **options)
            found.append((y, *torch.autograd.grad(y.square().sum(), [*each.parameters()])))
        assert_close(*found, rtol=1e-4, atol=1e-4)
        assert ct.coverage(layer) == {}
    assert_close(layer(*args), plain(*args))
    assert "need_weights=False" in ct.coverage(layer)[""]


@slow
def test_multihead_attention_with_narrower_keys_and_dropout(place):
    plain = nn.MultiheadAttention(32, 2, 0.5, False, kdim=8, vdim=16, device=place).eval()
    layer = ct.accelerate(copy.deepcopy(plain), everywhere=True)
    args = [torch.randn(5, 2, width, device=place) for width in (32, 8, 16)]
    expected, _ = plain(*args)
    assert_close(layer(*args, need_weights=False)[0], expected)
    assert not torch.allclose(layer.train()(*args, need_weights=False)[0], expected, atol=0.01)
    assert ct.coverage(layer) == {}
