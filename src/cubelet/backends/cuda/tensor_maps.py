"""Encodes the 128 bytes that describe a tensor to the copy engine."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from cubelet.backends.cuda.bindings import checked, driver
from cubelet.ir import PixelWalk, ScalarType
from cubelet.ir.types import TF32
from cubelet.runtime.memory import View
from cubelet.runtime.packing import TENSOR_MAP_BYTES

_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # by size: a copy needs to know no more
_ROUNDING_TO_TF32 = 11
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_256_BYTES = 3


@functools.lru_cache(maxsize=1024)
def encode(
    call: Callable[..., Any],
    box: tuple[int, ...],
    swizzle_bytes: int,
    walk: PixelWalk | None,
    element: ScalarType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    address: int,
) -> bytes:
    cu, size, view = driver(), element.bytes, View(address, element, shape, strides)
    outer = zip(view.shape[:-1], view.strides, strict=False)
    pitches = [stride * size if extent > 1 else 16 for extent, stride in outer]
    sides: list[Any]
    if walk is None:
        steps, sides = (1,) * len(box), [[cu.cuuint32_t(side) for side in reversed(box)]]
    else:
        steps, sides = (1, *walk.strides, 1), [*(list(x[::-1]) for x in walk[:2]), *box[::-1]]
    encoded = call(
        cu.cuTensorMapEncodeTiled if walk is None else cu.cuTensorMapEncodeIm2col,
        cu.CUtensorMapDataType(_ROUNDING_TO_TF32 if element is TF32 else _UNSIGNED_TYPES[size]),
        len(shape),
        view.address,
        [cu.cuuint64_t(extent) for extent in reversed(view.shape)],
        [cu.cuuint64_t(pitch) for pitch in reversed(pitches or [16])],
        *sides,
        [cu.cuuint32_t(step) for step in reversed(steps)],
        cu.CUtensorMapInterleave(0),
        cu.CUtensorMapSwizzle(_SWIZZLES[swizzle_bytes]),
        cu.CUtensorMapL2promotion(_PROMOTE_256_BYTES),
        cu.CUtensorMapFloatOOBfill(0),
    )
    content = bytearray(ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES))
    start, end = view.span()
    if end - start < 128 * 1024 and checked(cu.cuDriverGetVersion()) <= 13010:
        content[10] &= ~0x20  # bit 21 of the second word, which CUTLASS clears under these drivers
    return bytes(content)
