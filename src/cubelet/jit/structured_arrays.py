"""Takes a structured array apart into what a kernel can be passed: a view of each field."""

import math
from typing import Any

import numpy as np

from cubelet.ir.types import BY_NUMPY_NAME
from cubelet.jit.foreign import DATA_OFFSET, word_at
from cubelet.lang import dtypes
from cubelet.lang.structured_arrays import FieldLayout, Records


def is_structured(value: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(value.dtype.names)


def as_records(array: Any) -> Records:
    fields, layouts = {}, []
    for name in array.dtype.names:
        field, unaligned = array[name], None
        if is_structured(field):
            field = as_records(field)
        elif (width := _widest_word(field)) < field.itemsize:
            unaligned = dtypes.dtype(field.dtype)
            field = field[..., None].view(f"u{min(width, unaligned.part.itemsize)}")
        fields[name] = field
        layouts.append(FieldLayout(array.dtype[name].shape, unaligned))
    return Records(fields, tuple(layouts), array.ndim)


def _widest_word(field: Any) -> int:
    """In bytes. The binding names what is wrong with a field of a type that kernels lack."""
    width = math.gcd(field.itemsize, word_at(id(field) + DATA_OFFSET).value, *field.strides)
    is_split = width < field.itemsize and field.dtype.isnative and field.dtype.name in BY_NUMPY_NAME
    return width if is_split else int(field.itemsize)


def has_f64(dtype: np.dtype[Any]) -> bool:
    if dtype.base.names:
        return any(has_f64(dtype.base[name]) for name in dtype.base.names)
    return dtype.base in (np.float64, np.complex128)
