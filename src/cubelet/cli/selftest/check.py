"""What the checks share."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cubelet as cl
from cubelet.testing import assert_close


class Check(NamedTuple):
    name: str
    run: Callable[[], None]


def for_types(
    name: str, run: Callable[[cl.DType], None], dtypes: Iterable[cl.DType], target: cl.Target
) -> list[Check]:
    """Leaves out the 64-bit types that a device lacks. Narrower ones are emulated."""
    present = (x for x in dtypes if x.part.bits < 64 or target.has_native(x))
    return [Check(f"{name}, {dtype.name}", partial(run, dtype)) for dtype in present]


def small(dtype: cl.DType, *shape: int) -> Any:
    """Integers whose sums are exact in any order."""
    least = 0 if dtype.is_integer and not dtype.is_signed else -2
    return np.random.default_rng(shape).integers(least, 3, shape).astype(dtype.numpy)


def assert_equal(actual: Any, expected: Any) -> None:
    assert_close(actual, np.asarray(expected), rtol=0, atol=0)
