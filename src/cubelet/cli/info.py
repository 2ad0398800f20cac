"""`cubelet info`."""

import platform

import numpy as np
from rich.table import Table

import cubelet as cl
from cubelet.cli.options import console
from cubelet.runtime import cache, settings


def info() -> None:
    """Show the devices, what they can do, and why any kind is missing."""
    console.print(
        f"Cubelet {cl.__version__}, Python {platform.python_version()}, NumPy {np.__version__}"
    )
    table = Table("Device", "Description", "Target", "Plane", "Shared memory", "Features", box=None)
    for device in cl.devices():
        target = device.target
        features = ", ".join(sorted(feature.value for feature in target.features))
        shared = f"{target.max_shared_bytes // 1024} KiB"
        table.add_row(
            device.name, device.description, target.name, str(target.plane_dim), shared, features
        )
    console.print(table)
    for kind in settings.BACKENDS:
        try:
            cl.device(kind)
        except cl.UnsupportedError as error:
            console.print(f"No {kind}: {error}")
    console.print(f"Host arrays run on: {cl.device()}")
    console.print(f"Settings: {cl.settings()}", soft_wrap=True)
    console.print(f"Kernel cache: {cache.directory()}", soft_wrap=True)
