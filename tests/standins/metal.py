"""Stands in for PyObjC's Metal. A command buffer runs only once it is waited for."""

import contextlib
import functools
import re
import struct
import sys
from types import SimpleNamespace
from unittest import mock

from cubelet.backends.metal.device import MetalDevice

from . import host

SCHEDULED, COMPLETED, FAILED = 3, 4, 5
MOST_BYTES = 1 << 35
# The header poisons what else Metal lacks. A literal with no suffix would be a double.
LACKING = re.compile(r"\bf64\b|long long|\b\d+\.\d*(?:e[-+]?\d+)?(?![\w.])|\b\d+e[-+]?\d+\b")


def _error(text):
    return SimpleNamespace(localizedDescription=lambda: text)


class Buffer:
    def __init__(self, length):
        self.memory = host.memory(length)

    def contents(self):
        return SimpleNamespace(as_buffer=lambda count: self.memory[:count].data)

    def gpuAddress(self):
        return self.memory.ctypes.data


class CommandBuffer:
    """It is its own encoder too."""

    def __init__(self, gpu):
        self.gpu, self.work, self.used, self.state = gpu, [], [], "new"

    def _move(self, before, after):
        assert self.state == before
        self.state = after

    def computeCommandEncoder(self):
        self._move("new", "encoding")
        return self

    def setComputePipelineState_(self, pipeline):
        self.pipeline = pipeline

    def useResource_usage_(self, buffer, usage):
        self.used.append((buffer, usage))

    def setBytes_length_atIndex_(self, packed, length, index):
        assert 0 < length == len(packed) <= 4096 and length % 4 == index == 0
        self.packed = packed

    def dispatchThreadgroups_threadsPerThreadgroup_(self, count, size):
        self._dispatch(lambda: count, size)

    def dispatchThreadgroupsWithIndirectBuffer_indirectBufferOffset_threadsPerThreadgroup_(
        self, buffer, offset, size
    ):
        assert offset % 4 == 0
        self._dispatch(lambda: struct.unpack_from("3I", buffer.memory, offset), size)

    def _dispatch(self, count, size):
        launch, packed, (units, *others) = self.pipeline.launch, self.packed, size
        assert self.state == "encoding" and others == [1, 1]
        assert units <= self.pipeline.maxTotalThreadsPerThreadgroup()
        self.work.append(lambda: launch(packed, units, 32, count()))

    def endEncoding(self):
        self._move("encoding", "encoded")

    def commit(self):
        self._move("encoded", "committed")
        self.gpu.committed.append(self)

    def waitUntilCompleted(self):
        while self.state != "completed":
            oldest = self.gpu.committed.pop(0)
            oldest._move("committed", "completed")
            for run in oldest.work:
                run()

    def status(self):
        return SCHEDULED if self.state != "completed" else FAILED if self.gpu.failure else COMPLETED

    def error(self):
        return _error(self.gpu.failure)


class Options:
    is_fast, version = True, None

    @classmethod
    def new(cls):
        return cls()

    def setLanguageVersion_(self, version):
        self.version = version

    def setFastMathEnabled_(self, is_fast):
        self.is_fast = is_fast


class Gpu:
    family, most_units, failure = 1007, 1024, None

    def __init__(self):
        self.committed, self.sources = [], []

    def name(self):
        return "a stand-in"

    def supportsFamily_(self, family):
        return family <= self.family

    def maxBufferLength(self):
        return MOST_BYTES

    def newCommandQueue(self):
        return SimpleNamespace(commandBuffer=lambda: CommandBuffer(self))

    def newBufferWithLength_options_(self, length, options):
        assert length > 0 == options
        return Buffer(length) if length <= MOST_BYTES else None

    def newLibraryWithSource_options_error_(self, source, options, error):
        assert not options.is_fast and options.version
        self.sources.append(source)
        code = re.sub(r"(?m)^#line.*\n", "", source)
        assert not (found := LACKING.search(code)), f"Metal has no {found[0]}"
        try:
            return SimpleNamespace(newFunctionWithName_=_functions(code).get), None
        except host.Refused as refusal:
            return None, _error(str(refusal))

    def newComputePipelineStateWithFunction_error_(self, function, error):
        limits = {"maxTotalThreadsPerThreadgroup": lambda: self.most_units}
        return SimpleNamespace(launch=function, threadExecutionWidth=lambda: 32, **limits), None


_INPUTS = {
    "buffer(0)": "(const uint*)packed",
    "thread_index_in_threadgroup": "now_unit.x",
    "thread_index_in_simdgroup": "own_lane()",
    "threadgroup_position_in_grid": "now_cube",
    "threadgroups_per_grid": "now_count",
}


@functools.cache
def _functions(code):
    name, parameters = re.search(r"(?s)kernel void (\w+)\((.*?)\) \{", code).groups()
    inputs = ", ".join(map(_INPUTS.get, re.findall(r"\[\[(.*?)\]\]", parameters)))
    code = re.sub(r"(?m)^ *threadgroup ", "static ", code)
    return {name: host.kernel(code, f"{name}({inputs})")}


def modules(gpu):
    metal = SimpleNamespace(
        MTLCreateSystemDefaultDevice=lambda: gpu,
        MTLCompileOptions=Options,
        MTLCommandBufferStatusCompleted=COMPLETED,
        MTLCommandBufferStatusError=FAILED,
        MTLGPUFamilyApple7=1007,
        MTLLanguageVersion3_1=196609,
        MTLResourceStorageModeShared=0,
        MTLResourceUsageRead=1,
        MTLResourceUsageWrite=2,
    )
    objc = SimpleNamespace(autorelease_pool=contextlib.nullcontext, macos_available=lambda *_: True)
    return {"Metal": metal, "objc": objc}


def stand_in_device(gpu=None):
    host.units()
    with mock.patch.dict(sys.modules, modules(gpu or Gpu())):
        return MetalDevice()
