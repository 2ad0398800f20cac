"""Matrix products by one plane, on registers whose layout a kernel can ask for."""

from collections.abc import Sequence
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError, UnsupportedError
from cubelet.ir import opcodes as op
from cubelet.ir.matrix_units import MatrixInstruction, OperandLayout, sparse_metadata, sparse_twin
from cubelet.ir.types import I32, U32
from cubelet.lang import arithmetic, tracing
from cubelet.lang.dtypes import i32, u32
from cubelet.lang.functions import compile_time_int
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import CUBE_DIM, PLANE_DIM
from cubelet.lang.values import DType, Value, unwrap


def find_instruction(
    target: ir.Target,
    a: DType,
    b: DType,
    sums: DType,
    shape: tuple[int, int, int] | None = None,
    combine: str = "",
    *,
    sparse: bool = False,
) -> MatrixInstruction | None:
    """The target's best instruction for those types, and for that (M, N, K) if it is given."""
    for instruction in _instructions(target, sparse):
        types = instruction.a.element, instruction.b.element, instruction.c.element
        is_fit = shape in (None, instruction.shape) and combine == instruction.combine
        if is_fit and types == (a.element, b.element, sums.element):
            return instruction
    return None


def _instructions(target: ir.Target, sparse: bool) -> Sequence[MatrixInstruction]:
    dense = target.matrix_instructions
    return [twin for x in dense if (twin := sparse_twin(x))] if sparse else dense


def sparse_metadata_layout(dtype: DType) -> OperandLayout:
    """For 16 rows by 64 of K: the row, and the four along K, of each nibble of a lane's word.

    A nibble has the places of the two elements that are kept, the lower place in its lower bits.
    """
    return sparse_metadata(dtype.element)


def checked_selector(selector: int, element: ir.ScalarType) -> int:
    return compile_time_int(selector, f"the selector for {element.name}", 0, element.bytes - 1)


def mma(
    instruction: MatrixInstruction,
    a: Any,
    b: Any,
    sums: Any,
    *,
    metadata: Any = None,
    selector: int = 0,
) -> list[Any]:
    """This lane's share of `sums + a @ b`, from its shares of the three.

    `instruction.a.coordinates(lane, n)` says which element number n of a share is. `a` and `b` may
    also be u32 words, each with several elements, as `load_matrices` gives them.

    A sparse instruction also takes a word of `metadata`, as `sparse_metadata_layout` has it. On
    16-bit types it spans half of that K, and `selector` says which half.
    """
    target = tracing.in_kernel().target
    if instruction not in _instructions(target, instruction.is_sparse):
        raise UnsupportedError(f"{target.name} has no matrix instruction {instruction}")
    require_whole_planes("a matrix instruction")
    operands = [*_registers("a", a, instruction.a), *_registers("b", b, instruction.b)]
    if len(sums) != len(instruction.c):
        raise CompileError(f"{instruction} takes {len(instruction.c)} sums, not {len(sums)}")
    if instruction.is_sparse == (metadata is None):
        raise CompileError(f"{instruction} takes {'' if metadata is None else 'no '}`metadata`")
    element, attributes = instruction.c.element, dict[str, Any](instruction=instruction)
    if metadata is not None:
        operands.append(u32(metadata).ir)
        attributes["selector"] = checked_selector(selector, instruction.a.element)
    operands += [arithmetic.cast(unwrap(value), element) for value in sums]
    product = tracing.emit(op.MMA, *operands, results=[element] * len(sums), **attributes)
    return list(map(Value.of, product.results))


def _registers(name: str, share: Sequence[Any], layout: OperandLayout) -> list[ir.Value]:
    scalars, count, element = list(map(unwrap, share)), layout.per_register, layout.element
    are_words = all(isinstance(x, ir.Value) and x.type is U32 for x in scalars)
    if are_words and element.bits <= 32 and len(scalars) * count == len(layout):
        return list(map(arithmetic.typed, scalars))
    if len(scalars) != len(layout):
        raise CompileError(f"`{name}` is {len(layout)} elements for each lane, not {len(scalars)}")
    if element.bits > 32:
        return [arithmetic.cast(scalar, element) for scalar in scalars]
    groups = (scalars[first : first + count] for first in range(0, len(scalars), count))
    return [arithmetic.pack(group, U32, element) for group in groups]


def load_matrices(row: Tensor, count: int = 4, *, transposed: bool = False) -> list[Any]:
    """A plane loads one, two or four matrices, of eight rows of 16 bytes, from shared memory.

    Lane `8 i + r` names where row `r` of matrix `i` starts. Lane `l` gets a u32 word from each
    matrix: number `l % 4` of row `l // 4`. `transposed` takes the matrices as 8x8 of 16 bits.
    """
    if compile_time_int(count, "the count of matrices") not in (1, 2, 4):
        raise CompileError(f"load_matrices loads 1, 2 or 4 matrices, not {count}")
    require_whole_planes("load_matrices")
    results = [U32] * count
    load = tracing.emit(op.LOAD_MATRICES, row.address.ir, results=results, transposed=transposed)
    return list(map(Value.of, load.results))


def dot_bytes(a: Any, b: Any, total: Any, *, signed: tuple[bool, bool] = (True, True)) -> Any:
    """The i32 `total` plus the dot product of the four bytes of two u32 words."""
    if not (target := tracing.in_kernel().target).supports(ir.Feature.BYTE_DOTS):
        raise UnsupportedError(f"{target.name} has no {ir.Feature.BYTE_DOTS.value}")
    opcode = op.BYTE_DOTS[bool(signed[0]), bool(signed[1])]
    return Value.of(arithmetic.compute(opcode, u32(a).ir, u32(b).ir, i32(total).ir, type=I32))


def require_whole_planes(what: str) -> None:
    tracing.require_cubes(what)
    if CUBE_DIM % PLANE_DIM:
        sizes = f"a cube dim that {int(PLANE_DIM)} divides, not {int(CUBE_DIM)}"
        raise CompileError(f"{what} needs whole planes, so {sizes}")
