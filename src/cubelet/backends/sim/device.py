"""The simulator as a device."""

from dataclasses import dataclass, replace
from typing import Any

from cubelet import ir
from cubelet.backends.sim.launch import simulate
from cubelet.errors import ArgumentError
from cubelet.runtime.device import Compiled, Converter, Device, Dim3, HostDevice, Program
from cubelet.runtime.executable import Executable
from cubelet.runtime.lowering import lower
from cubelet.runtime.memory import View
from cubelet.runtime.shader_lowering import require_types


def device_names() -> list[str]:
    return ["sim"]


def describe_target(architecture: str) -> ir.Target:
    if architecture:
        raise ArgumentError(f"compile for the real target, such as 'cuda:{architecture}'")
    return ir.targets.SIM


def open_device(architecture: str) -> Device:
    if not architecture:
        return Simulator(ir.targets.SIM)
    return Simulator(replace(ir.targets.by_architecture(architecture), is_simulated=True))


def compile_kernel(kernel: ir.Kernel) -> Compiled:
    """Plain `sim` runs the front end's IR, and a simulated target what its passes make of it."""
    if kernel.target is not ir.targets.SIM:
        lower(kernel)
    return Compiled.of(kernel, Executable.of(kernel, [], ir.to_text(kernel), b""))


def generate_source(kernel: ir.Kernel) -> str:
    return compile_kernel(kernel).source


class Simulator(HostDevice):
    multiprocessors = 4  # few, so that small problems already give a persistent cube several tiles

    def __init__(self, target: ir.Target) -> None:
        self.target = target
        is_plain = target is ir.targets.SIM
        self.name = "sim" if is_plain else f"sim:{target.architecture or target.backend}"
        self.description = "simulator" if is_plain else f"simulator of {target.name}"

    def build(self, kernel: ir.Kernel) -> Executable:
        return compile_kernel(kernel).executable

    def load(self, kernel: ir.Kernel) -> Program:
        if kernel.target is not ir.targets.SIM:
            lower(kernel)
        if kernel.target.is_shader:
            require_types(kernel)
        return _Simulation(kernel)


@dataclass
class _Simulation(Program):
    kernel: ir.Kernel

    def converter(self, position: int, argument: Any) -> Converter | None:
        if isinstance(argument, View):
            return lambda address: argument._replace(address=address)
        return None

    def launch(self, cube_count: Dim3, values: list[Any], stream: int) -> None:
        x, y, z = cube_count
        if fault := simulate(self.kernel, (-(-x // self.kernel.cubes_at_once), y, z), values):
            raise fault
