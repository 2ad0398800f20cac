"""Layers to measure, from a table as a spreadsheet saves it."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cubelet as cl
from cubelet.cli.bench.gemm.sizes import require_addressable
from cubelet.cli.options import console
from cubelet.ops.conv.windows import windows_of

RESNET50 = Path(__file__).with_name("resnet50.csv")
_AXES = {"d": "t", "h": "r", "w": "s"}  # the input's, and the filter's
_DEFAULTS = {"pad": 0, "stride": 1, "dilation": 1, "groups": 1}
_COLUMNS = {"n", "c", "k", *_AXES, *_AXES.values(), *_DEFAULTS}
_ALIASES = {"batch": "n", "padding": "pad"}
_WHOLE = re.compile(r"\+?(\d{1,12})(?:[.,]0{1,2})?|(\d{1,3}(?:[\s']\d{3}){1,3})")


class Layer(NamedTuple):
    n: int
    sizes: tuple[int, ...]
    c: int
    k: int
    taps: tuple[int, ...]
    pad: int = 0
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def __str__(self) -> str:
        sizes, taps = ("x".join(map(str, extents)) for extents in (self.sizes, self.taps))
        others = (
            f"{name} {getattr(self, name)}"
            for name, x in _DEFAULTS.items()
            if getattr(self, name) != x
        )
        return ", ".join([f"{self.n} of {sizes}", f"{self.c} to {self.k} by {taps}", *others])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Channels-first."""
        windows = windows_of(self.sizes, self.taps, self.stride, self.pad, self.dilation)
        return {
            "x": (self.n, self.c, *self.sizes),
            "w": (self.k, self.c // self.groups, *self.taps),
            "dy": (self.n, self.k, *(window.places for window in windows)),
        }

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.shapes["dy"]) * math.prod(self.shapes["w"][1:])

    @property
    def inputs_read(self) -> int:
        """Elements of x, less those that the stride steps over."""
        windows = windows_of(self.sizes, self.taps, self.stride, self.pad, self.dilation)
        reached = (
            sum(len(range(size)[residue.positions]) for residue in window.residues(size))
            for size, window in zip(self.sizes, windows, strict=True)
        )
        return self.n * self.c * math.prod(reached)


def read(path: Path, batch: int) -> list[Layer]:
    """`batch` stands in where there is no column n."""
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
    except (OSError, UnicodeError) as error:
        raise cl.ArgumentError(f"cannot read {path} as UTF-8 text: {error}") from None
    layers, reader = [], csv.reader(lines, delimiter=_delimiter(path, lines), skipinitialspace=True)
    try:
        header = _header(reader)
        for row in reader:
            if any(cell.strip() for cell in row) and _names(row) != header:
                layers.append(_layer(header, row, batch))
    except (cl.ArgumentError, csv.Error) as error:
        raise cl.ArgumentError(f"{path}, line {reader.line_num}: {error}") from None
    if not layers:
        raise cl.ArgumentError(f"{path} has a header, but no layers")
    return layers


def _names(row: list[str]) -> list[str]:
    return [_ALIASES.get(name := cell.strip().lower(), name) for cell in row]


def _is_header(row: list[str]) -> bool:
    return {"c", "k"} <= set(_names(row))


def _delimiter(path: Path, lines: list[str]) -> str:
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            if any(map(_is_header, csv.reader(lines, delimiter=delimiter, skipinitialspace=True))):
                return delimiter
    raise cl.ArgumentError(f"{path} has no header such as h,w,c,k,r,s,pad,stride")


def _header(rows: Iterator[list[str]]) -> list[str]:
    """The first row that names the channels, which may follow a title."""
    names = _names(next(filter(_is_header, rows)))
    if doubled := [name for name in sorted(_COLUMNS) if names.count(name) > 1]:
        raise cl.ArgumentError(f"two columns are {doubled[0]}")
    if ignored := [name for name in names if name and name not in _COLUMNS]:
        console.print(f"Columns that are not read: {', '.join(ignored)}")
    return names


def _layer(header: list[str], row: list[str], batch: int) -> Layer:
    if any(cell.strip() for cell in row[len(header) :]):
        raise cl.ArgumentError(f"it has {len(row)} cells, and the header {len(header)}")
    cells = zip(header, map(str.strip, row), strict=False)
    numbers = {name: _whole(name, text) for name, text in cells if name in _COLUMNS and text}
    axes = [axis for axis, taps in _AXES.items() if {axis, taps} & numbers.keys()] or ["w"]
    needed = ["c", "k", *axes, *map(_AXES.__getitem__, axes)]
    if missing := [name for name in needed if name not in numbers]:
        raise cl.ArgumentError(f"it has no value for {', '.join(missing)}")
    layer = Layer(
        numbers.get("n", batch),
        tuple(numbers[axis] for axis in axes),
        numbers["c"],
        numbers["k"],
        tuple(numbers[_AXES[axis]] for axis in axes),
        *(numbers.get(*item) for item in _DEFAULTS.items()),
    )
    if layer.c % layer.groups or layer.k % layer.groups:
        raise cl.ArgumentError(
            f"{layer.groups} groups must divide {layer.c} and {layer.k} channels"
        )
    require_addressable(str(layer), max(map(math.prod, layer.shapes.values())))
    return layer


def _whole(name: str, text: str) -> int:
    least = int(name != "pad")
    if (match := _WHOLE.fullmatch(text)) and (
        n := int(re.sub(r"\D", "", match[1] or match[2]))
    ) >= least:
        return n
    expected = f"a whole number of at least {least}, with no point or comma between thousands"
    raise cl.ArgumentError(f"{name} is {text!r}; expected {expected}")
