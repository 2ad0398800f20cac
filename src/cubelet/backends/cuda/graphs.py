"""CUDA graphs, made by capturing launches on a stream that is used for nothing else."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cubelet.runtime.device import Converter, Dim3, Program

if TYPE_CHECKING:
    from cubelet.backends.cuda.device import CudaDevice


class GraphProgram(Program):
    """Its launch takes no values, and runs the whole graph."""

    name = "graph"
    _handle = None

    def __init__(
        self, device: CudaDevice, launches: Sequence[tuple[Program, Dim3, list[Any]]]
    ) -> None:
        self._call, self._cu = call, cu = device.call, device.cu
        stream = device.new_stream()
        try:
            device.adopt_thread()
            relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            call(cu.cuStreamBeginCapture, stream, relaxed)
            try:
                for program, cube_count, values in launches:
                    program.launch(cube_count, values, stream)
            finally:
                graph = call(cu.cuStreamEndCapture, stream)
        finally:
            call(cu.cuStreamDestroy, stream)
        try:
            self._handle = call(cu.cuGraphInstantiate, graph, 0)
        finally:
            call(cu.cuGraphDestroy, graph)

    def converter(self, position: int, argument: Any) -> Converter | None:
        return None

    def launch(self, cube_count: Dim3, values: list[Any], stream: int) -> None:
        self._call(self._cu.cuGraphLaunch, self._handle, stream)

    def __del__(self) -> None:
        """The driver lets a replay that has started finish."""
        if self._handle is not None and not sys.is_finalizing():
            self._cu.cuGraphExecDestroy(self._handle)
