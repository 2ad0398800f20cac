"""Stands in for the CUDA driver of an H100. The simulator runs each launch from the bytes it got.

So it checks what Cubelet's driver packs and encodes. It cannot check the machine code.
"""

import contextlib
import ctypes
import functools
import itertools
import struct
from typing import NamedTuple
from unittest import mock

import numpy as np

from cubelet import ir
from cubelet.backends.cuda import bindings, compiler, tensor_maps
from cubelet.backends.cuda import device as cuda_driver
from cubelet.runtime import packing
from cubelet.runtime.memory import View

MULTIPROCESSORS = 3
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MULTIPROCESSOR_COUNT": MULTIPROCESSORS,
}
CONFIG = struct.Struct("7I3Q")
MAP = struct.Struct("<Q8xQ104x")  # an address, and the number of a layout
INVALID_VALUE = 1
Pointer, Integer = ctypes.c_void_p, ctypes.c_uint32


class Layout(NamedTuple):
    """Its axes are in NumPy's order."""

    shape: tuple
    pitches: tuple  # in bytes
    box: tuple
    swizzle_bytes: int


class Launch(NamedTuple):
    executable: object
    cube_count: tuple
    cube_dim: int
    values: list


def read(code, address, count=1):
    layout = struct.Struct(f"{count}{code}" if count != 1 else code)
    return layout.unpack(ctypes.string_at(address, layout.size))


