"""Python's side of the thread pool in pool.ll, and of the builtins in calls.ll and replays.ll."""

import ctypes
import functools
import os
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cubelet.backends.cpu import llvm
from cubelet.errors import OutOfMemoryError
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.runtime import packing, records
from cubelet.runtime.builtin_functions import ONE_ARGUMENT, VECTOR, definer, python_address
from cubelet.runtime.executable import Origin
from cubelet.runtime.lowering import compiling
from cubelet.runtime.memory import host_bytes

ENTRY = "run_cubes"  # of every kernel
LAUNCH_CODES = "QqqQqqqqQ"  # the fields of %Launch
LOG_BYTES = 8 * (len(records.LOGS) + records.TOTAL_WORDS)
MOST_THREADS = 1024
_WORKER_WORDS = 16
_OUT_OF_MEMORY = 1
_ROW_MAJOR, _ALIGNED, _WRITABLE = 0x1, 0x100, 0x400
_IMPORTS = (
    "PyBytes_AsString",
    "PyBytes_FromStringAndSize",
    "PyErr_CheckSignals",
    "PyErr_Occurred",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
    "PyLong_FromVoidPtr",
    "PyMem_RawMalloc",
    "PyMem_RawCalloc",
    "PyMem_RawFree",
    "PyObject_CallFunction",
    "PyObject_RichCompareBool",
    "PyThread_acquire_lock_timed",
    "PyThread_get_thread_ident",
    "PyThread_release_lock",
    "PyTuple_New",
    "PyTuple_SetItem",
    "Py_NewRef",
)
# Each writes the time to its first argument, and needs no GIL.
_CLOCK = (
    "PyTime_MonotonicRaw" if sys.version_info >= (3, 13) else "_PyTime_GetMonotonicClockWithInfo"
)
_FOR_KERNELS = "append_record", "should_stop"
_SOURCES = "pool.ll", "calls.ll", "replays.ll"


def argument_codes(params: list[Any]) -> list[str]:
    """Of a kernel's entry: the cube counts, then the parameters."""
    return [*"qqq", *map(packing.code, params)]


def _python(name: str, *arguments: int) -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_size_t] * len(arguments))
    return prototype((name, ctypes.pythonapi))(*arguments)


def _words(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}Q", *numbers)


def available_threads() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Pool:
    """Workers start when a launch first wants them, and again after a fork."""

    def __init__(self) -> None:
        source = "".join(Path(__file__).with_name(name).read_text() for name in _SOURCES)
        code = llvm.object_code(source, llvm.host_architectures()[0], optimises=False)
        imports = {name: python_address(name) for name in _IMPORTS}
        imports["read_clock"] = python_address(_CLOCK)
        builtins = "launch_from_python", "launch_prepared", "read_array", "read_layouts"
        launch, launch_prepared, read_array, read_layouts, self._work, *for_kernels = llvm.load(
            code, [*builtins, "work", *_FOR_KERNELS], imports
        )
        self.kernel_imports = dict(zip(_FOR_KERNELS, for_kernels, strict=True))
        self.launch = definer("launch", launch, ONE_ARGUMENT)(None, None)
        self._define_reader = definer("read", read_array, ONE_ARGUMENT)
        self._define_prepared = definer("launch", launch_prepared, VECTOR)
        self._define_layouts_reader = definer("read", read_layouts, VECTOR)
        self.address = _python("PyMem_RawCalloc", MOST_THREADS, 8 * _WORKER_WORDS)  # never freed
        self._workers = host_bytes(self.address, MOST_THREADS * 8 * _WORKER_WORDS).view(np.uint64)
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def array_reader(self, sample: Any, must_be_writable: bool) -> Any:
        flags = _ROW_MAJOR | _ALIGNED | _WRITABLE * must_be_writable
        limit = INDEX32_LIMIT // (2 if sample.dtype.kind == "c" else 1)
        identities = id(np.ndarray), id(sample.dtype)
        wanted = struct.pack("qPPiiq", object.__basicsize__, *identities, sample.ndim, flags, limit)
        return self._define_reader(wanted, sample.dtype)

    def layouts_reader(self, samples: Sequence[Any], alignment: int) -> Any:
        dtypes, words = [x.dtype for x in samples], sum(1 + 2 * x.ndim for x in samples)
        head = id(None), object.__basicsize__, id(np.ndarray), words, alignment - 1, _WRITABLE
        kinds = [word for x in samples for word in (id(x.dtype), x.ndim)]
        return self._define_layouts_reader(_words(*head, *kinds), dtypes)

    def prepared(self, launch: bytes, offsets: list[int], take_logs: Callable[[int], None]) -> Any:
        """What takes an address for each of those offsets in a packed launch, and runs that."""
        head = _words(id(None), id(take_logs), len(launch), *offsets)
        return self._define_prepared(head + launch, take_logs)

    def _forget_workers(self) -> None:
        self._started, self._lock = 0, threading.Lock()
        self._workers[:] = 0
        self._workers[2] = threading.main_thread().ident or 0

    def helpers(self, wanted: int) -> int:
        """Starts workers until there are that many, and returns how many of them there are."""
        if wanted >= self._started:
            with self._lock:
                while self._started <= min(wanted, MOST_THREADS - 1) and self._start():
                    self._started += 1
        return min(wanted, self._started - 1)

    def _start(self) -> bool:
        first_word, lock = self._started * _WORKER_WORDS, _python("PyThread_allocate_lock")
        _python("PyThread_acquire_lock", lock, 1)
        self._workers[first_word + 1] = lock
        worker = self.address + 8 * first_word
        if not self._started:  # the first stands for the caller
            return True
        thread = _python("PyThread_start_new_thread", self._work, worker)
        return ctypes.c_long(thread).value != -1  # a long has 32 bits on Windows


_the_pool = functools.cache(Pool)


def pool() -> Pool:
    with compiling:
        return _the_pool()


def report(logs: int, origins: Sequence[Origin]) -> None:
    """Deals with what a launch returned, if that was not null."""
    if logs == _OUT_OF_MEMORY:
        raise OutOfMemoryError("the host has no memory left for this kernel's own use")
    words, cursor_count = host_bytes(logs, LOG_BYTES).view(np.uint64), len(records.LOGS)
    try:
        fault = records.drain(words[cursor_count:], words[:cursor_count].tolist(), origins)
    finally:
        _python("PyMem_RawFree", logs)
    if fault:
        raise fault
