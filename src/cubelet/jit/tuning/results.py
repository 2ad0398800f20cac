"""Reads the numbers out of whatever a function gave, and compares them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cubelet.frontend import objects
from cubelet.ir import semantics
from cubelet.ir.semantics import Array as HostArray
from cubelet.ir.types import BY_NUMPY_NAME, COMPLEX, F32, F64
from cubelet.jit.array import Array, borrow


def leaves(value: Any, enclosing: tuple[int, ...] = ()) -> Iterator[Any]:
    """The arrays and other things in a nest of tuples, lists, dicts and dataclasses."""
    contents = contents_of(value)
    if contents is None or id(value) in enclosing:
        yield value
    else:
        for part in contents.values():
            yield from leaves(part, (*enclosing, id(value)))


def contents_of(value: Any) -> objects.Parts | None:
    is_nest = isinstance(value, (tuple, list, dict)) or hasattr(type(value), "__dataclass_fields__")
    return objects.parts(value) if is_nest else None


def arrays_in(value: Any) -> list[Array]:
    return [array for array in map(borrow, leaves(value)) if array is not None]


def numbers_in(value: Any) -> list[HostArray]:
    """Copies on the host."""
    return [
        np.asarray(leaf) if array is None else array.numpy()
        for leaf in leaves(value)
        if (array := borrow(leaf)) is not None or isinstance(leaf, (int, float, complex, np.number))
    ]


def difference(
    ours: list[HostArray], theirs: list[HostArray], tolerance: float | None
) -> str | None:
    """Element by element, to a share of the element's own size plus a typical one's."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return f"it has shapes {[x.shape for x in ours]}, not {[x.shape for x in theirs]}"
    for actual, expected in zip(ours, theirs, strict=True):
        types = [BY_NUMPY_NAME[x.dtype.name] for x in (actual, expected)]
        precision = min((type.part.precision for type in types if not type.is_whole), default=0)
        with np.errstate(all="ignore"):
            if precision:
                part = F64 if precision > F32.precision else F32
                wide = COMPLEX[part] if any(type.is_complex for type in types) else part
                actual, expected = semantics.cast(actual, wide), semantics.cast(expected, wide)
                sizes = np.nan_to_num(abs(expected), posinf=0)
                share = 2 ** (-precision / 2) if tolerance is None else tolerance
                allowed = share * (sizes + sizes.sum(dtype=float) / max(sizes.size, 1))
                is_right = (abs(actual - expected) <= allowed) | np.isnan(actual) & np.isnan(
                    expected
                )
            else:
                is_right = np.False_
            wrong = np.argwhere(np.atleast_1d(~(is_right | (actual == expected))))
        if len(wrong):
            at = tuple(wrong[0].tolist())[: actual.ndim]
            example = f"{actual[at]} at {at}, not {expected[at]}"
            return f"{len(wrong):,} of {actual.size:,} elements differ: {example}"
    return None
