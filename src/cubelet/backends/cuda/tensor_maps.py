"""Encodes the 128 bytes that describe a tensor to the copy engine.

The first eight are the tensor's address, where PTX's `tensormap.replace` stores a new one. So a
layout is encoded once, and serves every address.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

from cubelet import ir
from cubelet.backends.cuda.bindings import function_address
from cubelet.errors import UnsupportedError
from cubelet.ir.types import F32, TF32
from cubelet.runtime.device import Converter
from cubelet.runtime.packing import TENSOR_MAP_BYTES

_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # by size: a copy needs to know no more
_FLOAT_TYPES = {F32: 7, TF32: 11}  # a sum needs to know, and so does rounding
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_128_BYTES = 2  # 256 costs a tenth, unless rows start on multiples of that
_ANY_ADDRESS = 0x12345600
_ALIGNMENT = 64  # of a CUtensorMap
_Room = ctypes.c_char * (TENSOR_MAP_BYTES + _ALIGNMENT)
_pack = struct.Struct(f"<Q{TENSOR_MAP_BYTES - 8}s").pack


def encoder(
    param: ir.TensorMap, retry: Callable[[Callable[[], int]], None]
) -> Callable[[tuple[int, ...], tuple[int, ...]], Converter]:
    """From a shape and strides, what turns an address into that parameter's value.

    The driver is called directly, since its bindings take several times as long as it does.
    """
    box, walk, size = param.box, param.walk, param.element.bytes
    name = "cuTensorMapEncodeTiled" if walk is None else "cuTensorMapEncodeIm2col"
    function = ctypes.CFUNCTYPE(ctypes.c_int)(function_address(name))
    if walk is None:
        steps, sides = (1,) * len(box), [_integers(box)]
    else:
        steps, sides = (1, *walk.strides, 1), [*map(_integers, walk[:2]), *box[::-1]]  # type: ignore[list-item]
    kind = _FLOAT_TYPES.get(param.element, _UNSIGNED_TYPES[size])
    before = kind, len(steps), ctypes.c_void_p(_ANY_ADDRESS)
    after = *sides, _integers(steps), 0, _SWIZZLES[param.swizzle_bytes], _PROMOTE_128_BYTES, 0
    pack_axes = struct.Struct(f"{len(steps)}Q").pack

    @functools.lru_cache(maxsize=64)
    def encode(shape: tuple[int, ...], strides: tuple[int, ...]) -> Converter:
        pitches, span = [], shape[-1] * size
        for axis in range(len(shape) - 2, -1, -1):
            pitches.append(strides[axis] * size if shape[axis] > 1 else 16)
            span += (shape[axis] - 1) * pitches[-1]
        room = _Room()
        start = -ctypes.addressof(room) % _ALIGNMENT
        layout = pack_axes(*shape[::-1]), pack_axes(*pitches, 16)
        arguments = ctypes.byref(room, start), *before, *layout, *after
        if function(*arguments):
            retry(functools.partial(function, *arguments))
        content = bytearray(room)[start : start + TENSOR_MAP_BYTES]
        if int.from_bytes(content[:8], "little") != _ANY_ADDRESS:
            raise UnsupportedError("this driver's tensor maps do not start with their address")
        # Bit 21 of the second word is safe only in an allocation of 128 KiB, as CUTLASS has found.
        if span < 128 * 1024:
            content[10] &= ~0x20
        rest = bytes(content[8:])
        return lambda address: _pack(address, rest)

    return encode


def _integers(numbers: tuple[int, ...]) -> bytes:
    """The driver lists axes from the last."""
    return struct.pack(f"{len(numbers)}i", *numbers[::-1])
