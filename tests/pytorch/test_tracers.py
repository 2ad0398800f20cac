"""A tracer records a correct operator, or the call is refused. It never leaves a kernel out."""

import ast
import io
import subprocess
import sys

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounter  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import cubelet.torch as ct  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
REMEDY = r"cubelet\.torch\.operator"


def halving(x: cl.Tensor, out: cl.Tensor):
    out.flat[cl.ABSOLUTE_POS] = x.flat[cl.ABSOLUTE_POS] / 2


halve = cl.kernel(halving)
halved = ct.operator(halve)


def new_call(kind):
    """A function that halves four numbers, and has never been called."""
    kernel = cl.kernel(halving)

    def launch(x):
        kernel.over(4)(x, out := torch.empty_like(x))
        return out

    def launch_on_views(x):
        kernel[4, 1](cl.view(x), cl.view(out := torch.empty_like(x)))
        return out

    @cl.replayed
    def op(x):
        halve.over(4)(x, out := cl.empty(4, like=x))
        return out

    return {"launch": launch, "views": launch_on_views, "op": op}[kind]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args, kwargs or {}))
        return operator(*args, **kwargs or {})


def on_fakes(f, x):
    with FakeTensorMode() as mode:
        return f(mode.from_tensor(x))


def on_duals(f, x):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(x, x))


RECORDERS = {
    "jit": lambda f, x: torch.jit.trace(Calling(f), x, check_trace=False),
    "fx": lambda f, x: torch.fx.symbolic_trace(Calling(f)),
    "make_fx": lambda f, x: make_fx(Calling(f))(x),
    "pre_dispatch": lambda f, x: make_fx(Calling(f), pre_dispatch=True)(x),
    "export": lambda f, x: torch.export.export(Calling(f), (x,), strict=False).module(),
}
TRACERS = RECORDERS | {
    "fake": on_fakes,
    "onnx": lambda f, x: torch.onnx.export(Calling(f), (x,), io.BytesIO(), dynamo=False),
}
TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "grad of another": lambda f, x: torch.func.grad(lambda y: (f(x) * y).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "dual": on_duals,
}


@for_each("kind", ["launch", "views", "op"])
def test_a_raw_call_is_refused_cold_and_warm(place, kind):
    call, x = new_call(kind), torch.arange(4.0, device=place)
    for _ in "cold", "warm":
        for trace in TRACERS.values():
            with pytest.raises(cl.ArgumentError, match=REMEDY):
                trace(call, x)
        for transform in TRANSFORMS.values():
            with pytest.raises(cl.ArgumentError, match=r"torch\.autograd\.Function"):
                transform(call, x)
        assert_close([call(x), call(x)], [x / 2] * 2)


@for_each("tracer", ["jit", "make_fx", "pre_dispatch"])
def test_a_view_that_is_older_than_the_tracer(place, tracer):
    x, out = torch.ones(4, device=place), torch.ones(4, device=place)
    views = cl.view(x), cl.view(out)
    for call in lambda: halve.over(4)(*views), lambda: ops.copy(*views):
        call(), call()
        with pytest.raises(cl.ArgumentError, match=REMEDY):
            RECORDERS[tracer](lambda x, call=call: (call(), x + out)[1], x)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_fake_tensor_outside_its_mode(place):
    call, x = new_call("launch"), torch.ones(4, device=place)
    call(x), ops.softmax(x)
    for function in call, ops.softmax:
        with pytest.raises(cl.ArgumentError, match=f"no memory of its own.*{REMEDY}"):
            function(FakeTensorMode().from_tensor(x))


def test_a_traced_size_is_refused_with_the_remedy():
    for sized in halve.over, lambda n: halve[n, 1], lambda n: halve[(1, n), 1]:
        with pytest.raises(cl.ArgumentError, match=rf"torch\.fx.*{REMEDY}"):
            torch.fx.symbolic_trace(Calling(lambda x, sized=sized: sized(x.numel())(x, x)))


def test_a_size_in_a_tensor_is_read_at_each_launch():
    count, x, out = torch.tensor(1), torch.ones(4), torch.zeros(4)
    for n in 1, 3:
        halve.over(count.fill_(n))(x, out)
        assert out.count_nonzero() == n


@torch.library.custom_op("cubelet_tests::softmax", mutates_args=())
def softmax(x: torch.Tensor) -> torch.Tensor:
    return ops.softmax(x)


softmax.register_fake(torch.empty_like)


def strict_export(f, x):
    return torch.export.export(Calling(f), (x,), strict=True).module()


@for_each("tracer", [*RECORDERS.values(), strict_export])
def test_operators_are_recorded(place, tracer):
    def ours(x):
        return softmax(ct.conv(ct.linear(halved(x), x[0]), x, padding=1))

    x, other = torch.randn(2, 1, 3, 3, dtype=torch.float64, device=place)
    ours(other)
    expected = torch.conv1d(x / 2 @ x[0].T, x, padding=1).softmax(-1)
    assert_close(tracer(ours, other)(x), expected)


def test_operators_under_transforms(place):
    x = torch.randn(3, 2, 2, dtype=torch.float64, device=place)
    assert_close(torch.vmap(lambda x: ct.linear(halved(x), x))(x), x / 2 @ x.mT)
    assert_close(TRANSFORMS["grad of another"](halved, x), x / 2)
    assert on_fakes(halved, x).shape == x.shape
    for function in halved, lambda x: ct.linear(x, x[0]), lambda x: ct.conv(x, x):
        for name in "grad", "jvp", "dual":
            with pytest.raises(cl.UnsupportedError, match=r"use torch\.autograd\.grad"):
                TRANSFORMS[name](function, x)


