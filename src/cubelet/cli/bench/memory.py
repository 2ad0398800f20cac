"""`cubelet bench copy` and `reduce`: ops whose limit is the speed of memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import progress, timing
from cubelet.cli.options import DeviceOption, ThreadsOption, chosen_device, limited_threads


class _Case(NamedTuple):
    work: str
    peer_name: str
    peer: Callable[[], Any]
    ours: Callable[[], Any]
    moved_bytes: int


class _NumPy:
    name, side, images = "NumPy", 4096, (16, 256, 56, 56)
    functions: Any = np

    def random(self, shape: tuple[int, ...], dtype: cl.DType = cl.f32) -> Any:
        return np.random.default_rng().standard_normal(shape, np.float32).astype(dtype.numpy)

    def copy(self, x: Any, out: Any) -> None:
        np.copyto(out, x)

    def softmax(self, x: Any, axis: Any) -> Any:
        weights = np.exp(x - x.max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)

    def wide(self, x: Any) -> Any:
        return x.astype(np.float64)


class _Torch(_NumPy):
    name, side, images = "PyTorch", 16384, (256, 256, 56, 56)

    def __init__(self, device: cl.Device) -> None:
        self.functions, self.device = timing.cuda_torch(), timing.torch_place(device)

    def random(self, shape: tuple[int, ...], dtype: cl.DType = cl.f32) -> Any:
        kind = getattr(self.functions, dtype.numpy.name)
        return self.functions.randn(shape, device=self.device).to(kind)

    def copy(self, x: Any, out: Any) -> None:
        out.copy_(x)

    def softmax(self, x: Any, axis: Any) -> Any:
        return x.softmax(axis)

    def wide(self, x: Any) -> Any:
        return x.double()


def copy(device: DeviceOption = None, threads: ThreadsOption = 1) -> None:
    """Time transposes, changes of layout and casts beside a plain copy, and PyTorch or NumPy."""
    _run("copies", _copies, device, threads)


def reduce(device: DeviceOption = None, threads: ThreadsOption = 1) -> None:
    """Time reductions and softmax beside PyTorch or NumPy."""
    _run("reductions", _reductions, device, threads)


def _run(
    title: str, cases: Callable[[_NumPy], Iterator[_Case]], device: str | None, threads: int
) -> None:
    with chosen_device(device) as chosen, limited_threads(threads):
        if chosen.target.is_shader or chosen.target.is_simulated:
            raise cl.UnsupportedError(f"no peer runs on {chosen}; give --device cpu or cuda")
        table = timing.table(f"{title} on {chosen.description}", "Work", "Peer", "GB/s")
        with progress.filling(table) as add_row:
            for case in cases(_NumPy() if chosen.uses_host_memory else _Torch(chosen)):
                result = timing.compare_checked(case.ours, case.peer, device=chosen)
                rate = f"{case.moved_bytes / result.seconds / 1e9:.0f}"
                add_row(case.work, case.peer_name, rate, *timing.cells(result))


def _copies(library: _NumPy) -> Iterator[_Case]:
    square, move = (library.side,) * 2, library.functions.moveaxis
    images = "x".join(map(str, library.images))
    for work, x, dtype in (
        (f"transpose, f32 {library.side}²", library.random(square).T, cl.f32),
        (
            f"NCHW to NHWC, bf16 {images}",
            move(library.random(library.images, cl.bf16), 1, 3),
            cl.bf16,
        ),
        (f"cast, f32 {library.side}² to f16", library.random(square), cl.f16),
    ):
        out, theirs, plain = (library.random(tuple(x.shape), dtype) for _ in range(3))
        ours, peer = partial(ops.cast, x, dtype, out=out), partial(library.copy, x, theirs)
        ours(), peer()
        if (out != theirs).any():
            raise cl.Error(f"{work}: the result is wrong")
        yield _Case(work, library.name, peer, ours, x.nbytes + out.nbytes)
        if x.dtype == out.dtype:
            yield _Case(
                work, "a plain copy", partial(library.copy, plain, theirs), ours, 2 * x.nbytes
            )


def _reductions(library: _NumPy) -> Iterator[_Case]:
    x = library.random((library.side,) * 2)
    cases = [(name, axis) for name in ("sum", "argmax") for axis in (0, 1, None)]
    for name, axis in (*cases, ("softmax", 0), ("softmax", 1)):
        is_softmax = name == "softmax"
        peer = library.softmax if is_softmax else getattr(library.functions, name)
        ours, work = (
            partial(getattr(ops, name), x, axis),
            f"{name}, f32 {library.side}², axis {axis}",
        )
        sample = (slice(None, None, 61),) * 2 * is_softmax
        actual, expected = (
            cl.asarray(y)[sample].numpy() for y in (ours(), peer(library.wide(x), axis))
        )
        tolerance = 0 if name == "argmax" else 1e-3 if axis is None else 1e-5
        timing.require_close(work, actual, expected, tolerance)
        yield _Case(work, library.name, partial(peer, x, axis), ours, x.nbytes * (1 + is_softmax))
