"""The forward kernel, recorded and structured."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cubelet import ir
from cubelet.errors import ArgumentError, CompileError
from cubelet.ir import opcodes
from cubelet.lang import topology, tracing
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Value, resolved, unwrap
from cubelet.passes.gradients import activity, building
from cubelet.passes.gradients.structuring import structured

PREFIX = "grad_"
LINEAR = opcodes.ADD, opcodes.SUB, opcodes.NEG, opcodes.MUL, opcodes.SELECT, opcodes.CAST
_CUBES = topology.CUBE_POS_X, topology.CUBE_POS_Y, topology.CUBE_POS_Z
_UNITS = topology.UNIT_POS_X, topology.UNIT_POS_Y, topology.UNIT_POS_Z


@dataclass
class ForwardProgram:
    body: ir.Region
    tensors: Mapping[ir.Buffer, Tensor]  # all arguments
    gradients: dict[ir.Buffer, Tensor]  # by the tensor whose gradient each is
    positions: list[ir.Value]  # along each axis: of a unit under `over`, else of a cube and a unit
    names_units: bool
    returned: Any

    @classmethod
    def record(
        cls, compile_forward: Callable[[], Any], tensors: Mapping[ir.Buffer, Tensor]
    ) -> ForwardProgram:
        trace, recorded, body = tracing.current(), ir.Region(), ir.Region()
        by_name = {buffer.name: tensor for buffer, tensor in tensors.items()}
        gradients = {x: by_name[PREFIX + x.name] for x in tensors if PREFIX + x.name in by_name}
        with trace.builder.inside(recorded):
            positions = _positions()
            trace.names_units, trace.derivative_order = False, 1
            returned = compile_forward()
        trace.derivative_order, trace.locals = 0, []
        activity.require_repeatable(recorded, gradients)
        with trace.builder.inside(body):
            try:
                positions = list(map(structured(recorded), positions))
            except RecursionError:
                raise CompileError(
                    "kernel.backward cannot follow so many early exits in a row; loop over a "
                    "plain range() in place of unrolling",
                    trace.builder.locate(),
                ) from None
        program = cls(body, tensors, gradients, positions, trace.names_units, returned)
        program._require_both_ends()
        return program

    def _require_both_ends(self) -> None:
        """With no gradient to start from, or none to find, the result would be 0 in silence."""
        read, written = self.accessed(*activity.LOADS), self.accessed(*activity.WRITES)
        for kind, buffers, is_met in (
            ("writes", written, self.gradients.keys() & written),
            ("reads", read, self.gradients.keys() - written),
        ):
            floats = (x for x in self.tensors if x in buffers and x.element.is_float)
            names = " or ".join(f"`{PREFIX}{buffer.name}`" for buffer in floats)
            if not is_met:
                raise ArgumentError(
                    f"kernel.backward needs the gradient of a tensor that the kernel {kind}; "
                    + (f"pass {names}" if names else f"it {kind} none of floats")
                )

    @cached_property
    def ops(self) -> list[ir.Op]:
        return list(building.every_op(self.body))

    @cached_property
    def has_tiles(self) -> bool:
        return any(op.opcode in opcodes.ON_TILES for op in self.ops)

    @cached_property
    def bounds_checks(self) -> list[ir.Op]:
        return [op for op in self.ops if op.opcode is opcodes.CHECK_BOUNDS]

    def accessed(self, *kinds: ir.Opcode) -> set[ir.Buffer]:
        return {op.buffer for op in self.ops if op.opcode in kinds}

    @cached_property
    def captured(self) -> dict[ir.Value, ir.Value]:
        """The scalar that each of the last parameters of a tile's function stands for."""
        ops = (op for op in self.ops if "function" in op.attributes)
        pairs = (
            zip(x.attributes["function"].params[::-1], x.operands[::-1], strict=False) for x in ops
        )
        return {param: operand for each in pairs for param, operand in each if not operand.shape}

    def strides_of(self, buffer: ir.Buffer) -> dict[ir.Value, int]:
        """Those that are parameters, each with its axis."""
        strides = enumerate(self.tensors[buffer].strides)
        return {stride.ir: axis for axis, stride in strides if isinstance(stride, Value)}

    @cached_property
    def tied(self) -> set[ir.Buffer]:
        """Tensors whose gradients must have their strides, as when a view of one is a variable."""
        return {buffer for buffer in self.gradients if self._hides_strides(buffer)}

    def _hides_strides(self, buffer: ir.Buffer) -> bool:
        """Whether they reach anything but its own offsets, or reach those by more than sums."""
        following = set(self.strides_of(buffer))
        functions = [op.attributes["function"] for op in self.ops if "function" in op.attributes]
        for op in self.ops if following else ():
            if "function" in op.attributes:
                params = op.attributes["function"].params
                following.update(x for x in params if self.captured.get(x) in following)
            elif following.intersection(op.operands) and op.buffers != (buffer,):
                is_square = op.opcode is opcodes.MUL and following.issuperset(op.operands)
                if op.opcode not in LINEAR or is_square or not op.result.type.is_integer:
                    return True
                following.add(op.result)
        return any(following.intersection(function.results) for function in functions)


def _positions() -> list[ir.Value]:
    trace = tracing.current()
    if trace.extents:
        found = [topology.absolute_pos(axis) for axis in range(len(trace.extents))]
    else:
        found = list(map(resolved, _CUBES if trace.runs_cubes else _CUBES + _UNITS))
    return list(map(unwrap, found))  # type: ignore[arg-type]
