"""A product with a sparse operand is stated with a stand-in, which has its shape and its type."""

from __future__ import annotations

from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul.algorithms.choice import choose, families_for
from cubelet.ops.matmul.describing import described
from cubelet.ops.matmul.problem import Problem, Storage
from cubelet.ops.matmul.running import Tactics, run
from cubelet.ops.matmul.sparse.weights import Sparse, SparseTransposed
from cubelet.ops.matmul.statement import disjoint
from cubelet.ops.matmul.task import Task
from cubelet.ops.operands import transposed


class SparseRows(NamedTuple):
    """A task's `a`."""

    values: cl.Array
    metadata: cl.Array
    shape: tuple[int, ...]

    @property
    def dtype(self) -> cl.DType:
        return self.values.dtype


class Sparsity(NamedTuple):
    """The operand that is sparse along K, which the instructions take only as their A."""

    weights: Sparse
    is_b: bool

    def problem(self, task: Task, tactics: Tactics) -> Problem | None:
        """None if the product has to be dense."""
        if any(task.codings) or task.is_planar:
            return None
        problem = described(task.transposed() if self.is_b else task)
        a, storage = problem.a, problem.a.storage
        stored = Storage(True, True, True, 0, storage.is_batched, False, None)
        a = a._replace(form="sparse", storage=stored, read_bytes=a.read_bytes * 9 // 16)
        problem = problem._replace(a=a._replace(narrow_bytes=0))
        if tactics.wanted:
            return problem if tactics.wanted.name in families_for(problem) else None
        return problem if choose(problem, None, tactics.split_k) else None

    def solved(self, task: Task, tactics: Tactics) -> bool:
        if not (problem := self.problem(task, tactics)):
            return False
        task = disjoint(task.transposed() if self.is_b else task, task.overwrites)
        stored: Any = self.weights._values, self.weights._metadata
        values, metadata = (x.broadcast_to((*task.batch_shape, *x.shape[-2:])) for x in stored)
        plan = choose(problem, tactics.wanted, tactics.split_k)
        assert plan is not None
        run(plan, task._replace(a=SparseRows(values, metadata, task.a.shape)), tactics.is_serial)
        return True

    def expanded(self, task: Task) -> Task:
        dense = cl.view(self.weights.dense()).broadcast_to((task.a, task.b)[self.is_b].shape)
        return task._replace(b=dense) if self.is_b else task._replace(a=dense)


def stand_ins(a: Any, b: Any) -> tuple[Any, Any, Sparsity | None]:
    """Plain operands. All but the one that the `Sparsity` names have their true elements."""
    if isinstance(a, Sparse) and a._metadata is not None:
        return _stand_in(a), _dense(b), Sparsity(a, False)
    if isinstance(b, SparseTransposed) and b.T._metadata is not None:
        return _dense(a), transposed(_stand_in(b.T)), Sparsity(b.T, True)
    return _dense(a), _dense(b), None


def kind_of(operand: Any, default: Any) -> Any:
    """An array of the kind that a result takes after."""
    weights = operand.T if isinstance(operand, SparseTransposed) else operand
    return weights._like if isinstance(weights, Sparse) else default


def _stand_in(weights: Sparse) -> cl.Array:
    return weights._values[..., :1].broadcast_to(weights.shape)


def _dense(operand: Any) -> Any:
    if isinstance(operand, SparseTransposed):
        return transposed(_dense(operand.T))
    if not isinstance(operand, Sparse):
        return operand
    return operand._values if operand._metadata is None else cl.view(operand.dense())
