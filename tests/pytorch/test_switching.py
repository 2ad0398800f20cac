"""An accelerated layer follows patches and copies, and may change hands between two passes."""

import contextlib
import copy
import itertools
import sys

import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import cubelet.torch as ct  # noqa: E402

from .test_accelerate import pair, runs_on_cubelet  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def gpt2_layer():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(4, 4)


# Square, so that PyTorch cannot tell one saved tensor from another. Then whether Cubelet takes it.
CHECKPOINTED = {
    "linear": (lambda: nn.Linear(4, 4), (4, 4), True),
    "no bias": (lambda: nn.Linear(4, 4, bias=False), (4, 4), True),
    "batch": (lambda: nn.Linear(4, 4), (2, 2, 4), True),
    "batch, no bias": (lambda: nn.Linear(4, 4, bias=False), (2, 1, 2, 4), True),
    "vector": (lambda: nn.Linear(4, 4), (4,), False),
    "gpt2": (gpt2_layer, (2, 2, 4), True),
    "conv": (lambda: nn.Conv1d(2, 2, 2), (2, 2, 2), True),
    "conv of one item": (lambda: nn.Conv1d(2, 2, 2), (2, 2), True),
    "uneven margins": (lambda: nn.Conv1d(2, 2, 2, padding="same"), (2, 2, 2), False),
}


def checkpointed_gradients(call, x, leaves, counted_pass):
    def during(name):
        return FlopCounterMode(display=False) if name == counted_pass else contextlib.nullcontext()

    with during("forward"):
        loss = checkpoint(lambda x: call(x * 1).tanh(), x, use_reentrant=False).sum()
    with during("backward"):
        loss.backward()
    found = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return found


@for_each("case", CHECKPOINTED)
def test_a_checkpoint_whose_passes_go_different_ways(place, case):
    make, shape, is_taken = CHECKPOINTED[case]
    plain = make().to(place, torch.float64)
    layer = ct.accelerate(copy.deepcopy(plain), everywhere=True)
    x = torch.randn(shape, dtype=torch.float64, device=place)
    for of_x, of_weight in (True, True), (True, False), (False, True):
        x.requires_grad_(of_x)
        for counted_pass in "forward", "backward", None:
            found = [
                checkpointed_gradients(m, x, [x, m.weight.requires_grad_(of_weight)], counted_pass)
                for m in (layer, plain)
            ]
            assert_close(*found)
        assert (ct.coverage(layer) == {}) == is_taken


@for_each("counted_pass", ["forward", "backward"])
def test_a_checkpoint_of_the_operator_or_under_autocast(place, counted_pass):
    x, weight = leaves = [torch.randn(4, 4, device=place).double().requires_grad_() for _ in "xw"]
    calls = (lambda x, f=f: f(x, weight) for f in (ct.linear, functional.linear))
    assert_close(*(checkpointed_gradients(call, x, leaves, counted_pass) for call in calls))
    plain, x = nn.Linear(4, 4, device=place), x.detach().float().requires_grad_()
    found = [
        checkpointed_gradients(
            torch.autocast(place, torch.bfloat16)(m), x, [x, m.weight], counted_pass
        )
        for m in (ct.accelerate(copy.deepcopy(plain), everywhere=True), plain)
    ]
    assert_close(*found, atol=0.05, rtol=0.05)


@cl.kernel
def mark(x):
    x.flat[0] = 1


def odd_tensors(dense):
    yield torch.nested.nested_tensor([dense[0], dense[1]])
    yield torch.nested.nested_tensor([dense, dense[:1]], layout=torch.jagged)
    yield from (dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc())
    yield from (dense.to_sparse_bsr((1, 1)), dense.to_sparse_bsc((1, 1)), dense.to("meta"))
    yield torch.quantize_per_tensor(dense, 1.0, 0, torch.qint8)
    if dense.is_cpu and torch.backends.mkldnn.is_available():
        yield dense.to_mkldnn()


def test_a_warm_call_refuses_each_other_layout(place):
    dense = torch.ones(2, 4, device=place)
    calls = mark.over(1), ops.sum, lambda x: ct.linear(x, dense)
    for call, warm, odd in itertools.product(calls, (dense, dense[0]), odd_tensors(dense)):
        call(warm), call(warm)
        if odd.is_meta and call is calls[-1]:  # an operator works out the shape
            assert ct.linear(odd, odd).shape == (2, 2)
            continue
        with pytest.raises((cl.ArgumentError, RuntimeError)):
            call(odd)


