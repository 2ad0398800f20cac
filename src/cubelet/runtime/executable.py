"""A compiled kernel, with all that a driver needs to run it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubelet import ir
from cubelet.errors import Location


@dataclass(frozen=True)
class Origin:
    """What the number of a site that reports stands for."""

    kernel: str
    site: ir.Site
    location: Location | None
    types: tuple[ir.ScalarType, ...]


@dataclass(frozen=True)
class Executable:
    name: str
    target: ir.Target
    params: list[ir.Param | ir.Buffer | ir.TensorMap]  # the launch's, then any of the driver's own
    cube_dim: int
    cubes_at_once: int  # along x, so that fewer are launched
    shared_bytes: int
    origins: list[Origin]
    source: str
    binary: bytes
    facts: dict[str, Any]  # from a code generator to its own driver. They can be saved as JSON.

    @classmethod
    def of(
        cls, kernel: ir.Kernel, origins: list[Origin], source: str, binary: bytes, **facts: Any
    ) -> Executable:
        sizes = kernel.cube_dim, kernel.cubes_at_once, kernel.shared_bytes
        return cls(
            kernel.name, kernel.target, kernel.params, *sizes, origins, source, binary, facts
        )
