"""An operator's launches, which must write no input, and must sum 16-bit results in f32."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

import cubelet as cl
from cubelet.interop.narrow_sums import NarrowSumError, Sums
from cubelet.jit.foreign import TorchMemory


class GuardedKernel(cl.Kernel):
    """An operator's own copy of a kernel. It checks what it compiles, so warm calls need not."""

    def __init__(self, kernel: cl.Kernel, results: Collection[str], *, only_atomics: bool) -> None:
        super().__init__(kernel._function, kernel._options)
        self._original, self._results = kernel._launch, results
        self._sums = Sums(only_atomics, (torch.float16, torch.bfloat16), torch.Tensor.float)
        self.may_sum = False  # until then, its launches need no `launch`

    def adopted(self, launcher: Callable[..., None]) -> Callable[..., None] | None:
        """The same launch of this copy, if `launcher` is just the original with its sizes."""
        if type(launcher) is partial and launcher.func == self._original:
            return self._sized(launcher.args[-1])
        return None

    def launch(
        self,
        launcher: Callable[..., None],
        is_own: bool,
        inputs: dict[str, Any],
        results: dict[str, Any],
    ) -> None:
        """After a `NarrowSumError`, try again with new results."""
        if is_own and not self.may_sum:
            launcher(**inputs, **results)
        else:
            self._sums.launch(launcher, inputs if is_own else _read_only(inputs), results)

    def _instance(self, device: Any, binding: Any, geometry: Any) -> Any:
        variant = super()._instance(device, binding, geometry)
        for name, _, position in binding.arrays:
            if position in variant[1].written and name not in self._results:
                raise binding.error(name, "the kernel writes it, but an input is read-only")
        if variant[1].sums and not self.may_sum:
            self.may_sum = True
            raise NarrowSumError
        return variant


def _read_only(arguments: dict[str, Any]) -> dict[str, Any]:
    """PyTorch takes an operator at its word that it writes no input."""
    viewed = arguments.copy()
    for name, x in arguments.items():
        if isinstance(x, torch.Tensor):
            memory = TorchMemory(x)
            memory.is_writable = False
            viewed[name] = cl.Array(memory.describe(), memory)
    return viewed
