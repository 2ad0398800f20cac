"""`cl.load`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cubelet.errors import ArgumentError, Error, UnsupportedError
from cubelet.jit.binding import Binding
from cubelet.jit.exported import arguments, description, files, machines
from cubelet.jit.exported.checking import CheckedBinding, require_same_launch
from cubelet.jit.geometry import Geometry
from cubelet.jit.launchable import Launchable
from cubelet.jit.recording import KernelInstance
from cubelet.runtime.device import Device, Program
from cubelet.runtime.lowering import compiling


class LoadedKernel(Launchable):
    """Launches like a kernel, but only with the kinds of arguments that it was compiled for."""

    def __init__(self, document: files.Json, source: str, binary: bytes) -> None:
        self._document = document
        self._signature = arguments.signature_of(document["arguments"])
        self._executable = description.restore_executable(document, source, binary)
        self._made = description.restore_specialisation(document, self._executable)
        self._programs: dict[Device, Program] = {}
        super().__init__(self._executable.name, self._signature)

    def __reduce__(self) -> Any:
        return LoadedKernel, (self._document, self._executable.source, self._executable.binary)

    def __repr__(self) -> str:
        return f"<loaded kernel {self._executable.name} for {self._executable.target.name}>"

    def over_indices(self, shape: Any) -> Callable[..., None]:
        """It was compiled for `over`, whose axes are those of `cl.INDEX` in reverse."""
        return self.over(shape[::-1] if isinstance(shape, (tuple, list)) else shape)

    def _bind(self, args: Any, kwargs: dict[str, Any]) -> Binding:
        return CheckedBinding(self._document, self._signature, args, kwargs)

    def _instance(self, device: Device, binding: Binding, geometry: Geometry) -> KernelInstance:
        require_same_launch(self._document, geometry, device.target)
        return self._programs.get(device) or self._open(device), self._made

    def _open(self, device: Device) -> Program:
        executable = self._executable
        if reason := machines.obstacle(device, executable, self._document["target"]):
            raise UnsupportedError(
                f"kernel `{executable.name}` was compiled for {executable.target.name}, "
                f"but {reason}"
            )
        with compiling:
            program = device.open(executable)
        program = self._made.launchable(device, program, executable.name)
        return self._programs.setdefault(device, program)


def load(path: str | os.PathLike[str]) -> LoadedKernel:
    """Opens the JSON file that `cubelet compile` or `kernel.compile(...).save` wrote.

    The files hold machine code, so load only those that you would run as a program.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise ArgumentError(f"expected the path of a JSON file, got a {type(path).__name__}")
    try:
        return LoadedKernel(*files.read(Path(path)))
    except Error:
        raise
    except KeyError as error:
        raise files.damaged(Path(path), f"{error} is missing or unknown") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise files.damaged(Path(path), str(error)) from None
