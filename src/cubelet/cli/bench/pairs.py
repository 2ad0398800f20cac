"""For suites whose operands are PyTorch's tensors, and whose rows are pairs of calls."""

from collections.abc import Callable, Iterator
from typing import Any

import cubelet as cl
from cubelet.cli.bench import progress, report, timing

Pair = tuple[str, str, Callable[[], Any], Callable[[], Any]]  # work, peer's name, ours, peer


class TorchBench:
    def __init__(self, device: cl.Device, shrink: int) -> None:
        timing.require_torch_place(device)
        self.is_gpu = not device.uses_host_memory
        self.torch = timing.cuda_torch() if self.is_gpu else timing.pytorch()
        self.device, self.place, self.shrink = device, timing.torch_place(device), shrink
        self.narrow = self.torch.bfloat16 if self.is_gpu else self.torch.float32
        self.narrow_name = cl.dtype(self.narrow).name

    def shrunk(self, extent: int) -> int:
        return max(extent // self.shrink, 2)

    def random(self, *shape: int, dtype: Any = None) -> Any:
        return self.torch.randn(shape, device=self.place, dtype=dtype or self.narrow)


def time_pairs(bench: TorchBench, title: str, cases: Iterator[Pair]) -> list[float]:
    table, ratios = timing.table(f"{title} on {bench.device.description}", "Work", "Peer"), []
    with progress.filling(table, show=report.print_unwrapped) as add_row:
        for work, name, ours, peer in cases:
            result = timing.compare_checked(ours, peer, device=bench.device)
            add_row(work, name, *timing.cells(result))
            ratios.append(result.ratio or 0)
    return ratios
