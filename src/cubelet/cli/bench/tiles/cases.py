"""What each tile kernel is given on the current device, and which peers run beside it."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.bench.gemm.measuring import checked_rows
from cubelet.cli.bench.tiles import ours
from cubelet.cli.bench.tiles.measuring import Case, Peer
from cubelet.cli.options import console

_Cases: TypeAlias = Iterator[tuple[Case, list[Peer]]]
_Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Sizes:
    """A product's size or tile is (M, N, K)."""

    matmul_sides: _Shape = 4096, 8192
    matmul_tiles: tuple[_Shape, ...] = ((128, 256, 64),)
    attention: _Shape = 4, 32, 4096, 128  # batch, heads, length, depth
    attention_side: int = 128
    mlp: _Shape = 4096, 14336, 4096  # Llama 3 8B's, for 4,096 tokens
    mlp_tile: _Shape = 128, 128, 64
    softmax: _Shape = 16384, 4096


_ON_SHADERS = Sizes((4096,), ((128, 128, 32),), softmax=(8192, 4096))  # with little shared memory
_ON_CPUS = Sizes(
    matmul_sides=(1024, 2048),
    matmul_tiles=((256, 256, 128),),
    attention=(1, 8, 1024, 128),
    mlp=(512, 2048, 1024),
    softmax=(4096, 4096),
)
_SMALL = Sizes((72,), ((64, 64, 32),), (1, 2, 128, 32), 64, (72, 48, 64), (64, 64, 32), (4, 200))


def sizes_for(target: cl.Target, is_small: bool) -> Sizes:
    if is_small or target.is_simulated:
        return _SMALL
    return _ON_SHADERS if target.is_shader else _ON_CPUS if target.vector_bytes else Sizes()


def matmul(sizes: Sizes) -> _Cases:
    for side in sizes.matmul_sides:
        for case in _matmuls("matmul", side, sizes):
            if cl.target().is_shader:
                peers = [Peer("ops.matmul", partial(ops.matmul, *case.inputs, out=case.poisoned()))]
            elif cl.target().vector_bytes:
                a, b, out = (x.numpy() for x in (*case.inputs, case.poisoned()))
                peers = [Peer("NumPy", partial(np.matmul, a, b, out=out))]
            else:
                a, b, out = _in_torch(*case.inputs, case.poisoned())
                call = partial(timing.pytorch().matmul, a, b, out=out)
                peers = [Peer(_vendors("cuBLAS"), call), *_triton("matmul", case)]
            yield case, peers


def mma_sync(sizes: Sizes) -> _Cases:
    """Without its `a`, sm_90a has no group MMA, and that code runs on the same GPU."""
    device = cl.device()
    architecture = device.target.architecture.removesuffix("a")
    with cl.device(f"sim:{architecture}") if device.target.is_simulated else device:
        tiles = dict.fromkeys([*sizes.matmul_tiles, sizes.mlp_tile])  # the second is a square
        sizes = replace(sizes, matmul_tiles=tuple(tiles))
        cases = list(_matmuls("matmul held to mma.sync", sizes.matmul_sides[0], sizes))
    for case in cases:
        call = partial(ops.matmul, *case.inputs, out=case.poisoned(), algorithm="mma_sync")
        yield replace(case, held_to=f"cuda:{architecture}"), [Peer("ops.matmul's mma_sync", call)]


def _matmuls(name: str, side: int, sizes: Sizes) -> Iterator[Case]:
    dtype, sample = _operand_type(), checked_rows(side)
    a, b = _normal(dtype, (side, side), (side, side))
    inputs, expected = [cl.asarray(a), cl.asarray(b)], _wide(a[sample]) @ _wide(b)
    for tile in sizes.matmul_tiles:
        work = f"{name}, {dtype.name} {side}³, in tiles of {_text(tile)}"
        count = cl.ceil_div(side, tile[1]), cl.ceil_div(side, tile[0])
        yield Case(work, ours.matmul, count, inputs, a.shape, (tile,), sample, expected, side**3)


