"""`cubelet bench gemm`."""

import enum
import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.options import (
    DeviceOption,
    ThreadsOption,
    chosen_device,
    console,
    limited_threads,
)

_Shape = tuple[int, int, int]
_CHECKED_ROWS = 64
_TOLERANCES: dict[cl.DType, float] = {cl.f16: 2**-10, cl.bf16: 2**-7, cl.f32: 1e-4, cl.f64: 1e-12}


class Layout(enum.StrEnum):
    """For `a`, then `b`: n is stored row by row, and t column by column."""

    NN = "nn"
    NT = "nt"
    TN = "tn"
    TT = "tt"


def gemm(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(help="Sizes as MxNxK, or N for a cube.", show_default=False),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="f16, bf16, f32 or f64.", show_default="bf16 on a GPU, else f32"),
    ] = None,
    layout: Annotated[
        list[Layout] | None,
        typer.Option(help="For a, then b: n is row-major, t column-major.", show_default="nt"),
    ] = None,
    device: DeviceOption = None,
    threads: ThreadsOption = 0,
) -> None:
    """Time ops.matmul beside cuBLAS (through PyTorch) on a GPU, or beside NumPy."""
    sizes = [_parse(shape) for shape in shapes or ()]
    with chosen_device(device) as chosen, limited_threads(threads):
        library = _NumPy() if chosen.uses_host_memory else _Torch(chosen)
        element = cl.dtype(dtype or library.default_dtype)
        if element not in _TOLERANCES:
            raise cl.ArgumentError(f"--dtype is {dtype}; expected f16, bf16, f32 or f64")
        title = f"{element.name} matmul on {chosen.description}, beside {library.name}"
        table = timing.table(title, "M x N x K", "Layout", "TFLOP/s")
        standard = _standard_problems(chosen)
        problems = [(size, [Layout.NT]) for size in sizes] or standard
        for (m, n, k), layouts in problems:
            for order in layout or layouts:
                result = _measure(chosen, library, (m, n, k), element, order)
                rate = f"{2 * m * n * k / result.seconds / 1e12:.3g}"
                table.add_row(f"{m}x{n}x{k}", order, rate, *timing.cells(result))
    console.print(table)


def _parse(text: str) -> _Shape:
    if not re.fullmatch(r"[1-9]\d*((x[1-9]\d*){2})?", text.lower()):
        raise cl.ArgumentError(f"the size {text!r} is not MxNxK or N, in positive integers")
    m, n, k, *_ = map(int, text.lower().split("x") * 3)
    return m, n, k


def _standard_problems(device: cl.Device) -> list[tuple[_Shape, list[Layout]]]:
    if device.target.is_simulated:
        return [((256, 256, 256), [Layout.NT])]
    if device.uses_host_memory:
        return [((side,) * 3, [Layout.NN]) for side in (1024, 2048)]
    return [
        ((4096,) * 3, list(Layout)),
        ((8192,) * 3, [Layout.NT]),
        ((4096, 14336, 4096), [Layout.NT]),
    ]


class _NumPy:
    name, default_dtype = "NumPy", "f32"
    matmul: Callable[..., Any] = staticmethod(np.matmul)

    def random(self, shape: tuple[int, int], dtype: cl.DType) -> Any:
        return np.random.default_rng().standard_normal(shape).astype(dtype.numpy)

    def wide(self, matrix: Any) -> Any:
        return matrix.astype(np.float64)

    def on_host(self, matrix: Any) -> Any:
        return matrix


class _Torch(_NumPy):
    name, default_dtype = "cuBLAS", "bf16"

    def __init__(self, device: cl.Device) -> None:
        torch = timing.cuda_torch()
        self.torch, self.matmul, self.device = (
            torch,
            torch.matmul,
            "cuda" if device.target.is_shader else device.name,
        )

    def random(self, shape: tuple[int, int], dtype: cl.DType) -> Any:
        return self.torch.randn(
            shape, dtype=getattr(self.torch, dtype.numpy.name), device=self.device
        )

    def wide(self, matrix: Any) -> Any:
        return matrix.double()

    def on_host(self, matrix: Any) -> Any:
        return matrix.cpu().numpy()


def _measure(
    device: cl.Device, library: _NumPy, shape: _Shape, dtype: cl.DType, layout: Layout
) -> Any:
    m, n, k = shape
    a, b = (
        library.random(size, dtype) if order == "n" else library.random(size[::-1], dtype).T
        for size, order in zip([(m, k), (k, n)], layout, strict=True)
    )
    out = library.random((m, n), dtype)
    ours, peer_device = [a, b, out], cl.view(out).device
    if device.target.is_shader:  # which cannot use PyTorch's memory
        ours = [
            cl.asarray(x, device) if x.stride(1) == 1 else cl.asarray(x.T, device).T for x in ours
        ]
    ops.matmul(*ours[:2], out=ours[2])
    rows = slice(None, None, m // _CHECKED_ROWS | 1)  # odd, so that it meets every row of a tile
    actual, expected = cl.view(ours[2])[rows].numpy(), library.wide(a[rows]) @ library.wide(b)
    timing.require_close(
        "matmul", actual.astype(np.float64), library.on_host(expected), _TOLERANCES[dtype]
    )

    calls = partial(ops.matmul, *ours[:2], out=ours[2]), partial(library.matmul, a, b, out=out)
    return timing.compare_checked(*calls, device=device, peer_device=peer_device)
