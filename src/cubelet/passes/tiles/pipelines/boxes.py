"""Describes a tile's window to the copy engine, by a tensor map (TMA) of a whole argument."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import hardware as hw
from cubelet.lang import maths
from cubelet.lang.dtypes import index
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Value
from cubelet.passes.tiles.shares import LINE_BYTES
from cubelet.passes.tiles.windows import Window

_MOST_AXES = 5
_NOWHERE = -(1 << 30)  # a box from there is all zeros


class MadeAtLaunch(NamedTuple):
    """Two parameters: a map, and whether the argument's sizes and strides allow one."""

    map: ir.TensorMap
    is_valid: ir.Param
    tensor: Tensor
    axes: tuple[int, ...]  # the tensor's, in the map's order


@dataclass(frozen=True, eq=False)
class Boxes:
    made: MadeAtLaunch
    order: tuple[int, ...]  # of the window's axes, the contiguous one last
    has_sliced_rows: bool  # so the map does not know where the window's tensor ends

    @property
    def map(self) -> hw.TensorMap:
        param = self.made.map
        return hw.TensorMap(param, param.box, param.swizzle_bytes)

    @property
    def is_valid(self) -> Value:
        return Value.of(self.made.is_valid)

    def is_cut(self, window: Window) -> Any:
        """Whether the tile reaches past the end of a slice, which the map would not pad."""
        rows = self.order[0]
        return self.has_sliced_rows and window.is_valid & (window.room()[rows] < window.shape[rows])

    def corner(self, window: Window, steps: Sequence[Any]) -> list[Any]:
        """`steps` are in the stored order. An axis that only repeats has one position in a map."""
        terms, strides = _terms(window.offset.ir) or {}, self.made.tensor.strides

        def start(axis: int) -> Any:
            return sum(terms.get(strides[axis].ir, []), index(0))

        rank = len(self.order)
        others, rows = self.made.axes[:-rank], self.made.axes[-rank]
        leading = [maths.select(strides[axis] == 0, 0, start(axis)) for axis in others]
        row, *rest = (window.corner[n] + x for n, x in zip(self.order, steps[-rank:], strict=True))
        row += start(rows) if self.has_sliced_rows else 0
        return [*leading, maths.select(window.is_valid, row, _NOWHERE), *rest]


def describe(
    window: Window,
    contiguous_axis: int,
    layout: hw.SharedLayout,
    arguments: Mapping[ir.Buffer, Tensor],
) -> Boxes | str:
    """Or why there can be no map."""
    tensor, rank = arguments.get(window.buffer), len(window.shape)
    order = (1 - contiguous_axis, contiguous_axis)[-rank:]
    if tensor is None or tensor.ndim > _MOST_AXES:
        return f"a tensor map takes an argument of up to {_MOST_AXES} axes"
    if not window.is_contiguous(contiguous_axis):
        return "the matrix unit needs another of its axes to be contiguous"
    if window.buffer.alignment % LINE_BYTES:
        return f"a tensor map's address and strides are multiples of {LINE_BYTES} bytes"
    axes = [
        (n.ir, index(stride).ir) for n, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    rows, *columns = ((window.extents[n].ir, window.strides[n].ir) for n in order)
    whole_rows = next((axis for axis in axes if axis[1] is rows[1] and _is_stride(rows[1])), rows)
    wanted, terms = [whole_rows, *columns], _terms(window.offset.ir)
    others = [n for n, axis in enumerate(axes) if axis not in wanted]
    steps = {rows[1], *(axes[n][1] for n in others)}
    if len(others) != len(axes) - rank or terms is None or not set(terms) <= steps:
        return "a tensor map cannot follow a step, a reshape, or a slice of the contiguous axis"
    box, name = (*[1] * len(others), *layout.box[-rank:]), window.buffer.name
    made = MadeAtLaunch(
        ir.TensorMap(f"{name}.map", layout.dtype.element, box, layout.swizzle_bytes),
        ir.Param(ir.types.BOOL, f"{name}.has_map"),
        tensor,
        (*others, *map(axes.index, wanted)),
    )
    return Boxes(made, order, rows != whole_rows or rows[1] in terms)


def _terms(offset: ir.Value) -> dict[ir.Value, list[Value]] | None:
    """The indices that each stride is multiplied by, if the offset is a sum of such products."""
    if isinstance(offset, ir.Constant):
        return None if offset.number else {}
    if _is_stride(offset):
        return {offset: [index(1)]}
    op = offset.op
    if op and op.opcode is opcodes.MUL and _is_stride(op.operands[1]):
        return {op.operands[1]: [Value.of(op.operands[0])]}
    if op and op.opcode is opcodes.ADD:
        a, b = map(_terms, op.operands)
        if a is not None and b is not None:
            return {stride: a.get(stride, []) + b.get(stride, []) for stride in a | b}
    return None


def _is_stride(value: ir.Value) -> bool:
    return isinstance(value, ir.Param) and not value.is_extent
