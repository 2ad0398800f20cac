"""Shared and local memory, and the barriers that order access to memory."""

import math
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import dtypes, tracing
from cubelet.lang.functions import compile_time_int, func
from cubelet.lang.tensors import Tensor, row_major_strides
from cubelet.lang.topology import CUBE_DIM, UNIT_POS
from cubelet.lang.values import Line, has_tiles, is_run_time, line, resolved

MAX_TABLE_BYTES = 1 << 20
_UNROLLED_FILL_LIMIT = 256


def shared(shape: Any, dtype: Any, *, fill: Any = None, align: int = 16) -> Tensor:
    """Memory that the units of a cube share, starting at a multiple of `align` bytes.

    With `fill`, the whole cube must reach this call, which waits for it.
    """
    tracing.require_cubes("shared memory")
    if compile_time_int(align, "align", 1, 1024).bit_count() != 1:
        raise CompileError(f"align must be a power of two, not {align}")
    _require_no_tile(fill)
    tensor = _allocate(ir.Space.SHARED, shape, dtype, max(align, 16))
    trace = tracing.current()
    if fill is not None and trace.runs_cubes:
        if tensor.size:
            tensor.flat.tiles(tensor.size)[0] = fill
    elif fill is not None:
        names_units = trace.names_units
        _fill_together(tensor.flat, fill)
        trace.names_units = names_units  # since `kernel.cubes` can fill it too
    return tensor


def local(shape: Any, dtype: Any, *, fill: Any = None) -> Tensor:
    """Memory of one unit. It lives in registers if every index is known at compile time."""
    _require_no_tile(fill)
    tensor = _allocate(ir.Space.LOCAL, shape, dtype, 16)
    if fill is not None:
        _fill_alone(tensor.flat, fill)
    return tensor


def _require_no_tile(fill: Any) -> None:
    if has_tiles(fill):
        raise CompileError("`fill` is one number; store a tile with `x.tiles(shape)[i, j] = t`")


def table(values: np.ndarray[Any, Any]) -> Tensor:
    """A copy of a NumPy array, as a tensor that the kernel carries with it and can only read."""
    known, key = tracing.in_kernel().tables, (values.dtype, values.shape, values.tobytes())
    if key not in known:
        if values.nbytes > MAX_TABLE_BYTES:
            size = f"at most {MAX_TABLE_BYTES:,} bytes, not {values.nbytes:,}"
            raise CompileError(f"a constant table has {size}; pass the array as an argument")
        known[key] = _allocate(ir.Space.CONSTANT, values.shape, values.dtype, 16)
        known[key].buffer.contents = np.resize(np.asarray(values), known[key].buffer.count)
    tensor: Tensor = known[key]
    return tensor


def subscript(owner: Any, key: Any) -> Any:
    """`owner[key]`, where a run-time index makes a NumPy array a constant table."""
    if not isinstance(owner, np.ndarray):
        return owner[key]
    entries = [resolved(entry) for entry in (key if isinstance(key, tuple) else [key])]
    bounds = (x for e in entries for x in ((e.start, e.stop) if isinstance(e, slice) else [e]))
    return (table if any(map(is_run_time, bounds)) else np.asarray)(owner)[key]


class TableArray(np.ndarray[Any, Any]):
    """Stands for a captured array in a function that Python runs."""

    __getitem__ = subscript


def _allocate(space: ir.Space, shape: Any, dtype: Any, alignment: int) -> Tensor:
    tracing.in_kernel()
    extents = shape if isinstance(shape, (tuple, list)) else (shape,)
    shape = tuple(compile_time_int(n, f"the shape of {space.value} memory") for n in extents)
    element = dtypes.dtype(dtype).element
    buffer = ir.Buffer(space, element, count=max(math.prod(shape), 1), alignment=alignment)
    if space is ir.Space.LOCAL:
        tracing.current().locals.append(buffer)
    return Tensor(buffer, shape, row_major_strides(shape))


@func
def _fill_together(elements: Tensor, value: Any) -> None:
    sync_cube()  # in a loop, other units may still be reading the previous contents
    for position in range(UNIT_POS, len(elements), CUBE_DIM):
        elements[position] = value
    sync_cube()


@func
def _fill_alone(elements: Tensor, value: Any) -> None:
    positions = range(len(elements))
    for position in tuple(positions) if len(positions) <= _UNROLLED_FILL_LIMIT else positions:
        elements[position] = value


def sync_cube() -> None:
    """Waits for every unit of the cube, and makes their writes to shared memory visible."""
    tracing.emit(op.SYNC_CUBE)


def sync_storage() -> None:
    """`sync_cube`, which also makes the cube's writes to global memory visible within it."""
    tracing.emit(op.SYNC_STORAGE)


def sync_plane() -> None:
    """Waits for every unit of the plane, and makes their writes to shared memory visible."""
    tracing.emit(op.SYNC_PLANE)


@func
def uniform(value: Any) -> Any:
    """Unit 0's value, in every unit, and known to the compiler to be the same across the cube."""
    if isinstance(value, Line):
        return line([uniform(lane) for lane in value])
    if not is_run_time(value) or has_tiles(value) or tracing.current().runs_cubes:
        return value
    slot = shared(1, value.dtype)
    sync_cube()
    if UNIT_POS == 0:
        slot[0] = value
    sync_cube()
    return known_uniform(slot[0])


def known_uniform(loaded: Any) -> Any:
    """Marks a load that the whole cube makes from one place, which nothing is then writing."""
    loaded.ir.op.attributes["is_uniform"] = True
    return loaded
