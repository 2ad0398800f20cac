"""`accelerate` leaves a model that worked working, and `coverage` says what PyTorch took."""

import copy
import functools
import gc
import io
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import for_each

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import cubelet.torch as ct  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def pair(place="cpu"):
    """An accelerated model, the same in plain PyTorch, and an input."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Linear(3, 2)).to(place, torch.float64)
    x = torch.randn(2, 1, 4, dtype=torch.float64, device=place)
    return ct.accelerate(copy.deepcopy(plain), everywhere=True), plain, x


def ranges(call, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        call(*args)
    return {event.name for event in trace.events()}


def runs_on_cubelet(model, x):
    names = ranges(model, x)
    return {"cubelet::conv", "cubelet::linear"} <= names and "aten::addmm" not in names


def test_a_plain_model_is_taken_whole(place):
    model, plain, x = pair(place)
    assert ct.coverage(model) == {} and runs_on_cubelet(model, x) and ct.coverage(model) == {}
    assert [*map(type, model)] == [*map(type, plain)] and repr(model) == repr(plain)
    assert_close(model[2](input=x[..., :3]), plain[2](x[..., :3]))
    with torch.device(place):
        assert runs_on_cubelet(model, x)
    assert set(ct.coverage(plain).values()) == {"it has not been given to `accelerate`"}


def test_by_default_the_cpu_is_left_to_pytorch_and_not_in_silence(caplog):
    _, plain, x = pair()
    model = ct.accelerate(copy.deepcopy(plain))
    sys.modules["cubelet.torch.switching"].log_once.cache_clear()
    for _ in "before a call", "after one":
        left = ct.coverage(model)
        assert [*left] == ["0", "2"] and all("faster on the CPU" in why for why in left.values())
        assert torch.equal(model(x), plain(x))
    assert caplog.text.count("faster on the CPU") == 1
    assert {"cubelet::left_to_pytorch", "aten::addmm"} <= ranges(model, x)
    ct.accelerate(nn.ReLU())
    assert "switched no layer of this ReLU" in caplog.text


@pytest.mark.parametrize("threads", [1, 3])
def test_by_default_the_cpu_takes_a_few_rows_by_a_large_weight(threads):
    plain = nn.Linear(640, 512)
    model, before = ct.accelerate(copy.deepcopy(plain)), torch.get_num_threads()
    is_apt = sys.platform == "linux" and cl.device("cpu").target.architecture.startswith("avx")

    def is_taken(rows):
        x = torch.randn(rows, 640)
        for _ in range(3):
            torch.testing.assert_close(model(x), plain(x), atol=1e-5, rtol=1e-5)
        return not ct.coverage(model)

    torch.set_num_threads(threads)
    try:
        with cl.configure(cpu_threads=4), torch.no_grad():
            assert [*map(is_taken, (1, 9, 1))] == [is_apt, False, is_apt]
            with cl.device("sim"):
                assert not is_taken(1)
        assert not is_taken(1)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_new_thread_keeps_to_pytorchs_limit_on_threads():
    model, x = ct.accelerate(nn.Linear(640, 512)).requires_grad_(False), torch.randn(1, 640)

    def threads_started():
        earlier = {*os.listdir("/proc/self/task")}
        model(x)
        return {*os.listdir("/proc/self/task")} - earlier

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with cl.configure(cpu_threads=4), ThreadPoolExecutor(1) as fresh:
            model(x), model(x)
            assert not fresh.submit(threads_started).result()
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("other_rows", [0, 1])
def test_a_call_is_not_steered_by_one_that_another_thread_makes(other_rows, monkeypatch):
    plain, x = nn.Linear(640, 512), torch.randn(1, 640)
    model = ct.accelerate(copy.deepcopy(plain), everywhere=True)
    switch = vars(model)["_cubelet"]

    def interrupt(layer):  # once this call has chosen its way
        monkeypatch.undo()
        with torch.no_grad():
            model(x[:other_rows])
        return False

    model(x)
    monkeypatch.setattr(switch, "is_patched", interrupt)
    result = model(x)
    assert switch.is_patched is not interrupt
    assert result.requires_grad
    assert_close(result, plain(x), atol=1e-5, rtol=1e-5)


def test_input_that_pytorch_refuses_gets_its_error_on_the_cpu():
    model = ct.accelerate(nn.Linear(640, 512)).requires_grad_(False)
    with pytest.raises(RuntimeError, match="device"):
        model(torch.empty(1, 640, device="meta"))
    with pytest.raises(TypeError, match="must be Tensor"):
        model(None)


def test_by_default_a_gpu_takes_what_runs_on_group_mma(cuda):
    model, x = ct.accelerate(nn.Linear(64, 64)).cuda(), torch.randn(8, 64, device="cuda")
    has_group_mma = cuda.target.supports(cl.hardware.Feature.GROUP_MMA)
    assert torch.equal(model(x), nn.functional.linear(x, model.weight, model.bias))
    assert ("in f32" if has_group_mma else "group MMA") in ct.coverage(model)[""]
    with torch.autocast("cuda", torch.bfloat16):
        assert ("cubelet::linear" in ranges(model, x)) == has_group_mma
    assert (ct.coverage(model) == {}) == has_group_mma


def test_a_layer_that_was_left_follows_the_switch_for_tf32(monkeypatch):
    rules = sys.modules["cubelet.torch.rules"]
    monkeypatch.setattr(
        rules, "_device_or_type_objection", lambda *_: rules.AS_F32
    )  # as on an H100
    model, x = ct.accelerate(nn.Linear(3, 2)), torch.ones(2, 3)
    switch = torch.backends.cuda.matmul
    before = switch.fp32_precision
    try:
        for is_allowed in False, False, True, True, False:
            switch.fp32_precision = "tf32" if is_allowed else "ieee"
            assert ("cubelet" in model(x).grad_fn.name()) == is_allowed != bool(ct.coverage(model))
    finally:
        switch.fp32_precision = before


def test_by_default_only_dense_channels_last_convolutions_are_taken(place, monkeypatch):
    monkeypatch.setattr("cubelet.torch.rules._device_or_type_objection", lambda *_: None)
    layers = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Conv2d(2, 2, 1, groups=2)).to(place).double()
    model, x = ct.accelerate(layers), torch.randn(1, 2, 3, 3, device=place).double()
    for _ in "before a call", "after one":
        left = ct.coverage(model)
        assert "channels-last" in left["0"] and "in groups" in left["1"]
        expected = model(x)
    assert_close(model(x.to(memory_format=torch.channels_last)), expected)
    assert [*ct.coverage(model)] == ["1"]
    patches = ct.accelerate(nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Conv2d(3, 8, 4, 2)))
    assert [*ct.coverage(patches)] == ["1"]  # but for those that cut an image into patches


def test_a_warm_layer_follows_each_change(place):
    layer = ct.accelerate(nn.Linear(8, 8, device=place, dtype=torch.bfloat16), everywhere=True)
    x, twos = (torch.full(size, 2.0, device=place).bfloat16() for size in [(2, 8), (8, 8)])
    layer.weight, layer.bias = nn.Parameter(twos / 2), None

    def results(call=layer, x=x):
        with torch.no_grad():
            return {value for _ in range(3) for value in call(x).flatten().tolist()}

    assert results() == {16} and layer(x).requires_grad
    assert results(x=x._neg_view()) == {-16}
    if place == "cpu":  # on a GPU, PyTorch has no sparse product in bf16
        assert results(x=x.to_sparse()) == {16} == results()
    layer.weight = nn.Parameter(twos)
    assert results() == {32}
    copied = copy.copy(layer)
    copied._parameters = {"weight": nn.Parameter(2 * twos), "bias": None}
    assert results(copied) == {64} and results() == {32}
    vars(layer)["weight"] = 3 * twos
    assert results() == {96} and ct.coverage(layer) == {}


def on_duals(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))))


def per_sample_gradients(model, x):
    def loss(parameters, item):
        return torch.func.functional_call(model, parameters, item).square().sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def on_a_subclass(model, x):
    return model(TwoTensor(x, 2 * x)).b


NOT_OURS = {
    "torch.func": per_sample_gradients,
    "a transform": lambda model, x: torch.func.jacfwd(model)(x),
    "forward mode": on_duals,
    "a mode": counted,
    "a tracer": lambda model, x: torch.jit.trace(model, x + 1, check_trace=False)(x),
    "input is a TwoTensor": on_a_subclass,
    "empty": lambda model, x: model(x[:0]),
    "on meta": lambda model, x: model.to("meta")(x.to("meta")).shape,
}


@for_each("reason", NOT_OURS)
def test_pytorch_takes_what_is_not_ours(place, reason):
    model, plain, x = pair(place)
    assert_close(NOT_OURS[reason](model, x), NOT_OURS[reason](plain, x))
    left = ct.coverage(model)
    assert [*left] == ["0", "2"] and all(reason in why for why in left.values())


def dual_gradient(model, x):
    y = model(x := x.clone().requires_grad_())
    with forward_ad.dual_level():
        found = torch.autograd.grad(y, [x, model[0].weight], forward_ad.make_dual(y * 2, y * 3))
        return [tuple(forward_ad.unpack_dual(each)) for each in found]


def mapped_gradients(model, x):
    y = model(x)
    gradient = functools.partial(torch.autograd.grad, y, [*model.parameters()])
    return torch.vmap(gradient)(torch.stack([y, y + 1]).detach())


def checkpointed(model, x):
    return torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), model[0].weight)


def parametrised(model, x):
    nn.utils.parametrizations.weight_norm(model[2])
    return model(x)


def with_other_weights(model, x):
    doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
    return torch.func.functional_call(model, doubled, x)


@for_each(
    "use",
    [
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model, x: torch.autograd.functional.hessian(
            lambda x: model(x).sum(), x, vectorize=True
        ),
        dual_gradient,
        mapped_gradients,
        checkpointed,
        parametrised,
        with_other_weights,
    ],
)
def test_other_uses_keep_cubelet(place, use):
    model, plain, x = pair(place)
    assert_close(use(model, x), use(plain, x))
    assert ct.coverage(model) == {} and runs_on_cubelet(model, x)


def test_weights_that_become_a_subclass():
    model, plain, x = pair()
    weight = model[2].weight.detach()
    model[2].weight = nn.Parameter(TwoTensor(weight, weight.clone()))
    assert ct.coverage(model) == {"2": "its weight is a TwoTensor, which is no plain tensor"}
    assert_close(model(x).a, plain(x))
    assert [*ct.coverage(model)] == ["2"]


def test_a_subclass_keeps_its_functions_under_a_default_device():
    class Answering(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function

    layer, x = pair()[0][2], torch.ones(3).as_subclass(Answering)
    with torch.device("cpu"):
        assert layer(x) is nn.functional.linear


def test_sparse_and_nested_inputs():
    model, plain, x = pair()
    rows = x[:, 0, :3]
    assert_close(model[2](rows.to_sparse()), plain[2](rows))
    assert "sparse" in ct.coverage(model[2])[""]
    nested = torch.nested.nested_tensor([rows, rows[:1]], layout=torch.jagged)
    assert_close(model[2](nested).values(), plain[2](nested).values())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):  # PyTorch's own error
        model[2](x[0])


def test_a_layer_that_cubelet_cannot_run(monkeypatch):
    def refuse(*_, **__):
        raise cl.UnsupportedError("no compiler")

    monkeypatch.setattr(ops, "matmul", refuse)
    plain, x = nn.Linear(11, 13), torch.ones(17, 11)
    model = ct.accelerate(copy.deepcopy(plain), everywhere=True)
    assert torch.equal(model(x), plain(x))
    assert ct.coverage(model) == {"": "Cubelet could not run it: no compiler"}


@pytest.fixture
def mesh():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_tensor_parallel_layers_are_left(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model, plain, x = pair()
    assert_close(parallelize_module(model, mesh, {"2": ColwiseParallel()})(x), plain(x))
    assert ct.coverage(model) == {"2": "its weight is a DTensor, which is no plain tensor"}


@for_each("is_sharded_first", [False, True])
def test_sharded_layers_are_taken(mesh, is_sharded_first):
    from torch.distributed.fsdp import fully_shard

    model, plain, x = pair()
    model = copy.deepcopy(plain) if is_sharded_first else model
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    if is_sharded_first:
        ct.accelerate(model, everywhere=True)
    for each in model, plain:
        each(x).sum().backward()
    assert_close(model[2].weight.grad.to_local(), plain[2].weight.grad)
    assert runs_on_cubelet(model, x) and ct.coverage(model) == {}


def hook(layer):
    """As Hugging Face's `accelerate` does to offload a layer."""
    layer._old_forward, layer._hf_hook = layer.forward, object()
    layer.forward = functools.partial(lambda layer, x: layer._old_forward(x), layer)


