"""The CPU as a device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cubelet import ir
from cubelet.backends.cpu import llvm, pool
from cubelet.errors import UnsupportedError
from cubelet.ir import opcodes
from cubelet.runtime import packing, records, settings
from cubelet.runtime.device import (
    Compiled,
    Converter,
    Device,
    Dim3,
    HostDevice,
    Program,
    lent_threads,
)
from cubelet.runtime.executable import Executable
from cubelet.runtime.lowering import lower

_CHUNKS_PER_THREAD = 8
_CHUNK_OF_OLD_EXPORTS = 4096  # which state none
_LEAST_SHARED_WORK = 1 << 20  # operations of single units; less is over before a helper wakes


def device_names() -> list[str]:
    return ["cpu"]


def describe_target(architecture: str) -> ir.Target:
    return ir.targets.cpu(architecture or llvm.host_architectures()[0])


def open_device(architecture: str) -> Device:
    target = describe_target(architecture)
    if target.architecture not in llvm.host_architectures():
        raise UnsupportedError(f"this CPU cannot run {architecture} code")
    return _open(target)


def compile_kernel(kernel: ir.Kernel) -> Compiled:
    return Compiled.of(kernel, _build(kernel))


def generate_source(kernel: ir.Kernel) -> str:
    from cubelet.backends.cpu import generator

    lower(kernel)
    return generator.generate(kernel).source


def _build(kernel: ir.Kernel) -> Executable:
    from cubelet.backends.cpu import generator  # unused with a warm disk cache

    lower(kernel)
    module = generator.generate(kernel)
    return Executable.of(
        kernel,
        records.origins(kernel),
        module.source,
        llvm.object_code(module.source, kernel.target.architecture),
        scratch_bytes=[module.shared_bytes, module.shared_bytes + module.context_bytes],
        most_cubes_alone=_most_cubes_alone(kernel),
        most_cubes_in_chunk=module.most_cubes_in_chunk,
    )


class Cpu(HostDevice):
    def __init__(self, target: ir.Target) -> None:
        self.target = target
        is_best = target.architecture == llvm.host_architectures()[0]
        self.name = "cpu" if is_best else target.name
        self.description = f"{llvm.machine(target.architecture).cpu} with {target.architecture}"

    @property
    def multiprocessors(self) -> int:  # type: ignore[override]
        return _threads()

    def build(self, kernel: ir.Kernel) -> Executable:
        return _build(kernel)

    def compiler_version(self) -> str:
        version = " ".join(llvm.version(self.target.architecture))
        return f"{version} with lines" if settings.current.cpu_debug_dir else version

    def open(self, executable: Executable) -> Program:
        return _CpuProgram(executable)

    def array_reader(self, sample: Any, must_be_writable: bool) -> Any:
        return pool.pool().array_reader(sample, must_be_writable)

    def layouts_reader(self, samples: Sequence[Any], alignment: int) -> Any:
        return pool.pool().layouts_reader(samples, alignment)


_open = functools.cache(Cpu)


def _threads() -> int:
    return settings.current.cpu_threads or pool.available_threads()


def _load(kernel: Executable, imports: dict[str, int]) -> int:
    """The address of its entry."""
    if folder := settings.current.cpu_debug_dir:
        from cubelet.backends.cpu import shared_libraries

        return shared_libraries.load(folder, kernel.name, kernel.binary, pool.ENTRY, imports)
    return llvm.load(kernel.binary, [pool.ENTRY], imports)[0]


class _CpuProgram(Program):
    def __init__(self, kernel: Executable) -> None:
        self._pool = pool.pool()
        entry = _load(kernel, self._pool.kernel_imports)
        fixed = entry, *kernel.facts["scratch_bytes"], self._pool.address, pool.LOG_BYTES
        layout, offsets = packing.layout([*pool.LAUNCH_CODES, *pool.argument_codes(kernel.params)])
        self._offsets = offsets[len(offsets) - len(kernel.params) :]
        self._pack, self._launch = functools.partial(layout.pack, *fixed), self._pool.launch
        self._params, self._origins = kernel.params, kernel.origins
        self._most_cubes_alone = kernel.facts["most_cubes_alone"]
        self._most_cubes_in_chunk = kernel.facts.get("most_cubes_in_chunk", _CHUNK_OF_OLD_EXPORTS)

    def converter(self, position: int, argument: Any) -> Converter | None:
        param = self._params[position]
        assert not isinstance(param, ir.TensorMap)
        return packing.converter(param)

    def launch(self, cube_count: Dim3, values: list[Any], stream: int) -> None:
        x, y, z = cube_count
        cubes = chunk = x * y * z
        helpers = lender = 0
        if cubes > self._most_cubes_alone and (threads := min(_threads(), cubes)) > 1:
            if not (lender := lent_threads.get()):
                helpers = self._pool.helpers(threads - 1)
            chunk = max(cubes // (threads * _CHUNKS_PER_THREAD), 1)
        if chunk > self._most_cubes_in_chunk:
            chunk = self._most_cubes_in_chunk
        if logs := self._launch(self._pack(cubes, chunk, helpers, lender, x, y, z, *values)):
            pool.report(logs, self._origins)

    def prepared(
        self, cube_count: Dim3, values: list[Any], addresses: Sequence[int]
    ) -> Callable[..., None] | None:
        """Only for one thread, since how many there are can change with the affinity or a fork."""
        cubes = math.prod(cube_count)
        if cubes > self._most_cubes_alone and settings.current.cpu_threads != 1:
            return None
        chunk = min(cubes, self._most_cubes_in_chunk)
        packed = self._pack(cubes, chunk, 0, 0, *cube_count, *values)
        take_logs = functools.partial(pool.report, origins=self._origins)
        return self._pool.prepared(packed, [self._offsets[n] for n in addresses], take_logs)  # type: ignore[no-any-return]


def _most_cubes_alone(kernel: ir.Kernel) -> int:
    """A kernel that prints keeps to one thread, so that its lines keep their order."""
    ops = list(ir.walk(kernel.body))
    if any(op.opcode is opcodes.REPORT and op.attributes["site"].kind == "print" for op in ops):
        return kernel.target.max_cube_count[0]
    if any(op.opcode is opcodes.LOOP for op in ops):
        return 1
    return max(_LEAST_SHARED_WORK // (kernel.cube_dim * len(ops) + 1), 1)
