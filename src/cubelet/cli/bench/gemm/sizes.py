"""Problem sizes: from lists and ranges, or at random."""

import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cubelet as cl

_POSITIVE = r"([1-9]\d{0,11})"
_RANGE = re.compile(rf"{_POSITIVE}(?::{_POSITIVE}(?::(\*?){_POSITIVE})?)?")
_MOST_ELEMENTS = 2**40
_LEAST_RANDOM_SIDE, _RANDOM_SIDE_MULTIPLE = 16, 8


class Size(NamedTuple):
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "x".join(map(str, (*self.batch, self.m, self.n, self.k)))

    @property
    def multiply_adds(self) -> int:
        return math.prod((*self.batch, self.m, self.n, self.k))


def parse(text: str) -> Iterator[Size]:
    """Every combination of the axes' values. It is lazy, since ranges may be vast."""
    axes = [[_values(item, text) for item in axis.split(",")] for axis in text.lower().split("x")]
    if len(axes) not in (1, 3, 4):
        raise cl.ArgumentError(f"the size {text!r} is not N, MxNxK or BxMxNxK")
    for extents in _combinations(axes):
        *batch, m, n, k = extents * 3 if len(extents) == 1 else extents
        require_addressable(text, math.prod(batch) * max(m * n, m * k, k * n))
        yield Size(m, n, k, tuple(batch))


def require_addressable(text: str, elements: int) -> None:
    if elements > _MOST_ELEMENTS:
        raise cl.ArgumentError(f"the size {text!r} needs an array of {elements:,} elements")


def _values(item: str, text: str) -> Sequence[int]:
    if not (match := _RANGE.fullmatch(item)):
        raise cl.ArgumentError(
            f"the size {text!r} has {item!r}; expected a positive integer, FIRST:LAST:STEP or "
            "FIRST:LAST:*FACTOR"
        )
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
    if last < first or (match[3] and step == 1):
        raise cl.ArgumentError(f"the size {text!r} has the range {item!r}, which does not rise")
    if match[3]:
        powers = (first * step**n for n in itertools.count())
        return list(itertools.takewhile(lambda value: value <= last, powers))
    return range(first, last + 1, step)


def _combinations(axes: list[list[Sequence[int]]]) -> Iterator[tuple[int, ...]]:
    """`itertools.product` would first list each axis."""
    for value in itertools.chain(*axes[0]):
        for rest in _combinations(axes[1:]) if axes[1:] else [()]:
            yield value, *rest


def at_random(seed: int, device: cl.Device) -> Iterator[Size]:
    """Without end. The sides are log-uniform."""
    most_side, most_multiply_adds = (
        (128, 2**18)
        if device.target.is_simulated
        else (1024, 2**28)
        if device.uses_host_memory
        else (8192, 2**37)
    )
    generator = random.Random(seed)

    def side() -> int:
        exact = _LEAST_RANDOM_SIDE * math.pow(most_side / _LEAST_RANDOM_SIDE, generator.random())
        return round(exact / _RANDOM_SIDE_MULTIPLE) * _RANDOM_SIDE_MULTIPLE

    while True:
        size = Size(side(), side(), side())
        if size.multiply_adds <= most_multiply_adds:
            yield size
