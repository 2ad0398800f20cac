"""Copies of a call's arguments, with the strides, alignment and overlap of the originals."""

from collections import defaultdict
from typing import Any

from cubelet.frontend import objects
from cubelet.jit import creation, devices
from cubelet.jit.array import Array, borrow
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
        for array in results.arrays_in(arguments):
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

    def fresh(self) -> Any:
        """The arguments as they were given."""
        for source, _, copy in self._spans:
            copy.copy_from(source)
        return self._copied(self._original, {})

    def _copied(self, value: Any, known: dict[int, Any]) -> Any:
        if id(value) not in known:
            known[id(value)] = value  # for a nest that holds itself
            if (array := borrow(value)) is not None:
                known[id(value)] = self._copied_array(value, array)
            elif (contents := results.contents_of(value)) is not None:
                copies = {key: self._copied(part, known) for key, part in contents.items()}
                known[id(value)] = objects.rebuilt(value, copies)
        return known[id(value)]

    def _copied_array(self, value: Any, array: Array) -> Any:
        owner, (start, _) = array._owner, array._view.span()
        source, memory, copy = next(
            span
            for span in self._spans
            if (type(span[0]._owner), span[0]._owner.device) == (type(owner), owner.device)
            and 0 <= start - span[0].address <= span[0].size
        )
        view = array._view.moved(copy.address - source.address)
        if isinstance(owner, ForeignMemory) and not isinstance(value, Array):
            return owner.wrap(memory, view)
        return Array(view, copy._owner)


def disturb(array: Array) -> None:
    """Gives every element another ordinary value, so that one which goes unwritten shows."""
    with array._owner.device or devices.device("cpu"):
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
