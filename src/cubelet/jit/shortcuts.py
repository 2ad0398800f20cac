"""The warm path of a launch: straight-line Python, written for one specialisation.

A shortcut checks that a call's arguments would specialise as those that it was made from, whatever
their sizes, and launches. At any doubt it returns `MISS`, and the call takes the full path.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cubelet import ir
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.ir.types import I64
from cubelet.jit import specs
from cubelet.jit.array import borrow
from cubelet.jit.binding import WIDEST_ACCESS_BYTES, Binding
from cubelet.jit.call_reader import CallReader, NamedArray
from cubelet.jit.geometry import Geometry
from cubelet.jit.launching import write_launch
from cubelet.jit.recording import KernelInstance
from cubelet.jit.specialisation import index_type
from cubelet.lang.values import Value
from cubelet.runtime.device import Device

Shortcut: TypeAlias = Callable[[Geometry, Sequence[Any]], object]

_LARGEST_INDEX32 = INDEX32_LIMIT - 1


class _NoShortcutError(Exception):
    pass


def make_shortcut(
    device: Device, instance: KernelInstance, binding: Binding, geometry: Geometry
) -> Shortcut | None:
    """It is for launches of the same `Geometry.form`."""
    if not binding.allows_shortcut or (binding.follows_device and not device.uses_host_memory):
        return None
    if geometry.needs_folding(device.target) or not geometry.unit_count:
        return None
    try:
        return _ShortcutWriter(device, instance, binding, geometry).shortcut()
    except _NoShortcutError:
        return None


class _ShortcutWriter(CallReader):
    def __init__(
        self, device: Device, instance: KernelInstance, binding: Binding, geometry: Geometry
    ) -> None:
        super().__init__(binding, "geometry", "arguments")
        self.device, self.instance, self.made = device, instance, instance[1]
        self.binding, self.geometry = binding, geometry
        self.has_small_indices = index_type(binding, geometry).bits == 32
        self.values: list[Any] = []  # as `Binding` orders them
        self.small: list[str] = []  # all hold where 32-bit indices will do
        self.aligned: dict[int, list[str]] = {}  # multiples of each key
        self.alignments = iter(binding.alignments)

    def shortcut(self) -> Shortcut:
        binding, names = self.binding, self.unpack("arguments", len(self.binding.specs))
        arguments = zip(names, binding.specs.values(), binding.arguments, strict=True)
        for name, spec, sample, _ in [leaf for x in arguments for leaf in self.leaves(*x)]:
            if isinstance(spec, specs.TensorSpec):
                self.tensor(name, spec, sample)
            elif isinstance(spec, specs.TensorMapSpec):
                self.tensor_map(name, spec, sample)
            else:
                self.number(name, spec, sample)
        cube_count = self.launch_size()
        self.require(*(f"not ({' | '.join(x)}) & {size - 1}" for size, x in self.aligned.items()))
        if self.has_small_indices:
            self.require(*self.small)
        elif self.geometry.unit_count < INDEX32_LIMIT:
            self.require(f"not ({' and '.join(self.small)})")
        self.require(*(f"not {self.values[n]} % {c.divisor}" for n, c in self.made.divisibilities))
        self.require_guards(self.made.guards)
        self.require_surroundings()
        write_launch(self, self.device, self.instance, binding, cube_count, self.values)
        return self.function()

    def launch_size(self) -> str:
        geometry, limits = self.geometry, self.device.target.max_cube_count
        cube_count = self.let("geometry.cube_count")
        is_few = geometry.unit_count < INDEX32_LIMIT <= limits[0] * math.prod(geometry.cube_dim)
        if not is_few or geometry.cube_count[1:] != (1, 1):
            x, y, z = self.unpack(cube_count, 3)
            self.require(
                f"{x} * {y} * {z} <= {limits[0]} and {y} <= {limits[1]} and {z} <= {limits[2]}"
            )
        if geometry.extents:
            self.values += self.unpack("geometry.extents", len(geometry.extents))
        if geometry.merged:
            self.values += self.unpack("geometry.merged", len(geometry.merged))
        return cube_count

    def number(self, name: str, spec: specs.Spec, sample: Any) -> None:
        self.require_class(name, sample)
        if isinstance(sample, Value) and not sample.ir.type.is_packed:
            self.require(
                f"type({name}.ir) is {self.known(ir.Constant)}",
                f"{name}.ir.type is {self.known(sample.ir.type)}",
            )
            self.number(self.let(f"{name}.ir.number"), spec, sample.known(""))
        elif isinstance(sample, np.generic) and not isinstance(sample.item(), np.generic):
            self.number(self.let(f"{name}.item()"), spec, sample.item())
        elif isinstance(spec, specs.ComplexSpec) and type(sample) is complex:
            for field in "real", "imag":
                self.number(self.let(f"{name}.{field}"), spec.part, 0.0)
        elif isinstance(spec, specs.ScalarSpec) and type(sample) in (bool, int, float):
            self.real_number(name, spec.type, sample)
        else:
            raise _NoShortcutError

    def real_number(self, name: str, kind: Any, sample: Any) -> None:
        if getattr(kind, "is_packed", False):
            raise _NoShortcutError
        is_float = kind is float or (kind is not int and kind.is_float)
        if kind is int:
            self.small.append(f"{-_LARGEST_INDEX32} <= {name} <= {_LARGEST_INDEX32}")
        if type(sample) is not float and not (kind is int and self.has_small_indices):
            limits = I64 if is_float or kind is int else kind
            self.require(f"{limits.lowest} <= {name} <= {limits.highest}")
        self.values.append(f"float({name})" if is_float and type(sample) is not float else name)

    def add_array(self, array: NamedArray) -> None:
        if array.is_writable and len(self.values) in self.made.written:
            self.require(array.is_writable)
        self.values.append(array)

    def tensor_map(self, name: str, spec: specs.TensorMapSpec, sample: Any) -> None:
        self.require_class(name, sample)
        self.require(
            f"{name}.box == {self.known(spec.box)}",
            f"{name}.swizzle_bytes == {spec.swizzle_bytes}",
            f"{name}.walk == {self.known(spec.walk)}",
        )
        array = self.array(self.let(f"{name}.tensor"), sample.tensor)
        viewed = array.name if array.owner else f"{self.known(borrow)}({array.name})"
        self.require(f"not {name}.obstacle({viewed})")
        self.add_array(array)

    def row_major(self, name: str, spec: specs.TensorSpec, sample: Any) -> bool:
        """The commonest kind of argument, which a device may have a quicker way to check."""
        is_plain = type(sample) is np.ndarray and sample.flags.c_contiguous and sample.size
        is_plain = is_plain and self.has_small_indices and not self.made.depends_on_alignment
        if not is_plain or spec.unit_axis != spec.rank - 1:
            return False
        read = self.device.array_reader(sample, len(self.values) in self.made.written)
        if read is None:
            return False
        self.skip_array()
        self.require(address := self.let(f"{self.known(read)}({name})"))
        extents = self.unpack(f"{name}.shape", spec.rank) if spec.rank > 1 else [f"len({name})"]
        strides = [
            f"{' * '.join(extents[axis + 1 :])} if {extents[axis]} > 1 else 0"
            for axis in range(spec.rank - 1)
        ]
        self.values += [NamedArray(name, address), *extents, *strides]
        return True

    def tensor(self, name: str, spec: specs.TensorSpec, sample: Any) -> None:
        alignment, size, axis = next(self.alignments), spec.element.bytes, spec.unit_axis
        if self.row_major(name, spec, sample):
            return
        is_unit_vector = spec.rank == 1 and getattr(sample, "stride", tuple)() == (1,)
        array = self.array(name, sample, is_unit_vector)
        self.add_array(array)
        if array.strides == "1,":
            extents, steps = [self.let(array.shape.rstrip(","))], ["1"]
        else:
            extents, steps = (
                self.unpack(array.shape, spec.rank),
                self.unpack(array.strides, spec.rank),
            )

        unit = array.unit
        others = [(n, s) for k, (n, s) in enumerate(zip(extents, steps, strict=True)) if k != axis]
        self.require(*(f"{step} != {unit}" for step in steps[0 if axis is None else axis + 1 :]))
        if axis is not None:
            self.require(f"({steps[axis]} == {unit} or {extents[axis]} <= 1)")
        pitches = [self.let(f"{step} if {extent} > 1 else 0") for extent, step in others]
        if self.made.depends_on_alignment:
            in_bytes = [f"{pitch} * {size // unit}" for pitch in pitches]
            bits = " | ".join([array.address, *in_bytes, str(WIDEST_ACCESS_BYTES)])
            self.require(f"({bits}) & {2 * alignment - 1} == {alignment}")
        elif size > 1:
            self.aligned.setdefault(size, []).extend([array.address, *pitches * (unit > 1)])

        in_elements = [pitch if unit == 1 else self.let(f"{pitch} // {unit}") for pitch in pitches]
        reaches = [
            f"({n} + 1) * (abs({s}) + 1)" for (n, _), s in zip(others, in_elements, strict=True)
        ]
        reaches += [] if axis is None else [extents[axis]]
        totals = [" + ".join(reaches), " * ".join(extents)][: min(spec.rank, 2)]
        largest = _LARGEST_INDEX32 // (size // spec.element.part.bytes)
        self.small += [f"{total} <= {largest}" for total in totals]
        self.values += [*extents, *in_elements]
