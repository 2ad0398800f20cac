"""Loads a kernel from a shared library, since debuggers and profilers read only code in files."""

import ctypes
import hashlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from cubelet.backends.cpu import llvm
from cubelet.errors import ArgumentError, CompileError, UnsupportedError

# The pool's functions are in no library, so a kernel reaches each through a pointer that we set.
_FORWARDER = """
@{name}.address = global ptr null
define hidden void @{name}(...) "thunk" {{
  %function = load ptr, ptr @{name}.address
  musttail call void (...) %function(...)
  ret void
}}
"""


def load(folder: Path, name: str, code: bytes, entry: str, imports: dict[str, int]) -> int:
    """The address of `entry`. The library stays in the folder, for reports that are made later."""
    if sys.platform != "linux":
        raise UnsupportedError("the `cpu_debug_dir` setting works only on Linux")
    forwarders = "".join(_FORWARDER.format(name=function) for function in imports)
    objects = code, llvm.object_code(forwarders, llvm.host_architectures()[0], optimises=False)
    stem, digest = re.sub(r"\W", "_", name[:50]), hashlib.sha256(b"".join(objects)).hexdigest()
    path = folder / f"{stem}-{digest[:12]}.so"
    try:
        if not path.exists():
            _link(objects, path)
        library = ctypes.CDLL(str(path))  # which ctypes never unloads
    except OSError as error:
        raise ArgumentError(f"cannot use the `cpu_debug_dir` setting: {error}") from None
    for function, address in imports.items():
        ctypes.c_size_t.in_dll(library, f"{function}.address").value = address
    return ctypes.cast(library[entry], ctypes.c_void_p).value or 0


def _link(objects: tuple[bytes, ...], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        files, linked = [Path(scratch, f"{n}.o") for n in range(len(objects))], Path(scratch, "so")
        for file, code in zip(files, objects, strict=True):
            file.write_bytes(code)
        try:
            command: list[str | Path] = ["cc", "-shared", "-o", linked, *files, "-lm"]
            subprocess.run(command, capture_output=True, text=True, check=True)
        except FileNotFoundError:
            raise UnsupportedError("the `cpu_debug_dir` setting needs `cc` to link with") from None
        except subprocess.CalledProcessError as error:
            raise CompileError(f"`cc` cannot link the generated code: {error.stderr}") from None
        linked.replace(path)
