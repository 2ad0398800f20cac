"""`cubelet bench chain`."""

import re
from functools import partial
from typing import Annotated, Any

import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import progress, timing
from cubelet.cli.bench.gemm import peers, sizes, types
from cubelet.cli.bench.gemm.measuring import checked_rows
from cubelet.cli.bench.report import CsvOption, JsonOption, PlotOption, Report, Row
from cubelet.cli.options import DeviceOption, ThreadsOption, chosen_device, limited_threads


def chain(
    shape: Annotated[
        str | None,
        typer.Argument(
            help="MxHxKxN: a is MxK, b is KxH, and second is HxN.",
            show_default="204800x64x576x128 on a GPU",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help=f"One of {types.NAMES}.", show_default="bf16 on a GPU, else f32"),
    ] = None,
    csv: CsvOption = None,
    json: JsonOption = None,
    plot: PlotOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = 0,
) -> None:
    """Time ops.chained_matmul, as relu(a @ b) @ second, beside the peer's three calls."""
    with chosen_device(device) as chosen, limited_threads(threads), peers.beside(chosen) as peer:
        shape = _standard_shape(chosen) if shape is None else shape.lower()
        extents, numbers = _parse(shape), types.parse(dtype or peer.default_dtype)
        report = Report("relu(a @ b) @ second", chosen, peer.name, csv, json, plot)
        with report, progress.bar(1):
            report.add(_measure(shape, extents, numbers, peer))


def _standard_shape(device: cl.Device) -> str:
    if device.target.is_simulated:
        return "128x64x64x64"
    return "4096x64x576x128" if device.uses_host_memory else "204800x64x576x128"


def _parse(shape: str) -> tuple[int, int, int, int]:
    if not re.fullmatch("x".join([r"[1-9]\d{0,11}"] * 4), shape):
        raise cl.ArgumentError(f"the size {shape!r} is not MxHxKxN, in positive integers")
    m, h, k, n = map(int, shape.split("x"))
    sizes.require_addressable(shape, max(m * max(h, k, n), h * max(k, n)))
    return m, h, k, n


def _relu(x: Any) -> Any:
    return cl.maximum(x, 0)


def _measure(shape: str, extents: tuple[int, ...], numbers: types.Numbers, peer: peers.Peer) -> Row:
    (m, h, k, n), dtype = extents, numbers.dtype
    a = peer.matrices((m, k), dtype)
    b = peer.matrices((k, h), dtype, "t", scale=k**-0.5)
    second = peer.matrices((h, n), dtype, "t", scale=h**-0.5)
    hidden, their_out = peer.poisoned((m, h), dtype), peer.poisoned((m, n), dtype)
    *operands, out = map(peer.for_cubelet, (a, b, second, peer.poisoned((m, n), dtype)))
    ours = partial(ops.chained_matmul, *operands, activation=_relu, out=out)

    def theirs() -> None:
        peer.functions.matmul(a, b, out=hidden)
        peer.relu_in_place(hidden)
        peer.functions.matmul(hidden, second, out=their_out)

    ours()
    rows, wide = checked_rows(m), partial(peer.cast, dtype=cl.f64)
    expected = wide(peer.cast((wide(a[rows]) @ wide(b)).clip(min=0), dtype)) @ wide(second)
    tolerance = 2 * numbers.tolerance  # a hidden value may round the other way
    timing.require_close(shape, cl.view(out)[rows], expected, tolerance, atol=tolerance)
    result = timing.compare_checked(ours, theirs, device=peer.device, peer_device=peer.own_device)
    least_bytes = (m * k + k * h + h * n + m * n) * dtype.itemsize
    return Row({"size": shape, "dtype": numbers.name}, m * h * (k + n), least_bytes, result)
