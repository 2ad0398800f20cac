"""Times derived backward passes beside PyTorch's, and products inside `jax.jit` beside JAX's."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import cubelet as cl
from cubelet.cli.bench import progress, report, timing
from cubelet.cli.bench.gradients import ours
from cubelet.cli.bench.pairs import TorchBench
from cubelet.cli.options import DeviceOption, chosen_device, listed, one_of, shrink_option
from cubelet.jit.tuning.benchmark import Benchmark

_Row = tuple[str, str, Benchmark]  # with the work and the peer's name
_SHRINK_ON_A_CPU = 16
_JAX_CALLS = 20  # between two waits for the device


def _backward(
    device: cl.Device, work: str, operator: Any, theirs: Any, shapes: Any, compiles: bool
) -> _Row:
    """Through autograd on both sides, with the gradients of all inputs."""
    bench = TorchBench(device, shrink=1)
    torch, is_gpu = bench.torch, bench.is_gpu
    # A backward pass is timed many times.
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    inputs = [bench.random(*shape).requires_grad_() for shape in shapes]
    peer = torch.compile(theirs, dynamic=False) if compiles and is_gpu else theirs
    results = operator(*inputs), peer(*inputs)
    grad = torch.randn_like(results[0])
    own, other = (partial(torch.autograd.grad, x, inputs, grad, retain_graph=True) for x in results)
    for actual, expected in zip(own(), other(), strict=True):
        timing.require_near(work, actual, expected, 2e-2 if is_gpu else 1e-3)
    name = "PyTorch" if peer is theirs else "torch.compile"
    # Waking autograd's thread could take longer than a kernel, and leave the GPU idle.
    with torch.autograd.set_multithreading_enabled(False):
        return work, name, timing.compare_checked(own, other, device=device)


def _derived(kernel: cl.Kernel, **options: Any) -> Any:
    timing.pytorch()
    import cubelet.torch

    return cubelet.torch.operator(kernel, "auto", **options)


def _cubes(shape: Any, tile: Any) -> tuple[int, ...]:
    return tuple(map(cl.ceil_div, shape, tile))[::-1]


def _swiglu(gate: Any, up: Any) -> Any:
    return timing.pytorch().nn.functional.silu(gate) * up


def _gated(device: cl.Device, shrink: int) -> Iterator[_Row]:
    by_tiles = _derived(
        ours.gated_by_tiles, launch=lambda k, gate, up: k.cubes(_cubes(gate.shape, ours.GATED_TILE))
    )
    for rows, columns in (8192, 14336), (20011, 3000):
        shapes = [(rows // shrink, columns // shrink)] * 2
        for way, operator in ("tiles", by_tiles), ("units", _derived(ours.gated_by_units)):
            work = f"Gated activation by {way}, {_name(shapes[0])}"
            yield _backward(device, work, operator, _swiglu, shapes, compiles=True)


def _norm(device: cl.Device, shrink: int) -> Iterator[_Row]:
    operator = _derived(ours.rms_norm, launch=lambda k, x, *_: k.cubes(x.shape[0]))
    rms_norm = timing.pytorch().nn.functional.rms_norm
    for rows, width in (32768, 4096), (131072, 768), (16001, 5000), (8192, 16384):
        shapes = (rows // shrink, width), (width,)
        own = partial(operator, width=width)
        theirs = lambda x, weight, width=width: rms_norm(x, (width,), weight, 1e-5)  # noqa: E731
        yield _backward(device, f"RMS norm, {_name(shapes[0])}", own, theirs, shapes, compiles=True)


def _matmul(device: cl.Device, shrink: int) -> Iterator[_Row]:
    operator = _derived(
        ours.matmul,
        allocate=lambda a, b, _: a.new_empty(a.shape[0], b.shape[1]),
        launch=lambda k, a, b, _: k.cubes(_cubes((a.shape[0], b.shape[1]), (128, 256))),
    )
    torch = timing.pytorch()
    for *sizes, is_gated in (
        (4096, 4096, 4096, False), (8192, 8192, 8192, False), (5000, 11008, 3000, False),
        (4096, 4096, 4096, True),
    ):  # fmt: skip
        m, n, k = (size // shrink for size in sizes)
        work = f"Matmul{' and SiLU' * is_gated}, {_name((m, n, k))}"
        theirs = (lambda a, b: torch.nn.functional.silu(a @ b)) if is_gated else torch.matmul
        own = partial(operator, is_gated=is_gated)
        yield _backward(device, work, own, theirs, [(m, k), (k, n)], compiles=False)


def _jax(device: cl.Device, shrink: int) -> Iterator[_Row]:
    """XLA keeps its stream to itself, so this times runs of calls on the host's clock."""
    try:
        import jax

        import cubelet.jax
    except ImportError:
        raise cl.UnsupportedError("this peer needs JAX, which is not installed") from None
    kind, ordinal = ("cpu", 0) if device.uses_host_memory else ("cuda", device.dlpack_device[1])
    dtype, rng = "float32" if device.uses_host_memory else "bfloat16", np.random.default_rng(0)

    def run(function: Callable[..., Any], *operands: Any) -> None:
        for _ in range(_JAX_CALLS):
            result = function(*operands)
        result.block_until_ready()

    for side in 4096, 2048:
        values = rng.standard_normal((2, side // shrink, side // shrink), np.float32).astype(dtype)
        a, b = (jax.device_put(x, jax.devices(kind)[ordinal]) for x in values)
        own, other = jax.jit(cubelet.jax.matmul), jax.jit(jax.numpy.matmul)
        work, expected = (
            f"Matmul in jax.jit, {side // shrink}³",
            values[0, :8].astype(float) @ values[1].astype(float),
        )
        timing.require_close(work, np.asarray(own(a, b))[:8], expected, 1e-2, atol=0.1)
        run(other, a, b)
        found = timing.compare_on_host(partial(run, own, a, b), partial(run, other, a, b), calls=1)
        seconds = found.seconds / _JAX_CALLS, (found.peer_seconds or 0) / _JAX_CALLS
        yield work, "jnp.matmul", Benchmark(*seconds, found.ratio)


def _name(shape: Any) -> str:
    return "x".join(map(str, shape))


_PARTS = {"gated": _gated, "norm": _norm, "matmul": _matmul, "jax": _jax}


def gradients(
    device: DeviceOption = None,
    only: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(_PARTS)}.")] = None,
    shrink: Annotated[int | None, shrink_option(_SHRINK_ON_A_CPU)] = None,
) -> None:
    """Time derived backward passes beside PyTorch's, and a matmul inside `jax.jit`."""
    names = listed(only, partial(one_of, "--only", _PARTS)) or _PARTS
    with chosen_device(device) as chosen:
        timing.require_torch_place(chosen)
        shrink = shrink or (_SHRINK_ON_A_CPU if chosen.uses_host_memory else 1)
        table = timing.table(f"Gradients on {chosen.description}", "Work", "Peer")
        with progress.filling(table, show=report.print_unwrapped) as add_row:
            for name in names:
                for work, peer, result in _PARTS[name](chosen, shrink):
                    add_row(work, peer, *timing.cells(result))
