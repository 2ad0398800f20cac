"""The typed, structured SSA form that the front end writes and every back end reads."""

from cubelet.ir import matrix_units, opcodes, targets, types
from cubelet.ir.builder import Builder
from cubelet.ir.functions import Function
from cubelet.ir.nodes import (
    Buffer,
    Constant,
    Field,
    Hints,
    Kernel,
    Op,
    Param,
    PixelWalk,
    Region,
    Site,
    Space,
    TensorMap,
    Value,
    leaves,
    opcodes_in,
    regions,
    walk,
)
from cubelet.ir.opcodes import Effect, Opcode, Scope
from cubelet.ir.printer import to_graphviz, to_text
from cubelet.ir.targets import Feature, Target
from cubelet.ir.types import ScalarType
from cubelet.ir.verifier import verify

__all__ = [
    "Buffer",
    "Builder",
    "Constant",
    "Effect",
    "Feature",
    "Field",
    "Function",
    "Hints",
    "Kernel",
    "Op",
    "Opcode",
    "Param",
    "PixelWalk",
    "Region",
    "ScalarType",
    "Scope",
    "Site",
    "Space",
    "Target",
    "TensorMap",
    "Value",
    "leaves",
    "matrix_units",
    "opcodes",
    "opcodes_in",
    "regions",
    "targets",
    "to_graphviz",
    "to_text",
    "types",
    "verify",
    "walk",
]
