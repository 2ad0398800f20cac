"""Builds a kernel's source with the host's C++ compiler, and runs it."""

import ctypes
import functools
import itertools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import cubelet as cl

HERE = Path(__file__).parent
_FLAGS = "-shared -fPIC -pipe -w -std=c++17"
_FLAGS += " -fno-exceptions -fno-threadsafe-statics -ffp-contract=off"
_numbers = itertools.count()


class Refused(Exception):  # noqa: N818
    pass


def _build(source, *flags, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{next(_numbers)}.so"
        command = ["g++", *_FLAGS.split(), f"-I{HERE}", "-o", path, "-x", "c++", "-", *flags]
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if result.returncode:
            raise Refused(result.stderr)
        return ctypes.PyDLL(path, mode)  # which keeps the GIL, since there is one set of fibres


@functools.cache
def units():
    if not shutil.which("g++"):
        raise cl.UnsupportedError("a stand-in needs g++")
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    library = _build((HERE / "units.cpp").read_text(), "-O2", mode=ctypes.RTLD_GLOBAL)
    library.run.restype = ctypes.c_bool
    return library


def kernel(source, call):
    """`call` is a statement that runs one unit, on the arguments at `packed`."""
    run = units().run
    source += f'\nextern "C" void entry(const void* packed) {{ {call}; }}'
    entry = _build(source, "-nostdlib", "-lgcc").entry

    def launch(packed, cube_dim, plane_dim, cube_count):
        assert run(entry, packed, cube_dim, plane_dim, *cube_count), "its units wait for ever"

    return launch


def memory(byte_count):
    """Aligned bytes. Where few, they are not zeros."""
    page = np.empty(byte_count + 256, np.uint8)
    page[: 1 << 20] = 0xAB
    return page[-page.ctypes.data % 256 :][:byte_count]
