"""The element types. They are classes so that type checkers accept them as annotations."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from cubelet.errors import ArgumentError
from cubelet.ir import types
from cubelet.lang.values import DType, Value


class _Scalar(Value):
    if TYPE_CHECKING:

        def __init__(self, value: Any = 0) -> None: ...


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
# fmt: on

_known: dict[Hashable, DType] = {}


def dtype(kind: Any) -> DType:
    """Cubelet's type for its own name of one, or for NumPy's or PyTorch's type."""
    if isinstance(kind, DType):
        return kind
    if isinstance(kind, Hashable) and kind in _known:
        return _known[kind]
    name = np.dtype(kind).name if isinstance(kind, type) else str(kind).removeprefix("torch.")
    for element in types.ELEMENT_TYPES:
        if name in (element.name, element.numpy_name.rstrip("_")):
            return _known.setdefault(kind, DType.of(element))
    supported = ", ".join(element.name for element in types.ELEMENT_TYPES)
    raise ArgumentError(f"dtype {name} is not supported; expected one of {supported}")
