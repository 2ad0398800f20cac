"""`cubelet bench llm`: the products of language models, beside PyTorch's."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import typer

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.bench.pairs import Pair, TorchBench, time_pairs
from cubelet.cli.options import (
    DeviceOption,
    ThreadsOption,
    chosen_device,
    limited_threads,
    listed,
    one_of,
    shrink_option,
)

_EXPERTS = (8, 16384, 14336, 4096), (128, 32768, 1536, 2048), (64, 512, 1408, 2048)
_TOKEN = [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)] * 16 + [(128256, 2048)]
_CHAIN = 16  # products in a graph, each with weights of its own
_BLOCK = 128
_SHRINK_ON_A_CPU = 16
_TOLERANCE = 1e-2


def _sizes(bench: TorchBench, *extents: int) -> list[int]:
    """Whole lines of any type."""
    return [-(-bench.shrunk(n) // 32) * 32 for n in extents]


def _checked(work: str, name: str, ours: Callable[[], Any], peer: Callable[[], Any]) -> Pair:
    timing.require_near(work, ours(), peer(), _TOLERANCE)
    return work, name, ours, peer


def _int4(bench: TorchBench, weights: Any, is_symmetric: bool = True) -> tuple[Any, Any]:
    """Quantised, and the same numbers as the peer takes them."""
    dtype = cl.i4 if is_symmetric else cl.u4
    narrow = ops.quantise(weights, dtype, block=_BLOCK, symmetric=is_symmetric)
    return ops.prepack(narrow), ops.dequantise(narrow, weights.dtype)


def _layers(bench: TorchBench) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each token picks an expert at random. The peer needs groups in eights for a sum over them."""
    torch = bench.torch
    for count, *extents in _EXPERTS:
        tokens, n, k = _sizes(bench, *extents)
        chosen = torch.randint(count, (tokens,), device=bench.place)
        ends = torch.bincount(chosen, minlength=count).cumsum(0).int()
        yield (
            f"{count}, {tokens}, {n}, {k}",
            bench.random(tokens, k),
            bench.random(count, n, k),
            ends,
        )


