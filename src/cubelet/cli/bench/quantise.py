"""`cubelet bench quantise`: beside the same steps in PyTorch on a GPU, or in NumPy on the CPU."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import progress, timing
from cubelet.cli.options import DeviceOption, ThreadsOption, chosen_device, limited_threads

_TILE = 128


class _Format(NamedTuple):
    name: str
    source: cl.DType  # on a GPU; NumPy has no fast bf16
    dtype: cl.DType
    block: tuple[int | None, int | None]
    scale_dtype: cl.DType = cl.f32


_FORMATS = (
    _Format("e4m3, tensor", cl.bf16, cl.e4m3, (None, None)),
    _Format("e4m3, 128x128", cl.bf16, cl.e4m3, (_TILE, _TILE)),
    _Format("int8, row", cl.bf16, cl.i8, (1, None)),
    _Format("int8, row", cl.f32, cl.i8, (1, None)),
    _Format("int4, 128", cl.bf16, cl.i4, (1, 128)),
    _Format("MXFP8", cl.bf16, cl.e4m3, (1, 32), cl.ue8m0),
    _Format("MXFP8", cl.f32, cl.e4m3, (1, 32), cl.ue8m0),
    _Format("MXFP4", cl.bf16, cl.e2m1, (1, 32), cl.ue8m0),
)


class _Peer:
    """Written once, in what NumPy and PyTorch have in common."""

    def __init__(self, library: Any, format: _Format, x: Any) -> None:
        self.library, self.format, self.x = library, format, x
        rows, columns = (extent or len(x) for extent in format.block)
        self.blocks = len(x) // rows, rows, len(x) // columns, columns
        if library is not np:  # PyTorch has no cast to e2m1
            sizes = library.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=x.device)
            self.e2m1 = library.cat([sizes, -sizes])
            # A tie goes to the lower code, so those that should go up lose an ulp.
            self.edges = (sizes[1:] + sizes[:-1]) / 2
            self.edges[1::2] *= 1 - 2.0**-24

    def quantise(self) -> tuple[Any, Any]:
        library, dtype = self.library, self.format.dtype
        blocks = self.x.reshape(self.blocks)
        largest = self._cast(library.amax(abs(blocks), axis=(1, 3), keepdims=True), cl.f32)
        if self.format.scale_dtype is cl.ue8m0:
            exponents = library.frexp(largest)[1] - math.frexp(dtype.max)[1]
            scales = library.exp2(self._cast(exponents, cl.f32))
        else:  # by an array, since PyTorch multiplies by a number's reciprocal
            scales = largest / library.full_like(largest, dtype.max)
        ratios = (blocks / scales).clip(-dtype.max, dtype.max)
        if dtype is cl.e4m3:
            return self._cast(ratios, dtype), scales
        if dtype is not cl.e2m1:
            codes = self._cast(ratios.round(), cl.i8)
        elif library is np:
            codes = self._cast(ratios, dtype).view(np.int8)
        else:
            codes = library.bucketize(abs(ratios), self.edges, out_int32=True)
            codes = self._cast(codes + 8 * ratios.signbit(), cl.i8)
        return codes if dtype is cl.i8 else codes[..., ::2] & 15 | codes[..., 1::2] << 4, scales

    def dequantise(self, values: Any, scales: Any) -> Any:
        library, dtype = self.library, self.format.dtype
        if dtype in (cl.i4, cl.e2m1):
            values = library.stack([values << 4 >> 4, values >> 4], -1).reshape(self.blocks)
        if dtype is cl.e2m1:
            codes = values & 15
            values = codes.view(dtype.numpy) if library is np else self.e2m1[codes.int()]
        products = self._cast(values, cl.f32) * scales
        return self._cast(products, self.format.source).reshape(self.x.shape)

    def _cast(self, x: Any, dtype: cl.DType) -> Any:
        if self.library is np:
            return x.astype(dtype.numpy, copy=False)
        return x.to(getattr(self.library, np.dtype(dtype.numpy).name))


def quantise(
    device: DeviceOption = None,
    threads: ThreadsOption = 1,
    size: Annotated[
        int | None,
        typer.Option(min=1, help="Rows and columns.", show_default="16384, or 4096 on the CPU"),
    ] = None,
) -> None:
    """Time quantising and dequantising beside PyTorch or NumPy."""
    if size and size % _TILE:
        raise typer.BadParameter(f"it must be a multiple of {_TILE}", param_hint="--size")
    with chosen_device(device) as chosen, limited_threads(threads):
        if chosen.uses_host_memory:
            library, size = np, size or 4096
            x = np.random.default_rng().standard_normal((size, size), np.float32)
            formats = list(dict.fromkeys(each._replace(source=cl.f32) for each in _FORMATS))
        elif chosen.target.backend == "cuda":
            library, size, formats = timing.cuda_torch(), size or 16384, list(_FORMATS)
            x = library.randn((size, size), device=chosen.name)
        else:
            raise cl.UnsupportedError(f"this suite has no peer on {chosen.name}; use cpu or cuda")
        title = f"{size}x{size} on {chosen.description}, beside {library.__name__}"
        table = timing.table(title, "Format", "Work", "Our GB/s")
        with progress.filling(table, 2 * len(formats)) as add_row:
            for format in formats:
                source = x if format.source is cl.f32 else x.bfloat16()  # type: ignore[attr-defined]
                for work, byte_count, ours, peer in _cases(_Peer(library, format, source)):
                    result = timing.compare_checked(ours, peer, device=chosen)
                    speed = f"{byte_count / result.seconds / 1e9:,.1f}"
                    add_row(format.name, work, speed, *timing.cells(result))


def _cases(peer: _Peer) -> Iterator[tuple[str, int, Callable[[], Any], Callable[[], Any]]]:
    """Each array's bytes count once, even if it is read twice."""
    x, (name, source, dtype, block, scale_dtype) = peer.x, peer.format
    forward = partial(ops.quantise, x, dtype, block=block, scale_dtype=scale_dtype)
    q, theirs = forward(), peer.quantise()
    if wrong := int((ops.dequantise(q, source) != peer.dequantise(*theirs)).sum()):
        raise cl.Error(f"{name}: {wrong:,} elements differ from the peer's")
    byte_count = sum(a.size * a.dtype.itemsize for a in (cl.view(x), q.values, q.scales))
    yield f"from {source.name}", byte_count, forward, peer.quantise
    back = partial(ops.dequantise, q, source)
    yield f"to {source.name}", byte_count, back, partial(peer.dequantise, *theirs)
