"""Copies of a call's arguments, with the strides, alignment and overlap of the originals."""

import copy
import gc
from collections import defaultdict
from typing import Any

import numpy as np

from cubelet.errors import ArgumentError
from cubelet.jit import creation, devices
from cubelet.jit.array import Array
from cubelet.jit.kernel import kernel
from cubelet.jit.owners import ForeignMemory
from cubelet.jit.tuning import results
from cubelet.lang.dtypes import u8
from cubelet.lang.maths import select
from cubelet.lang.topology import ABSOLUTE_POS
from cubelet.runtime.memory import ALLOCATION_ALIGNMENT, View, merged_spans


class Sandbox:
    def __init__(self, arguments: Any) -> None:
        self._original = arguments
        self._spans: list[tuple[Array, Any, Array]] = []  # the original's bytes, memory, the copy's
        by_home: dict[Any, list[Array]] = defaultdict(list)
        self._arrays, self._shared = _survey(arguments)
        for _, array in self._arrays:
            by_home[type(array._owner), array._owner.device].append(array)
        for group in by_home.values():
            for start, end in merged_spans(array._view for array in group):
                model = next(x for x in group if start <= x._view.span()[0] <= end)._owner
                source = Array(View(start, u8.element, (end - start,), (1,)), model)
                like = model.array if isinstance(model, ForeignMemory) else source
                size = end - start + ALLOCATION_ALIGNMENT
                memory = creation.empty(size + -size % 16, u8, like=like)
                whole = creation.view(memory)
                padding = (start - whole.address) % ALLOCATION_ALIGNMENT
                self._spans.append((source, memory, whole[padding : padding + end - start]))
        self._copied()  # so that a refusal is not taken for a candidate's failure

    def fresh(self) -> Any:
        """The arguments as they were given."""
        for source, _, span in self._spans:
            span.copy_from(source)
        return self._copied()

    def _copied(self) -> Any:
        arrays = {id(value): self._copied_array(value, array) for value, array in self._arrays}
        try:
            return copy.deepcopy(self._original, self._shared | arrays)
        except Exception as error:
            raise ArgumentError(
                f"cl.autotune tries candidates on copies of the arguments, but one cannot be "
                f"copied ({error}); let the candidates capture it, or give it a __deepcopy__"
            ) from None

    def _copied_array(self, value: Any, array: Array) -> Any:
        owner, (start, _) = array._owner, array._view.span()
        source, memory, copied = next(
            span
            for span in self._spans
            if (type(span[0]._owner), span[0]._owner.device) == (type(owner), owner.device)
            and 0 <= start - span[0].address <= span[0].size
        )
        view = array._view.moved(copied.address - source.address)
        if isinstance(owner, ForeignMemory) and not isinstance(value, Array):
            wrapped = owner.wrap(memory, view)
            if isinstance(wrapped, np.ndarray):
                wrapped.flags.writeable = owner.is_writable
            return wrapped
        if owner.is_writable:
            return Array(view, copied._owner)
        guard = copy.copy(copied._owner)
        guard.is_writable = False
        return Array(view, guard)


def _survey(arguments: Any) -> tuple[list[tuple[Any, Array]], dict[int, Any]]:
    """What `deepcopy` must leave alone, in any object: the arrays, and by id what is shared."""
    arrays, shared = [], {}
    pending, seen = [arguments], set()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if (array := results.as_array(value)) is not None:
            arrays.append((value, array))
        elif isinstance(value, np.ndarray) and value.dtype == object:
            pending.extend(value.flat)
        elif results.is_stateless(value) or _is_read_only(value):
            shared[id(value)] = value
        else:
            pending += gc.get_referents(value)
    return arrays, shared


def _is_read_only(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable


def scramble(array: Array) -> None:
    """Gives every element another ordinary value, so that one which goes unwritten shows."""
    with array._owner.device or devices.host():
        words = (
            array.view(u8)
            if array.dtype.element.is_storage and array.dtype.itemsize == 1
            else array
        )
        _disturb.over(array.size)(words)


@kernel
def _disturb(array: Any) -> None:
    value = array.flat[ABSOLUTE_POS]
    is_whole = value.ir.type.is_whole
    array.flat[ABSOLUTE_POS] = value ^ True if is_whole else select(abs(value) < 1, 3, 0.5)
