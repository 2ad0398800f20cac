"""`cubelet bench launch`: the host's time for one warm call."""

import importlib.util
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, TypeAlias

import numpy as np
import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import progress, timing
from cubelet.cli.options import DeviceOption, chosen_device, listed, one_of
from cubelet.jit.tuning.benchmark import Benchmark

_Rows: TypeAlias = Iterator[tuple[str, str, Benchmark]]  # the work, its peer and their times

_CHAINED_LAYERS = 20  # so that starting autograd's engine is a small part of a backward pass
_LENGTHS, _WARMING_LENGTHS = range(512, 1024), 64


@cl.kernel
def add(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor) -> None:
    i = cl.ABSOLUTE_POS
    out[i] = a[i] + b[i]


@cl.kernel
def multiply(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor) -> None:
    i = cl.ABSOLUTE_POS
    out[i] = a[i] * b[i]


class _Tensors:
    """Random operands, so small that the device keeps up with the host."""

    def __init__(self, device: cl.Device) -> None:
        self.is_gpu = not device.uses_host_memory
        self.torch = torch = timing.cuda_torch() if self.is_gpu else timing.pytorch()
        self.place = timing.torch_place(device)
        self.dtype = torch.bfloat16 if self.is_gpu else torch.float32
        self.width = 128 if self.is_gpu else 16

    def normal(self, *shape: int) -> Any:
        return self.torch.randn(shape, dtype=self.dtype, device=self.place)


def _require_agreement(work: str, ours: Any, theirs: Any) -> None:
    for actual, expected in zip(ours, theirs, strict=True):
        timing.require_near(work, actual, expected, 2**-5)


def _compared(work: str, name: str, ours: Callable[[], Any], peer: Callable[[], Any]) -> _Rows:
    _require_agreement(work, [ours()], [peer()])
    yield work, name, timing.compare_on_host(ours, peer)


def _launch_on_numpy() -> _Rows:
    a, b, out = (np.random.default_rng().random(100, np.float32) for _ in range(3))
    add.over(100)(a, b, out)
    timing.require_close("add", out, a + b, 0)
    times = timing.compare_on_host(lambda: add.over(100)(a, b, out), lambda: np.add(a, b, out=out))
    yield "A launch with three arrays", "np.add", times


def _launch(tensors: _Tensors) -> _Rows:
    torch = tensors.torch
    a, b, out = (torch.randn(100, device=tensors.place) for _ in range(3))
    add.over(100)(a, b, out)
    timing.require_close("add", out.cpu().numpy(), (a + b).cpu().numpy(), 0)
    peers = {
        "torch.add": lambda: torch.add(a, b),
        "torch.add, with out": lambda: torch.add(a, b, out=out),
    }
    if tensors.is_gpu:
        triton_add = timing.triton_peers().add
        peers["Triton"] = lambda: triton_add[1,](a, b, out, 100, 128)
    for name, peer in peers.items():
        times = timing.compare_on_host(lambda: add.over(100)(a, b, out), peer)
        yield "A launch with three tensors", name, times


def _matmul(tensors: _Tensors) -> _Rows:
    torch, x = tensors.torch, tensors.normal(tensors.width, tensors.width)
    yield from _compared(
        "ops.matmul", "torch.matmul", lambda: ops.matmul(x, x), lambda: torch.matmul(x, x)
    )


def _new_lengths(tensors: _Tensors) -> _Rows:
    """A layer's tokens, and the keys of one query's two products in attention."""
    width, heads, depth = (1024, 32, 128) if tensors.is_gpu else (tensors.width, 2, tensors.width)
    rows, weight = tensors.normal(_LENGTHS.stop, width), tensors.normal(width, width).T
    query, cache = (
        tensors.normal(1, heads, 1, depth),
        tensors.normal(1, heads, _LENGTHS.stop, depth),
    )
    yield from _at_each_length(tensors, "M", lambda n: (rows[:n], weight))
    yield from _at_each_length(tensors, "N, batched", lambda n: (query, cache[:, :, :n].mT))
    yield from _at_each_length(
        tensors, "K, batched", lambda n: (tensors.normal(1, heads, 1, n), cache[:, :, :n])
    )


def _at_each_length(tensors: _Tensors, axis: str, operands: Callable[[int], Any]) -> _Rows:
    """Each length is met once. Those before the timed ones load the kernels of both sides."""
    work, times = f"ops.matmul at a new {axis}", []
    for length in random.Random(0).sample(_LENGTHS, len(_LENGTHS)):
        (a, b), results, seconds = operands(length), [], []
        for matmul in ops.matmul, tensors.torch.matmul:
            start = time.perf_counter()
            results.append(matmul(a, b))
            seconds.append(time.perf_counter() - start)
        times.append(seconds)
        if len(times) % _WARMING_LENGTHS == 0:
            _require_agreement(f"{work} of {length}", results[:1], results[1:])
    ours, theirs = map(statistics.median, zip(*times[_WARMING_LENGTHS:], strict=True))
    yield work, "torch.matmul", Benchmark(ours, theirs, theirs / ours)


