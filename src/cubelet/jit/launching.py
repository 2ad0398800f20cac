"""The launch sequence. A first launch, a warm one and a replay all run the code written here."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cubelet.interop import narrow_sums
from cubelet.jit import devices, recording, streams
from cubelet.jit.array import borrow
from cubelet.jit.binding import Binding
from cubelet.jit.call_reader import NamedArray
from cubelet.jit.code_writer import CodeWriter, as_tuple
from cubelet.jit.geometry import Geometry
from cubelet.jit.host_copies import HostArrayCopies
from cubelet.jit.owners import DeviceMemory
from cubelet.jit.recording import KernelInstance
from cubelet.runtime import profiling
from cubelet.runtime.device import Device


class Step(NamedTuple):
    instance: KernelInstance
    cube_count: str
    values: str  # a list, as the program takes it
    prepared: str = ""  # a quicker call that does the same


def choose_device(binding: Binding) -> Device:
    """Host arrays join others only where they would run anyway: on the current device."""
    if not binding.arrays:
        return devices.device()
    first = max(binding.arrays, key=lambda bound: bound.array._owner.device is not None)
    device, owner = first.array.device, first.array._owner
    admits_host = owner.device is None or isinstance(owner, DeviceMemory)
    for name, array, _ in binding.arrays:
        if array.device is not device or (array._owner.device is None and not admits_host):
            place = array._owner.device or "the host"
            raise binding.error(name, f"it is on {place}, but `{first.name}` is on {device}")
    return device


def write_sequence(
    writer: CodeWriter,
    device: Device,
    steps: Sequence[Step],
    arrays: Sequence[NamedArray],
    written: Collection[NamedArray],
    waits: bool = False,
) -> None:
    """Work goes on the stream of the first library that has one, in order with any other's."""
    known, lines = writer.known, writer.actions
    on = known(device)
    for sums in filter(None, (step.instance[1].sums for step in steps)):
        lines.append(f"{known(narrow_sums.announce)}({known(sums)})")
    libraries = [f"{known(x)}()" for x in dict.fromkeys(x.stream for x in arrays if x.stream)]
    if device.uses_host_memory:
        lines.append("stream = 0")
    else:
        lines.append(f"{known(device.raise_faults)}()")
        lines.append(f"stream = {next(iter(libraries), f'{known(streams.current)}({on})')}")
    lines += [f"{array.owner}.before_use(stream)" for array in arrays if array.owner]
    lines += [f"if {other} != stream: {on}.order({other}, stream)" for other in libraries[1:]]
    for array in written:  # now, since a launch that faults has written too
        if array.owner:
            lines.append(f"{array.owner}.after_write()")
        elif array.mark_written:
            lines.append(f"{known(array.mark_written)}(({array.name},))")
    lines.append(f"span = {known(profiling.innermost.get)}()")
    for (program, _), cube_count, values, prepared in steps:
        name, arguments = known(program), f"{cube_count}, {values}, stream"
        lines.append(f"if span: span.launch({on}, {name}, {arguments})")
        lines.append(f"else: {prepared or f'{name}.launch({arguments})'}")
    lines += [f"if {other} != stream: {on}.order(stream, {other})" for other in libraries[1:]]
    if (waits or not arrays) and not device.uses_host_memory:
        lines.append(f"if not {on}.is_capturing(stream): {on}.synchronize(stream)")


def write_launch(
    writer: CodeWriter,
    device: Device,
    instance: KernelInstance,
    binding: Binding,
    cube_count: str,
    values: Sequence[str | NamedArray],
    waits: bool = False,
) -> None:
    """One launch, which a recording in progress is told of.

    `values` are in the binding's order, and the launch's own sizes follow them.
    """
    (program, made), known, lines = instance, writer.known, writer.actions
    writer.require(f"not (recorder := {known(recording.active.get)}()) or not recorder.is_dry")
    converters, prepared = {}, []
    for position, chosen in enumerate(made.passed):
        value = values[chosen]
        sample = binding.values[chosen] if chosen < len(binding.values) else 0
        if convert := program.converter(position, sample):
            converters[chosen] = known(convert)
            if isinstance(value, NamedArray):  # whose converter holds for one layout
                array = value.name if value.owner else f"{known(borrow)}({value.name})"
                converters[chosen] = f"convert{chosen}"
                lines.append(
                    f"convert{chosen} = {known(program.converter)}({position}, {array}._view)"
                )
        raw = value.address if isinstance(value, NamedArray) else value
        prepared.append(f"{converters[chosen]}({raw})" if convert else raw)
    lines.append(f"values = [{', '.join(prepared)}]")
    arrays = {n: value for n, value in enumerate(values) if isinstance(value, NamedArray)}
    written = [array for n, array in arrays.items() if n in made.written]
    step = Step(instance, cube_count, "values")
    write_sequence(writer, device, [step], [*arrays.values()], written, waits)

    operands = []
    for n, x in arrays.items():
        place = made.passed.index(n) if n in made.passed else None
        root = f"{x.owner}.root" if x.owner else f"id({x.name})"
        operands.append(f"({place}, {converters.get(n)}, {root}, {x.address}, {x in written})")
    launched = f"{known(device)}, {known(instance)}, {cube_count}, values, {as_tuple(operands)}"
    owners = as_tuple([x.owner or "None" for x in arrays.values()])
    lines.append(f"if recorder: recorder.launched({launched}, {owners})")


def launch(device: Device, instance: KernelInstance, binding: Binding, geometry: Geometry) -> None:
    """The full path, which says what is wrong with a call, and can lend host arrays to a device."""
    made = instance[1]
    given = made.checked_values(binding, geometry)
    for name, array, position in binding.arrays:
        if position in made.written and not array._owner.is_writable:
            raise binding.error(name, "the kernel writes it, but it is read-only")
    if not geometry.unit_count:
        device.raise_faults()
        return
    on_host = [x for x in binding.arrays if not (x.array._owner.device or device.uses_host_memory)]
    if on_host:
        recording.leave_out("a host array")
        staging = HostArrayCopies(
            device, [bound.array._view for bound in on_host], streams.current(device)
        )

    writer = CodeWriter()
    values: list[str | NamedArray] = [*map(writer.known, given)]
    for _, array, position in binding.arrays:
        view, owner = array._view, array._owner
        view = staging.on_device(view) if on_host and owner.device is None else view
        name, address = writer.known(type(array)(view, owner)), writer.known(view.address)
        values[position] = NamedArray(name, address, writer.known(owner), owner.stream)
    is_folded = geometry.needs_folding(device.target)
    cube_count = (math.prod(geometry.cube_count), 1, 1) if is_folded else geometry.cube_count
    count = writer.known(geometry.count_in_memory or cube_count)
    write_launch(writer, device, instance, binding, count, values, waits=bool(on_host))
    try:
        writer.function()()
    finally:  # a launch that faults has written too
        for _, array, position in on_host:
            if position in made.written:
                staging.copy_back(array._view)
