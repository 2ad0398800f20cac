"""What a kernel is specialised on in each argument, and what its body sees in that one's place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cubelet import ir
from cubelet.frontend import objects
from cubelet.frontend.lasting_keys import OF_THIS_PROCESS
from cubelet.lang.hardware import TensorMap
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Value


@dataclass
class Parameters:
    """Collects a kernel's parameters, in the order in which `Binding` collects their values."""

    kernel: ir.Kernel
    float_type: ir.ScalarType
    alignments: Iterator[int]  # of each tensor in turn
    tensors: dict[ir.Buffer, Tensor] = field(default_factory=dict)

    def scalar(self, name: str, type: ir.ScalarType | None = None, **facts: Any) -> Value:
        param = ir.Param(type or self.kernel.index_type, name, **facts)
        self.kernel.params.append(param)
        return Value.of(param)


@dataclass(frozen=True)
class ConstSpec:
    key: object = field(metadata=OF_THIS_PROCESS)
    value: Any = field(compare=False)

    def declare(self, name: str, parameters: Parameters) -> Any:
        return self.value


@dataclass(frozen=True)
class ScalarSpec:
    type: ir.ScalarType | type[int] | type[float]  # `int` is an index, `float` the kernel's float

    def declare(self, name: str, parameters: Parameters) -> Any:
        if isinstance(self.type, ir.ScalarType):
            return parameters.scalar(name, self.type)
        return parameters.scalar(name, parameters.float_type if self.type is float else None)


@dataclass(frozen=True)
class ComplexSpec:
    part: Spec

    def declare(self, name: str, parameters: Parameters) -> Any:
        real, imaginary = (
            self.part.declare(f"{name}.{x}", parameters).ir for x in ("real", "imag")
        )
        builder, type = ir.Builder(parameters.kernel.body), ir.types.COMPLEX[real.type]
        return Value.of(builder.compute(ir.opcodes.COMPLEX, real, imaginary, type=type))


@dataclass(frozen=True)
class TensorSpec:
    element: ir.ScalarType
    rank: int
    unit_axis: int | None  # its stride is 1, and is not passed

    def declare(self, name: str, parameters: Parameters) -> Any:
        alignment = next(parameters.alignments)
        buffer = ir.Buffer(ir.Space.GLOBAL, self.element, name, alignment=alignment)
        parameters.kernel.params.append(buffer)
        axes, multiple = range(self.rank), max(alignment // self.element.bytes, 1)
        shape = tuple(parameters.scalar(f"{name}.shape{axis}", is_extent=True) for axis in axes)
        strides = tuple(
            1
            if axis == self.unit_axis
            else parameters.scalar(f"{name}.stride{axis}", multiple_of=multiple)
            for axis in axes
        )
        parameters.tensors[buffer] = Tensor(buffer, shape, strides)
        return parameters.tensors[buffer]


@dataclass(frozen=True)
class TensorMapSpec:
    element: ir.ScalarType
    box: tuple[int, ...]
    swizzle_bytes: int
    walk: ir.PixelWalk | None

    def declare(self, name: str, parameters: Parameters) -> Any:
        param = ir.TensorMap(name, self.element, self.box, self.swizzle_bytes, self.walk)
        parameters.kernel.params.append(param)
        return TensorMap(param, self.box, self.swizzle_bytes, self.walk)


@dataclass(frozen=True)
class CompositeSpec:
    kind: Any
    parts: tuple[tuple[Any, Spec], ...]

    def declare(self, name: str, parameters: Parameters) -> Any:
        contents = {key: spec.declare(part_name(name, key), parameters) for key, spec in self.parts}
        return objects.from_parts(self.kind, contents)


Spec: TypeAlias = ConstSpec | ScalarSpec | ComplexSpec | TensorSpec | TensorMapSpec | CompositeSpec


def constants(specs: Iterable[Spec]) -> list[Any]:
    """The caller's own objects, which the kernel's body sees as they are."""
    found = []
    for spec in specs:
        if isinstance(spec, ConstSpec):
            found.append(spec.value)
        elif isinstance(spec, CompositeSpec):
            found += constants(part for _, part in spec.parts)
    return found


def part_name(name: str, key: Any) -> str:
    return f"{name}.{key}" if isinstance(key, (str, objects.FieldKey)) else f"{name}[{key!r}]"
