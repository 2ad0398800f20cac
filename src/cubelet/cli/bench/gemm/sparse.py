"""`cubelet bench sparse`."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import progress, timing
from cubelet.cli.bench.gemm import cases, peers, sizes, types
from cubelet.cli.bench.gemm.measuring import checked_rows
from cubelet.cli.bench.report import CsvOption, JsonOption, PlotOption, Report, Row
from cubelet.cli.options import (
    DeviceOption,
    ThreadsOption,
    chosen_device,
    limited_threads,
    listed,
    one_of,
)

_TYPES = "bf16", "e4m3", "e4m3-fast", "i8", "f16", "f32"
_USUAL_TYPES = _TYPES[:3]


def sparse(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(help="As for gemm. The sparse matrix is MxK.", show_default="8192 on a GPU"),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Any of {', '.join(_TYPES)}.", show_default="the first three on a GPU, else f32"
        ),
    ] = None,
    algorithm: Annotated[
        list[str] | None, typer.Option(help="A name of matmul's, perhaps with settings.")
    ] = None,
    csv: CsvOption = None,
    json: JsonOption = None,
    plot: PlotOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = 0,
) -> None:
    """Time a 2:4 sparse product beside cuSPARSELt (through PyTorch), or beside a dense one."""
    names = listed(dtype, partial(one_of, "--dtype", _TYPES))
    algorithms = listed(algorithm, ops.Algorithm.parse) or [cases.DEFAULT]
    with chosen_device(device) as chosen, limited_threads(threads), peers.beside(chosen) as peer:
        is_gpu = not chosen.uses_host_memory
        every = list(itertools.chain(*map(sizes.parse, shapes or ["8192" if is_gpu else "256"])))
        if any(size.batch for size in every):
            raise cl.ArgumentError("a sparse product's size has no batch")
        numbers = [types.parse(name) for name in names or (_USUAL_TYPES if is_gpu else ["f32"])]
        given = (cases.Case(size, numbers[0]) for size in every)
        planned = cases.varied(given, numbers=numbers, algorithm=algorithms)
        name = "cuSPARSELt" if peer.name == "cuBLAS" else peer.name
        report = Report("2:4 sparse matmul", chosen, name, csv, json, plot)
        with report, progress.bar(len(planned)) as advance:
            for case in planned:
                report.add(_measure(case, peer))
                advance()


def _measure(case: cases.Case, peer: peers.Peer) -> Row:
    (m, n, k, _), numbers = case.size, case.numbers
    dtype, result = numbers.dtype, numbers.result or numbers.dtype
    scale = 16 if dtype.itemsize == 1 else k**-0.25
    a, b = peer.matrices((m, k), dtype, "n", scale), peer.matrices((k, n), dtype, "t", scale)
    weights, out = (
        ops.sparsify(peer.for_cubelet(a)),
        peer.for_cubelet(peer.poisoned((m, n), result)),
    )
    operands = weights, peer.for_cubelet(b)
    options: dict[str, Any] = {"precision": numbers.precision}
    algorithm = None if case.algorithm == cases.DEFAULT else case.algorithm
    ours = partial(ops.matmul, *operands, out=out, algorithm=algorithm, **options)
    pruned, rows = weights.dense(), checked_rows(m)
    pruned = peer.taken(pruned) if isinstance(pruned, cl.Array) else pruned
    outcome: Any
    try:
        offer = ops.matmul_algorithms(*operands, out=out, algorithm=algorithm, **options)[0]
        ours()
        algorithm, tolerance = offer.variants[0], numbers.tolerance
        expected = peer.cast(pruned[rows], cl.f64) @ peer.cast(b, cl.f64)
        typical = scale * scale * k**0.5
        timing.require_close(
            str(case), cl.view(out)[rows], expected, tolerance, tolerance * typical
        )
        devices = {"device": peer.device, "peer_device": peer.own_device}
        outcome = timing.compare_checked(ours, _theirs(peer, numbers, pruned, b), **devices)
    except (cl.ArgumentError, cl.UnsupportedError) as error:
        outcome = error.message
    labels = {"size": str(case.size), "dtype": numbers.name, "algorithm": str(algorithm or "")}
    least_bytes = m * k * (4 * dtype.itemsize + 1) // 8 + k * n * dtype.itemsize
    return Row(labels, m * n * k, least_bytes + m * n * result.itemsize, outcome)


def _theirs(peer: peers.Peer, numbers: types.Numbers, a: Any, b: Any) -> Callable[[], Any]:
    out = peer.poisoned((len(a), b.shape[1]), numbers.result or numbers.dtype)
    if peer.name != "cuBLAS":
        return peer.product(numbers, a, b, out)
    torch, options = peer.functions, {"out_dtype": out.dtype} if numbers.result else {}
    try:
        call = partial(torch._cslt_sparse_mm, torch._cslt_compress(a), b, **options)
        call()
    except RuntimeError as error:
        raise cl.UnsupportedError(f"cuSPARSELt refuses: {str(error).splitlines()[0]}") from None
    return call
