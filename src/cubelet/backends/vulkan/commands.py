"""A device's one queue. Commands gather in batches, since a submission costs as much as many."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections import deque
from typing import Any

from cubelet.backends.vulkan import structures
from cubelet.backends.vulkan.loader import FunctionTable, status_name
from cubelet.errors import KernelError

_MOST_COMMANDS, _MOST_BATCHES = 64, 16
_PATIENCE_NANOSECONDS = 100_000_000  # between chances for Python to handle Ctrl-C
_RESETTABLE_BUFFERS, _ONE_TIME_SUBMIT, _TIMEOUT = 2, 1, 2

_INDIRECT, _COMPUTE, _TRANSFER, _HOST = 0x2, 0x800, 0x1000, 0x4000  # stages
_DEVICE_WRITES = 0x40 | 0x1000  # by shaders and transfers
_DEVICE_READS = 0x1 | 0x20 | 0x800  # of cube counts, and by shaders and transfers
_HOST_READS = 0x2000


def _barrier(later_stages: int, later_accesses: int) -> Any:
    barrier = structures.MemoryBarrier2(
        srcStageMask=_INDIRECT | _COMPUTE | _TRANSFER,
        srcAccessMask=_DEVICE_WRITES,
        dstStageMask=later_stages,
        dstAccessMask=later_accesses,
    )
    return ctypes.byref(structures.DependencyInfo(memoryBarrierCount=1, pMemoryBarriers=barrier))


BEFORE_DEVICE = _barrier(_INDIRECT | _COMPUTE | _TRANSFER, _DEVICE_READS | _DEVICE_WRITES)
BEFORE_HOST = _barrier(_HOST, _HOST_READS)
_BEGINNING = ctypes.byref(structures.CommandBufferBeginInfo(flags=_ONE_TIME_SUBMIT))


class _Batch:
    """A command buffer, and the fence that says when it may be used again."""

    def __init__(self, vk: FunctionTable, pool: int, queue: int, running: deque[_Batch]) -> None:
        made = ctypes.c_uint64()
        wanted = structures.CommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        vk.check(vk.AllocateCommandBuffers(vk.handle, ctypes.byref(wanted), ctypes.byref(made)))
        self.commands, self.fence = (
            made.value,
            vk.create(vk.CreateFence, structures.FenceCreateInfo()),
        )
        self.fence_list = (ctypes.c_uint64 * 1)(self.fence)
        self.number = self.size = 0
        contents = structures.SubmitInfo(commandBufferCount=1, pCommandBuffers=made)
        self.submission = (
            functools.partial(vk.EndCommandBuffer, self.commands),
            functools.partial(vk.QueueSubmit, queue, 1, ctypes.byref(contents), self.fence),
            functools.partial(running.append, self),
        )


class Queue:
    """Its caller holds the device's lock. Batches are numbered from 1, and finish in order."""

    def __init__(self, vk: FunctionTable, family: int) -> None:
        self._vk, queue = vk, ctypes.c_uint64()
        vk.GetDeviceQueue(vk.handle, family, 0, ctypes.byref(queue))
        wanted = structures.CommandPoolCreateInfo(
            flags=_RESETTABLE_BUFFERS, queueFamilyIndex=family
        )
        pool = vk.create(vk.CreateCommandPool, wanted)
        self._running: deque[_Batch] = deque()
        self._new_batch = functools.partial(_Batch, vk, pool, queue.value, self._running)
        self._spare: list[_Batch] = []
        self._open: _Batch | None = None
        self.latest = 0  # the batch of the latest command

    def begin_command(self) -> int:
        """The command buffer, ready for a command that follows all earlier ones."""
        vk = self._vk
        if vk.failure:
            vk.check()
        batch = self._open or self._begin_batch()
        batch.size += 1
        vk.CmdPipelineBarrier2(batch.commands, BEFORE_DEVICE)
        return batch.commands

    def end_command(self) -> None:
        """Submits the batch if it is full, or if the device has nothing else to do."""
        vk, running = self._vk, self._running
        if (
            not running
            or (self._open and self._open.size >= _MOST_COMMANDS)
            or vk.GetFenceStatus(vk.handle, running[-1].fence) <= 0  # signalled, or lost
        ):
            self.submit()

    def submit(self) -> None:
        self._vk.check()
        if self._open is None:
            return
        # The steps run within one call, so Ctrl-C cannot leave a batch half submitted.
        failures = filter(None, map(operator.call, self._open.submission))
        self._open = None
        if status := next(failures, 0):
            # Work has been dropped, so nothing that the device holds can be trusted.
            why = f"Vulkan refused a batch of work with {status_name(status)}"
            self._vk.failure = KernelError, f"{why}, so the device cannot be used again"
            self._vk.check(status)

    def wait(self, number: int) -> None:
        while not self.is_done(number, _PATIENCE_NANOSECONDS):
            pass

    def is_done(self, number: int, nanoseconds: int = 0) -> bool:
        vk, running = self._vk, self._running
        vk.check()
        if self._open and self._open.number <= number:
            self.submit()
        while running and running[0].number <= number:
            status = vk.WaitForFences(vk.handle, 1, running[0].fence_list, True, nanoseconds)
            if status == _TIMEOUT:
                return False
            vk.check(status)
            self._spare.append(running.popleft())
        return True

    def _begin_batch(self) -> _Batch:
        vk = self._vk
        if len(self._running) >= _MOST_BATCHES:
            self.wait(self._running[0].number)
        batch = self._spare.pop() if self._spare else self._new_batch()
        vk.check(vk.ResetFences(vk.handle, 1, batch.fence_list))
        vk.check(vk.BeginCommandBuffer(batch.commands, _BEGINNING))
        self.latest += 1
        batch.number, batch.size, self._open = self.latest, 0, batch
        return batch
