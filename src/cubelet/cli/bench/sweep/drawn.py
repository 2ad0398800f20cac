"""Products and convolutions that no benchmark names, drawn from a seed."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import cubelet as cl
from cubelet.cli.bench.conv import measuring
from cubelet.cli.bench.conv.layers import Layer
from cubelet.cli.bench.gemm import cases, sizes, types

_GRAIN = 8


class _Bounds(NamedTuple):
    side: int  # of a matrix
    channels: int
    pixels: int  # along an axis
    images: int
    multiply_adds: int
    elements: int  # of one array
    dtypes: tuple[str, ...]

    @classmethod
    def of(cls, device: cl.Device) -> "_Bounds":
        if device.target.is_simulated:
            return cls(64, 32, 8, 2, 2**17, 2**14, ("f32",))
        if device.uses_host_memory:
            return cls(1024, 256, 64, 8, 2**28, 2**22, ("f32",))
        return cls(16384, 1024, 224, 128, 2**38, 2**27, ("bf16", "bf16", "f16", "f32"))


def _log_uniform(generator: random.Random, least: int, most: int, grain: int = 1) -> int:
    return round(least * math.pow(most / least, generator.random()) / grain) * grain


def products(seed: int, device: cl.Device) -> Iterator[cases.Case]:
    """Without end. M is any length, and N and K are multiples of 8."""
    generator, most = random.Random(seed), _Bounds.of(device)
    least = max(most.side // 256, _GRAIN)
    while True:
        m, n, k = (_log_uniform(generator, least, most.side, x) for x in (1, _GRAIN, _GRAIN))
        batch = (_log_uniform(generator, 2, 32),) if generator.random() < 0.25 else ()
        size, layout = sizes.Size(m, n, k, batch), generator.choice(cases.LAYOUTS)
        elements = math.prod(batch) * max(m * n, m * k, k * n)
        if size.multiply_adds <= most.multiply_adds and elements <= most.elements:
            yield cases.Case(size, types.parse(generator.choice(most.dtypes)), layout)


def convolutions(seed: int, device: cl.Device, operators: list[str]) -> Iterator[measuring.Case]:
    """Without end, in both memory orders. A fifth are grouped, and a fifth depthwise."""
    generator, most = random.Random(seed), _Bounds.of(device)
    dtypes = [name for name in most.dtypes if name != "f32"] or most.dtypes
    while True:
        layer = _layer(generator, most)
        elements = max(map(math.prod, layer.shapes.values()))
        if layer.multiply_adds <= most.multiply_adds and elements <= most.elements:
            numbers = types.parse(generator.choice(dtypes))
            layout, operator = generator.choice(measuring.LAYOUTS), generator.choice(operators)
            yield measuring.Case(layer, operator, numbers, layout, None)


def _layer(generator: random.Random, most: _Bounds) -> Layer:
    c, k = (_log_uniform(generator, 2 * _GRAIN, most.channels, _GRAIN) for _ in "ck")
    kind = generator.choice(["dense", "dense", "dense", "grouped", "depthwise"])
    groups, taps = 1, generator.choice([1, 3, 3, 3, 5, 7])
    if kind == "depthwise":
        groups, k, taps = c, c, max(taps, 3)
    elif kind == "grouped":
        groups = 2 ** generator.randint(1, 5)
        c, k = (max(round(x / groups / 4), 1) * 4 * groups for x in (c, k))
    side, images = _log_uniform(generator, 7, most.pixels), _log_uniform(generator, 1, most.images)
    stride = generator.choice([1, 1, 2])
    return Layer(images, (side, side), c, k, (taps, taps), taps // 2, stride, 1, groups)