class Driver:
    """Launches wait in `pending` until a copy or a wait needs them."""

    CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTALLOC_DEVICEMAP = 1, 2

    def __init__(self):
        from cuda.bindings import driver

        self.real, self.ok = driver, driver.CUresult.CUDA_SUCCESS
        self.memory, self.layouts, self.kernels, self.opened = {}, [], {}, []
        self.launches, self.pending, self.graphs = [], [], {}  # the last by capturing stream
        self._streams = itertools.count(0x100)
        arguments = Pointer, Integer, Integer, *[Pointer] * 5, *[Integer] * 4
        self._functions = {
            b"cuLaunchKernelEx": ctypes.CFUNCTYPE(Integer, *[Pointer] * 4)(self._launch),
            b"cuTensorMapEncodeTiled": ctypes.CFUNCTYPE(Integer, *arguments)(self._encode),
        }

    def __getattr__(self, name):
        """The calls that are not defined here have nothing to do."""
        known = getattr(self.real, name)
        return known if name.startswith("CU") else lambda *_: (self.ok, 1)

    def cuDeviceGetAttribute(self, key, device):
        return self.ok, ATTRIBUTES[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceGetName(self, *_):
        return self.ok, b"a stand-in"

    def cuGetProcAddress(self, name, *_):
        return self.ok, ctypes.cast(self._functions[name], Pointer).value

    def cuModuleGetFunction(self, *_):
        return self.ok, len(self.opened)

    def cuStreamCreate(self, flags):
        return self.ok, next(self._streams)

    def cuStreamIsCapturing(self, stream):
        return self.ok, stream in self.graphs

    def cuStreamBeginCapture(self, stream, mode):
        assert stream and isinstance(mode, self.real.CUstreamCaptureMode)
        self.graphs[stream] = []
        return (self.ok,)

    def cuStreamEndCapture(self, stream):
        return self.ok, self.graphs.pop(stream)

    def cuGraphInstantiate(self, graph, flags):
        return self.ok, tuple(graph)

    def cuGraphLaunch(self, instance, stream):
        assert type(instance) is tuple and stream not in self.graphs
        self.pending += instance
        return (self.ok,)

    def cuMemAlloc(self, byte_count, *_):
        block = np.zeros(byte_count + 256, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self.memory[address] = byte_count, block
        return self.ok, address

    cuMemHostAlloc = cuMemAlloc

    def cuMemcpyAsync(self, destination, source, byte_count, stream):
        self.cuCtxSynchronize()
        ctypes.memmove(destination, source, byte_count)
        return (self.ok,)

    def cuCtxSynchronize(self, *_):
        while self.pending:
            self.run(self.pending.pop(0))
        return (self.ok,)

    cuStreamSynchronize = cuCtxSynchronize

    def _encode(self, room, kind, rank, address, shape, pitches, box, steps, _, swizzle, *rest):
        """It refuses what the driver's manual says that it does."""
        shape, pitches = read("Q", shape, rank), read("Q", pitches, rank - 1)
        box, swizzle_bytes = read("I", box, rank), (0, 32, 64, 128)[swizzle]
        row_bytes = box[0] * {0: 1, 1: 2, 2: 4, 4: 8, 7: 4, 11: 4}[kind]
        is_valid = (
            not (room % 64 or address % 16 or row_bytes % 16)
            and all(0 < extent <= 2**32 for extent in shape)
            and all(0 < pitch < 2**40 and pitch % 16 == 0 for pitch in pitches)
            and all(0 < side <= 256 for side in box)
            and row_bytes <= (swizzle_bytes or row_bytes)
        )
        ctypes.memmove(room, MAP.pack(address, len(self.layouts)), MAP.size)
        self.layouts.append(Layout(shape[::-1], pitches[::-1], box[::-1], swizzle_bytes))
        return 0 if is_valid else INVALID_VALUE

    def _launch(self, config, function, pointers, extra):
        *cube_count, units, _, _, shared_bytes, stream, _, _ = read(CONFIG.format, config)
        executable = self.opened[function - 1]
        if shared_bytes != executable.shared_bytes or 0 in cube_count:
            return INVALID_VALUE
        places = zip(executable.params, read("P", pointers, len(executable.params)), strict=True)
        values = [read(packing.code(param), place)[0] for param, place in places]
        self.launches.append(launch := Launch(executable, tuple(cube_count), units, values))
        self.graphs.get(stream, self.pending).append(launch)
        return 0

    def run(self, launch):
        from cubelet.backends.sim.launch import simulate

        kernel = self.kernels[launch.executable.binary]
        assert launch.cube_dim == kernel.cube_dim
        pairs = zip(kernel.params, launch.values, strict=True)
        if fault := simulate(kernel, launch.cube_count, [self._decoded(*pair) for pair in pairs]):
            raise fault

    def _decoded(self, param, value):
        if isinstance(param, ir.Param):
            return value
        size = param.element.bytes
        if isinstance(param, ir.TensorMap):
            address, number = MAP.unpack(value)
            shape, pitches, *box = self.layouts[number]
            assert box == [param.box, param.swizzle_bytes] and address % 16 == 0
            return View(address, param.element, shape, (*(x // size for x in pitches), 1))
        # A pointer says nothing of its tensor, so this view reaches all of the allocation.
        for start, (byte_count, _) in self.memory.items():
            if start <= value < start + byte_count:
                reach = (value - start) // size + 1, (start + byte_count - value) // size
                return View(value, param.element, reach, (-1, 1))
        return View(value, param.element, (0,), (1,))


class StandInDevice(cuda_driver.CudaDevice):
    """Its `cu` is the `Driver`. It runs the kernels that are compiled while it is entered."""

    def __init__(self):
        self.cu, self._patches = Driver(), []
        with self:
            super().__init__(0)

    def open(self, executable):
        self.cu.opened.append(executable)
        return super().open(executable)

    def __enter__(self):
        build, uncached = compiler.build, bindings.function_address.__wrapped__

        def remembered(kernel):
            executable = build(kernel)
            self.cu.kernels[executable.binary] = kernel
            return executable

        self._patches.append(stack := contextlib.ExitStack())
        for module, name, value in [
            (bindings, "driver", lambda: self.cu),
            (cuda_driver, "driver", lambda: self.cu),
            (cuda_driver, "function_address", uncached),
            (tensor_maps, "function_address", uncached),
            (compiler, "build", remembered),
        ]:
            stack.enter_context(mock.patch.object(module, name, value))
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._patches.pop().close()


device = functools.cache(StandInDevice)
