"""What several commands share."""

import os
from typing import Annotated, TypeAlias

import typer
from rich.console import Console

import cubelet as cl

DeviceOption: TypeAlias = Annotated[
    str | None,
    typer.Option(help="A device such as cuda:0 or sim.", show_default="the fastest present"),
]

console = Console(markup=False, highlight=False)


def chosen_device(name: str | None) -> cl.Device:
    name = name or os.environ.get("CUBELET_DEVICE")
    return cl.device(name) if name else cl.devices()[0]


def is_simulator(device: cl.Device) -> bool:
    return device.name.partition(":")[0] == "sim"
