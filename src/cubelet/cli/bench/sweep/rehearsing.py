"""Runs cases in other processes beforehand, so that the disk cache has their kernels.

A rehearsal's arrays have the strides of the real ones. They are Cubelet's own and hold nothing, so
its process need not import PyTorch.
"""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench.conv import measuring
from cubelet.cli.bench.gemm import cases
from cubelet.ops.operands import transposed

AnyCase: TypeAlias = cases.Case | measuring.Case
Rehearse: TypeAlias = Callable[[Sequence[AnyCase]], Iterator[None]]


@contextmanager
def processes(device: cl.Device, count: int) -> Iterator[Rehearse]:
    """Gives the function that starts rehearsals. Going through its result waits for them."""
    if not count:
        yield lambda _: iter(())
        return
    # A forked process could not use the driver that its parent has opened.
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        try:
            yield partial(pool.map, partial(rehearse, device.name))
        finally:
            pool.shutdown(cancel_futures=True)


def rehearse(device_name: str, case: AnyCase) -> None:
    with cl.device(device_name), suppress(cl.Error):  # the measurement will meet it, and report it
        if isinstance(case, cases.Case):
            algorithm = None if case.algorithm == cases.DEFAULT else case.algorithm
            ops.matmul(*operands(case), algorithm=algorithm)
        else:
            case.call({role: _images(shape, case) for role, shape in case.layer.shapes.items()})()
        cl.synchronize()


def operands(case: cases.Case) -> list[Any]:
    (m, n, k, batch), dtype = case.size, case.numbers.dtype
    return [
        cl.empty((*batch, rows, columns), dtype)
        if order == "n"
        else transposed(cl.empty((*batch, columns, rows), dtype))
        for order, (rows, columns) in zip(case.layout, [(m, k), (k, n)], strict=True)
    ]


def _images(shape: tuple[int, ...], case: measuring.Case) -> Any:
    number, channels, *sizes = shape
    is_last = case.layout == "channels_last"
    return cl.empty((number, *sizes, channels) if is_last else shape, case.numbers.dtype)
