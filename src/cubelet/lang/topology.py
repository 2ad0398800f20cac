"""Where a unit is. Linear positions have x varying fastest."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import tracing
from cubelet.lang.tensors import unravelled
from cubelet.lang.values import Ambient, Value


def read(opcode: ir.Opcode, **attributes: int) -> Any:
    index_type = tracing.in_kernel().index_type
    return Value.of(tracing.emit(opcode, results=[index_type], **attributes).result)


def _zero() -> Any:
    return Value.of(ir.Constant(tracing.in_kernel().index_type, 0))


def _cube_shape() -> tuple[int, int, int]:
    tracing.require_units("a unit's position, or a cube's size,")
    return tracing.in_kernel().cube_dim


def _cube_dim(axis: int) -> int:
    return _cube_shape()[axis]


def _linear_unit_pos() -> Any:
    _cube_shape()
    return read(op.UNIT_POS)


def _is_unused(axis: int) -> bool:
    extents = tracing.in_kernel().extents
    return extents is not None and axis >= len(extents)


def _unit_pos(axis: int) -> Any:
    shape = _cube_shape()
    if shape[axis] == 1:
        return _zero()
    position = read(op.UNIT_POS) // math.prod(shape[:axis])
    return position if math.prod(shape[axis + 1 :]) == 1 else position % shape[axis]


def _cube_pos(axis: int) -> Any:
    return _zero() if _is_unused(axis) else read(op.CUBE_POS, axis=axis)


def _cube_count(axis: int) -> Any:
    return _zero() + 1 if _is_unused(axis) else read(op.CUBE_COUNT, axis=axis)


def absolute_pos(axis: int) -> Any:
    position = _cube_pos(axis) * _cube_dim(axis) + _unit_pos(axis)
    if not _is_unused(axis):
        tracing.in_kernel().positions[position.ir] = axis
    return position


def _absolute_count(axis: int) -> Any:
    extents = tracing.in_kernel().extents
    if extents is not None and axis < len(extents):
        return Value.of(extents[axis])
    return _cube_count(axis) * _cube_dim(axis)


def _linear(position: Callable[[int], Any], count: Callable[[int], Any]) -> Any:
    return (position(2) * count(1) + position(1)) * count(0) + position(0)


def _index() -> tuple[Any, ...]:
    trace = tracing.in_kernel()
    if trace.extents is None:
        raise CompileError("cl.INDEX is for a launch by kernel.over_indices(shape)")
    *inner, outer = map(absolute_pos, range(len(trace.extents)))
    merged = trace.extents[-1:] if trace.merged is None else trace.merged
    return *unravelled(outer, tuple(map(Value.of, merged))), *reversed(inner)


def _ambient(name: str, read: Callable[[], Any]) -> Any:
    return Ambient(name, read)


def _per_axis(name: str, read: Callable[[int], Any]) -> list[Any]:
    return [Ambient(f"{name}_{letter}", partial(read, axis)) for axis, letter in enumerate("XYZ")]


UNIT_POS = _ambient("UNIT_POS", _linear_unit_pos)
UNIT_POS_X, UNIT_POS_Y, UNIT_POS_Z = _per_axis("UNIT_POS", _unit_pos)
CUBE_POS = _ambient("CUBE_POS", lambda: _linear(_cube_pos, _cube_count))
CUBE_POS_X, CUBE_POS_Y, CUBE_POS_Z = _per_axis("CUBE_POS", _cube_pos)
CUBE_DIM = _ambient("CUBE_DIM", lambda: math.prod(_cube_shape()))
CUBE_DIM_X, CUBE_DIM_Y, CUBE_DIM_Z = _per_axis("CUBE_DIM", _cube_dim)
CUBE_COUNT = _ambient("CUBE_COUNT", lambda: math.prod(map(_cube_count, range(3))))
CUBE_COUNT_X, CUBE_COUNT_Y, CUBE_COUNT_Z = _per_axis("CUBE_COUNT", _cube_count)
ABSOLUTE_POS = _ambient("ABSOLUTE_POS", lambda: _linear(absolute_pos, _absolute_count))
ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z = _per_axis("ABSOLUTE_POS", absolute_pos)
INDEX = _ambient("INDEX", _index)
PLANE_DIM = _ambient("PLANE_DIM", lambda: tracing.in_kernel().target.plane_dim)
PLANE_POS = _ambient("PLANE_POS", lambda: UNIT_POS // PLANE_DIM)
UNIT_POS_PLANE = _ambient("UNIT_POS_PLANE", lambda: UNIT_POS % PLANE_DIM)
CLUSTER_DIM = _ambient("CLUSTER_DIM", lambda: tracing.in_kernel().cluster_dim)
CUBE_POS_CLUSTER = _ambient("CUBE_POS_CLUSTER", lambda: CUBE_POS_X % CLUSTER_DIM)
