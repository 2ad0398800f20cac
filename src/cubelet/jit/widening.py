"""Widens a recording to other numbers and lengths, by a second run of the function that is dry.

That run gets inputs for numbers, and may get arrays whose shapes and strides are inputs. So each
size or number that it launches with comes out as a formula, and each choice that it makes as a
condition. It counts only if it does just what the real run did.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from cubelet.frontend.guards import is_same
from cubelet.ir import ScalarType
from cubelet.jit.array import Array, borrow
from cubelet.jit.binding import WIDEST_ACCESS_BYTES, Binding
from cubelet.jit.code_writer import MISS, CodeWriter, as_tuple
from cubelet.jit.geometry import Geometry
from cubelet.jit.inputs import FIXED, Formula, Input, value_of
from cubelet.jit.owners import Owner, Shape
from cubelet.jit.recording import (
    DivergedError,
    KernelInstance,
    RecordedArray,
    RecordedLaunch,
    Recorder,
)
from cubelet.jit.replay import Replay
from cubelet.lang.tensors import row_major_strides
from cubelet.runtime import views
from cubelet.runtime.device import Device
from cubelet.runtime.memory import View, new_view

_MOST_GROUPS, _MOST_CLASSES = 8, 128
# A replay holds for lengths up to a limit, which settles most comparisons once and for all.
_GROWTH, _SHORT = 8, 4096
_FAR = 2**56  # between the addresses that stand-ins have, so that none overlap at any length


class _Nowhere(Owner):
    """That of a stand-in."""

    def __init__(self, device: Device | None, is_writable: bool, requires_grad: bool) -> None:
        self.device, self.is_writable, self.requires_grad = device, is_writable, requires_grad


class DryRun(Recorder):
    """It checks each allocation and launch against `model`, the real call's recording."""

    is_dry = True

    def __init__(self, model: Recorder, arrays: list[Any]) -> None:
        """It starts with the call's own arrays, or with none if `given` will stand in for them."""
        super().__init__(arrays, model.roots[: len(arrays)], model.addresses[: len(arrays)])
        self._model, self.device, self.written = model, model.device, model.written

    def given(self, given: Any, key: Any, others: Sequence[Any]) -> Array:
        """The stand-in for the call's next array. `key` has its shape and strides.

        What is the same in the `others` stays fixed, so that the replay has less to work out.
        """
        array: Any = borrow(given)
        (address, element, shape, strides), at = array._view, 2 * len(self.arrays)

        def read(part: int, axis: int) -> Any:
            """An axis of no or one element is a case of its own, as is a stride of 0 or 1."""
            number: Any = Input(key[part][axis], Formula(f"key[{part}][{axis}]"), self.conditions)
            varies = any(other[part][axis] != key[part][axis] for other in others)
            valid = range(2, max(_GROWTH * number.number, _SHORT))
            return number if varies and number.is_within(valid) else number.fixed()

        steps = [read(at + 1, axis) for axis in range(len(shape))]
        if key[at + 1] != strides:  # they are in bytes
            _expect(all(step % element.bytes == 0 for step in steps))
            steps = [step // element.bytes for step in steps]
        extents = tuple(read(at, axis) for axis in range(len(shape)))
        view = View(address % WIDEST_ACCESS_BYTES, element, extents, tuple(steps))
        owner = array._owner
        stand_in = self._placed(
            view, _Nowhere(owner.device, owner.is_writable, owner.requires_grad)
        )
        self.views.append(stand_in._view)
        return stand_in

    def _placed(self, view: View, owner: Owner) -> Array:
        self.arrays.append(array := Array(view.moved((len(self.arrays) + 1) * _FAR), owner))
        self.roots.append(owner.root)
        self.addresses.append(array.address)
        return array

    def empty(self, extents: Shape, element: ScalarType, axes: Shape | None) -> Any:
        _expect(len(self.makers) < len(self._model.makers))
        model = self._model.makers[len(self.makers)]
        _expect(model.layout == (tuple(map(value_of, extents)), element, axes))
        if not self.views:  # the arrays are real, so this must be of their kind
            _expect(extents == model.layout[0])
            self.allocated(array := model.new(), model)
            return array
        _expect(all(extent > 0 for extent in extents))
        make = Formula("{}({})", (model.sized, extents))
        self.makers.append(replace(model, make=make))
        view = View(0, element, extents, row_major_strides(extents))
        transposed = views.transposed(view, axes) if axes else None
        return self._placed(transposed or view, _Nowhere(model.device, True, False))

    def launch(self, instance: KernelInstance, binding: Binding, geometry: Geometry) -> None:
        if not geometry.unit_count:
            return
        _expect(len(self.launches) < len(self._model.launches))
        model, (program, made) = self._model.launches[len(self.launches)], instance
        _expect(program is model.instance[0])
        _expect(tuple(map(value_of, geometry.cube_count)) == model.cube_count)
        launch = RecordedLaunch(instance, geometry.cube_count, [*model.values], [])
        values = made.checked_values(binding, geometry)
        for chosen, (number, valid) in binding.inputs.items():
            if number.is_within(valid):
                values[chosen] = number.as_float() if type(values[chosen]) is float else number
        pairs = zip(binding.arrays, model.arrays, strict=True)
        for (_, array, _), (position, convert, place, offset) in pairs:
            address, *layout = array._view
            _expect(array._owner.root == self.roots[place])
            _expect(value_of(moved := address - self.addresses[place]) == offset)
            if convert:
                view = Formula("{}({})", (new_view, (0, *layout)))
                convert = Formula("{}({}, {})", (program.converter, position, view))
            launch.arrays.append(RecordedArray(position, convert, place, moved))
        for position, value in enumerate(values[chosen] for chosen in made.passed):
            if not isinstance(value, View):
                number = value.number if type(value) is Input else value
                convert = program.converter(position, number)
                _expect(is_same(convert(number) if convert else number, model.values[position]))
                if type(value) is Input:
                    converted = Formula("{}({})", (convert, value))
                    launch.values[position] = converted if convert else value
        self.launches.append(launch)

    def is_whole(self) -> bool:
        counts = len(self._model.launches), len(self._model.makers)
        return self.is_repeatable and (len(self.launches), len(self.makers)) == counts


class Widened:
    """Replays that hold for classes of lengths. A class is found by the integers that it fixes."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, tuple[Callable[..., Any], dict[Any, tuple[Replay, ...]]]] = {}
        self._tried: list[Any] = []  # the groups, with the last to serve a call first

    def add(self, replay: Replay, key: Any, numbers: Any) -> None:
        writer = CodeWriter("key", *(f"number{n}" for n in range(len(numbers))))
        writer.folds = False  # so that the classes of a group differ only in what it returns
        conditions = replay.recorder.conditions
        lengths = [writer.named(x.operands[0]) for x in conditions if x.template == FIXED]
        writer.actions.append(f"return {as_tuple(lengths)}")
        classify, classes = self._groups.get(writer.identity) or (writer.function(), {})
        found = classify(key, *numbers)
        if not numbers:  # then its key has settled these, by finding the class
            conditions[:] = [x for x in conditions if x.template != FIXED]
        classes = _newest(classes | {found: (replay, *classes.get(found, ()))[:4]}, _MOST_CLASSES)
        self._groups.pop(writer.identity, None)
        self._groups = _newest(self._groups | {writer.identity: (classify, classes)}, _MOST_GROUPS)
        self._tried = [*reversed(self._groups.values())]

    def run(self, given: Any, numbers: Any) -> tuple[Any, Replay] | None:
        """`given` starts with the key. Gives the result and its replay, if any took the call."""
        for group in (tried := self._tried):
            for replay in group[1].get(group[0](given[0], *numbers), ()):
                if (result := replay.run(*given)) is not MISS:
                    if group is not tried[0]:
                        self._tried = [group, *(x for x in tried if x is not group)]
                    return result, replay
        return None


def _newest(entries: dict[Any, Any], count: int) -> dict[Any, Any]:
    return entries if len(entries) <= count else dict([*entries.items()][-count:])


def _expect(is_so: bool) -> None:
    if not is_so:
        raise DivergedError
