"""Checks a call's arguments, and splits each into what specialises and what is passed."""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
from inspect import Signature
from typing import Any, NamedTuple, get_args

import numpy as np

from cubelet.errors import ArgumentError
from cubelet.frontend import objects
from cubelet.frontend.keys import constant_key
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.ir.types import BOOL, F32, F64, I64
from cubelet.jit import specs
from cubelet.jit.array import Array, borrow
from cubelet.jit.foreign import KINDS
from cubelet.jit.inputs import Input
from cubelet.jit.structured_arrays import as_records, has_f64, is_structured
from cubelet.lang import dtypes
from cubelet.lang.functions import DeviceFunction, field_annotations, is_const
from cubelet.lang.hardware import PixelWalk, TensorMap
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType, Value, describe
from cubelet.runtime.memory import View

WIDEST_ACCESS_BYTES = 16
CUBE_COUNT = "cube count"  # which no parameter can be called


class BoundArray(NamedTuple):
    name: str
    array: Array
    position: int  # of its view among the values


class Binding:
    def __init__(
        self,
        kernel_name: str,
        signature: Signature,
        annotations: dict[str, Any],
        args: Any,
        kwargs: dict[str, Any],
    ) -> None:
        self.kernel_name = kernel_name
        self.values: list[Any] = []  # one for each parameter that the specs declare
        self.arrays: list[BoundArray] = []
        self.alignments: list[int] = []
        # By position among the values: a recording's input, and the integers that bind as it did.
        self.inputs: dict[int, tuple[Input, range | None]] = {}
        self.float_type = F32
        self.has_large_indices = False  # too large for 32 bits
        self.allows_shortcut = True
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise ArgumentError(f"{self.kernel_name}({names}): {error}") from None
        bound.apply_defaults()
        self.arguments = tuple(bound.arguments.values())
        self.specs = {
            name: self._argument(name, value, annotations.get(name), parameter.kind)
            for (name, value), parameter in zip(
                bound.arguments.items(), signature.parameters.values(), strict=True
            )
        }

    @staticmethod
    def of(function: DeviceFunction, args: Any, kwargs: dict[str, Any]) -> Binding:
        name = function.function.__name__
        return Binding(name, function.signature, function.annotations, args, kwargs)

    @property
    def follows_device(self) -> bool:
        """Whether it matters which device is the current one."""
        return not self.arrays or not all(bound.array._owner.device for bound in self.arrays)

    def add_cube_count(self, counts: Array) -> None:
        """As one more argument, which the kernel's body does not see."""
        self.specs[CUBE_COUNT] = self._tensor("cube_count", counts)
        self.allows_shortcut = False

    def error(self, name: str, complaint: str) -> ArgumentError:
        return ArgumentError(f"argument `{name}` of {self.kernel_name}(): {complaint}")

    def _argument(self, name: str, value: Any, annotation: Any, kind: Any) -> specs.Spec:
        if kind in (kind.VAR_POSITIONAL, kind.VAR_KEYWORD):
            return self._composite(
                name, value, dict.fromkeys(objects.parts(value) or (), annotation)
            )
        return self._bind(name, value, annotation)

    def _bind(self, name: str, value: Any, annotation: Any) -> specs.Spec:
        if type(value) is Input:
            return self._input(name, value, annotation)
        if is_const(annotation):
            return self._constant(name, value, get_args(annotation)[0])
        if value is None:
            return specs.ConstSpec(None, None)
        if isinstance(annotation, DType) or annotation in (int, float, complex, bool):
            return self._scalar(name, value, annotation)
        if is_structured(value):
            return self._records(name, value)
        if (array := self._borrow(name, value)) is not None:
            return self._tensor(name, array)
        if annotation is Tensor:
            raise self.error(name, f"expected {KINDS}, got {describe(value)}")
        if isinstance(value, TensorMap):
            return self._tensor_map(name, value)
        if isinstance(value, (np.generic, Value)) and not isinstance(value, str):
            return self._scalar(name, value, self._dtype(name, value.dtype))
        if isinstance(value, (int, float, complex)) and not isinstance(value, enum.Enum):
            kind = next(kind for kind in (bool, int, float, complex) if isinstance(value, kind))
            return self._scalar(name, value, kind)
        if is_composite(value):
            return self._composite(name, value)
        if callable(value) or isinstance(value, (str, enum.Enum, np.dtype)):
            return specs.ConstSpec(constant_key(value), value)
        if hasattr(value, "tocsr"):
            raise self.error(name, "pass a sparse matrix as its arrays: data, indices and indptr")
        raise self.error(
            name,
            f"expected an array, a number, or a tuple, list or dataclass of them, got "
            f"{describe(value)}. Annotate the parameter cl.Const to use any object at compile time",
        )

    def _input(self, name: str, given: Input, annotation: Any) -> specs.Spec:
        spec = self._bind(name, given.value, annotation)
        kind: Any = spec.type if isinstance(spec, specs.ScalarSpec) else None
        if kind is None or getattr(kind, "is_packed", False):
            given.fixed()
        elif kind is int or kind is float or kind.is_float:
            valid = range(1 - INDEX32_LIMIT, INDEX32_LIMIT) if type(given.number) is int else None
            self.inputs[len(self.values) - 1] = given, valid
        else:
            self.inputs[len(self.values) - 1] = given, range(kind.lowest, kind.highest + 1)
        return spec

    def _borrow(self, name: str, value: Any) -> Array | None:
        try:
            return borrow(value)
        except ArgumentError as error:
            raise self.error(name, error.message) from None

    def _dtype(self, name: str, kind: Any) -> DType:
        try:
            return dtypes.dtype(kind)
        except ArgumentError as error:
            raise self.error(name, error.message) from None

    def _constant(self, name: str, value: Any, kind: Any) -> specs.Spec:
        kind = None if isinstance(kind, DType) else kind  # which may equal one of Python's
        if kind in (int, float, bool) and isinstance(value, np.generic):
            value = value.item()
        accepted = {int: int, bool: int, float: (int, float), str: str}.get(kind, object)
        if value is not None and not isinstance(value, accepted):  # type: ignore[arg-type]
            raise self.error(name, f"expected a {kind.__name__}, got {describe(value)}")
        return specs.ConstSpec(constant_key(value), value)

    def _records(self, name: str, array: Any) -> specs.Spec:
        if has_f64(array.dtype):
            self.float_type = F64
        return self._composite(name, as_records(array))

    def _composite(self, name: str, value: Any, annotations: Any = None) -> specs.Spec:
        parts, annotations = (
            objects.parts(value) or {},
            annotations or field_annotations(type(value)),
        )
        fields = objects.part_names(value, parts)
        return specs.CompositeSpec(
            type(value),
            tuple(
                (key, self._bind(specs.part_name(name, field), part, annotations.get(field)))
                for field, (key, part) in zip(fields, parts.items(), strict=True)
            ),
        )

    def _scalar(self, name: str, value: Any, kind: Any) -> specs.Spec:
        kind = int if kind is dtypes.index else dtypes.bool_ if kind is bool else kind
        type = kind.element if isinstance(kind, DType) else F64 if kind is float else I64
        number = value.known("pass a number") if isinstance(value, Value) else value
        number = number.item() if isinstance(number, np.generic) else number
        if kind is complex or type.is_complex:
            if not isinstance(number, (int, float, complex)):
                raise self.error(name, f"expected a complex number, got {describe(value)}")
            for part in number.real, number.imag:
                spec = self._scalar(name, part, float if kind is complex else kind.part)
            return specs.ComplexSpec(spec)
        if type.is_packed:
            if not isinstance(value, kind):
                self._scalar(name, value, kind.part)  # which checks it
                number = kind(self.values.pop()).known("")
            self.values.append(number)
            return specs.ScalarSpec(type)
        if type.is_float:
            if not isinstance(number, (int, float)) or (
                isinstance(number, int) and number >> 1023 > 0
            ):
                raise self.error(name, f"expected a float, got {describe(value)}")
            number = float(number)
        elif not isinstance(number, int) or not type.holds(number):
            wanted = f"an integer from {type.lowest} to {type.highest}"
            raise self.error(
                name, f"expected {'a bool' if type is BOOL else wanted}, got {describe(value)}"
            )
        if kind is int:
            self.has_large_indices |= abs(number) >= INDEX32_LIMIT
        self.values.append(number)
        return specs.ScalarSpec(type if isinstance(kind, DType) else kind)

    def _add_array(self, name: str, array: Array) -> View:
        self.arrays.append(BoundArray(name, array, len(self.values)))
        self.values.append(array._view)
        if array._view.element.part is F64:
            self.float_type = F64
        return array._view

    def _tensor(self, name: str, array: Array) -> specs.Spec:
        return self._tensor_along(name, array, find_unit_axis(array.shape, array.strides))

    def _tensor_along(self, name: str, array: Array, unit_axis: int | None) -> specs.Spec:
        view = self._add_array(name, array)
        # The stride of an axis that nothing can step along is arbitrary.
        strides = [s if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True)]
        if unit_axis is not None:
            del strides[unit_axis]
        self.values += [*view.shape, *strides]
        size = view.element.bytes
        part_size = view.element.part.bytes
        if view.address % part_size:
            raise self.error(name, f"its elements are not {part_size}-byte aligned; pass a copy")
        first = view.address % WIDEST_ACCESS_BYTES or WIDEST_ACCESS_BYTES
        bits = functools.reduce(operator.or_, [size * s for s in strides], first)
        self.alignments.append(int(bits & -bits))
        start, end = view.span()
        extremes = ((end - start) // part_size, view.size, *view.shape, *map(abs, strides))
        self.has_large_indices |= any(extreme >= INDEX32_LIMIT for extreme in extremes)
        return specs.TensorSpec(view.element, len(view.shape), unit_axis)

    def _tensor_map(self, name: str, tensor_map: TensorMap) -> specs.Spec:
        array = self._borrow(name, tensor_map.tensor)
        if array is None:
            raise self.error(name, f"a TensorMap needs an array, got {describe(tensor_map.tensor)}")
        if complaint := tensor_map.obstacle(array):
            raise self.error(name, complaint)
        view, box = self._add_array(name, array), tuple(map(operator.index, tensor_map.box))
        walk = tensor_map.walk and PixelWalk.of(tensor_map.walk)
        return specs.TensorMapSpec(view.element, box, tensor_map.swizzle_bytes, walk)


def is_composite(value: Any) -> bool:
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_record or isinstance(value, (tuple, list, dict))


def find_unit_axis(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The last axis with a stride of 1, or else the last if nothing can step along it."""
    axes = [axis for axis, stride in enumerate(strides) if stride == 1]
    return axes[-1] if axes else len(shape) - 1 if shape and shape[-1] <= 1 else None
