"""The data structures of the IR."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from cubelet.errors import Location
from cubelet.ir.opcodes import EXIT, Effect, Opcode
from cubelet.ir.semantics import Array
from cubelet.ir.targets import Target
from cubelet.ir.types import ScalarType

# With 32-bit indices, lengths, strides, index arguments and the launch all stay below this.
INDEX32_LIMIT = 2**30

next_serial = itertools.count().__next__


class Value:
    """One scalar per unit, defined once. Serial numbers grow in order of creation.

    With a shape, it is a tile of the whole cube. `passes/tiles` leaves none of those.
    """

    __slots__ = ("name", "op", "serial", "shape", "type")

    def __init__(
        self, type: ScalarType, op: Op | None = None, name: str = "", shape: tuple[int, ...] = ()
    ) -> None:
        self.type = type
        self.shape = shape
        self.op = op
        self.name = name  # a hint for readers of generated code
        self.serial = next_serial()

    def anew(self, op: Op) -> Value:
        """Another like it, for that operation to define."""
        return Value(self.type, op, self.name, self.shape)


class Constant(Value):
    """A known value. It belongs to no kernel and is visible everywhere."""

    __slots__ = ("array", "bits", "number")

    def __init__(self, type: ScalarType, number: complex | Array) -> None:
        super().__init__(type)
        self.serial = -1
        self.array: Array = np.asarray(number, type.numpy).reshape(1)
        self.number: Any = float(self.array[0]) if type.is_float else self.array.item()
        self.bits: int = int.from_bytes(self.array.tobytes(), "little")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and (self.type, self.bits) == (other.type, other.bits)

    def __hash__(self) -> int:
        return hash(self.bits)


class Param(Value):
    """A scalar that the launch supplies."""

    __slots__ = ("is_extent", "multiple_of")

    def __init__(
        self, type: ScalarType, name: str, multiple_of: int = 1, is_extent: bool = False
    ) -> None:
        super().__init__(type, name=name)
        self.multiple_of = multiple_of
        self.is_extent = is_extent  # a length, so never negative


class Space(enum.Enum):
    GLOBAL = "global"
    SHARED = "shared"
    LOCAL = "local"
    CONSTANT = "constant"


@dataclass(eq=False)
class Buffer:
    """Mutable storage. A global buffer is a kernel parameter, and offsets in it may be negative."""

    space: Space
    element: ScalarType
    name: str = ""
    count: int = 0  # elements; unknown for a global buffer
    alignment: int = 16  # bytes
    contents: Array | None = None  # of a constant buffer
    matrix: tuple[str, int, int] | None = None  # the role and sides of an opaque fragment
    loan: int = 0  # shared buffers of different loans are never in use together, unless it is 0

    @property
    def bytes(self) -> int:
        return self.count * self.element.bytes


class PixelWalk(NamedTuple):
    """Along each spatial axis, it steps from `lower` as far as `upper` past the last pixel."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def most_offset(self) -> int:
        """That a load can add to a position. The axes share 16 bits."""
        return (1 << 16 // len(self.strides)) - 1

    @classmethod
    def of(cls, entries: Iterable[Iterable[int]]) -> PixelWalk:
        return cls(*(tuple(map(operator.index, entry)) for entry in entries))


@dataclass(eq=False)
class TensorMap:
    """A kernel parameter that lets the copy engine move boxes of a tensor."""

    name: str
    element: ScalarType
    box: tuple[int, ...]
    swizzle_bytes: int
    walk: PixelWalk | None = None  # if set, a box is pixels by channels


@dataclass(frozen=True)
class Field:
    """The place of a reported value in a message, with its format specification."""

    spec: str = ""

    AS_TEXT = "!s:"  # before a specification that is for the value's text


@dataclass(frozen=True)
class Site:
    """What a record means. The device writes only the site's number and the values."""

    kind: Literal["fault", "print"]
    parts: tuple[str | Field, ...]
    choices: tuple[tuple[Site, Location | None], ...] = ()  # if any, the first value picks one

    def render(self, values: Sequence[Any], place: Location | None) -> tuple[str, Location | None]:
        if self.choices:
            site, place = self.choices[int(values[0])]
            return site.render(values[1:], place)
        rest = iter(values)
        parts = (x if isinstance(x, str) else _format(next(rest), x.spec) for x in self.parts)
        is_stray_index = self.kind == "fault" and self.parts[:1] == ("index ",)
        return "".join(parts) + (_index_advice(values) if is_stray_index else ""), place


def _index_advice(values: Sequence[Any]) -> str:
    """For the two mistakes that NumPy's habits lead to. `values` are an index, then a shape."""
    index, shape = values[: len(values) // 2], values[len(values) // 2 :]
    if any(-extent <= i < 0 for i, extent in zip(index, shape, strict=False)):
        return ". A run-time index does not count from the end; wrap it, as in `(i - 1) % n`"
    if len(index) > 1 and all(
        0 <= i < extent for i, extent in zip(index[::-1], shape, strict=False)
    ):
        return (
            ". A launch's size is (x, y, z), so that of `a[y, x]` is `a.shape[::-1]`; or launch "
            "with `over_indices(a.shape)`, and write `a[cl.INDEX]`"
        )
    return ""


def _format(value: np.generic, spec: str) -> str:
    if spec.startswith(Field.AS_TEXT):
        return format(str(value), spec.removeprefix(Field.AS_TEXT))
    if spec == "+":  # with the digits that its own type needs
        return "+" * (not str(value).startswith("-")) + str(value)
    return format(value.item(), spec) if spec else str(value)


@dataclass(eq=False, slots=True)
class Op:
    opcode: Opcode
    operands: list[Value]
    location: Location | None
    results: list[Value] = field(default_factory=list)
    buffers: tuple[Buffer, ...] = ()  # only the first can be written
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: tuple[Region, ...] = ()
    params: list[Value] = field(default_factory=list)  # what a loop carries
    target: Op | None = None  # the enclosing construct that a jump exits or repeats

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def buffer(self) -> Buffer:
        (buffer,) = self.buffers
        return buffer

    @property
    def receivers(self) -> list[Value]:
        """What the operands of a jump, or of a loop, become."""
        holder = self.target or self
        return holder.results if self.opcode is EXIT else holder.params

    def add_result(self, type: ScalarType) -> Value:
        self.results.append(Value(type, self))
        return self.results[-1]


Region: TypeAlias = list[Op]


def walk(region: Region) -> Iterator[Op]:
    """Every operation in `region` and below, in source order."""
    pending = region[::-1]
    while pending:
        op = pending.pop()
        yield op
        for inner in reversed(op.regions):
            pending.extend(reversed(inner))


def opcodes_in(region: Region) -> set[Opcode]:
    return {op.opcode for op in walk(region)}


def leaves(ops: Region) -> bool:
    """Whether a jump among these operations goes to a construct around them."""
    inside = set(walk(ops))
    return any(op.target and op.target not in inside for op in inside)


def taken_from_outside(region: Region) -> list[Value]:
    ops = list(walk(region))
    own = {value for op in ops for value in (*op.results, *op.params)}
    return list(dict.fromkeys(x for op in ops for x in op.operands if x not in own))


def regions(body: Region) -> list[Region]:
    """`body`, and every region below it."""
    return [body, *(inner for op in walk(body) for inner in op.regions)]


def written(region: Region) -> set[Buffer | TensorMap]:
    """The storage that `region` may write."""
    found: set[Buffer | TensorMap] = set()
    for op in walk(region):
        if Effect.WRITES in op.opcode.effects:
            found.update(op.buffers[:1])
        if "destination" in op.attributes:
            found.add(op.attributes["destination"])
        if "function" in op.attributes:
            found |= written(op.attributes["function"].body)
    return found


class Hints(NamedTuple):
    """What `kernel.cubes` was told. 0 leaves a choice to Cubelet."""

    planes: int = 0
    stages: int = 0


@dataclass(eq=False)
class Kernel:
    name: str
    target: Target
    index_type: ScalarType
    cube_dim: int  # units in a cube, whatever its shape
    cluster_dim: int = 1  # neighbouring cubes along x that form a cluster
    checked: bool = True
    fast_math: bool = False
    dependent_launch: bool = False  # is asked for; the target may lack it
    restrict: bool = False  # no argument that it writes overlaps another
    delays_products: bool = True  # a loop's second one may be put off to the next step
    is_independent: bool = False  # launched by `over`
    hints: Hints | None = None  # if launched by `cubes`, whose cube dim `passes/tiles` chooses
    resident_units: int = 0  # registers must leave room for so many on a multiprocessor
    row_extents: tuple[
        Value, ...
    ] = ()  # of the units, if `unit_order` made each cube part of a row
    cubes_at_once: int = 1  # along x; see `interleave`
    shared_offsets: dict[Buffer, int] = field(default_factory=dict)  # bytes; see `memory_layout`
    params: list[Param | Buffer | TensorMap] = field(default_factory=list)
    body: Region = field(default_factory=list)

    @property
    def shared_bytes(self) -> int:
        return max(
            (start + buffer.bytes for buffer, start in self.shared_offsets.items()), default=0
        )

    def buffers(self, space: Space) -> list[Buffer]:
        """The buffers of `space` that some operation uses, in order of first use."""
        used = (buffer for op in walk(self.body) for buffer in op.buffers)
        return list(dict.fromkeys(buffer for buffer in used if buffer.space is space))

    def written(self) -> set[Buffer | TensorMap]:
        return written(self.body)
