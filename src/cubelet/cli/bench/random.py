"""`cubelet bench random`: `ops.random` beside PyTorch on a GPU, and beside NumPy on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cubelet as cl
from cubelet.cli.bench import progress, timing
from cubelet.cli.options import DeviceOption, ThreadsOption, chosen_device, limited_threads
from cubelet.ops import random as ours

_SEED, _CHECKED = 2**63 + 12345, 4096


class _Case(NamedTuple):
    op: Callable[..., Any]
    dtype: cl.DType
    options: dict[str, Any]
    peer: Callable[[], Any]


def random(device: DeviceOption = None, threads: ThreadsOption = 1) -> None:
    """Time random numbers beside PyTorch or NumPy."""
    with chosen_device(device) as chosen, limited_threads(threads):
        side, peer_name, cases, peer_device = (
            (4096, "NumPy", _beside_numpy, "cpu")
            if chosen.uses_host_memory
            else (16384, "PyTorch", _beside_torch, "cuda" if chosen.target.is_shader else chosen)
        )
        title = f"{side}x{side} random numbers on {chosen.description}, beside {peer_name}"
        table = timing.table(title, "Work", "GB/s")
        planned = list(cases((side, side)))
        with progress.filling(table, len(planned)) as add_row:
            for op, dtype, options, peer in planned:
                out = cl.empty((side, side), dtype)
                work = ", ".join(
                    [op.__name__, dtype.name, *(f"{k}={v}" for k, v in options.items())]
                )
                call = partial(op, out.shape, seed=_SEED, out=out, **options)
                _require_same_end_as_cpu(work, call(), op, options)
                result = timing.compare_checked(call, peer, device=chosen, peer_device=peer_device)
                speed = out.size * dtype.itemsize / result.seconds / 1e9
                add_row(work, f"{speed:.1f}", *timing.cells(result))


def _beside_torch(shape: tuple[int, int]) -> Iterator[_Case]:
    torch = timing.cuda_torch()
    place = timing.torch_place(cl.device())
    empty = partial(torch.empty, shape, device=place)
    floats, halves = empty(), empty(dtype=torch.float16)
    yield _Case(ours.uniform, cl.f32, {}, floats.uniform_)
    yield _Case(ours.uniform, cl.f32, {"offset": 1}, floats.uniform_)
    yield _Case(ours.normal, cl.f32, {}, floats.normal_)
    yield _Case(ours.uniform, cl.f16, {}, halves.uniform_)
    yield _Case(ours.normal, cl.f16, {}, halves.normal_)
    yield _Case(ours.bernoulli, cl.bool_, {}, empty(dtype=torch.bool).bernoulli_)
    peer = partial(empty(dtype=torch.int32).random_, 1000)
    yield _Case(ours.integers, cl.i32, {"high": 1000}, peer)


def _beside_numpy(shape: tuple[int, int]) -> Iterator[_Case]:
    theirs, floats = np.random.default_rng(), np.empty(shape, np.float32)
    for op, peer in ((ours.uniform, theirs.random), (ours.normal, theirs.standard_normal)):
        yield _Case(op, cl.f32, {}, partial(peer, dtype=np.float32, out=floats))
    integers = partial(theirs.integers, 1000, size=shape, dtype=np.int32)
    yield _Case(ours.integers, cl.i32, {"high": 1000}, integers)


def _require_same_end_as_cpu(
    work: str, out: cl.Array, op: Callable[..., Any], options: dict[str, Any]
) -> None:
    """The peers have other streams, so they cannot check ours."""
    rest = options | {"offset": options.get("offset", 0) + out.size - _CHECKED}
    expected = op(_CHECKED, seed=_SEED, dtype=out.dtype, device="cpu", **rest)
    actual, wanted = (x.numpy().astype(np.float64) for x in (out[-1, -_CHECKED:], expected))
    timing.require_close(work, actual, wanted, 8 * out.dtype.eps if op is ours.normal else 0)
