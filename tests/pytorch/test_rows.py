"""Norms, losses, `swiglu` and `rope`, and their gradients, against PyTorch in float64."""

import pytest

import cubelet as cl

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import cubelet.torch as ct  # noqa: E402

pytestmark = pytest.mark.cover("cases", at_most=1)


@pytest.fixture(params=["cpu", "cuda", "sim"])
def where(request):
    """PyTorch's device. The simulator takes host tensors down the GPUs' path."""
    from ..devices import open_or_skip

    with open_or_skip(request.param):
        torch.manual_seed(0)
        yield "cuda" if request.param == "cuda" else "cpu"


def leaf(place, *shape, dtype=torch.float32):
    return (torch.randn(shape, device=place) * 2 + 0.5).to(dtype).requires_grad_()


def check(ours, theirs, *inputs):
    """Results and gradients, to a few roundings of the first input's type."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    result, expected = ours(*inputs), theirs(*wide)
    grad = torch.randn_like(result)
    found = result, *torch.autograd.grad(result, inputs, grad)
    wanted = expected, *torch.autograd.grad(expected, wide, grad.double())
    tolerance = max(
        2 * torch.finfo(inputs[0].dtype).eps, 1e-5 * (inputs[0].dtype != torch.float64), 1e-12
    )
    assert [x.dtype for x in found] == [x.dtype for x in (inputs[0], *inputs)]
    for a, b in zip(found, wanted, strict=True):
        scale = float(b.detach().abs().nan_to_num().max()) if b.numel() else 0
        assert_close(a.double(), b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


@pytest.mark.cover(at_most=0)
@for_each("shape, dtype", [
    ((3, 50, 72), torch.bfloat16), ((70, 4100), torch.float32), ((2, 9000), torch.float64),
    ((0, 8), torch.float32),
])  # fmt: skip
@for_each("name", ["rms_norm", "layer_norm"])
def test_norms(where, name, shape, dtype):
    vectors = [leaf(where, shape[-1], dtype=dtype) for _ in range(1 + (name == "layer_norm"))]
    ours, theirs = (
        lambda x, *rest, module=module: getattr(module, name)(x, shape[-1:], *rest, eps=0.1)
        for module in (ct, functional)
    )
    check(ours, theirs, leaf(where, *shape, dtype=dtype), *vectors)


def test_norms_of_several_axes_and_of_views(place):
    ours, theirs = (
        lambda x, bias, module=module: (
            module.layer_norm(x.transpose(0, 1), (3, 4), None, bias)
            + module.rms_norm(x[..., ::2], [2]).sum()
        )
        for module in (ct, functional)
    )
    check(ours, theirs, leaf(place, 2, 5, 3, 4), leaf(place, 3, 4))
    tiny = torch.full((1, 4), 1e-3, dtype=torch.bfloat16, device=place)
    assert_close(ct.rms_norm(tiny, [4]), functional.rms_norm(tiny, [4]))


@for_each("shape, dtype, reduction, smoothing, is_weighted", [
    ((5, 17001), torch.bfloat16, "mean", 0.0, False),
    ((3, 8200), torch.float32, "none", 0.2, True),
    ((70, 10), torch.float64, "mean", 0.1, True),
    ((2, 7, 3, 5), torch.float32, "sum", 0.3, False),
    ((9,), torch.float32, "none", 0.0, True),
    ((0, 9), torch.float32, "mean", 0.0, False),
])  # fmt: skip
def test_cross_entropy(where, shape, dtype, reduction, smoothing, is_weighted):
    classes = shape[len(shape) > 1]
    labels = torch.randint(classes, (*shape[:-1][:1], *shape[2:]), device=where)
    labels.view(-1)[1::3] = -100
    weight = torch.rand(classes, device=where) if is_weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing}
    check(
        lambda x: ct.cross_entropy(x, labels, weight, **options),
        lambda x: functional.cross_entropy(
            x, labels, weight.double() if is_weighted else None, **options
        ),
        leaf(where, *shape, dtype=dtype),
    )


def test_masked_logits_and_labels_that_are_ignored_or_wrong(where):
    x = torch.tensor(
        [[1e4, -torch.inf, 1e4 + 1], [torch.nan, 0, 0], [0, -torch.inf, 0]], device=where
    )
    labels = torch.tensor([0, 2, 1], device=where)
    loss = ct.cross_entropy(x.requires_grad_(), labels, ignore_index=2, reduction="none")
    assert_close(loss.tolist(), [1.3132617, 0.0, torch.inf], rtol=1e-6, atol=0)
    (grad,) = torch.autograd.grad(loss[:2].sum(), x)
    assert_close(grad[:2].tolist(), [[-0.7310586, 0.0, 0.7310586], [0.0] * 3], rtol=1e-6, atol=0)
    for wrong in 3, -1, 2**32:
        with pytest.raises(cl.KernelError, match=f"the label {wrong} is not among 3 classes"):
            ct.cross_entropy(x, torch.tensor([0, wrong, 0], device=where))
            cl.synchronize()


@for_each("rows, reduction", [(13, "mean"), (13, "none"), (0, "sum")])
def test_linear_cross_entropy(place, rows, reduction):
    labels = torch.randint(600, (2, rows), device=place)
    labels[0, ::2] = -100
    options = {"reduction": reduction, "label_smoothing": 0.1}

    def unfused(x, weight, bias):
        logits = functional.linear(x, weight, bias).movedim(-1, 1)
        return functional.cross_entropy(logits, labels, **options)

    check(
        lambda x, weight, bias: ct.linear_cross_entropy(x, weight, labels, bias, **options),
        unfused, leaf(place, 2, rows, 8), leaf(place, 600, 8), leaf(place, 600),
    )  # fmt: skip


@pytest.mark.cover(at_most=0)
@for_each(
    "dtype, most_bytes", [(torch.bfloat16, 2**20), (torch.bfloat16, 2**14), (torch.float32, 2**14)]
)
def test_linear_cross_entropy_goes_backward_twice(place, monkeypatch, dtype, most_bytes):
    """The last pass scales the saved gradients in place. Many slices have wide sums."""
    monkeypatch.setattr("cubelet.ops.losses.plans._MOST_LOGITS_BYTES", most_bytes)
    rows = 40 + (most_bytes > 2**14)  # since a replay would not see the patch
    inputs = [
        (leaf(place, *n) / 4).detach().to(dtype).requires_grad_() for n in ((rows, 16), (5000, 16))
    ]
    wide, labels = (
        [x.detach().double().requires_grad_() for x in inputs],
        torch.arange(rows, device=place),
    )
    expected = torch.autograd.grad(functional.cross_entropy(wide[0] @ wide[1].T, labels), wide)
    loss = ct.linear_cross_entropy(*inputs, labels)
    passes = [(x, torch.autograd.grad(x * loss, inputs, retain_graph=x < 3)) for x in (2, 1, 3)]
    for factor, found in passes:
        for a, b in zip(found, expected, strict=True):
            assert (a - factor * b).norm() < 4 * torch.finfo(dtype).eps * factor * b.norm()


@for_each("dtype", [torch.bfloat16, torch.float64])
def test_swiglu(where, dtype):
    check(
        lambda x: ct.swiglu(*x.chunk(2, -1)),
        lambda x: functional.silu(x[..., :72]) * x[..., 72:],
        leaf(where, 2, 33, 144, dtype=dtype),
    )


@for_each("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.cover(at_most=0)
def test_geglu(where, dtype):
    check(
        lambda x: torch.ops.cubelet.geglu(*(3 * x).chunk(2, -1)),
        lambda x: functional.gelu((3 * x)[..., :72], approximate="tanh") * (3 * x)[..., 72:],
        leaf(where, 2, 33, 144, dtype=dtype).detach().mul(8).round().div(8).requires_grad_(),
    )


@for_each("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.cover(at_most=0)
def test_route(where, dtype):
    rows = leaf(where, 6, 1100, dtype=dtype)
    order = torch.randperm(6, device=rows.device)
    places, returns = order.argsort().view(3, 2), (order // 2)[:, None]
    check(lambda x: torch.ops.cubelet.route(x, places, returns), lambda x: x[places].sum(1), rows)


@pytest.mark.cover(at_most=0)
def test_routes(where):
    for count in 1, 700, 3000:  # -1 and 5 are no experts, and nobody chooses 2
        chosen = torch.randint(-1, 6, (2, count), device=leaf(where, 1).device).T
        chosen = chosen.where(chosen != 2, 0)
        experts, order = chosen.where(chosen >= 0, 5).flatten().sort(stable=True)
        ends = experts.bincount(minlength=6).cumsum(0)[:5]
        expected = ends, order, order[:, None] // 2, order.argsort().view(count, 2)
        torch.testing.assert_close(torch.ops.cubelet.routes(chosen, 5), expected)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.cover(at_most=0)
@for_each("batch", [(), (2,)])
def test_rope(where, batch):
    def theirs(q, k, cos, sin):
        return [rotated(x, cos.unsqueeze(-3), sin.unsqueeze(-3)) for x in (q, k)]

    ours, theirs = (
        lambda q, k, *angles, f=f: torch.cat(f(q.transpose(1, 2), k, *angles), 1)
        for f in (ct.rope, theirs)
    )
    angles = [leaf(where, *batch, 5, 16) for _ in range(2)]
    check(ours, theirs, leaf(where, 2, 5, 4, 16), leaf(where, 2, 2, 5, 16), *angles)


@pytest.mark.cover(at_most=0)
@for_each("name", ["norm", "cross_entropy", "linear_cross_entropy", "swiglu", "rope"])
def test_opcheck(place, name):
    x, labels = leaf(place, 6, 8), torch.randint(8, (6,), device=place)
    arguments = {
        "norm": (x, leaf(place, 8), None, 1e-5, True),
        "cross_entropy": (x, labels, None, -100, 0.1),
        "linear_cross_entropy": (x, leaf(place, 8, 8), None, labels, -100, 0.0),
        "swiglu": (x, leaf(place, 8, 6).detach().T),
        "rope": (
            leaf(place, 2, 6, 3, 8).detach().transpose(1, 2).requires_grad_(),
            x,
            x.detach(),
            False,
        ),
    }
    results = torch.library.opcheck(getattr(torch.ops.cubelet, name), arguments[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.cover(at_most=0)
def test_a_block_under_autocast_compiles_to_one_graph(place):
    labels, angles = torch.randint(8, (6,), device=place), torch.randn(6, 8, device=place)

    def block(x, weight):
        y = ct.swiglu(ct.rms_norm(x, [8], weight[0]), ct.layer_norm(x, (8,), weight[1], weight[2]))
        y = sum(ct.rope(y[None, None], y[None, None], angles, angles))[0, 0]
        return ct.linear_cross_entropy(y, weight, labels) + ct.cross_entropy(y.bfloat16(), labels)

    inputs, found = (leaf(place, 6, 8), leaf(place, 8, 8)), []
    for f in block, torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True):
        with torch.autocast(place, torch.bfloat16):
            loss = f(*inputs)
        found.append((loss, *torch.autograd.grad(loss, inputs)))
    assert found[0][0].dtype == torch.float32
    assert_close(*found)


def test_what_has_no_derivative_is_refused(place):
    x, labels = leaf(place, 2, 4), torch.zeros(2, dtype=torch.int64, device=place)
    (grad,) = torch.autograd.grad(ct.cross_entropy(x, labels), x, create_graph=True)
    with pytest.raises(cl.UnsupportedError, match="no backward kernel"):
        grad.sum().backward()
    with pytest.raises(cl.ArgumentError, match="class weights get no gradient"):
        ct.cross_entropy(x, labels, x[0])


def test_bad_calls():
    x, labels = torch.zeros(2, 4), torch.zeros(2, dtype=torch.int64)
    for words, call in [
        ("`normalized_shape`", lambda: ct.rms_norm(x, [3])),
        ("`bias` has shape", lambda: ct.layer_norm(x, [4], None, x)),
        ("`input` is torch.int64", lambda: ct.layer_norm(labels, [2])),
        ("class indices", lambda: ct.cross_entropy(x, x)),
        ("`target` has shape", lambda: ct.cross_entropy(x, labels[:1])),
        ("`reduction`", lambda: ct.cross_entropy(x, labels, reduction="all")),
        ("no classes", lambda: ct.cross_entropy(x[:, :0], labels)),
        ("one float", lambda: ct.linear_cross_entropy(x, x.double(), labels)),
        ("`up` has shape", lambda: ct.swiglu(x, x.T)),
        ("even depth", lambda: ct.rope(x[None, None], x[None, None], x[:, :2], x[:, :2])),
    ]:
        with pytest.raises(cl.ArgumentError, match=words):
            call()
