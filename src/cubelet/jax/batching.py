"""How a call deals with the leading axes that `vmap` adds, which are 1 long in a shared array.

Each way takes the call's arrays, whose last is a result, and the number of those axes. It gives the
arrays for one or more plain calls.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

import cubelet as cl

Batching: TypeAlias = Callable[[list[cl.Array], int], Iterable[list[cl.Array]]]


def each_item(arrays: list[cl.Array], depth: int) -> Iterator[list[cl.Array]]:
    for place in np.ndindex(arrays[-1].shape[:depth]):
        yield [x[*(at % n for at, n in zip(place, x.shape, strict=False)), ...] for x in arrays]


def broadcast(arrays: list[cl.Array], depth: int) -> Iterator[list[cl.Array]]:
    """For a function that takes any leading axes."""
    yield arrays


@dataclass(frozen=True)
class LongerBatch:
    """For a function whose first arrays are weights, and whose others start with a batch axis."""

    weight_count: int = 0

    def __call__(self, arrays: list[cl.Array], depth: int) -> Iterable[list[cl.Array]]:
        weights, others = arrays[: self.weight_count], arrays[self.weight_count :]
        are_shared = all(math.prod(x.shape[:depth]) == 1 for x in weights)
        if not are_shared or len({x.shape[: depth + 1] for x in others}) > 1:
            return each_item(arrays, depth)
        joined = [x.reshape(math.prod(x.shape[: depth + 1]), *x.shape[depth + 1 :]) for x in others]
        return [[*(x.reshape(x.shape[depth:]) for x in weights), *joined]]
