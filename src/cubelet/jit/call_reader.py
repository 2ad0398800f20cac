"""Turns a call's description into code that knows a call of the same form, and takes it apart.

A form is all but the sizes, addresses and numbers: classes, constants, and each array's library,
device, element type and rank. Launches and replays both start with this code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cubelet.frontend import constant_key, objects
from cubelet.interop import tracers
from cubelet.jit import foreign, specs
from cubelet.jit.array import Array, borrow
from cubelet.jit.binding import Binding
from cubelet.jit.code_writer import CodeWriter
from cubelet.jit.structured_arrays import as_records, is_structured
from cubelet.lang.values import DType
from cubelet.runtime import settings
from cubelet.runtime.device import entered

_MOST_VERDICTS = 32


class NamedArray(NamedTuple):
    """An array in generated code. Each string is an expression."""

    name: str
    address: str
    owner: str = ""  # none for another library's array that is read as it stands
    stream: Callable[[], int] | None = None
    mark_written: Callable[[Any], None] | None = None  # in place of an owner's `after_write`
    shape: str = ""
    strides: str = ""
    unit: int = 1  # the stride between neighbours, since some libraries count in bytes
    is_writable: str = ""  # none if it always is


class Leaf(NamedTuple):
    """A part of a call that the form leaves open."""

    name: str
    spec: specs.Spec
    sample: Any
    path: tuple[Any, ...]  # the keys that lead to it


class CallReader(CodeWriter):
    def __init__(self, binding: Binding, *parameters: str) -> None:
        super().__init__(*parameters)
        self._samples, self._follows_device = iter(binding.arrays), binding.follows_device
        self._torch_tensors: list[str] = []

    def leaves(self, name: str, spec: specs.Spec, sample: Any, *path: Any) -> Iterator[Leaf]:
        """Checks the classes and constants on the way to them."""
        if isinstance(spec, specs.ConstSpec):
            self._constant(name, sample)
        elif isinstance(spec, specs.CompositeSpec):
            if is_structured(sample):
                self.require_class(name, sample)
                self.require(f"{name}.dtype == {self.known(sample.dtype)}")
                name, sample = self.let(f"{self.known(as_records)}({name})"), as_records(sample)
            samples = objects.parts(sample) or {}
            for part, (key, inner) in zip(self._parts(name, sample), spec.parts, strict=True):
                yield from self.leaves(part, inner, samples[key], *path, key)
        else:
            yield Leaf(name, spec, sample, path)

    def require_class(self, name: str, sample: Any) -> None:
        self.require(f"type({name}) is {self.known(type(sample))}")

    def _parts(self, name: str, sample: Any) -> list[str]:
        kind, keys = type(sample), list(objects.parts(sample) or ())
        self.require_class(name, sample)
        is_bare = getattr(kind, "__iter__", None) is tuple.__iter__ and not kind.__dictoffset__
        if is_bare or kind is list:
            return self.unpack(name, len(keys))
        if kind is not dict:
            is_dict = objects.has_fields(sample) and not any(map(_has_slots, kind.__mro__))
            name = self.let(
                f"{name}.__dict__" if is_dict else f"{self.known(objects.parts)}({name})"
            )
        self.require(f"[*{name}] == {self.known(keys)}" if keys else f"not {name}")
        return [self.let(f"{name}[{self.known(key)}]") for key in keys]

    def _constant(self, name: str, sample: Any) -> None:
        if sample is None or type(sample) in (bool, DType):
            self.require(f"{name} is {self.known(sample)}")
        elif type(sample) in (int, str):
            self.require(
                f"type({name}) is {type(sample).__name__}", f"{name} == {self.known(sample)}"
            )
        elif type(sample) is tuple and {*map(type, sample)} <= {bool, int, str, DType}:
            for part, item in zip(self._parts(name, sample), sample, strict=True):
                self._constant(part, item)
        else:
            self.require_class(name, sample)
            if is_frozen(sample):
                self.require(
                    f"{name} is {self.known(sample)} or {self.known(_like(sample))}({name})"
                )
            else:
                key = self.known(constant_key(sample))
                self.require(f"{self.known(constant_key)}({name}) == {key}")

    def array(self, name: str, sample: Any, is_unit_vector: bool = False) -> NamedArray:
        """The description's next array. A vector of stride 1 is quicker, if no other may come."""
        model = next(self._samples).array
        owner, known = model._owner, self.known
        if foreign.is_plain_tensor(type(sample)):
            self.require_class(name, sample)
            # A nested tensor must not reach the guard. Its shape raises, and is needed anyway.
            if is_unit_vector:
                self.require(f"not {name}.is_nested")
                layout = f"{name}.numel(),", "1,"
            else:
                layout = self.let(f"{name}.shape"), f"{name}.stride()"
            self.require(f"{known(tracers.tensor_guard(sample, is_unit_vector))}({name})")
            self._torch_tensors.append(name)
            address = self.let(f"{name}.data_ptr()")
            self.require(f"{address} or not {name}.numel()")
            return NamedArray(name, address, "", owner.stream, owner.mark_written, *layout)
        self.require_class(name, sample)
        if type(sample) is np.ndarray or foreign.is_from("cupy", "ndarray", type(sample)):
            self.require(f"{name}.dtype == {known(sample.dtype)}")
            if owner.device:
                self.require(f"{name}.device.id == {sample.device.id}")
                address, is_writable = self.let(f"{name}.data.ptr"), ""
            else:
                word = f"{known(foreign.word_at)}(id({name}) + {foreign.DATA_OFFSET})"
                address, is_writable = self.let(f"{word}.value"), f"{name}.flags.writeable"
            layout, size = (f"{name}.shape", f"{name}.strides"), model._view.element.bytes
            return NamedArray(name, address, "", owner.stream, None, *layout, size, is_writable)
        array = name if type(sample) is Array else self.let(f"{known(borrow)}({name})")
        held = self.let(f"{array}._owner")
        address, element, shape, strides = self.unpack(f"{array}._view", 4)
        self.require(
            f"{element} is {known(model._view.element)}",
            f"type({held}) is {known(type(owner))}",
            f"{held}.device is {known(owner.device)}",
            f"{held}.stream is {known(owner.stream)}",
        )
        return NamedArray(
            array, address, held, owner.stream, None, shape, strides, 1, f"{held}.is_writable"
        )

    def skip_array(self) -> None:
        next(self._samples)

    def require_surroundings(self) -> None:
        """What a call depends on besides its arguments. This comes after all arrays."""
        self.require(f"{self.known(settings)}.current is {self.known(settings.current)}")
        if self._follows_device:
            self.require(f"{self.known(entered.get)}() == {self.known(entered.get())}")
        if self._torch_tensors:
            self.require(tracers.launch_condition(self._torch_tensors, self.known))


def _has_slots(kind: type) -> bool:
    return bool(vars(kind).get("__slots__"))


def _like(sample: Any) -> Callable[[Any], bool]:
    """Whether a value compiles as `sample` does. The key of a large constant takes longer than a
    launch, and a kernel's instances each see the others' constants, so verdicts are kept.
    """
    key, verdicts = constant_key(sample), dict[int, tuple[bool, Any]]()

    def is_like(value: Any) -> bool:
        if (verdict := verdicts.get(id(value))) is None:
            verdict = constant_key(value) == key, value  # which keeps its id from being reused
            if len(verdicts) < _MOST_VERDICTS and is_frozen(value):
                verdicts[id(value)] = verdict
        return verdict[0]

    return is_like


def is_frozen(value: Any) -> bool:
    """Whether it cannot change, nor can anything that it leads to."""
    found = objects.reachable([value], {})
    return all(parts is not None and not objects.is_mutable(x) for x, parts in found)
