"""Notes the allocations and launches of one call, to do them again on other memory.

Most shapes may never come again, so this only keeps lists. `replay` turns them into code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from cubelet.jit.inputs import Formula, Input
from cubelet.runtime.device import Converter, Device, Dim3, Program
from cubelet.runtime.memory import View

if TYPE_CHECKING:
    from cubelet.frontend import Guards
    from cubelet.jit.specialisation import Specialisation

# One specialisation of a kernel, loaded on one device.
KernelInstance: TypeAlias = "tuple[Program, Specialisation]"


class DivergedError(BaseException):
    """A dry run did other than the real call. The function must not catch it, as an `Exception`."""


class RecordedArray(NamedTuple):
    """An array of a launch."""

    position: int | None  # among the launch's values, if the kernel uses it
    convert: Any  # None, a converter, or a formula for one
    place: int
    offset: Any  # in bytes, from the array at that place


class RecordedLaunch(NamedTuple):
    """A dry run leaves inputs and formulas among the sizes and the values."""

    instance: KernelInstance
    cube_count: Dim3
    values: list[Any]
    arrays: list[RecordedArray]


@dataclass(slots=True)
class RecordedAllocation:
    """How one allocation is done again."""

    make: Any  # a function, or a formula for one
    sized: Callable[[Any], Callable[[], Any]]  # gives `make` for any extents
    layout: tuple[Any, ...]  # its extents, its element, and the axes that then transpose it
    address_of: Callable[[Any], int] | None  # None for a `cl.Array`
    device: Device | None
    stream: Callable[[], int] | None
    viewed: Callable[[Any], Any] | None = None  # if the caller gets a `cl.Array` over what is made

    def new(self) -> Any:
        return self.viewed(self.make()) if self.viewed else self.make()


class Recorder:
    """An array's place counts among the call's own, and then among those that it allocates."""

    is_dry = False
    minds_any_overlap = False  # and not only that with what the call writes

    def __init__(self, arrays: list[Any], roots: list[int], addresses: list[int]) -> None:
        self.arrays, self.roots, self.addresses = arrays, roots, addresses
        self.views: list[View] = []  # of the call's own, if a later call's may differ
        self.is_repeatable = True
        self.device: Device | None = None
        self.makers: list[RecordedAllocation] = []
        self.launches: list[RecordedLaunch] = []
        self.written: set[int] = set()  # places
        self.conditions: list[Formula] = []
        self.guards: list[Guards] = []  # beside those of the kernels

    def allocated(self, array: Any, maker: RecordedAllocation) -> None:
        self.arrays.append(array)  # which keeps its root from being used again
        address_of = None if maker.viewed else maker.address_of
        self.roots.append(id(array) if address_of else array._owner.root)
        self.addresses.append(address_of(array) if address_of else array.address)
        self.makers.append(maker)

    def launched(
        self,
        device: Device,
        instance: KernelInstance,
        cube_count: Dim3,
        values: list[Any],
        arrays: Sequence[tuple[int | None, Converter | None, int, int, bool]],
        owners: Sequence[Any],
    ) -> None:
        if self.device not in (None, device) or not arrays:  # that one goes to the current device
            self.is_repeatable = False
        self.device, launch = device, RecordedLaunch(instance, cube_count, values, [])
        for position, convert, root, address, is_written in arrays:
            if root not in self.roots:
                self.is_repeatable = False
                continue
            place = self.roots.index(root)
            launch.arrays.append(
                RecordedArray(position, convert, place, address - self.addresses[place])
            )
            if is_written:
                self.written.add(place)
        self.launches.append(launch)

    def leave_out(self, what: str) -> None:
        forbid_replay()

    def is_whole(self) -> bool:
        return self.is_repeatable and bool(self.launches)


active: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def dry_run() -> Any:
    """The `widening.DryRun` in progress, which compiles and launches nothing."""
    recorder = active.get()
    return recorder if recorder and recorder.is_dry else None


def as_size(given: Any) -> int:
    """`operator.index`, except that a dry run's input stays one."""
    is_open = type(given) is Input and isinstance(given, int) and dry_run()
    return given if is_open else operator.index(given)


def leave_out(what: str) -> None:
    """The call in progress does something other than launch, which no recording can hold."""
    if recorder := active.get():
        recorder.leave_out(what)


def forbid_replay() -> None:
    """The call in progress does something that cannot be done again on other memory."""
    if recorder := active.get():
        recorder.is_repeatable = False
        if recorder.is_dry:
            raise DivergedError