@for_each("kind", ["launch", "op"])
def test_an_autograd_function_may_launch_where_it_supplies_the_rule(place, kind):
    call, x = new_call(kind), torch.arange(4.0, device=place)

    class Halve(torch.autograd.Function):
        forward = staticmethod(lambda x: call(x))
        setup_context = staticmethod(lambda *_: None)
        backward = jvp = staticmethod(lambda ctx, x: Halve.apply(x))
        vmap = staticmethod(lambda info, axes, x: (call(x[0])[None], 0))

    for _ in "cold", "warm":
        assert_close(RECORDERS["jit"](Halve.apply, x + 1)(x), x / 2)
        for trace, function in ("jit", call), ("make_fx", Halve.apply), ("onnx", Halve.apply):
            with pytest.raises(cl.ArgumentError, match=REMEDY):
                TRACERS[trace](function, x)
        for name in "vmap", "grad", "jvp":
            assert_close(*(TRANSFORMS[name](f, x) for f in (Halve.apply, lambda x: x / 2)))
        with forward_ad.dual_level():
            dual = Halve.apply(forward_ad.make_dual(x, x + 2))
            assert_close(tuple(forward_ad.unpack_dual(dual)), (x / 2, x / 2 + 1))
            assert_close(call(x), x / 2)


@for_each("kind", ["launch", "views", "op"])
def test_a_mode_may_observe_but_its_recording_cannot_run(place, kind):
    call, x = new_call(kind), torch.arange(4.0, device=place)
    for _ in "cold", "warm":
        with Recording() as recording:
            result = call(x)
        with FlopCounterMode(display=False):
            counted = call(x)
        assert_close([result, counted], [x / 2] * 2)
        with pytest.raises(cl.UnsupportedError, match=REMEDY):
            for operator, args, kwargs in recording.calls:
                operator(*args, **kwargs)
        with pytest.raises(cl.ArgumentError, match=REMEDY):
            RECORDERS["make_fx"](call, x)


@cl.graph_break
def quarter(x, out):
    halve.over(4)(x, out)
    halve.over(4)(out, out)


tuned = cl.autotune([ops.copy])
BREAKS = {
    "over": (lambda x, out: halve.over(x.numel())(x, out), lambda x: x / 2),
    "cubes": (lambda x, out: halve[(x.shape[0], 1), 1](x, out=out), lambda x: x / 2),
    "sized before": (cl.kernel(halve.__wrapped__)[4, 1], lambda x: x / 2),
    "replayed": (lambda x, out: ops.softmax(x, out=out), lambda x: x.softmax(0)),
    "contiguous": (lambda x, out: ops.contiguous(x, out=out), lambda x: x),
    "random": (lambda x, out: ops.random.bernoulli(seed=0, p=1, out=out), torch.ones_like),
    "marked": (quarter, lambda x: x / 4),
    "tuned": (lambda x, out: tuned(x, out), lambda x: x),
}


@for_each("name", BREAKS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_compile_breaks_its_graph_once(place, name):
    call, reference = BREAKS[name]

    def model(x):
        call(x + 1, out := torch.empty_like(x))
        return out + 1

    for _ in range(2):
        halve.over(4)(np.ones(4, np.float32), np.ones(4, np.float32))
    torch._dynamo.reset()
    counters.clear()
    compiled = torch.compile(model, backend=(backend := CompileCounter()))
    for x in torch.randn(3, 4, device=place):
        assert_close(compiled(x), reference(x + 1) + 1)
    (reason,) = counters["graph_break"]
    assert "cubelet.torch.operator" in reason and backend.frame_count == 2
    files = {x().co_filename for x in torch._dynamo.convert_frame.input_codes.seen if x()}
    assert __file__ in files and not any(name.startswith(cl.__path__[0]) for name in files)


def test_a_launch_may_change_size_under_compile(place):
    @torch.compile(backend=(backend := CompileCounter()), dynamic=True)
    def model(x):
        halve.over(x.numel())(x + 1, out := torch.empty_like(x))
        return out + 1

    for n in 3, 5, 300:
        assert_close(model(x := torch.randn(n, device=place)), (x + 1) / 2 + 1)
    assert backend.frame_count == 2


@for_each("kind", ["launch", "op"])
def test_a_whole_graph_is_refused_with_the_remedy(kind):
    with pytest.raises(torch._dynamo.exc.Unsupported, match=REMEDY):
        strict_export(new_call(kind), torch.ones(4))


def test_every_op_is_a_graph_break():
    public = [getattr(module, name) for module in (ops, ops.random) for name in module.__all__]
    functions = [x for x in public if callable(x) and not isinstance(x, type)]
    assert len(functions) > 20 and all(x._torchdynamo_disable for x in functions)
    with pytest.raises(cl.ArgumentError, match="expected a function"):
        cl.graph_break(len)


@pytest.mark.cover(at_most=0)
def test_pytorch_may_be_imported_after_cubelet():
    program = """if True:
        import sys
        from cubelet import ops
        assert "torch" not in sys.modules
        import torch
        model = torch.compile(lambda x: ops.contiguous(x + 1) + 1, backend="eager")
        assert model(torch.ones(2)).tolist() == [3, 3]
        print({x().co_filename for x in torch._dynamo.convert_frame.input_codes.seen if x()})
    """
    files = ast.literal_eval(subprocess.check_output([sys.executable, "-c", program], text=True))
    assert "<string>" in files and not any(name.startswith(cl.__path__[0]) for name in files)