def test_offload_hooks_on_either_side():
    model, plain, x = pair()
    expected = plain(x)
    for each in model, plain:
        hook(each[0]), hook(each[2])
    for each in model, ct.accelerate(plain, everywhere=True):
        assert_close(each(x), expected)
        assert runs_on_cubelet(each, x) and ct.coverage(each) == {}


def test_coverage_names_each_layer_that_cannot_be_switched():
    class Own(nn.Linear):
        def forward(self, x):
            return x

    class Reader(nn.ModuleDict):
        def forward(self, x):
            return self.called(x) @ self.read.weight

    model = Reader({name: nn.Linear(3, 3) for name in ("called", "read", "patched")})
    model.update({"own": Own(1, 1), "both": nn.Bilinear(1, 1, 1)})
    model.patched.forward = torch.neg
    ct.accelerate(model.double(), everywhere=True)(torch.ones(2, 3).double())
    words = {
        "read": "no eager call",
        "patched": "replaced",
        "own": "of its own",
        "both": "no Bilinear",
    }
    left = ct.coverage(model)
    assert left.keys() == words.keys() and all(words[name] in left[name] for name in words)
    assert model.patched.forward is torch.neg
    model.called.__class__ = Own
    assert model.called("as given") == "as given" and "of its own" in ct.coverage(model)["called"]


