"""Lends host arrays to a device with memory of its own, for the length of one launch."""

from typing import NamedTuple

import numpy as np

from cubelet.runtime.device import Device
from cubelet.runtime.memory import ALLOCATION_ALIGNMENT, View, merged_spans
from cubelet.runtime.pools import Allocation


class _CopiedRange(NamedTuple):
    start: int
    end: int
    allocation: Allocation

    @property
    def shift(self) -> int:
        """From a host address to the device's. It keeps alignment, so kernels specialise alike."""
        return self.allocation.address + self.start % ALLOCATION_ALIGNMENT - self.start


class HostArrayCopies:
    """Arrays that overlap are copied as one span, so that they still act as one memory."""

    def __init__(self, device: Device, views: list[View], stream: int) -> None:
        self._device, self._stream = device, stream
        self._spans = [
            _CopiedRange(
                start, end, device.pool.allocate(start % ALLOCATION_ALIGNMENT + end - start)
            )
            for start, end in merged_spans(views)
        ]
        for span in self._spans:
            span.allocation.before_use(stream)
            device.copy(span.start + span.shift, span.start, span.end - span.start, stream)

    def on_device(self, view: View) -> View:
        start, _ = view.span()
        return view.moved(next(s.shift for s in self._spans if s.start <= start <= s.end))

    def copy_back(self, view: View) -> None:
        (start, end), (source, _) = view.span(), self.on_device(view).span()
        if view.is_dense():
            self._device.copy(start, source, end - start, self._stream)
            return
        # The gaps may belong to something that another thread is writing.
        span = np.empty(end - start, np.uint8)
        self._device.copy(span.ctypes.data, source, end - start, self._stream)
        view.on_host()[...] = view.moved(span.ctypes.data - start).on_host()
