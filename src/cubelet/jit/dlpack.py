"""DLPack. For an export, NumPy builds the capsule, and its device and type are then corrected."""

import ctypes
from typing import Any

from cubelet.ir import types
from cubelet.jit.owners import DeviceMemory, Owner
from cubelet.lang.tensors import row_major_strides
from cubelet.runtime.device import Device
from cubelet.runtime.memory import View

_VERSIONED_HEADER_BYTES = 32
_TYPE_CODES = {
    types.TF32: 2, types.BF16: 4, types.BOOL: 6, types.B1: 6, types.E4M3: 10, types.E5M2: 12,
    types.UE8M0: 14, types.E2M1X2: 17,
}  # fmt: skip
_LEGACY_STREAM, _NO_ORDERING = 1, -1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def stream_name(device: Device, stream: int) -> int:
    """The protocol has its own number for CUDA's default stream."""
    return stream or _LEGACY_STREAM * (device.target.backend == "cuda")


def described(capsule: Any, element: types.ScalarType) -> View:
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major_strides(shape)
    return View((tensor.data or 0) + tensor.byte_offset, element, shape, strides)


def export(
    view: View,
    owner: Owner,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    place = (owner.device or Device).dlpack_device
    if owner.device and owner.device.target.is_shader:
        raise BufferError(f"only kernels can use {owner.device}'s memory; copy it with .numpy()")
    if copy or (dl_device is not None and tuple(dl_device) != place):
        raise BufferError("an Array is exported in place; copy it with .numpy() or .to(device)")
    if view.element.is_storage and view.element not in _TYPE_CODES:
        raise BufferError(f"DLPack has no {view.element}; export array.view(cl.u8)")
    if owner.device and stream != _NO_ORDERING:
        consumer = 0 if stream is None or stream == _LEGACY_STREAM else stream
        owner.before_use(consumer)
        if isinstance(owner, DeviceMemory):
            owner.allocation.is_exported = True
        if owner.stream and owner.stream() != consumer:
            owner.device.order(owner.stream(), consumer)
    outline = view.outline(keep_alive=owner)
    if not owner.is_writable:
        outline.flags.writeable = False
    capsule = outline.__dlpack__(max_version=max_version)
    if max_version and max_version >= (1, 0):
        address = _capsule_pointer(capsule, b"dltensor_versioned") + _VERSIONED_HEADER_BYTES
    else:
        address = _capsule_pointer(capsule, b"dltensor")
    head, element = _Tensor.from_address(address), view.element
    head.device[:] = place
    ordinary = 5 if element.is_complex else 2 if element.is_float else 0 if element.is_signed else 1
    head.type_code = _TYPE_CODES.get(element, ordinary)
    if element is types.E2M1X2:
        head.bits, head.lanes = 4, 2
    return capsule
