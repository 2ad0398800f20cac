"""`cubelet.torch`, against PyTorch's own operators."""

import copy
import io

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from .conformance.support import for_each
from .conftest import open_or_skip

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.autograd import gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import cubelet.torch as ct  # noqa: E402


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    open_or_skip(request.param)
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def jagged():
    return torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)], layout=torch.jagged)


def assert_agrees(ours, theirs, *inputs, **options):
    """In the result, its strides and the gradients."""
    actual, expected = ours(*inputs, **options), theirs(*inputs, **options)
    assert_close(actual, expected)
    assert actual.is_contiguous() == expected.is_contiguous()
    grad = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (actual, expected)))


@pytest.mark.cover(at_most=2)
@for_each(
    "a, b",
    [
        ((5, 7), (7, 3)),
        ((7,), (7,)),
        ((2, 5, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((0, 7), (7, 3)),
    ],
)
def test_matmul_follows_pytorchs_shapes(place, a, b):
    assert_agrees(ct.matmul, torch.matmul, normal(*a), normal(*b))


@for_each("dtype", [torch.float64, torch.complex128])
def test_linear(place, dtype):
    x, weight, bias = (normal(*shape, dtype=dtype) for shape in [(2, 3, 4), (5, 4), (5,)])
    assert_agrees(ct.linear, nn.functional.linear, x, weight, bias)
    assert gradcheck(ct.linear, (x, weight, bias), fast_mode=True)
    assert gradgradcheck(ct.linear, (x, weight, bias), fast_mode=True)
    assert torch.autograd.grad(ct.linear(x, weight).abs().sum(), weight)[0].is_contiguous()


@for_each(
    "x, weight, options",
    [
        ((2, 4, 7, 6), (6, 2, 3, 2), {"stride": (2, 1), "padding": 1, "groups": 2}),
        ((3, 9), (2, 3, 4), {"padding": "same", "dilation": 3}),
        ((1, 2, 4, 4, 3), (3, 2, 2, 2, 2), {"padding": "valid"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv(place, x, weight, options):
    theirs = getattr(nn.functional, f"conv{len(weight) - 2}d")
    assert_agrees(ct.conv, theirs, normal(*x), normal(*weight), normal(weight[0]), **options)


@for_each("dtype", [torch.float64, torch.complex128])
def test_conv_has_second_derivatives(place, dtype):
    inputs = [normal(*shape, dtype=dtype) for shape in [(2, 2, 5), (3, 2, 2), (3,)]]
    assert gradcheck(ct.conv, inputs, fast_mode=True)
    assert gradgradcheck(ct.conv, inputs, fast_mode=True)


def test_channels_last_is_kept(place):
    x = normal(2, 4, 5, 5).to(memory_format=torch.channels_last)
    y = ct.conv(x, weight := normal(6, 4, 3, 3))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y, nn.functional.conv2d(x, weight))


def test_weights_may_start_at_any_byte():
    layer, x = nn.Linear(4, 3), torch.ones(2, 4)
    layer.weight.data = torch.frombuffer(bytearray(64), dtype=x.dtype, count=12, offset=1).view(
        3, 4
    )
    nn.init.constant_(layer.weight, 2)
    assert (ct.linear(x, layer.weight) == 8).all()
    with pytest.raises(cl.ArgumentError, match="`b`: its elements are not 4-byte aligned"):
        ops.matmul(x, layer.weight.detach().T)
    ct.accelerate(layer, everywhere=True)
    assert layer.weight.data_ptr() % 4 == 0 and (layer.weight == 2).all()


@pytest.mark.cover(at_most=1)
@for_each("name", ["matmul", "linear", "conv", "conv_dgrad", "conv_wgrad"])
def test_opcheck(place, name):
    x, weight, grad = normal(2, 4, 5, 5), normal(6, 4, 3, 3), normal(2, 6, 3, 3)
    x = x.detach().to(memory_format=torch.channels_last).requires_grad_()
    geometry = [1, 1], [0, 0], [0, 0], [1, 1], 1
    arguments = {
        "matmul": (normal(5, 7), normal(7, 3), normal(3)),
        "linear": (normal(2, 3, 4), normal(5, 4)),
        "conv": (x, weight, None, *geometry),
        "conv_dgrad": (grad, weight, x.shape, *geometry),
        "conv_wgrad": (grad, x, weight.shape, *geometry),
    }
    results = torch.library.opcheck(getattr(torch.ops.cubelet, name), arguments[name])
    assert set(results.values()) == {"SUCCESS"}


def accelerated_copy(model):
    return ct.accelerate(copy.deepcopy(model), everywhere=True)


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(8 * 6 * 6, 8),
    )


def test_accelerate_keeps_classes_parameters_and_hooks(place):
    class Own(nn.Linear): ...

    theirs = nn.ModuleList([network(), Own(2, 2), nn.Conv1d(1, 1, 1), nn.Conv3d(1, 1, 1)]).double()
    model, x = copy.deepcopy(theirs), normal(2, 3, 6, 6)
    before, calls = list(model.parameters()), []
    assert ct.accelerate(model) is model and ct.accelerate(model, everywhere=True) is model
    assert [*map(type, model.modules())] == [*map(type, theirs.modules())]
    assert ct.coverage(model) == {}
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert_close(model.state_dict(), theirs.state_dict())
    torch.save(model[0], saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    loaded[0].register_forward_hook(lambda *_: calls.append(1))
    assert_agrees(loaded, theirs[0], x)
    assert calls == [1]


@pytest.mark.cover(at_most=1)
@for_each("dtype", [torch.bfloat16, torch.float16])
def test_autocast(place, dtype):
    theirs, x = network(), torch.randn(2, 3, 6, 6)
    ours = accelerated_copy(theirs)
    with torch.autocast(place, dtype):
        results = ours(x), theirs(x)
        assert ct.matmul(normal(5, 7), normal(7, 3)).dtype == torch.float64
    assert_close(*results, rtol=0.02, atol=0.02)
    for result in results:
        result.sum().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)), rtol=0.05, atol=0.05)


def test_compile_has_no_graph_break(place):
    theirs = network().double()
    backend = "inductor" if place == "cuda" else "aot_eager"  # for a CPU it would call g++
    ours = torch.compile(accelerated_copy(theirs), fullgraph=True, dynamic=True, backend=backend)
    for batch in 2, 5:
        assert_agrees(ours, theirs, normal(batch, 3, 6, 6))


def test_a_training_step_is_captured(cuda):
    theirs = network().double().cuda()
    ours, x = accelerated_copy(theirs), torch.zeros(4, 3, 6, 6).double().cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours(x).square().sum().backward()
    x.normal_()
    graph.replay()
    theirs(x).square().sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))


