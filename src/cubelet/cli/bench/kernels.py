"""`cubelet bench kernels`: kernels as a user would write them, with bounds checks on."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import cubelet as cl
from cubelet.cli.bench import progress, science, timing
from cubelet.cli.bench.gemm.sizes import parse
from cubelet.cli.bench.report import print_unwrapped
from cubelet.cli.bench.tiles import cases, measuring
from cubelet.cli.demo import apply_gelu, gelu
from cubelet.cli.options import (
    ThreadsOption,
    chosen_device,
    console,
    limited_threads,
    listed,
    one_of,
)

_MOST_ITERATIONS = 256
_PARTS = "units", "tiles", *cases.PARTS


class _Case(NamedTuple):
    work: str
    peer_name: str
    peer: Callable[[], Any]
    ours: Callable[[], Any]
    peer_device: str | None = None


@cl.kernel
def softmax_by_planes(x: cl.Tensor, out: cl.Tensor) -> None:
    row, columns = cl.CUBE_POS, range(cl.UNIT_POS, x.shape[1], cl.CUBE_DIM)
    largest = -math.inf
    for j in columns:
        largest = max(largest, x[row, j])
    largest = cl.plane_max(largest)
    total = 0.0
    for j in columns:
        out[row, j] = weight = cl.exp(x[row, j] - largest)
        total += weight
    total = cl.plane_sum(total)
    for j in columns:
        out[row, j] /= total


@cl.kernel
def softmax_by_units(x: cl.Tensor, out: cl.Tensor) -> None:
    row = cl.ABSOLUTE_POS
    largest, total = max(x[row]), 0.0
    for j in range(x.shape[1]):
        out[row, j] = weight = cl.exp(x[row, j] - largest)
        total += weight
    for j in range(x.shape[1]):
        out[row, j] /= total


def escape_time(real: Any, imaginary: Any) -> Any:
    x = y = real - real
    count = 0
    while count < _MOST_ITERATIONS and x * x + y * y <= 4:
        x, y = x * x - y * y + real, (x + x) * y + imaginary
        count += 1
    return count


_escape_time = cl.func(escape_time)


@cl.kernel
def mandelbrot(reals: cl.Tensor, imaginaries: cl.Tensor, out: cl.Tensor) -> None:
    i, j = cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X
    out[i, j] = _escape_time(reals[j], imaginaries[i])


@cl.kernel
def saxpy(a: float, x: cl.Tensor, y: cl.Tensor, out: cl.Tensor, width: cl.Const[int]) -> None:
    i = cl.ABSOLUTE_POS
    if width > 1:
        x, y, out = x.lines(width), y.lines(width), out.lines(width)
    out[i] = a * x[i] + y[i]


@cl.kernel
def gelu_of_lines(x: cl.Tensor, out: cl.Tensor) -> None:
    out.lines(4)[cl.ABSOLUTE_POS] = gelu(x.lines(4)[cl.ABSOLUTE_POS])


def kernels(
    only: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Any of {', '.join(_PARTS)}. tiles is all but units.", show_default="all"
        ),
    ] = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            help="One or more, such as cuda,vulkan,cpu.", show_default="the fastest present"
        ),
    ] = None,
    threads: ThreadsOption = 1,
    tile: Annotated[
        list[str] | None,
        typer.Option(help="The matmul's tiles, as MxNxK. Repeat it to compare several."),
    ] = None,
    small: Annotated[
        bool, typer.Option("--small", help="Give tile kernels tiny problems, as on a simulator.")
    ] = False,
) -> None:
    """Time user-style kernels beside vendors' libraries, Triton, NumPy, Numba or `ops`."""
    parts = listed(only, partial(one_of, "--only", _PARTS)) or _PARTS
    tiles = tuple(size for text in tile or () for size in _tiles(text))
    # Else NVRTC may find an earlier run's kernel in the driver's cache, and not compile it.
    os.environ.setdefault("CUDA_CACHE_DISABLE", "1")
    for chosen in [chosen_device(name) for name in listed(device, str) or [None]]:
        with chosen, limited_threads(threads):
            if "units" in parts:
                _time_unit_kernels(chosen)
            sizes = cases.sizes_for(chosen.target, small)
            names = [name for name in cases.PARTS if name in parts or "tiles" in parts]
            _time_tile_kernels(
                names, replace(sizes, matmul_tiles=tiles or sizes.matmul_tiles), threads
            )


def _tiles(text: str) -> Iterator[tuple[int, ...]]:
    for size in parse(text):
        if size.batch:
            raise cl.ArgumentError(f"--tile is {text!r}; expected MxNxK")
        yield size[:3]


def _time_tile_kernels(names: list[str], sizes: cases.Sizes, threads: int) -> None:
    with progress.filling(measuring.table(cl.device()), show=print_unwrapped) as add_row:
        for name in names:
            if obstacle := cases.obstacle(name):
                console.print(f"{name} is left out on {cl.device()}: {obstacle}", soft_wrap=True)
                continue
            for case, peers in cases.PARTS[name](sizes):
                with limited_threads(threads):  # of PyTorch too, which the case may have imported
                    for row in measuring.rows(case, peers):
                        add_row(*row)


def _time_unit_kernels(device: cl.Device) -> None:
    table = timing.table(f"Unit kernels on {device.description}", "Work", "Peer")
    on_gpu = _beside_cuda if device.target.is_shader else _streaming
    suites = [_gelu, _softmax, _beside_numba] if device.uses_host_memory else [on_gpu]
    with progress.filling(table) as add_row:
        for case in (case for suite in suites for case in suite()):
            devices = {"device": device, "peer_device": case.peer_device}
            result = timing.compare_checked(case.ours, case.peer, **devices)
            add_row(case.work, case.peer_name, *timing.cells(result))


