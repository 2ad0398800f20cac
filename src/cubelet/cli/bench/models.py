"""`cubelet bench models`: whole networks, before and after `cubelet.torch.accelerate`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import typer

import cubelet as cl
from cubelet.cli.bench import progress, timing
from cubelet.cli.options import DeviceOption, chosen_device

_WARM_STEPS = 3
_TOLERANCE = 0.05  # of the norm: bf16 rounds after each of many layers


class _Work(NamedTuple):
    name: str
    model: Any
    step: Callable[[Any], Any]  # of the model, giving what both sides must agree on


def models(
    images: Annotated[int, typer.Option(min=2, help="In a batch of ResNet-50.")] = 128,
    sequences: Annotated[int, typer.Option(min=1, help="In a batch of GPT-2.")] = 8,
    tokens: Annotated[int, typer.Option(min=1, max=1024, help="In a sequence.")] = 1024,
    device: DeviceOption = None,
) -> None:
    """Time a training step of ResNet-50 and a forward pass of GPT-2, beside PyTorch's own.

    The models are those of `transformers`, with random weights: in bf16 on a GPU, and else in f32.
    """
    with chosen_device(device) as chosen:
        if chosen.target.is_shader or chosen.target.is_simulated:
            raise cl.UnsupportedError(f"PyTorch's tensors cannot live on {chosen}")
        is_gpu = not chosen.uses_host_memory
        torch = timing.cuda_torch() if is_gpu else timing.pytorch()
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        place, dtype = timing.torch_place(chosen), torch.bfloat16 if is_gpu else torch.float32
        headers = "Work", "Run", "Our peak memory / PyTorch's"
        table = timing.table(f"Models on {chosen.description}, beside PyTorch", *headers)
        with torch.device(place), progress.filling(table, 3 + 3 * is_gpu) as add_row:
            for work in [_resnet(images, dtype), *_gpt2(sequences, tokens, dtype)]:
                calls = _checked_calls(work)
                peaks = [_peak_bytes(call, work.model) for call in calls] if is_gpu else []
                memory = f"{peaks[0] / peaks[1]:.3f}" if peaks else ""
                add_row(work.name, "eager", memory, *_timed(calls, chosen))
                if is_gpu:
                    graphs = [_captured(call) for call in calls]
                    add_row(work.name, "graph", "", *_timed([x.replay for x in graphs], chosen))


def _timed(calls: list[Callable[[], Any]], device: cl.Device) -> list[str]:
    return timing.cells(timing.compare_checked(*calls, device=device))


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise cl.UnsupportedError(
            "the models need `transformers`, which is not installed"
        ) from None
    return transformers


def _resnet(images: int, dtype: Any) -> _Work:
    torch, library = timing.pytorch(), _transformers()
    model = library.ResNetForImageClassification(library.ResNetConfig(num_labels=1000))
    for name, parameter in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):  # or rounding grows with each block
            torch.nn.init.constant_(parameter, 0.1)
    model = model.to(dtype, memory_format=torch.channels_last).train()
    x = torch.randn(images, 224, 224, 3, dtype=dtype).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (images,))

    def step(model: Any) -> Any:
        parameters, logits = list(model.parameters()), model(x).logits
        gradients = torch.autograd.grad(
            torch.nn.functional.cross_entropy(logits, labels), parameters
        )
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-1e-3)
        return logits.detach()

    return _Work(f"ResNet-50, a step of SGD on {images} images", model, step)


def _gpt2(sequences: int, tokens: int, dtype: Any) -> list[_Work]:
    torch, library = timing.pytorch(), _transformers()
    model = library.GPT2LMHeadModel(library.GPT2Config()).to(dtype).eval()
    ids = torch.randint(model.config.vocab_size, (sequences, tokens))

    def step(model: Any) -> Any:
        with torch.no_grad():
            return model(ids)[0]

    name = f"GPT-2, forward on {sequences}x{tokens} tokens"
    return [
        _Work(name, model, step),
        _Work(f"{name}, less its output layer", model.transformer, step),
    ]


def _checked_calls(work: _Work) -> list[Callable[[], Any]]:
    """Ours, and the peer's."""
    from cubelet.torch import accelerate

    calls: list[Any] = [
        partial(work.step, x) for x in (accelerate(copy.deepcopy(work.model)), work.model)
    ]
    ours, theirs = (call().float() for call in calls)
    if not (error := float((ours - theirs).norm() / theirs.norm())) < _TOLERANCE:
        raise cl.Error(f"{work.name}: the results differ by {error:.2g} of their norm")
    return calls


def _peak_bytes(call: Callable[[], Any], model: Any) -> int:
    """The model's own, and the most that a warm step adds."""
    cuda = timing.pytorch().cuda
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    call()
    return int(cuda.max_memory_allocated() - before + sum(x.nbytes for x in model.parameters()))


def _captured(call: Callable[[], Any]) -> Any:
    cuda = timing.pytorch().cuda
    graph, stream = cuda.CUDAGraph(), cuda.Stream()
    cuda.synchronize()
    with cuda.stream(stream):
        for _ in range(_WARM_STEPS):
            call()
    with cuda.graph(graph, stream=stream):
        call()
    return graph