def test_tf32_follows_pytorchs_switch(cuda):
    a, errors = torch.randn(256, 256, device="cuda"), []
    for setting in "high", "highest":
        torch.set_float32_matmul_precision(setting)
        errors.append((ct.matmul(a, a) - a.double() @ a.double()).abs().max())
    assert 0.1 > errors[0] > 1e-3 > errors[1]


@for_each(
    "call, message",
    [
        (
            lambda: ct.matmul(normal(2, 2), normal(2, 2).float()),
            "`b` is torch.float32; expected one",
        ),
        (lambda: ct.matmul(*[torch.ones(2, 2, dtype=torch.int8)] * 2), "expected one float"),
        (lambda: ct.linear(normal(2, 3), normal(3, 2)), r"\(2, 3\).*\(3, 2\); expected"),
        (lambda: ct.conv(normal(1, 2, 2), normal(1, 2, 3)), "no output"),
        (lambda: ct.conv(normal(1, 2, 4), normal(1, 2, 3), stride=0), "`stride` is 0"),
        (lambda: ct.conv(normal(1, 2, 4), normal(1, 2, 3), None, 2, "same"), "stride of 1"),
        (lambda: ct.conv(normal(1, 2, 4), normal(3, 2, 3), normal(1)), "`bias` has shape"),
        (lambda: ct.matmul(torch.eye(2).to_sparse(), torch.eye(2)), "no sparse or nested"),
        (lambda: ct.linear(jagged(), torch.eye(2)), "no sparse or nested"),
        (lambda: ct.accelerate({}), "expected an nn.Module"),
        (lambda: ct.operator(scaled, outputs="y"), r"tensors \['x', 'out'\]"),
        (lambda: ct.operator(scaled, row_sums), "has a parameter `sums`"),
        (lambda: ct.operator(len), "expected a @cl.kernel"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(cl.ArgumentError, match=message):
        call()


@cl.kernel
def scaled(x: cl.Tensor, out: cl.Tensor, factor: float = 2.0, function: cl.Const = cl.exp):
    out.flat[cl.ABSOLUTE_POS] = function(factor * x.flat[cl.ABSOLUTE_POS])


@cl.kernel
def scaled_backward(out, factor: float, grad_out, grad_x):
    i = cl.ABSOLUTE_POS
    grad_x.flat[i] = factor * out.flat[i] * grad_out.flat[i]


@cl.kernel
def row_sums(x, sums, counts, width: cl.Const[int]):
    cl.atomic_add(sums, cl.CUBE_POS, x[cl.CUBE_POS, cl.UNIT_POS] * width)
    counts[cl.CUBE_POS] = width


def test_a_kernel_becomes_an_operator(place):
    operator, x = ct.operator(scaled, scaled_backward), normal(3, 4)
    assert_agrees(operator, lambda x, factor=2: (factor * x).exp(), x.T.contiguous(), factor=0.5)
    assert_close(operator(x), (2 * x).exp())
    assert gradcheck(operator, x)
    assert set(torch.library.opcheck(operator, (x, 3.0)).values()) == {"SUCCESS"}
    compiled = torch.compile(lambda x: operator(x) + 1, fullgraph=True, backend="aot_eager")
    assert_agrees(compiled, lambda x: (2 * x).exp() + 1, x)


def test_a_kernel_with_its_own_outputs_and_sizes(place):
    operator = ct.operator(
        row_sums,
        outputs=["sums", "counts"],
        allocate=lambda x, _: (
            x.new_zeros(x.shape[0], dtype=torch.float32),
            x.new_empty(x.shape[0]),
        ),
        launch=lambda kernel, x, width: kernel[len(x), width],
        autocast=True,
    )
    with torch.autocast(place, torch.bfloat16):
        sums, counts = operator(torch.ones(3, 4, requires_grad=True), 4)
    assert sums.tolist() == [16] * 3 and counts.dtype == torch.bfloat16
    with pytest.raises(cl.UnsupportedError, match="has no backward kernel"):
        sums.sum().backward()


def test_kernels_of_one_name_stay_apart():
    def adding(n):
        @cl.kernel
        def add(x, out):
            out[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS] + n

        return ct.operator(add)

    assert [operator(torch.zeros(1)).item() for operator in (adding(1), adding(2))] == [1, 2]


def test_an_operators_name_follows_what_a_compiled_graph_assumes():
    def stem(**options):
        return ct.operator(scaled, **options).name().split("_")[2]

    assert stem() == stem() != stem(allocate=lambda x, *_: x.new_empty(2))
    assert stem(allocate=lambda x, *_: x.new_empty(2)) != stem(
        allocate=lambda x, *_: x.new_empty(3)
    )
    assert stem() != stem(backward=scaled_backward)
    assert stem() != stem(autocast=True)


def test_defaults_that_a_schema_cannot_spell():
    @cl.kernel
    def clip(x, out, top: float = float("inf"), mode: cl.Const[str] = "it's\n", *, y):
        out[0] = min(x[0] + y[0], top) * len(mode)

    @cl.kernel
    def clip_backward(grad_out, grad_x, slope: float = 5.0):
        grad_x[0] = slope * grad_out[0]

    operator, x, y = ct.operator(clip, clip_backward), torch.ones(1).requires_grad_(), torch.ones(1)
    assert (operator(x, y=y).item(), operator(x, 1, "ab", y).item()) == (10, 2)
    assert torch.autograd.grad(operator(x, y=y), x)[0].item() == 5
    with pytest.raises(cl.ArgumentError, match="`y` of `clip` is missing"):
        operator(x)


def test_a_parameter_that_cannot_be_passed_holds_its_place():
    @cl.kernel
    def apply(x: torch.Tensor, out, signs: cl.Const = (1, -1), gain=np.float32(2), n: cl.Const = 1):  # noqa: B008
        out[0] = x[0] * signs[n] * gain

    @cl.kernel
    def apply_backward(grad_out, grad_x, n: cl.Const[int], gain=0.0, signs: cl.Const = (0, 0)):
        grad_x[0] = grad_out[0] * signs[n] * gain

    operator, x = ct.operator(apply, apply_backward), torch.ones(1, requires_grad=True)
    for options, expected in ({}, -2), ({"gain": 3.0, "n": 0}, 3):
        y = operator(x, **options)
        assert y.item() == torch.autograd.grad(y, x)[0].item() == expected
    with pytest.raises(cl.ArgumentError, match="`signs` of `apply` can only keep its default"):
        operator(x, 3.0)


def test_numbers_reach_the_kernel_as_they_were_given():
    @cl.kernel
    def shift(x, out, by: int, is_exact: cl.Const[bool] = False):
        out[0] = x[0] + by + (10 if is_exact is True else 0)

    operator = ct.operator(shift)
    assert operator(torch.zeros(1), 2, True).item() == 12
    with pytest.raises(cl.ArgumentError, match="`by`"):
        operator(torch.zeros(1), 2.5)


@for_each("backend", [None, "aot_eager"])
def test_an_optional_tensor(backend):
    @cl.kernel
    def shift(x, out, bias: cl.Tensor | None = None):
        i = cl.ABSOLUTE_POS
        out[i] = x[i] if bias is None else x[i] + 2 * bias[i]

    @cl.kernel
    def shift_backward(grad_out, grad_x, grad_bias):
        i = cl.ABSOLUTE_POS
        grad_x[i] = grad_out[i]
        if grad_bias is not None:
            grad_bias[i] = 2 * grad_out[i]

    operator = ct.operator(shift, shift_backward)
    if backend:
        operator = torch.compile(operator, fullgraph=True, backend=backend)
    assert_agrees(operator, lambda x: x, normal(3))
    assert_agrees(operator, lambda x, bias: x + 2 * bias, normal(3), normal(3))


def test_an_input_that_backward_does_not_read_may_be_overwritten():
    x = normal(3)
    y = ct.operator(scaled, scaled_backward)(copied := x.clone())
    copied.zero_()
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_a_number_is_not_taken_from_a_tensor():
    with pytest.raises(RuntimeError, match=r"Expected a value of type.*for argument 'factor'"):
        ct.operator(scaled, scaled_backward)(normal(3), normal())


def test_an_operator_leaves_its_inputs_alone():
    @cl.kernel
    def moving(x, out):
        out[0], x[0] = x[0], 0

    @cl.kernel
    def clearing(grad_out, grad_x):
        grad_x[0], grad_out[0] = grad_out[0], 0

    x = torch.ones(1, requires_grad=True)
    with pytest.raises(cl.ArgumentError, match=r"`x`.*read-only"):
        ct.operator(moving)(x)
    with pytest.raises(cl.ArgumentError, match=r"`grad_out`.*read-only"):
        ct.operator(scaled, clearing)(x).backward(torch.ones(1))
    with pytest.raises(cl.ArgumentError, match="must return a new tensor"):
        ct.operator(scaled, allocate=lambda x, *_: x[:])(x)
    assert x.item() == 1


def test_a_gradient_larger_than_the_output_needs_a_launch():
    operator = ct.operator(scaled, scaled_backward, allocate=lambda x, *_: x.new_empty(2))
    with pytest.raises(cl.ArgumentError, match=r"`grad_x` has 6 elements.*pass `launch`"):
        operator(normal(6)).sum().backward()


def test_sizes_that_would_leave_an_output_unset_are_refused():
    options = {"outputs": ["sums", "counts"], "allocate": lambda x, _: (x[0] * 0, x * 0)}
    with pytest.raises(cl.ArgumentError, match=r"`counts` has 6 elements.*pass `launch`"):
        ct.operator(row_sums, **options)(torch.ones(3, 2), 2)
    for launch in lambda kernel, *_: (3, 2), lambda kernel, *_: kernel:
        with pytest.raises(cl.ArgumentError, match="`launch` returned"):
            ct.operator(scaled, launch=launch)(torch.ones(3))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_tangents_are_refused_and_never_dropped():
    x, forward = torch.ones(2, 2), torch.autograd.forward_ad
    for function in ct.operator(scaled), lambda x: ct.linear(x, x):
        with pytest.raises(cl.UnsupportedError, match="no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))
    with forward.dual_level():
        assert (ops.matmul(x, x) == 2).all()
        with pytest.raises(cl.ArgumentError, match="`a` requires grad or has a tangent"):
            ops.matmul(dual := forward.make_dual(x, x), dual)


@for_each("shape, taps", [((2, 1, 5, 5), 3), ((2, 4, 5, 5), 1), ((2, 4, 1, 1), 1)])
@for_each("orders", [(0, 0), (0, 1), (1, 0)])
def test_conv_lays_its_result_out_as_pytorch_does(shape, taps, orders):
    formats = [[torch.contiguous_format, torch.channels_last][n] for n in orders]
    x = torch.ones(shape).to(memory_format=formats[0])
    weight = torch.ones(6, shape[1], taps, taps).to(memory_format=formats[1])
    assert_close(ct.conv(x, weight), nn.functional.conv2d(x, weight), check_stride=True)


def test_an_accelerated_model_can_be_traced():
    theirs, x = network().double(), normal(2, 3, 6, 6)
    theirs[0] = nn.Conv2d(3, 8, 3, padding=1).double()
    assert_agrees(torch.fx.symbolic_trace(accelerated_copy(theirs)), theirs, x)