def _streaming() -> Iterator[_Case]:
    torch, peers, count = timing.cuda_torch(), timing.triton_peers(), 256 << 20
    x, y, out, theirs = torch.randn((4, count), device=timing.torch_place(cl.device()))
    grid = (count // peers.BLOCK,)
    peer_saxpy = partial(peers.saxpy[grid], 2.0, x, y, theirs, count, peers.BLOCK)
    peer_gelu = partial(peers.gelu[grid], x, theirs, count, peers.BLOCK)
    for work, peer, ours in (
        ("saxpy, lines", peer_saxpy, partial(saxpy.over(count // 4), 2.0, x, y, out, 4)),
        ("saxpy, scalars", peer_saxpy, partial(saxpy.over(count), 2.0, x, y, out, 1)),
        ("GELU, lines", peer_gelu, partial(gelu_of_lines.over(count // 4), x, out)),
        ("GELU, scalars", peer_gelu, partial(apply_gelu.over(count), x, out)),
    ):
        out.zero_(), peer(), ours()
        timing.require_close(work, out[::4099].cpu().numpy(), theirs[::4099].cpu().numpy(), 1e-5)
        yield _Case(f"{work}, 256M f32", "Triton", peer, ours)


def _beside_cuda() -> Iterator[_Case]:
    count, random = 256 << 20, np.random.default_rng()
    values = np.resize(random.standard_normal(1_000_003, np.float32), count)
    sides = [
        (cl.asarray(values, place), cl.asarray(values, place), cl.empty(count, device=place))
        for place in (cl.device("cuda"), cl.device())
    ]
    sample = values[::4099].astype(np.float64)
    for work, expected, launch in (
        ("saxpy, lines", 3 * sample, lambda x, y, out: saxpy.over(count // 4)(2.0, x, y, out, 4)),
        ("saxpy, scalars", 3 * sample, lambda x, y, out: saxpy.over(count)(2.0, x, y, out, 1)),
        (
            "GELU, lines",
            gelu(sample, np.tanh),
            lambda x, _, out: gelu_of_lines.over(count // 4)(x, out),
        ),
        ("GELU, scalars", gelu(sample, np.tanh), lambda x, _, out: apply_gelu.over(count)(x, out)),
    ):
        peer, ours = (partial(launch, *side) for side in sides)
        ours()
        picked = cl.empty(len(sample))
        saxpy.over(len(sample))(0.0, *[sides[1][2][::4099]] * 2, picked, 1)
        timing.require_close(work, picked.numpy(), expected, 1e-5)
        yield _Case(f"{work}, 256M f32", "cuda", peer, ours, "cuda")


def _gelu() -> Iterator[_Case]:
    values = np.random.default_rng().standard_normal(1 << 20, np.float32)
    x, out = cl.asarray(values), cl.empty(values.shape)
    run = apply_gelu.over(len(values))
    run(x, out)
    timing.require_close("GELU", out.numpy(), gelu(values.astype(np.float64), np.tanh), 1e-5)
    yield _Case("GELU, 1M f32", "NumPy", lambda: gelu(values, np.tanh), lambda: run(x, out))


def _softmax() -> Iterator[_Case]:
    def in_numpy(x: Any) -> Any:
        weights = np.exp(x - x.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    values = np.random.default_rng().standard_normal((1024, 1000), np.float32)
    x, rows = cl.asarray(values), len(values)
    for who, launch in (
        ("plane", softmax_by_planes[rows, cl.target().plane_dim]),
        ("unit", softmax_by_units.over(rows)),
    ):
        out = cl.zeros(values.shape)
        launch(x, out)
        timing.require_close("softmax", out.numpy(), in_numpy(values.astype(np.float64)), 1e-5)
        work = f"softmax 1024x1000, a {who} for each row"
        yield _Case(work, "NumPy", partial(in_numpy, values), partial(launch, x, out))


def _beside_numba() -> Iterator[_Case]:
    try:
        import numba
    except ImportError:
        console.print("Mandelbrot and other loops are left out: Numba is not installed")
        return
    yield from _mandelbrot(numba)
    yield from (_Case(work, "Numba", peer, ours) for work, peer, ours in science.loops(numba))


def _mandelbrot(numba: Any) -> Iterator[_Case]:
    compiled = numba.njit(escape_time)

    def in_numba(reals: Any, imaginaries: Any, out: Any) -> None:
        for i in range(out.shape[0]):
            for j in range(out.shape[1]):
                out[i, j] = compiled(reals[j], imaginaries[i])

    axes = np.linspace(-2, 1, 512, dtype=np.float32), np.linspace(-1.5, 1.5, 512, dtype=np.float32)
    expected, out = np.empty((512, 512), np.int32), cl.empty((512, 512), cl.i32)
    peer = partial(numba.njit(in_numba), *axes, expected)
    ours = partial(mandelbrot.over((512, 512)), *map(cl.asarray, axes), out)
    peer(), ours()
    # A fused multiply-add moves points on the set's edge, which is chaotic.
    if (share := np.mean(out.numpy() != expected)) > 0.01:
        raise cl.Error(f"Mandelbrot: {share:.1%} of the points are wrong")
    yield _Case("Mandelbrot 512²", "Numba", peer, ours)
