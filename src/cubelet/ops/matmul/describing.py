"""Describes a task as a problem. This runs for each call at a new size, so it derives no views."""

from __future__ import annotations

import math
from typing import Any

import cubelet as cl
from cubelet.ops.matmul import lists, pitches, repacking
from cubelet.ops.matmul.codings import Coding
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.loaders import boxes
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.problem import Coded, Machine, Operand, Problem, ResultFormat, Storage
from cubelet.ops.matmul.result_boxes import result_order
from cubelet.ops.matmul.task import Task

_FEW_VECTORS = 8
# Classes between two powers of two, for M and N, and for K. K makes no waves of tiles, and a few
# vectors take as long as reading the matrix does.
_FINENESS, _VECTOR_FINENESS = (128, 8), (4, 4)


def length_class(length: int, per_doubling: int = _FINENESS[0]) -> int:
    """The greatest length that shares plans with this one.

    A class lies between two multiples of a grain, and each multiple is a class of its own. So its
    lengths have as many whole tiles and partial ones, until there are `per_doubling` grains between
    two powers of two.
    """
    if length <= _FEW_VECTORS or length > 2**30:  # that near a limit, rounding could cross it
        return length
    power = 1 << (length - 1).bit_length() - 1
    grain = max(power // per_doubling, 64 if power >= 256 else power // 4 if power >= 32 else 8)
    return length | grain - 1 if length % grain else length


def described(task: Task, may_repack: bool = True, spare_bytes: int = 0) -> Problem:
    """Unless it `may_repack`, there are only `spare_bytes` for copies with a better pitch."""
    device, (m, n, k) = task.device, task.sizes
    fineness = _VECTOR_FINENESS if m <= _FEW_VECTORS or n <= _FEW_VECTORS else _FINENESS
    sizes = length_class(m, fineness[0]), length_class(n, fineness[0]), length_class(k, fineness[1])
    a = _operand(task.a, task.codings[0], k, fineness)
    b = _operand(task.b, task.codings[1], k, fineness)
    if (a.storage.sector_grain or b.storage.sector_grain) and _has_boxes(device.target):
        room = None if may_repack else spare_bytes
        b, room = _with_better_grain(b, task.b, room)
        a, room = _with_better_grain(a, task.a, room)
    return Problem(
        Machine(device.target, device.multiprocessors),
        task.batch_shape,
        sizes,
        a,
        b,
        _results(task, fineness is _FINENESS),
        task.arithmetic,
        may_repack,
        task.then and described(task.then),
    )


def _results(task: Task, are_large: bool) -> ResultFormat:
    """How a few vectors lie decides nothing, and would only make more problems."""
    out, dtypes = task.outs[0], tuple([out.dtype for out in task.outs])
    order, grain = result_order(task.outs), 0
    if are_large and order == "rows" and isinstance(out, cl.Array):
        pitch = out.strides[-2] * out.dtype.itemsize
        grain = 1 if pitch % LINE_BYTES else pitches.skew(pitch)
    grain = LINE_BYTES if order == "columns" else grain
    return ResultFormat(dtypes, task.terms.are_read, order, grain, hasattr(out, "ends"))


def _has_boxes(target: cl.Target) -> bool:
    return target.supports(cl.hardware.Feature.TENSOR_MAPS)


def _with_better_grain(
    operand: Operand, matrices: Any, room: int | None
) -> tuple[Operand, int | None]:
    """If a copy would have one, and fits the room. Also gives the room that is left."""
    storage = operand.storage
    is_copied = storage.box_obstacle or not (storage.is_k_major or operand.dtype.itemsize == 2)
    if not storage.sector_grain or is_copied or operand.coding:
        return operand, room
    grain = pitches.respaced_skew(matrices)
    if grain is None or 0 < grain <= storage.sector_grain:
        return operand, room
    if room is not None:
        if (needed := pitches.respaced_bytes(matrices)) > room:
            return operand, room
        room -= needed
    return operand._replace(storage=storage._replace(better_grain=grain)), room


def _operand(matrices: Any, coding: Coding | None, k: int, fineness: tuple[int, int]) -> Operand:
    shape, dtype, k_major = matrices.shape, matrices.dtype, is_k_major(matrices)
    size, coded = dtype.itemsize, coding and _coded(coding)
    matrix_bytes = (
        length_class(shape[-2], fineness[0]) * length_class(shape[-1], fineness[1]) * size
    )
    read_bytes = math.prod(shape[:-2]) * matrix_bytes
    if not isinstance(matrices, cl.Array):
        return _indirect(matrices, coded, read_bytes, shape[-1] > k)
    strides, (inner, outer) = matrices.strides, (-1, -2) if k_major else (-2, -1)
    count = repacking.stored_matrices(matrices) if len(shape) > 2 else 1
    obstacle = boxes.array_obstacle(matrices, k_major)
    storage = Storage(
        k_major,
        k_major != repacking.copy_transposes(shape[inner], shape[outer]),
        strides[inner] == 1,
        pitches.skew(strides[outer] * size),
        count > 1,
        shape[-1] > k,
        obstacle,
    )
    # The rows of boxes start on lines, so only their ends are in question.
    is_wide = not (obstacle or shape[inner] * size % LINE_BYTES) and strides[inner] == 1
    stored_bytes = count * matrix_bytes
    narrow_bytes = 0 if is_wide or repacking.has_wide_lines(matrices) else stored_bytes
    return Operand(dtype, "array", storage, coded, read_bytes, stored_bytes, narrow_bytes)


def _indirect(matrices: Any, coded: Coded | None, read_bytes: int, is_padded: bool) -> Operand:
    """A list, or an implicit operand. Neither is ever copied."""
    arrays, k_major, dtype = lists.members(matrices), is_k_major(matrices), matrices.dtype
    first, form = arrays[0], matrices.form
    if form != "list":
        read_bytes = min(read_bytes, length_class(first.size) * dtype.itemsize)  # it may repeat
    storage = Storage(
        k_major,
        k_major,
        first.strides[-1 if k_major else -2] == 1,
        pitches.skew(first.strides[-2 if is_k_major(first) else -1] * dtype.itemsize),
        math.prod(matrices.shape[:-2]) > 1,
        is_padded,
        boxes.indexed_obstacle(matrices) if form == "implicit" else _lines_obstacle(matrices),
    )
    stored = list(map(repacking.stored_bytes, arrays))
    narrow = [n for n, x in zip(stored, arrays, strict=True) if not repacking.has_wide_lines(x)]
    totals = length_class(sum(stored)), length_class(sum(narrow))
    return Operand(dtype, form, storage, coded, read_bytes, *totals)


def _lines_obstacle(matrices: Any) -> str | None:
    """Why units cannot copy its rows in whole lines, in place of the copy engine."""
    rows = matrices if is_k_major(matrices) else lists.transposed(matrices)
    if lists.line_width(rows) * matrices.dtype.itemsize == LINE_BYTES:
        return None
    return "lists and gathered rows must lie in one order, in whole lines of 16 bytes"


def _coded(coding: Coding) -> Coded:
    depth = coding.block[1] if coding.varies_along_k else 0
    zeros = None if coding.zeros is None else coding.zeros.dtype
    return Coded(depth, coding.packs_k, zeros)
