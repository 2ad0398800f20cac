"""`cubelet bench rows`: norms, losses, scans and sorts, beside a copy and beside PyTorch."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.bench.pairs import Pair, TorchBench, time_pairs
from cubelet.cli.options import (
    DeviceOption,
    ThreadsOption,
    chosen_device,
    console,
    limited_threads,
    listed,
    one_of,
    shrink_option,
)

_VOCABULARY = 128256
_SHRINK_ON_A_CPU = 32
_MOST_SWEPT = 2**28  # elements


class _Bench(TorchBench):
    def __init__(self, device: cl.Device, shrink: int, compiles: bool) -> None:
        super().__init__(device, shrink)
        import torch._functorch.config

        import cubelet.torch

        torch._functorch.config.donated_buffer = False  # a backward pass is timed many times
        self.ours, self.functional = cubelet.torch, torch.nn.functional
        self.compiles = compiles

    def labels(self, count: int, classes: int) -> Any:
        return self.torch.randint(classes, (count,), device=self.place)

    def peer(self, function: Any) -> tuple[str, Any]:
        if self.compiles:
            return "torch.compile", self.torch.compile(function, dynamic=False)
        return "PyTorch", function

    def beside_copy(self, work: str, ours: Any, moved_bytes: int) -> Pair:
        """The copy moves as many bytes, so the ratio is our share of its rate."""
        source = self.random(max(moved_bytes // 8, 1), dtype=self.torch.float32)
        return work, "a copy", ours, partial(self.torch.empty_like(source).copy_, source)

    def both_ways(
        self, work: str, ours: Any, theirs: Any, inputs: list[Any], moved: tuple[int, int]
    ) -> Iterator[Pair]:
        """`moved` has the bytes that the forward pass must move, and then the backward."""
        name, theirs = self.peer(theirs)
        inputs = [x.requires_grad_() for x in inputs]
        results = [_as_tuple(f(*inputs)) for f in (ours, theirs)]
        grads = [self.torch.randn_like(x) for x in results[0]]
        forwards = [partial(f, *inputs) for f in (ours, theirs)]
        backwards = [
            partial(self.torch.autograd.grad, x, inputs, grads, retain_graph=True) for x in results
        ]
        for way, (own, peer), size in zip(
            ("forward", "backward"), (forwards, backwards), moved, strict=True
        ):
            _require_near(f"{work}, {way}", own(), peer())
            yield self.beside_copy(f"{work}, {way}", own, size)
            yield f"{work}, {way}", name, own, peer


def _as_tuple(found: Any) -> tuple[Any, ...]:
    return tuple(found) if isinstance(found, (tuple, list)) else (found,)


def _require_near(work: str, ours: Any, theirs: Any) -> None:
    for actual, expected in zip(_as_tuple(ours), _as_tuple(theirs), strict=True):
        timing.require_near(work, actual, expected, 2e-2 if actual.itemsize == 2 else 1e-3)


def _name(x: Any) -> str:
    return f"{cl.dtype(x.dtype).name} {'x'.join(map(str, x.shape))}"


def _norms(bench: _Bench, count: int = 32768, width: int = 4096) -> Iterator[Pair]:
    for name, vectors in ("rms_norm", 1), ("layer_norm", 2):
        x = bench.random(bench.shrunk(count), width)
        ours, theirs = (
            lambda x, *rest, f=f: f(x, (width,), *rest, eps=1e-5)
            for f in (getattr(bench.ours, name), getattr(bench.functional, name))
        )
        inputs = [x, *(bench.random(width) for _ in range(vectors))]
        moved = 2 * x.nbytes, 3 * x.nbytes
        yield from bench.both_ways(f"{name}, {_name(x)}", ours, theirs, inputs, moved)


def _elementwise(bench: _Bench) -> Iterator[Pair]:
    def swiglu(gate: Any, up: Any) -> Any:
        return bench.functional.silu(gate) * up

    gate, up = (bench.random(bench.shrunk(32768), 4096) for _ in range(2))
    work, moved = f"swiglu, {_name(gate)}", (3 * gate.nbytes, 5 * gate.nbytes)
    yield from bench.both_ways(work, bench.ours.swiglu, swiglu, [gate, up], moved)

    def rope(*inputs: Any) -> Any:
        return [x * cos + bench.torch.cat([-x[..., 64:], x[..., :64]], -1) * sin for x in inputs]

    length = bench.shrunk(4096)
    q, k = (bench.random(8, length, heads, 128).transpose(1, 2) for heads in (32, 8))
    cos, sin = bench.random(length, 128), bench.random(length, 128)
    ours, size = partial(bench.ours.rope, cos=cos, sin=sin), 2 * (q.nbytes + k.nbytes)
    yield from bench.both_ways(f"rope, {_name(q)}", ours, rope, [q, k], (size, size))


def _losses(bench: _Bench) -> Iterator[Pair]:
    x = bench.random(bench.shrunk(8192), _VOCABULARY)
    labels = bench.labels(*x.shape)
    ours, theirs = (partial(m.cross_entropy, target=labels) for m in (bench.ours, bench.functional))
    moved = x.nbytes, 2 * x.nbytes
    yield from bench.both_ways(f"cross_entropy, {_name(x)}", ours, theirs, [x], moved)


def _linear(bench: _Bench) -> Iterator[Pair]:
    count, classes, depth = bench.shrunk(8192), bench.shrunk(_VOCABULARY), 2048
    inputs = [bench.random(count, depth), bench.random(classes, depth) * depth**-0.5]
    inputs, labels = [x.requires_grad_() for x in inputs], bench.labels(count, classes)
    name, theirs = bench.peer(lambda x, w: bench.functional.cross_entropy(x @ w.T, labels))

    def step(loss_of: Any) -> Any:
        return (loss := loss_of(*inputs)), *bench.torch.autograd.grad(loss, inputs)

    steps = [
        partial(step, f) for f in (partial(bench.ours.linear_cross_entropy, labels=labels), theirs)
    ]
    work = f"linear_cross_entropy, {count}x{classes}x{depth}, both ways"
    _require_near(work, steps[0](), steps[1]())
    if bench.is_gpu:
        own, peer = (_peak_bytes(bench, call) / 2**20 for call in steps)
        console.print(f"{work}: at most {own:.0f} MiB beyond its inputs, and {name} {peer:.0f} MiB")
    yield work, name, steps[0], steps[1]


def _peak_bytes(bench: _Bench, call: Callable[[], Any]) -> int:
    cuda = bench.torch.cuda
    cuda.reset_peak_memory_stats(bench.place)
    before = cuda.memory_allocated(bench.place)
    call()
    return int(cuda.max_memory_allocated(bench.place) - before)


def _scans(bench: _Bench) -> Iterator[Pair]:
    x = bench.random(bench.shrunk(2**27), dtype=bench.torch.float32)
    work, ours = f"cumsum, {_name(x)}", partial(ops.cumsum, x)
    _require_near(work, ours(), x.double().cumsum(0))
    yield bench.beside_copy(work, ours, 2 * x.nbytes)
    yield work, "PyTorch", ours, partial(x.cumsum, 0)


def _sorts(bench: _Bench) -> Iterator[Pair]:
    x = bench.random(bench.shrunk(2**27), dtype=bench.torch.float32)
    for name, expected in zip(("sort", "argsort"), x.sort(stable=True), strict=True):
        work, ours = f"{name}, {_name(x)}", partial(getattr(ops, name), x)
        _require_equal(work, ours(), expected)
        if bench.is_gpu:
            yield work, "PyTorch", ours, getattr(x, name)
        else:
            yield work, "NumPy", ours, partial(getattr(np, name), x.numpy())
    logits = bench.random(64, _VOCABULARY, dtype=bench.torch.float32)
    work, ours = f"topk of 50, {_name(logits)}", partial(ops.topk, logits, 50)
    (values, positions), expected = ours(), logits.topk(50).values
    _require_equal(work, values, expected)
    _require_equal(work, logits.gather(1, positions), expected)
    yield work, "PyTorch", ours, partial(logits.topk, 50)


def _require_equal(work: str, actual: Any, expected: Any) -> None:
    if not actual.equal(expected):
        raise cl.Error(f"{work}: the result is wrong")


def _sweep(bench: _Bench, count: int, seed: int) -> Iterator[Pair]:
    """Sums, maxima and softmaxes, with log-uniform sizes and any axis of two or three."""
    rng, torch = random.Random(seed), bench.torch
    for _ in range(count):
        bits = math.log2(bench.shrunk(_MOST_SWEPT)) - rng.uniform(0, 8)
        shares = [rng.expovariate(1) for _ in range(rng.choice([2, 3]))]
        shape = [max(round(2 ** (bits * share / sum(shares))), 2) for share in shares]
        x = bench.random(*shape, dtype=rng.choice([torch.float32, torch.bfloat16]))
        name, axis = rng.choice(["sum", "max", "softmax"]), rng.randrange(x.ndim)
        work, ours = f"{name}, {_name(x)}, axis {axis}", partial(getattr(ops, name), x, axis)
        peer = getattr(torch, "amax" if name == "max" else name)
        _require_near(work, ours(), peer(x.double(), axis))
        yield work, "PyTorch", ours, partial(peer, x, axis)


_PARTS = {
    "norms": _norms, "elementwise": _elementwise, "losses": _losses, "linear": _linear,
    "scans": _scans, "sorts": _sorts,
}  # fmt: skip
_NAMES = *_PARTS, "sweep"


def rows(
    device: DeviceOption = None,
    threads: ThreadsOption = 1,
    only: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(_NAMES)}.")] = None,
    shrink: Annotated[int | None, shrink_option(_SHRINK_ON_A_CPU)] = None,
    compiles: Annotated[
        bool | None,
        typer.Option(
            "--compile/--eager",
            help="The peer of PyTorch's operators.",
            show_default="compiled on a GPU",
        ),
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="Cases in the random sweep.")] = 60,
    seed: Annotated[int, typer.Option(help="Of the random sweep.")] = 0,
) -> None:
    """Time norms, losses, scans, sorts and random reductions, beside a copy and PyTorch."""
    names = listed(only, partial(one_of, "--only", _NAMES)) or _NAMES
    with chosen_device(device) as chosen:
        is_gpu = not chosen.uses_host_memory
        shrink = shrink or (1 if is_gpu else _SHRINK_ON_A_CPU)
        bench = _Bench(chosen, shrink, is_gpu if compiles is None else compiles)
        # Waking autograd's thread could take longer than a kernel, and leave the GPU idle.
        on_this_thread = bench.torch.autograd.set_multithreading_enabled(False)
        with on_this_thread, limited_threads(threads):  # now that PyTorch's threads are there
            for name in names:
                is_sweep = name == "sweep"
                ratios = time_pairs(
                    bench, name, _sweep(bench, count, seed) if is_sweep else _PARTS[name](bench)
                )
                if is_sweep:
                    console.print(timing.spread(ratios))