def _linear(tensors: _Tensors) -> _Rows:
    from cubelet.torch import linear

    peer, n = tensors.torch.nn.functional.linear, tensors.width
    x, weight, bias = tensors.normal(n, n), tensors.normal(n, n), tensors.normal(n)
    for work, operands in ("linear", (x, weight)), ("linear with a bias", (x, weight, bias)):
        yield from _compared(work, "F.linear", partial(linear, *operands), partial(peer, *operands))


def _conv(tensors: _Tensors) -> _Rows:
    from cubelet.torch import conv

    torch, channels = tensors.torch, tensors.width // 2
    torch.backends.cudnn.benchmark = True
    x = tensors.normal(1, 8, 8, channels).permute(0, 3, 1, 2)
    weight = tensors.normal(channels, 3, 3, channels).permute(0, 3, 1, 2)
    calls = (partial(f, x, weight, None, 1, 1) for f in (conv, torch.nn.functional.conv2d))
    yield from _compared("conv", "F.conv2d", *calls)


def _training(tensors: _Tensors) -> _Rows:
    from cubelet.torch import linear

    torch, n = tensors.torch, tensors.width
    x, grad = tensors.normal(n, n).requires_grad_(), tensors.normal(n, n)
    weights = [(tensors.normal(n, n) / n**0.5).requires_grad_() for _ in range(_CHAINED_LAYERS)]
    biases = [tensors.normal(n).requires_grad_() for _ in weights]

    def step(layer: Callable[..., Any], biases: list[Any]) -> Any:
        y = x
        for weight, bias in zip(weights, biases or [None] * len(weights), strict=True):
            y = layer(y, weight, bias)
        return torch.autograd.grad(y, [x, *weights, *biases], grad)

    for work, used in ("linear", []), ("linear with a bias", biases):
        steps = (partial(step, f, used) for f in (linear, torch.nn.functional.linear))
        yield from _chained(work, "F.linear", *steps)


def _chained(work: str, name: str, ours: Callable[[], Any], peer: Callable[[], Any]) -> _Rows:
    _require_agreement(work, ours(), peer())
    own, theirs, ratio = timing.compare_on_host(ours, peer, calls=3)
    each = Benchmark(own / _CHAINED_LAYERS, (theirs or 0) / _CHAINED_LAYERS, ratio)
    yield f"{work}, forward and backward", name, each


def _attention(tensors: _Tensors) -> _Rows:
    from cubelet.torch import scaled_dot_product_attention

    torch, name = tensors.torch, "F.scaled_dot_product_attention"
    functions = scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
    q, k, v, grad = (tensors.normal(1, 2, tensors.width, tensors.width // 2) for _ in range(4))
    calls = (partial(f, q, k, v, is_causal=True) for f in functions)
    yield from _compared("attention", name, *calls)
    keys, values = ([x.clone().requires_grad_() for _ in range(_CHAINED_LAYERS)] for x in (k, v))

    def step(attend: Callable[..., Any]) -> Any:
        y = q
        for key, value in zip(keys, values, strict=True):
            y = attend(y, key, value, is_causal=True)
        return torch.autograd.grad(y, [*keys, *values], grad)[-2:]

    yield from _chained("attention", name, *(partial(step, f) for f in functions))


def _operator(tensors: _Tensors) -> _Rows:
    from cubelet.torch import operator

    operands = tensors.normal(100), tensors.normal(100)
    calls = (partial(f, *operands) for f in (operator(multiply), tensors.torch.mul))
    yield from _compared("A user's operator", "torch.mul", *calls)


_PARTS = {
    "launch": _launch,
    "matmul": _matmul,
    "lengths": _new_lengths,
    "linear": _linear,
    "conv": _conv,
    "training": _training,
    "attention": _attention,
    "operator": _operator,
}


def launch(
    only: Annotated[
        list[str] | None, typer.Option(help=f"Any of {', '.join(_PARTS)}.", show_default="all")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Time warm calls on small arrays until they return, beside PyTorch, Triton and NumPy."""
    parts = listed(only, partial(one_of, "--only", _PARTS))
    with chosen_device(device) as chosen:
        table = timing.table(f"The host's time for a call on {chosen.description}", "Work", "Peer")
        with progress.filling(table) as add_row:
            for work, peer, times in _rows(chosen, parts):
                add_row(work, peer, *timing.cells(times))


def _rows(device: cl.Device, parts: list[str]) -> _Rows:
    if device.uses_host_memory and not parts:
        yield from _launch_on_numpy()
        if device.target.is_simulated or not importlib.util.find_spec("torch"):
            return
    tensors = _Tensors(device)
    for part in parts or _PARTS:
        yield from _PARTS[part](tensors)
