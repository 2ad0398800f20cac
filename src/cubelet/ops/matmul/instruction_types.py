"""Restates narrow operands in types that some instruction multiplies."""

import cubelet as cl
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.arithmetic import Words
from cubelet.ops.matmul.task import Task

_SHORT_TYPES = frozenset({cl.i8, cl.u8, cl.i4, cl.u4, cl.e2m1, cl.b1})
_WITHOUT_A_UNIT = frozenset({cl.e2m1, cl.e2m3, cl.e3m2, cl.f32})  # f32 is for mixed, quantised ones


def in_instruction_types(task: Task, wanted: Algorithm | None) -> Task:
    """With operands in a form that some instruction multiplies."""
    is_narrow = task.a.dtype.itemsize == task.b.dtype.itemsize == 1
    if is_narrow and task.arithmetic.factors[0] in _WITHOUT_A_UNIT:
        from cubelet.ops.matmul.weights.operands import widened  # which few programs need

        task = widened(task)
    return packed_in_words(task, wanted, is_listed=False)


def packed_in_words(task: Task, wanted: Algorithm | None, is_listed: bool = True) -> Task:
    """Elements of under 8 bits are multiplied a word at a time, as are bytes by dot products."""
    arithmetic = task.arithmetic
    if arithmetic.factors[0] not in _SHORT_TYPES:
        return task
    if arithmetic.factors[0].bits == 8 and not _uses_byte_dot_products(task, wanted, is_listed):
        return task
    a, b = repacking.in_words(task.a), repacking.in_words(task.b)
    codings = tuple(
        x and x._replace(sizes=(x.sizes[0], min(a.shape[-1], b.shape[-1]))) for x in task.codings
    )
    return task._replace(a=a, b=b, arithmetic=Words(**vars(arithmetic)), codings=codings)


def _uses_byte_dot_products(task: Task, wanted: Algorithm | None, is_listed: bool) -> bool:
    """All the members of a list must get one answer, however each lies."""
    target = task.target
    if task.accumulator is not cl.i32 or not target.supports(cl.hardware.Feature.BYTE_DOTS):
        return False
    if target.vector_bytes:  # where copying an operand into words costs more than they save
        return not is_listed and all(map(repacking.is_in_words, (task.a, task.b)))
    return "register" in wanted.name if wanted else not target.fragment_shapes(cl.i8, cl.i32)