def test_layers_that_a_fused_encoder_never_calls():
    encoder = nn.TransformerEncoderLayer(4, 2, 2, batch_first=True).eval()
    with torch.no_grad():
        ct.accelerate(encoder, everywhere=True)(torch.ones(1, 2, 4))
    assert "no eager call" in ct.coverage(encoder)["linear1"]


def test_tools_that_match_a_layers_class():
    model, plain, x = pair()
    quantise = functools.partial(torch.ao.quantization.quantize_dynamic, qconfig_spec={nn.Linear})
    ours, theirs = (quantise(each[2:].float()) for each in (model, plain))
    assert type(ours[0]) is type(theirs[0]) is not nn.Linear
    assert_close(ours(x[..., :3].float()), theirs(x[..., :3].float()))


def test_the_linear_layer_of_gpt2():
    plain = pytest.importorskip("transformers.pytorch_utils").Conv1D(2, 3).double()
    model, x = ct.accelerate(copy.deepcopy(plain), everywhere=True), pair()[2][..., :3].clone()
    assert "cubelet::matmul" in ranges(model, x) and counted(model, x) == counted(plain, x)
    results = model(x=x), plain(x)
    assert_close(
        *(
            (y, *torch.autograd.grad(y.sum(), m.weight))
            for y, m in zip(results, (model, plain), strict=True)
        )
    )


