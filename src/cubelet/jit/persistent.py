"""Launches a tile kernel whose cubes are persistent, and makes the tensor maps that it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.jit.array import Array
from cubelet.jit.code_writer import CodeWriter
from cubelet.jit.owners import Owner
from cubelet.lang.hardware import TensorMap
from cubelet.runtime.device import Converter, Device, Dim3, Program
from cubelet.runtime.memory import View

_LINE_BYTES = 16
_MOST_LAYOUTS = 64  # that each map remembers


class MapSource(NamedTuple):
    """Where the launch's values have a tensor's address, extents and strides, in a map's order."""

    map: ir.TensorMap
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # but for the last, which is 1
    is_stored_to: bool

    def view(self, *sizes: int) -> View:
        """Of the tensor with those extents and then strides, at an address that is aligned."""
        rank = len(self.extents)
        return View(0, self.map.element, sizes[:rank], (*sizes[rank:], 1))


class Persistence(NamedTuple):
    resident_cubes: int  # on each multiprocessor
    maps: tuple[MapSource, ...]


class PersistentProgram(Program):
    """It takes `count` values, and the cube count that is meant, as any other program would.

    The code takes those values, then each map and whether it is valid, and then the cube count.
    """

    def __init__(self, device: Device, program: Program, count: int, needs: Persistence) -> None:
        self._program, self._mapped = program, {source.address for source in needs.maps}
        writer = CodeWriter("cube_count", "values", "stream")
        known, lines = writer.known, writer.actions
        names = [f"value{n}" for n in range(count)]
        lines += [f"{', '.join(names)}, = values", "x, y, z = cube_count", "cubes = x * y * z"]
        given = [*names]
        for source in needs.maps:
            address, position = names[source.address], len(given)
            sizes = [names[n] for n in source.extents + source.strides]
            describe = known(_describer(program, position, source))
            lines.append(f"encode{position}, is_valid{position} = {describe}({', '.join(sizes)})")
            given += f"encode{position}({address})", f"is_valid{position}"
            if program.converter(source.address, source.view(*[1] * len(sizes))):
                view = f"{known(source.view)}({', '.join(sizes)})"
                convert = f"{known(program.converter)}({source.address}, {view})"
                given[source.address] = f"{convert}({address})"
        most = known(device.multiprocessors * needs.resident_cubes)
        resident = f"(cubes if cubes < {most} else {most}, 1, 1)"
        lines.append(f"{known(program.launch)}({resident}, [{', '.join(given)}, x, y, z], stream)")
        self._launch = vars(self)["launch"] = writer.function()  # which saves a call

    def converter(self, position: int, argument: Any) -> Converter | None:
        """A map is made from a plain address, so the launch converts that itself."""
        return None if position in self._mapped else self._program.converter(position, argument)

    def launch(self, cube_count: Dim3, values: list[Any], stream: int) -> None:
        self._launch(cube_count, values, stream)


def _describer(program: Program, position: int, source: MapSource) -> Callable[..., Any]:
    """From a tensor's sizes: what turns its address into a map, and whether the map is valid.

    One that is not describes a single element, and the kernel does not use it.
    """
    obstacle, nobody = TensorMap(None, source.map.box, source.map.swizzle_bytes).obstacle, Owner()

    @functools.lru_cache(maxsize=_MOST_LAYOUTS)
    def describe(*sizes: int) -> tuple[Converter | None, bool]:
        address, element, shape, strides = source.view(*sizes)
        # The kernel does not step along an outer axis that only repeats.
        outer = [n if stride else min(n, 1) for n, stride in zip(shape[:-2], strides, strict=False)]
        view = View(address, element, (*outer, *shape[-2:]), strides)
        # The copy engine would write on to the end of a row's last line.
        would_overrun = source.is_stored_to and shape[-1] * element.bytes % _LINE_BYTES
        is_valid = not (would_overrun or obstacle(Array(view, nobody)))
        described = view if is_valid else source.view(*[1] * len(sizes))
        return program.converter(position, described), is_valid

    return describe
