"""A matrix with a row for each token, as a batch with a matrix for each group."""

from __future__ import annotations

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.implicit import Implicit, Indexed
from cubelet.ops.matmul.lists import is_k_major, store_in_lines
from cubelet.ops.matmul.loaders.boxes import SWIZZLE_BYTES, Boxes, array_obstacle
from cubelet.ops.radix import Radix
from cubelet.ops.records import record

hw = cl.hardware


def bounds(ends: Any, group: Any, tokens: Any) -> tuple[Any, Any]:
    """A group's first token and its end. They lie in order among the tokens whatever `ends` has."""
    start, end = (cl.index(cl.clip(ends.get(n), 0, tokens)) for n in (group - 1, group))
    return start, cl.maximum(start, end)


@record
class Ragged(Implicit):
    """A group's matrix is a tensor, so only `[group, ...]` is used of it in a kernel."""

    tensor: Any  # (tokens, columns)
    ends: Any
    usual: int  # tokens in a group, for the heuristic
    _: KW_ONLY
    is_transposed: cl.Const[bool] = False

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        sides = self.usual, self.tensor.shape[1]
        return self.ends.shape[0], *sides[:: -1 if self.is_transposed else 1]

    @property
    def is_k_major(self) -> bool:
        return not self.is_transposed

    @property
    def T(self) -> Self:  # noqa: N802
        return replace(self, is_transposed=not self.is_transposed)

    def line_width(self, most: int) -> int:
        """A group may start at any token, so no line runs along those."""
        return 1 if self.is_transposed else operands.line_width(self.tensor, most)

    def view(self, dtype: cl.DType) -> Self:
        return replace(self, tensor=self.tensor.view(dtype))

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        rows = self._rows(*bounds(self.ends, key[0], self.tensor.shape[0]))
        return rows.T if self.is_transposed else rows

    def _rows(self, start: Any, end: Any) -> Any:
        return self.tensor[start:end]

    def lines(self, width: int) -> Self:
        return replace(self, tensor=self.tensor.lines(width))

    def get(self, coordinates: tuple[Any, ...]) -> Any:
        return self[coordinates].get(coordinates[1:])

    def boxes(self, rows: int) -> Boxes | str:
        if self.tensor.shape[0] < 2 * rows:
            return f"a tensor map sums over groups only if they have {2 * rows} tokens in all"
        windows = self.tensor.T.windows(rows).transpose(1, 2, 0)
        box = 1, rows, SWIZZLE_BYTES // self.dtype.itemsize
        tensor_map, tokens = hw.TensorMap(windows, box, SWIZZLE_BYTES), self.tensor.shape[0]
        return _WindowBoxes(tensor_map, (), rows, self.ends, tokens)


@record
class _WindowBoxes(Boxes):
    """Boxes with zeros for the tokens of other groups, which must not reach a sum.

    The map has a window of a box's rows at every token. A box hangs over the edge of one, by as
    many rows as the group lacks.
    """

    ends: Any
    tokens: int
    group: Any = None  # its bounds

    def at(self, batch: tuple[Any, ...]) -> Self:
        return replace(self, group=bounds(self.ends, batch[0], self.tokens))

    def corner(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> tuple[Any, ...]:
        """A stage's tokens are at its top, unless no window could end with them: then they are at
        its bottom. All boxes of a stage must agree on that, however low they are.
        """
        depth = self.map.box[-1]
        start = self.group[0] + outer // depth * depth
        stage_end, first = cl.minimum(start + depth, self.group[1]), self.group[0] + outer
        at_top, lowered = stage_end >= depth, first - (start + depth - stage_end)
        ending = cl.minimum(first + self.rows, self.group[1]) - self.rows
        window = cl.select(at_top, ending, cl.maximum(lowered, start))
        return window, cl.select(at_top, first, lowered) - window, inner


class Truncated(Ragged):
    """Each group has all the rows up to its end, so a token keeps its number."""

    def _rows(self, start: Any, end: Any) -> Any:
        return self.tensor[:end]

    def stored_in_boxes(self, rows: int, row_bytes: int) -> Any:
        is_barred = array_obstacle(self.tensor) or self.is_transposed
        return _TruncatedBoxes(self, None if is_barred else Boxes.of(self.tensor, rows, row_bytes))


@record
class _TruncatedBoxes:
    matrices: Truncated
    boxes: Boxes | None

    @cl.func
    def store_box(self, passage: hw.BoxWriter, box: Any, batch: Any, top: Any, left: Any) -> None:
        """The copy engine cannot stop at a group's end, so the plane stores the box that has it."""
        matrix = self.matrices[batch]
        if self.boxes is not None and top + self.boxes.rows <= len(matrix):
            passage.store(box, self.boxes.map, (top, left))
        else:
            store_in_lines(passage, box, matrix, top, left)


@record
class Gathered(Indexed):
    """Row `i` is row `rows[i]` of the tensor."""

    rows: Any
    form = "gathered"

    @classmethod
    def of(cls, matrices: cl.Array, rows: cl.Array) -> Gathered:
        outer, inner = Radix.of(rows.shape), Radix.of(matrices.shape[-1:])
        return cls(matrices, outer, inner, rows, batch_rank=matrices.ndim - 2)

    def index(self, outer: Any, inner: Any) -> tuple[Any, ...]:
        return cl.index(self.rows.get(outer)), inner

    def boxes(self, rows: int) -> Any:
        return "a tensor map cannot gather rows"


@record
class Picked(Implicit):
    """Matrix `i` of the batch is matrix `indices[i]` of the tensor."""

    tensor: Any
    indices: Any
    is_k_major: cl.Const[bool] = True

    @classmethod
    def of(cls, matrices: cl.Array, indices: cl.Array) -> Picked:
        return cls(matrices, indices, is_k_major(matrices))

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.indices.shape[0], *self.tensor.shape[1:]

    @property
    def T(self) -> Picked:  # noqa: N802
        return Picked(operands.transposed(self.tensor), self.indices, not self.is_k_major)

    def line_width(self, most: int) -> int:
        return operands.line_width(self.tensor, most)

    def view(self, dtype: cl.DType) -> Self:
        return replace(self, tensor=self.tensor.view(dtype))

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        return self.tensor[cl.index(self.indices[key[0]])]

    def lines(self, width: int) -> Self:
        return replace(self, tensor=self.tensor.lines(width))

    def get(self, coordinates: tuple[Any, ...]) -> Any:
        return self[coordinates].get(coordinates[1:])

    def boxes(self, rows: int) -> Boxes | str:
        box = 1, rows, SWIZZLE_BYTES // self.dtype.itemsize
        return _PickedBoxes(hw.TensorMap(self.tensor, box, SWIZZLE_BYTES), (), rows, self.indices)


@record
class _PickedBoxes(Boxes):
    indices: Any
    picked: Any = None

    def at(self, batch: tuple[Any, ...]) -> Self:
        return replace(self, picked=cl.i32(self.indices[batch[0]]))

    def corner(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> tuple[Any, ...]:
        return self.picked, outer, inner
