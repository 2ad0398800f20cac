"""4-bit integers on their own instruction, for which a word of eight counts as one channel."""

from __future__ import annotations

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.conv.shapes import Shapes
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.arithmetic import Words
from cubelet.ops.matmul.task import Task

_IN_A_WORD = 8


def can_multiply_in_words(arrays: dict[str, cl.Array], shapes: Shapes, task: Task) -> bool:
    """Not for a weight's gradient, which sums over pixels."""
    return (
        all(x.dtype.part in (cl.i4, cl.u4) for x in arrays.values())
        and task.accumulator is cl.i32
        and task.target.supports(cl.hardware.Feature.FAST_INT4_MMA)
        and shapes.result != "w"
        and _summed_channels(shapes) >= _IN_A_WORD
    )


def can_stay_packed(role: str, shapes: Shapes) -> bool:
    """Whether an operand's own bytes each hold channels that one sum takes."""
    return (role, shapes.result) != ("w", "x") and _summed_channels(shapes) % 2 == 0


def in_words(task: Task, arrays: dict[str, cl.Array], shapes: Shapes) -> Task:
    a, b = (x.dtype.part for x in arrays.values())
    count = pieces(_summed_channels(shapes), _IN_A_WORD)
    # The data's gradient sums over the filters.
    order = (0, -1, *range(2, task.b.ndim - 1), 1) if shapes.result == "x" else range(task.b.ndim)
    images, filters = _words(task.a, a, count), _words(task.b.transpose(*order), b, count)
    return task._replace(a=images, b=filters.transpose(*order), arithmetic=Words((a, b), cl.i32))


def _summed_channels(shapes: Shapes) -> int:
    filters = shapes.extents["w"]
    return filters.number // shapes.groups if shapes.result == "x" else filters.channels


def _words(array: cl.Array, nibble: cl.DType, count: int) -> cl.Array:
    return repacking.in_words(array if array.dtype.lanes > 1 else array.view(nibble))[..., :count]
