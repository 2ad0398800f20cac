"""JAX's arrays. They never change, and its streams are its own, so both ways go by DLPack."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

from cubelet.errors import ArgumentError
from cubelet.jit import devices, dlpack
from cubelet.jit.owners import BorrowedMemory
from cubelet.lang import dtypes
from cubelet.runtime.device import Event
from cubelet.runtime.memory import View

_HOST, _CUDA, _ROCM = 1, 2, 10  # DLPack's numbers
# JAX would use a buffer again as soon as it is let go, though our kernels may still be reading it.
_lent: deque[tuple[Any, list[Event]]] = deque()


def is_jax(kind: type) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and issubclass(kind, (jax.Array, jax.core.Tracer))


class JaxMemory(BorrowedMemory):
    is_writable = False

    def __init__(self, array: Any) -> None:
        self.array, self._capsule = array, None
        self._streams: set[int] = set()
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentError("JAX is tracing it; call Cubelet outside jit, grad and vmap")
        self._element = dtypes.dtype(array.dtype).element
        try:
            kind, ordinal = map(int, array.__dlpack_device__())
            if kind not in (_HOST, _CUDA, _ROCM):
                raise BufferError("it is in neither the host's memory nor a GPU's")
            if kind != _HOST:
                self.device = devices.of_library("jax", kind == _ROCM, ordinal)
            self._lend_to(self.current_stream())
        except (BufferError, RuntimeError, TypeError) as error:
            raise ArgumentError(f"JAX cannot lend this array: {error}") from None
        _release_finished()

    def describe(self) -> View:
        return dlpack.described(self._capsule, self._element)

    def before_use(self, stream: int) -> None:
        if self.device and stream not in self._streams:
            self._lend_to(stream)

    def _lend_to(self, stream: int) -> None:
        """JAX makes the stream wait for the array's values. The capsule keeps its memory."""
        named = dlpack.stream_name(self.device, stream) if self.device else None
        self._capsule = self.array.__dlpack__(stream=named)
        self._streams.add(stream)

    def __del__(self) -> None:
        if self.device and not sys.is_finalizing():
            _lent.append((self._capsule, list(map(self.device.record, self._streams))))


def _release_finished() -> None:
    for _ in range(len(_lent)):
        try:
            entry = _lent.popleft()
        except IndexError:  # another thread is at it too
            return
        if not all(event.is_done() for event in entry[1]):
            _lent.appendleft(entry)
            return


def adopted(result: Any, model: JaxMemory) -> Any:
    """A `cl.Array` as a JAX array in the place of `model`'s."""
    jax = sys.modules["jax"]
    if model.device or result.device.uses_host_memory:
        return jax.numpy.from_dlpack(result)
    return jax.device_put(result.numpy(), model.array.device)
