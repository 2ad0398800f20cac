"""Decides where and on which stream a call runs, and runs it there."""

import math
from typing import Any

from cubelet.jit import devices
from cubelet.jit.binding import Binding
from cubelet.jit.geometry import Geometry
from cubelet.jit.owners import DeviceMemory
from cubelet.jit.specialisation import Specialisation
from cubelet.jit.staging import Staging
from cubelet.runtime.device import Device, Program


def choose_device(binding: Binding) -> Device:
    """Host arrays join others only where they would run anyway: on the current device."""
    if not binding.arrays:
        return devices.device()
    first = max(binding.arrays, key=lambda bound: bound.array._owner.device is not None)
    device, owner = first.array.device, first.array._owner
    for name, array, _ in binding.arrays:
        is_apart = (
            array._owner.device is None and owner.device and not isinstance(owner, DeviceMemory)
        )
        if is_apart or array.device is not device:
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
    stream = next((chosen for owner in owners if (chosen := owner.stream()) is not None), 0)
    for owner in owners:
        owner.before_use(stream)
    on_host = [bound for bound in binding.arrays if bound.array._owner.device is None]
    staging = None
    if on_host and not device.uses_host_memory:
        staging = Staging(device, [bound.array._view for bound in on_host], stream)
        for bound in on_host:
            values[bound.position] = staging.on_device(bound.array._view)

    cube_count = geometry.cube_count
    if geometry.needs_folding(device.target):
        cube_count = math.prod(cube_count), 1, 1
    program.launch(cube_count, [values[position] for position in specialisation.passed], stream)

    for _, array, _ in written:
        if staging and array._owner.device is None:
            staging.copy_back(array._view)
        array._owner.after_write()
    if on_host or not owners or device.uses_host_memory:
        device.wait(stream)
        device.raise_faults()
