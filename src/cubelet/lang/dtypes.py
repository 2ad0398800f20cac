"""The element types. They are classes so that type checkers accept them as annotations."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from cubelet.errors import ArgumentError
from cubelet.ir import types
from cubelet.lang.values import DType, Value


class _Scalar(Value):
    if TYPE_CHECKING:

        def __init__(self, value: Any = 0, imaginary: Any = None) -> None: ...


# fmt: off
class bool_(_Scalar, metaclass=DType): _element = types.BOOL
class index(_Scalar, metaclass=DType): _element = types.INDEX[32]
class i8(_Scalar, metaclass=DType): _element = types.I8
class i16(_Scalar, metaclass=DType): _element = types.I16
class i32(_Scalar, metaclass=DType): _element = types.I32
class i64(_Scalar, metaclass=DType): _element = types.I64
class u8(_Scalar, metaclass=DType): _element = types.U8
class u16(_Scalar, metaclass=DType): _element = types.U16
class u32(_Scalar, metaclass=DType): _element = types.U32
class u64(_Scalar, metaclass=DType): _element = types.U64
class f16(_Scalar, metaclass=DType): _element = types.F16
class bf16(_Scalar, metaclass=DType): _element = types.BF16
class f32(_Scalar, metaclass=DType): _element = types.F32
class f64(_Scalar, metaclass=DType): _element = types.F64
class tf32(_Scalar, metaclass=DType): _element = types.TF32
class c64(_Scalar, metaclass=DType): _element = types.C64
class c128(_Scalar, metaclass=DType): _element = types.C128
class e4m3(_Scalar, metaclass=DType): _element = types.E4M3
class e5m2(_Scalar, metaclass=DType): _element = types.E5M2
class e2m3(_Scalar, metaclass=DType): _element = types.E2M3
class e3m2(_Scalar, metaclass=DType): _element = types.E3M2
class e2m1(_Scalar, metaclass=DType): _element = types.E2M1
class ue8m0(_Scalar, metaclass=DType): _element = types.UE8M0
class i4(_Scalar, metaclass=DType): _element = types.I4
class u4(_Scalar, metaclass=DType): _element = types.U4
class b1(_Scalar, metaclass=DType): _element = types.B1
class e2m1x2(_Scalar, metaclass=DType): _element = types.E2M1X2
class i4x2(_Scalar, metaclass=DType): _element = types.I4X2
class u4x2(_Scalar, metaclass=DType): _element = types.U4X2
class b1x8(_Scalar, metaclass=DType): _element = types.B1X8
# fmt: on

_BY_NAME = {element.name: element for element in types.ELEMENT_TYPES} | types.BY_NUMPY_NAME
_BY_NAME |= {"uint1": types.B1, "float4_e2m1fn_x2": types.E2M1X2}
_known: dict[Hashable, DType] = {}


def dtype(kind: Any) -> DType:
    """Cubelet's type for its own name of one, or for NumPy's or PyTorch's type."""
    if isinstance(kind, DType):
        return kind
    if isinstance(kind, Hashable) and kind in _known:
        return _known[kind]
    name = (
        np.dtype(kind).name if isinstance(kind, type) else str(kind).removeprefix("torch.").lower()
    )
    if name in _BY_NAME:
        return _known.setdefault(kind, DType.of(_BY_NAME[name]))
    if getattr(kind, "names", None):
        fields = ", ".join(f"array[{field!r}]" for field in kind.names)
        raise ArgumentError(
            f"only a kernel's NumPy argument may be structured; pass its fields: {fields}"
        )
    supported = ", ".join(element.name for element in types.ELEMENT_TYPES)
    raise ArgumentError(f"dtype {name} is not supported; expected one of {supported}")
