"""`cubelet bench launch`: the host's time for one warm call."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.options import DeviceOption, chosen_device, console


@cl.kernel
def add(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor) -> None:
    i = cl.ABSOLUTE_POS
    out[i] = a[i] + b[i]


def launch(device: DeviceOption = None) -> None:
    """Time warm calls on small arrays: beside Triton and PyTorch on a GPU, or beside NumPy."""
    table = timing.table("host time of a call", "Work", "Peer")
    with chosen_device(device) as chosen:
        for work, name, ours, peer in _on_host() if chosen.uses_host_memory else _on_gpu(chosen):
            table.add_row(
                f"{work} on {chosen}", name, *timing.cells(timing.compare_on_host(ours, peer))
            )
    console.print(table)


def _on_host() -> Iterator[Any]:
    a, b, out = (np.random.default_rng().random(100, np.float32) for _ in range(3))
    add.over(100)(a, b, out)
    timing.require_close("add", out, a + b, 0)
    yield "launch", "np.add", lambda: add.over(100)(a, b, out), lambda: np.add(a, b, out=out)


def _on_gpu(device: cl.Device) -> Iterator[Any]:
    torch, peer = timing.cuda_torch(), timing.triton_peers().add
    a, b, out = (torch.randn(100, device=timing.torch_place(device)) for _ in range(3))
    add.over(100)(a, b, out)
    timing.require_close("add", out.cpu().numpy(), (a + b).cpu().numpy(), 0)
    yield (
        "launch",
        "Triton",
        lambda: add.over(100)(a, b, out),
        lambda: peer[1,](a, b, out, 100, 128),
    )
    x = torch.randn((128, 128), dtype=torch.bfloat16, device=timing.torch_place(device))
    actual, expected = (y.float().cpu().numpy() for y in (ops.matmul(x, x), x @ x))
    timing.require_close("matmul", actual, expected, 2**-7)
    yield "ops.matmul", "torch.matmul", lambda: ops.matmul(x, x), lambda: torch.matmul(x, x)
