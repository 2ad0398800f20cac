"""The part of XLA's foreign function interface (`xla/ffi/api/c_api.h`) that a handler needs."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax

_VERSION = 0, 3  # of the header that these structures follow
_METADATA, _UNKNOWN_ERROR = 1, 2
_HEAD = ("size_in_bytes", c_size_t), ("extension", c_void_p)


def _structure(*fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


_Version = _structure(*_HEAD, ("major", c_int), ("minor", c_int))
_Metadata = _structure(("size_in_bytes", c_size_t), ("version", _Version), ("traits", c_int))
_Extension = _structure(
    ("size_in_bytes", c_size_t),
    ("type", c_int),
    ("next", c_void_p),
    ("metadata", POINTER(_Metadata)),
)
_Buffer = _structure(
    *_HEAD, ("type", c_int), ("data", c_size_t), ("rank", c_int64), ("shape", POINTER(c_int64))
)
_Buffers = _structure(
    *_HEAD, ("count", c_int64), ("types", c_void_p), ("each", POINTER(POINTER(_Buffer)))
)
_Scalar = _structure(("type", c_int), ("value", POINTER(c_int64)))
_Attributes = _structure(
    *_HEAD, ("count", c_int64), ("types", c_void_p), ("names", c_void_p),
    ("each", POINTER(POINTER(_Scalar))),
)  # fmt: skip
_ErrorArguments = _structure(*_HEAD, ("message", c_char_p), ("code", c_int))
_StreamArguments = _structure(*_HEAD, ("context", c_void_p), ("answer", c_size_t))
_OrdinalArguments = _structure(*_HEAD, ("context", c_void_p), ("answer", c_int32))
_Function = CFUNCTYPE(c_void_p, c_void_p)  # from a structure to an error, or null
_Api = _structure(
    *_HEAD, ("version", _Version), ("internal", c_void_p), ("create_error", _Function),
    ("_unused", _Function * 3), ("get_stream", _Function),
    ("_also_unused", _Function * 12), ("get_ordinal", _Function),
)  # fmt: skip


class Frame(ctypes.Structure):
    """One call, whose only attribute is a 64-bit integer."""

    _fields_ = (
        *_HEAD, ("api", POINTER(_Api)), ("context", c_void_p), ("stage", c_int),
        ("operands", _Buffers), ("results", _Buffers), ("attributes", _Attributes),
    )  # fmt: skip

    def number(self) -> int:
        return int(self.attributes.each[0][0].value[0])

    def buffers(self) -> list[tuple[int, tuple[int, ...]]]:
        """The address and the shape of each operand, and then of each result."""
        found = [x[0] for side in (self.operands, self.results) for x in side.each[: side.count]]
        return [(buffer.data, tuple(buffer.shape[: buffer.rank])) for buffer in found]

    def stream(self) -> int:
        return self._ask(self.api[0].get_stream, _StreamArguments)

    def ordinal(self) -> int:
        return self._ask(self.api[0].get_ordinal, _OrdinalArguments)

    def _ask(self, function: Any, structure: Any) -> int:
        arguments = structure(ctypes.sizeof(structure), None, self.context)
        if function(ctypes.addressof(arguments)):
            raise RuntimeError("XLA gave this call no stream or no device")
        return int(arguments.answer)


_handlers: list[Any] = []  # XLA holds only their addresses


def register(name: str, platform: str, run: Callable[[Frame], None]) -> None:
    """An exception in `run` becomes XLA's error, with its class and its message."""

    def handle(address: int) -> Any:
        frame = Frame.from_address(address)
        if (
            frame.extension
            and (asked := _Extension.from_address(frame.extension)).type == _METADATA
        ):
            metadata = asked.metadata[0]
            (metadata.version.major, metadata.version.minor), metadata.traits = _VERSION, 0
            return None
        try:
            run(frame)
        except BaseException as error:  # ctypes would print it, and report success
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            arguments = _ErrorArguments(
                ctypes.sizeof(_ErrorArguments), None, message, _UNKNOWN_ERROR
            )
            return frame.api[0].create_error(ctypes.addressof(arguments))
        return None

    _handlers.append(handler := _Function(handle))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform=platform)