def attention(sizes: Sizes) -> _Cases:
    (batch, heads, length, depth), side = sizes.attention, sizes.attention_side
    dtype, shape = _operand_type(), (batch * heads, length, depth)
    q, k, v = _normal(dtype, shape, shape, shape)
    inputs, rows = list(map(cl.asarray, (q, k, v))), checked_rows(length)[1]
    ends = slice(None, None, len(q) - 1)  # the first head and the last
    scores = _wide(q[ends, rows]) @ _wide(k[ends]).swapaxes(1, 2) / math.sqrt(depth)
    for is_causal in False, True:
        is_seen = np.tri(length, dtype=bool)[rows] | (not is_causal)
        case = Case(
            f"{'causal' if is_causal else 'full'} attention, {dtype.name} {_text(sizes.attention)}",
            ours.attention,
            (length // side, len(q)),
            inputs,
            shape,
            ((side, depth), is_causal),
            (ends, rows),
            _softmax(np.where(is_seen, scores, -np.inf)) @ _wide(v[ends]),
            2 * math.prod(shape) * length // (1 + is_causal),
        )
        tensors = [x.view(sizes.attention) for x in _in_torch(*inputs)]
        call = partial(_attention_in_torch, *tensors, is_causal=is_causal)
        yield case, [Peer(_vendors("cuDNN"), call), *_triton("attention", case)]


def _attention_in_torch(*tensors: Any, is_causal: bool) -> Any:
    nn = timing.pytorch().nn
    call = partial(nn.functional.scaled_dot_product_attention, *tensors, is_causal=is_causal)
    if not _has_nvidias_libraries():
        return call()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
        return call()


def mlp(sizes: Sizes) -> _Cases:
    (m, n, k), tile, dtype = sizes.mlp, sizes.mlp_tile, _operand_type()
    x, sample = _normal(dtype, (m, k), scale=k**-0.5)[0], checked_rows(m)
    gate, up = _normal(dtype, (n, k), (n, k), seed=1)
    opening, signal = (_wide(x[sample]) @ _wide(weights).T for weights in (gate, up))
    case = Case(
        f"gated MLP, {dtype.name} {_text(sizes.mlp)}",
        ours.gated_mlp,
        (cl.ceil_div(n, tile[1]), cl.ceil_div(m, tile[0])),
        list(map(cl.asarray, (x, gate, up))),
        (m, n),
        (tile,),
        sample,
        opening / (1 + np.exp(-opening)) * signal,
        2 * m * n * k,
    )
    call = partial(_mlp_in_torch, *_in_torch(*case.inputs))
    yield case, [Peer("PyTorch's four calls", call), *_triton("gated_mlp", case)]


def _mlp_in_torch(x: Any, gate: Any, up: Any) -> Any:
    functional = timing.pytorch().nn.functional
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def softmax(sizes: Sizes) -> _Cases:
    (rows, length), sample = sizes.softmax, checked_rows(sizes.softmax[0])
    for dtype in dict.fromkeys([cl.f32, _operand_type()]):
        (x,) = _normal(dtype, sizes.softmax)
        work, width = f"row softmax, {dtype.name} {_text(x.shape)}", cl.bucket(length)
        expected, inputs = _softmax(_wide(x[sample])), [cl.asarray(x)]
        case = Case(work, ours.softmax, (rows,), inputs, x.shape, (width,), sample, expected)
        yield case, [Peer("A copy", _copy(case), _wide(x[sample])), *_triton("softmax", case)]


def _copy(case: Case) -> Callable[[], Any]:
    (x,), out = case.inputs, case.poisoned()
    if cl.target().is_shader or cl.target().vector_bytes:
        return partial(ops.copy, x, out)
    source, destination = _in_torch(x, out)
    return partial(destination.copy_, source)


PARTS = {part.__name__: part for part in (matmul, mma_sync, attention, mlp, softmax)}


def obstacle(name: str) -> str | None:
    """Why that part has no peer on the current device."""
    target, needs_torch = cl.target(), name in ("attention", "mlp")
    if name == "mma_sync":
        has_both = target.supports(cl.hardware.Feature.ASYNC_COPIES) and target.architecture
        return None if has_both else "it is for NVIDIA's architectures from sm_80 on"
    if target.is_shader:
        return "its peer is PyTorch, whose tensors cannot live here" if needs_torch else None
    if (needs_torch or not target.vector_bytes) and not importlib.util.find_spec("torch"):
        return "its peer is PyTorch, which is not installed"
    return None


def _triton(name: str, case: Case) -> list[Peer]:
    if cl.device().uses_host_memory or cl.target().is_shader:
        return []
    try:
        from cubelet.cli.bench.tiles import in_triton
    except ImportError as error:
        console.print(f"{case.work}: Triton is left out: {error}", soft_wrap=True)
        return []
    tensors = _in_torch(*case.inputs, case.poisoned())
    return [Peer("Triton", getattr(in_triton, name)(case.cube_count, *tensors, *case.constants))]


def _in_torch(*arrays: cl.Array) -> list[Any]:
    torch = timing.pytorch() if cl.device().uses_host_memory else timing.cuda_torch()
    return [torch.from_dlpack(array) for array in arrays]


def _has_nvidias_libraries() -> bool:
    return cl.target().backend == "cuda" and not cl.target().is_simulated


def _vendors(library: str) -> str:
    """The name of what PyTorch calls."""
    return library if _has_nvidias_libraries() else "PyTorch"


def _operand_type() -> cl.DType:
    """The usual one of those that the matrix unit takes."""
    usual = (cl.f16,) if cl.target().is_shader else (cl.bf16, cl.f16)
    return next((x for x in usual if cl.target().fragment_shapes(x, cl.f32)), cl.f32)


def _normal(dtype: cl.DType, *shapes: _Shape, scale: float = 1, seed: int = 0) -> list[Any]:
    random = np.random.default_rng(seed)
    return [(scale * random.standard_normal(x, np.float32)).astype(dtype.numpy) for x in shapes]


def _wide(x: Any) -> Any:
    return x.astype(np.float64)


def _softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _text(shape: _Shape) -> str:
    return "x".join(map(str, shape))