def _experts(bench: TorchBench) -> Iterator[Pair]:
    for name, x, w, ends in _layers(bench):
        grad = bench.random(len(x), w.shape[1])
        products = {
            "": (x, w.mT, ends),
            ": the tokens' gradient": (grad, w, ends),
            ": the experts' gradient": (grad.T, x, ends // 8 * 8),
        }
        for part, (a, b, offsets) in products.items():
            ours = partial(ops.grouped_matmul, a, b, offsets=offsets)
            peer = partial(bench.torch._grouped_mm, a, b, offsets)
            yield _checked(name + part, "torch._grouped_mm", ours, peer)


def _routed(bench: TorchBench) -> Iterator[Pair]:
    """The peer has its rows gathered beforehand, and wide experts."""
    torch = bench.torch
    for name, x, w, ends in _layers(bench):
        narrow, w = _int4(bench, w)
        rows = torch.randperm(len(x), device=bench.place)
        ordered, product = x[rows], partial(ops.grouped_matmul, offsets=ends)
        bounds = [*itertools.pairwise([0, *ends.tolist()])]
        lists = [ordered[start:end] for start, end in bounds], [*w.mT]
        peer = partial(torch._grouped_mm, ordered, w.mT, ends)
        yield _checked(
            f"{name}: gathered", bench.narrow_name, partial(product, x, w.mT, gather=rows), peer
        )
        yield _checked(
            f"{name}: int4", bench.narrow_name, partial(product, ordered, narrow.T), peer
        )
        timing.require_near(name, torch.cat(ops.grouped_matmul(*lists)), peer(), _TOLERANCE)
        yield f"{name}: lists", bench.narrow_name, partial(ops.grouped_matmul, *lists), peer


def _weights(bench: TorchBench) -> Iterator[Pair]:
    n, k = _sizes(bench, 14336, 4096)
    for kind, is_symmetric in ("int4", True), ("uint4 with zero points", False):
        narrow, wide = _int4(bench, bench.random(n, k), is_symmetric)
        for rows in 1, 16, 64, 256, 2048:
            x = bench.random(rows, k)
            ours, peer = partial(ops.matmul, x, narrow.T), partial(bench.torch.mm, x, wide.T)
            yield _checked(f"{kind}, {rows}x{n}x{k}", bench.narrow_name, ours, peer)


def _scaled(bench: TorchBench) -> Iterator[Pair]:
    torch, (side,) = bench.torch, _sizes(bench, 8192)
    a, b = (
        ops.quantise(bench.random(side, side), cl.e4m3, block=(rows, _BLOCK))
        for rows in (1, _BLOCK)
    )
    name, peer = "PyTorch", lambda: ops.dequantise(a) @ ops.dequantise(b).T
    if bench.is_gpu:
        left, right = (
            torch.from_dlpack(x.values.view(cl.u8)).view(torch.float8_e4m3fn) for x in (a, b)
        )
        scales = torch.from_dlpack(a.scales).T.contiguous().T, torch.from_dlpack(b.scales).T
        name = "cuBLASLt"
        peer = partial(torch._scaled_mm, left, right.T, *scales, out_dtype=bench.narrow)
    ours = partial(ops.matmul, a, b.T, out_dtype=bench.narrow)
    yield _checked(f"e4m3 with 1x128 and 128x128 scales, {side}³", name, ours, peer)


def _narrow(bench: TorchBench) -> Iterator[Pair]:
    (side,) = _sizes(bench, 4096)
    for kind, dtype in ("fp4", cl.e2m1), ("fp6", cl.e2m3), ("MXFP4", cl.e2m1):
        operands: Any = [
            ops.quantise(bench.random(side, side), dtype, block=32, scale_dtype=cl.ue8m0)
            for _ in range(2)
        ]
        if kind == "MXFP4":
            a, b = (ops.dequantise(x, bench.narrow) for x in operands)
        else:
            operands, one = [x.values for x in operands], bench.random().float().fill_(1)
            a, b = (bench.random(side, side) for _ in operands)
            for values, wide in zip(operands, (a, b), strict=True):
                ops.dequantise(ops.Quantised(values, one), out=wide)
        ours = partial(ops.matmul, operands[0], operands[1].T, out=bench.torch.empty_like(a))
        yield _checked(
            f"{kind} by {kind}, {side}³", bench.narrow_name, ours, partial(bench.torch.mm, a, b.T)
        )


def _chain(bench: TorchBench, product: Any, row: Any, weights: list[Any]) -> Callable[[], Any]:
    """Each product takes the one before it. On a GPU, they run from a graph."""
    rows = [row, *(row.new_empty(1, w.shape[0]) for w in weights)]

    def run() -> Any:
        for w, x, y in zip(weights, rows, rows[1:], strict=False):
            product(x[:, : w.shape[1]], w.T, out=y)
        return rows[-1]

    if not bench.is_gpu:
        return run
    run()
    with bench.torch.cuda.graph(graph := bench.torch.cuda.CUDAGraph()):
        run()
    rows[-1].fill_(float("nan"))

    def replay() -> Any:
        graph.replay()
        return rows[-1]

    return replay


def _one_row(bench: TorchBench) -> Iterator[Pair]:
    chains = {f"{_CHAIN} of {n}x{n}": [(n, n)] * _CHAIN for n in (2048, 4096)}
    for work, shapes in (chains | {f"A token's {len(_TOKEN)} products": _TOKEN}).items():
        sizes = [_sizes(bench, *shape) for shape in shapes]
        pairs = [_int4(bench, bench.random(n, k) * k**-0.5) for n, k in sizes]
        (narrow, wide), row = map(list, zip(*pairs, strict=True)), bench.random(1, sizes[0][1])
        peer = _chain(bench, bench.torch.mm, row, wide)
        for kind, weights in ("", wide), (", int4", narrow):
            ours = _chain(bench, ops.matmul, row, weights)
            timing.require_near(work + kind, ours(), peer(), 5 * _TOLERANCE)  # each step rounds
            yield work + kind, bench.narrow_name, ours, peer


def _few_rows(bench: TorchBench) -> Iterator[Pair]:
    torch, (side,) = bench.torch, _sizes(bench, 4096)
    for dtype in torch.float32, torch.bfloat16:
        w, name = bench.random(side, side, dtype=dtype), cl.dtype(dtype).name
        forms = {f"{name}, w.T": (w.T, w.T), f"{name}, w": (w, w)}
        if dtype is torch.bfloat16:
            forms["int4, w.T"] = tuple(x.T for x in _int4(bench, w))
        for (form, (own, theirs)), rows in itertools.product(forms.items(), (1, 2, 4, 8)):
            x = bench.random(rows, side, dtype=dtype)
            ours, peer = partial(ops.matmul, x, own), partial(torch.mm, x, theirs)
            yield _checked(f"{form}, {rows}x{side}x{side}", name, ours, peer)


_PARTS = {
    "experts": _experts, "routed": _routed, "weights": _weights, "scaled": _scaled,
    "narrow": _narrow, "one-row": _one_row, "few-rows": _few_rows,
}  # fmt: skip


def llm(
    device: DeviceOption = None,
    threads: ThreadsOption = 1,
    only: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(_PARTS)}.")] = None,
    shrink: Annotated[int | None, shrink_option(_SHRINK_ON_A_CPU)] = None,
) -> None:
    """Time experts, quantised weights, narrow floats and single rows, beside PyTorch."""
    names = listed(only, partial(one_of, "--only", [*_PARTS])) or _PARTS
    with chosen_device(device) as chosen:
        bench = TorchBench(chosen, shrink or (_SHRINK_ON_A_CPU if chosen.uses_host_memory else 1))
        with limited_threads(threads):  # now that PyTorch's threads are there to limit
            for name in names:
                time_pairs(bench, name, _PARTS[name](bench))
