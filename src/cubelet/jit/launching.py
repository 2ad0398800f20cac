"""Decides where and on which stream a call runs, and runs it there."""

import math
from typing import Any, cast

from cubelet.jit import devices, recording, streams
from cubelet.jit.binding import Binding
from cubelet.jit.geometry import Geometry
from cubelet.jit.owners import DeviceMemory, Owner
from cubelet.jit.specialisation import Specialisation
from cubelet.jit.staging import Staging
from cubelet.runtime import profiling
from cubelet.runtime.device import Device, Dim3, Program
from cubelet.runtime.memory import View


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


def launch(
    device: Device,
    program: Program,
    specialisation: Specialisation,
    binding: Binding,
    geometry: Geometry,
) -> None:
    values: list[Any] = [*binding.values, *(geometry.extents or ()), *geometry.cube_count]
    specialisation.require_divisible(values)
    written = [bound for bound in binding.arrays if bound.position in specialisation.written]
    for name, array, _ in written:
        if not array._owner.is_writable:
            raise binding.error(name, "the kernel writes it, but it is read-only")
    device.raise_faults()
    if not geometry.unit_count:
        return

    owners = [bound.array._owner for bound in binding.arrays]
    stream = next((owner.stream() for owner in owners if owner.stream), streams.current(device))
    for owner in owners:
        owner.before_use(stream)
    others = _other_streams(owners, stream)
    for other in others:
        device.order(other, stream)
    on_host = [bound for bound in binding.arrays if bound.array._owner.device is None]
    staging = None
    if on_host and not device.uses_host_memory:
        recording.forbid_replay()
        staging = Staging(device, [bound.array._view for bound in on_host], stream)
        for bound in on_host:
            values[bound.position] = staging.on_device(bound.array._view)

    step = _step(device, program, specialisation, binding, geometry, values)
    for bound in written:
        bound.array._owner.after_write()  # now, since a launch that faults has written too
    if span := profiling.innermost.get():
        span.launch(device, program, step.cube_count, step.values, stream)
    else:
        program.launch(step.cube_count, step.values, stream)

    for other in others:
        device.order(stream, other)
    for _, array, _ in written:
        if staging and array._owner.device is None:
            staging.copy_back(array._view)
    if (on_host or not owners) and not device.is_capturing(stream):
        device.synchronize(stream)


def _other_streams(owners: list[Owner], stream: int) -> set[int]:
    """Those of further libraries whose arrays are in the launch."""
    of_libraries = {type(owner): owner.stream for owner in owners if owner.stream}
    if len(of_libraries) < 2:
        return set()
    recording.forbid_replay()
    return {current() for current in of_libraries.values()} - {stream}


def _step(
    device: Device,
    program: Program,
    specialisation: Specialisation,
    binding: Binding,
    geometry: Geometry,
    values: list[Any],
) -> recording.Step:
    """A launch as the program takes it. A recording in progress notes its values' origins."""
    is_folded = geometry.needs_folding(device.target)
    cube_count = (math.prod(geometry.cube_count), 1, 1) if is_folded else geometry.cube_count
    step = recording.Step(program, cast(Dim3, geometry.count_in_memory or cube_count), [], [])
    origins = _note(device, specialisation, binding, step)
    for position, chosen in enumerate(specialisation.passed):
        value = values[chosen]
        convert, raw = (
            program.converter(position, value),
            value.address if isinstance(value, View) else value,
        )
        step.values.append(convert(raw) if convert else raw)
        if chosen in origins:
            step.patches.append(recording.Patch(position, *origins[chosen], convert))
    return step


def _note(
    device: Device, specialisation: Specialisation, binding: Binding, step: recording.Step
) -> dict[int, tuple[int, int]]:
    """For each value that comes from an input of the recorded call: that input, and an offset."""
    recorder = recording.active.get()
    if recorder is None:
        return {}
    recorder.is_repeatable &= recorder.device in (None, device)
    recorder.device = device
    recorder.steps.append(step)
    recorder.guards.append(specialisation.guards)
    origins = {}
    for _, array, position in binding.arrays:
        source = recorder.source_of(array._owner)
        if source is None:
            recorder.is_repeatable = False
            continue
        origins[position] = source.input, array.address - source.view.address
        if position in specialisation.written:
            recorder.written.add(source.input)
    return origins