def test_scripting():
    model, plain, x = pair()
    assert_close(torch.jit.script(model)(x), plain(x))
    assert runs_on_cubelet(model, x)


@for_each("is_strict", [False, True])
def test_an_export_holds_the_operators_of_the_layers_that_are_taken(place, is_strict):
    model, plain, x = pair(place)
    ct.accelerate(model[0])
    program = torch.export.export(model, (x,), strict=is_strict)
    targets = {str(node.target) for node in program.graph.nodes}
    assert {"aten.conv1d.default", "cubelet.linear.default"} <= targets
    assert program.state_dict.keys() == plain.state_dict().keys()
    assert_close(program.module()(x), plain(x))


def test_compiled_layers_share_one_graph_and_leave_transforms_to_pytorch():
    (model, plain, x), graphs = pair(), []
    other = copy.deepcopy(model)
    nn.init.zeros_(other[2].weight)
    torch._dynamo.reset()
    compile = functools.partial(
        torch.compile, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    call = compile(lambda model, x: model(x))
    assert_close([call(model, x), call(other, x)], [plain(x), other(x)])
    assert len(graphs) == 1 and "cubelet.linear" in graphs[0].code
    gradients = [torch.func.grad(lambda x, f=f: f(x).sum()) for f in (model, plain)]
    assert_close(compile(gradients[0])(x), gradients[1](x))


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@for_each("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate):
    model, plain, x = pair()
    copied = duplicate(model)
    nn.init.zeros_(model[2].weight)
    assert_close(copied(x), plain(x))
    assert runs_on_cubelet(copied, x) and ct.coverage(copied) == {}


@for_each("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel])
@for_each("outlives", [False, True])
def test_a_shallow_copy_runs_on_its_own_weights(duplicate, outlives):
    layer, x = pair()[0][2], torch.ones(2, 3, dtype=torch.float64)
    copied, before = duplicate(layer), layer(x)
    copied._parameters = {name: 2 * value for name, value in layer.named_parameters()}
    assert_close(layer(x), before)
    if outlives:
        del layer
    assert_close([copied.forward(x), copied(x), copied(x)], [2 * before] * 3)


def test_a_deleted_model_is_freed_at_once():
    model, _, x = pair()
    model(x)
    gc.collect()  # what compiling has left
    model(x)
    weight = weakref.ref(model[2].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_autocast_casts_a_weight_once_in_each_region(place):
    layer = ct.accelerate(nn.Linear(8, 8, bias=False).to(place), everywhere=True)
    x, casts = torch.ones(2, 8, device=place, requires_grad=True), []
    for value in 1, 2:
        layer.weight.data.fill_(value)  # which no version counter sees
        with torch.autocast(place, torch.bfloat16):
            with torch.no_grad():
                layer(x)
            results = [layer(x), layer(x), checkpoint(layer, x, use_reentrant=False)]
        first, second = (y.grad_fn.saved_tensors[1] for y in results[:2])
        assert first is second and (torch.stack(results) == 8 * value).all()
        assert (torch.autograd.grad(sum(results).sum(), layer.weight)[0] == 6).all()
        casts.append(weakref.ref(first))
    del results, first, second
    gc.collect()
    assert not any(cast() is not None for cast in casts)
    with torch.inference_mode(), torch.autocast(place, torch.bfloat16):
        assert (layer(x) == 16).all()