def test_a_warm_layer_leaves_a_nested_input_to_pytorch(place):
    plain, x = nn.Linear(4, 4, device=place).double(), torch.randn(2, 2, 4, device=place).double()
    layer = ct.accelerate(copy.deepcopy(plain), everywhere=True)
    nested = torch.nested.nested_tensor([x[0], x[1, :1]])
    for is_recorded in False, True:
        with torch.set_grad_enabled(is_recorded):
            layer(x), layer(x)
            assert_close(layer(nested).unbind(), plain(nested).unbind())
        assert "nested" in ct.coverage(layer)[""]


PATCHES = {
    "Linear.forward": lambda model: (nn.Linear, "forward"),
    "Conv1d.forward": lambda model: (nn.Conv1d, "forward"),
    "Conv1d._conv_forward": lambda model: (nn.Conv1d, "_conv_forward"),
    "F.linear": lambda model: (functional, "linear"),
    "F.conv1d": lambda model: (functional, "conv1d"),
    "layer.forward": lambda model: (model[2], "forward"),
    "layer._conv_forward": lambda model: (model[0], "_conv_forward"),
}


@for_each("target", PATCHES)
@for_each("is_patched_first", [False, True])
def test_a_patch_is_followed_and_reported(monkeypatch, target, is_patched_first):
    model, plain, x = pair()
    model = copy.deepcopy(plain) if is_patched_first else model
    with torch.no_grad():
        before, _ = model(x), model(x)
        for owner, name in {PATCHES[target](each) for each in (model, plain)}:
            monkeypatch.setattr(owner, name, lambda *args, f=getattr(owner, name): f(*args) + 1)  # noqa: B008
        if is_patched_first:
            ct.accelerate(model, everywhere=True)
        assert_close([model(x), model(x)], [plain(x)] * 2)
        assert not torch.allclose(model(x), before)
    (reason,) = ct.coverage(model).values()
    assert "replaced" in reason


def test_forward_is_an_ordinary_method():
    class Scaled(nn.Linear):
        def forward(self, x, scale):
            return super().forward(x) * scale

    model, plain, x = pair()
    rows = x[..., :3]
    assert_close(pair()[0][2].forward(rows), expected := plain[2](rows))
    assert_close(copy.deepcopy({"held": model[2].forward})["held"](rows), expected)
    copied = copy.copy(model[2])
    copied._parameters = {name: nn.Parameter(2 * p) for name, p in model[2].named_parameters()}
    compiled = torch.compile(nn.Sequential(copied, nn.Identity()), backend="eager", fullgraph=True)
    assert_close(compiled(rows), 2 * expected)
    model[2].__class__ = Scaled
    assert_close(model[2](rows, 3), 3 * expected)


def test_other_layers_stay_with_pytorch():
    model, plain, x = pair()
    assert runs_on_cubelet(model, x) and "cubelet" not in plain[0](x).grad_fn.name()
    assert_close(torch.jit.script(plain)(x), plain(x))
    program = torch.export.export(plain, (x,), strict=True)
    assert not any("cubelet" in str(node.target) for node in program.graph.nodes)


def test_coverage_lists_a_module_with_matrices_of_its_own():
    model = nn.ModuleDict({"words": nn.Embedding(4, 4), "experts": nn.Module()})
    model.experts.up = nn.Parameter(torch.ones(2, 4, 4))
    model.position_embeddings = nn.Parameter(torch.ones(1, 4, 4))
    left = ct.coverage(ct.accelerate(model))
    assert [*left] == ["experts"] and "`up`" in left["experts"]


def test_a_choice_is_remembered_under_autocast_and_ends_with_it(monkeypatch):
    asked = []

    def only_narrow(place, dtype, everywhere):
        asked.append(dtype)
        return None if dtype is torch.bfloat16 else "too wide"

    monkeypatch.setattr(
        sys.modules["cubelet.torch.rules"], "_device_or_type_objection", only_narrow
    )
    layer, x = ct.accelerate(nn.Linear(4, 4)), torch.ones(4, 4)
    types = [torch.float16, torch.bfloat16, torch.float32, torch.bfloat16]
    for dtype in types:
        with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            for y in layer(x), layer(x), layer(x):
                assert y.dtype is dtype
                assert ("cubelet" in y.grad_fn.name()) == (dtype is torch.bfloat16)
    assert asked == types
