"""Checks a call with `offsets`, and states it as a task with a batch of groups."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.factors import Factor, factor, term
from cubelet.ops.matmul.statement import Statement
from cubelet.ops.matmul.task import Task

_INDEX_TYPES = cl.i32, cl.i64


class Groups(Statement):
    """With `b` of three axes, the groups divide the rows. With two, they divide K.

    The task's `a` and results are as the caller gave them. All else has an axis for the groups.
    """

    def __init__(self, a: Any, b: Any, offsets: Any, gather: Any, bias: Any, **terms: Any) -> None:
        left, right = factor("a", a, False, False), factor("b", b, True, False)
        self.ends = _indices("offsets", offsets, left)
        self.gather = None if gather is None else _indices("gather", gather, left)
        self.divides_k, self.count = len(right.shape) == 2, self.ends.shape[0]
        self._require_operands(left, right)
        rows = left.shape[0] if self.gather is None else self.gather.shape[0]
        shape: tuple[int, ...] = rows, right.shape[-1]
        self._biases = None
        if self.divides_k:
            shape = self.count, *shape
        elif bias is not None:
            biases = term("bias", bias)
            operands.require_broadcasts("bias", biases, (self.count, shape[1]))
            self._biases = biases.broadcast_to((self.count, shape[1]))[:, None]
            bias = self._biases[0]
        super().__init__(left, right, shape, bias=bias, **terms)

    def _require_operands(self, left: Factor, right: Factor) -> None:
        is_fit = len(left.shape) == 2 and len(right.shape) in (2, 3)
        if not is_fit or left.shape[1] != right.shape[-2]:
            raise cl.ArgumentError(
                f"argument `b` has shape {right.shape}, and `a` has {left.shape}: with `offsets`, "
                "expected (tokens, K) and (groups, K, N), or else (M, tokens) and (tokens, N)"
            )
        if not self.count or right.shape[:-2] not in ((), (self.count,)):
            raise cl.ArgumentError(
                f"argument `offsets` has {self.count} ends, and `b` has shape {right.shape}; "
                "expected an end for each group, and one group or more"
            )
        for name, operand in ("a", left), ("b", right):
            if operand.is_planar or operand.dtype.is_complex:
                raise cl.ArgumentError(f"argument `{name}` is complex; `offsets` take real numbers")
            if self.divides_k and (operand.coding or operand.dtype.part.bits < 8):
                narrow = "quantised or of under 8 bits"
                raise cl.ArgumentError(f"argument `{name}` is {narrow}, so groups cannot divide K")
        if self.gather is not None and (self.divides_k or left.coding or left.dtype.part.bits < 8):
            raise cl.ArgumentError(
                "argument `gather` takes rows of a plain `a` of 8 bits or more, for experts in `b`"
            )
        if (coding := left.coding) and not (coding.packs_k and _scales_rows(left)):
            raise cl.ArgumentError(
                "argument `a` is transposed, or has blocks of several rows; with `offsets`, each "
                "token has scales of its own, or all share them"
            )

    def _task(self, outs: tuple[cl.Array, ...], is_planar: bool = False) -> Task:
        task = super()._task(outs, is_planar)
        if is_planar:
            raise cl.ArgumentError("argument `out` is Planar, but `offsets` take real numbers")
        if self.divides_k:
            return task._replace(a=self.batched(task.a), b=self.batched(task.b))
        terms = task.terms.changed(self.batched)
        if self._biases is not None:
            terms = terms._replace(bias=self._biases.broadcast_to((self.count, *self.shape)))
        codings = [x and x.changed(self.batched) for x in task.codings]
        return task._replace(a=self.batched(task.a), terms=terms, codings=tuple(codings))

    def batched(self, matrices: cl.Array) -> cl.Array:
        return matrices.broadcast_to((self.count, *matrices.shape[-2:]))


def _scales_rows(left: Factor) -> bool:
    assert left.coding
    return left.coding.block[0] == 1 or left.coding.scales.shape[0] == 1


def _indices(name: str, value: Any, left: Factor) -> cl.Array:
    indices = operands.array(name, value)
    operands.dtype(name, indices.dtype, _INDEX_TYPES)
    operands.require_one_device({"a": left.matrices, name: indices})
    if indices.ndim != 1:
        raise cl.ArgumentError(f"argument `{name}` has shape {indices.shape}; expected one axis")
    return indices
