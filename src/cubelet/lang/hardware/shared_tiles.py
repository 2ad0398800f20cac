"""Matrices in shared memory, laid out so that neither their rows nor their columns share banks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir.matrix_units import OperandLayout, group_sums
from cubelet.lang import tracing
from cubelet.lang.functions import Const
from cubelet.lang.hardware.copies import store_matrices
from cubelet.lang.hardware.group_mma import MatrixDescriptor
from cubelet.lang.hardware.mma import load_matrices
from cubelet.lang.memory import shared
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import PLANE_DIM, UNIT_POS_PLANE
from cubelet.lang.values import DType, line

LINE_BYTES = 16
PLANE_ROWS = 16  # of an accumulator
_BANK_BYTES = 128
_PERIOD_ROWS = 8  # after which a swizzle repeats
_SWIZZLES = 128, 64, 32
_STEP_BYTES = 32  # of K, in one group MMA
_MOST_BOX_ROWS = 256

Position = tuple[Any, Any]


class SharedLayout(NamedTuple):
    """How a matrix of `rows` (M or N) by `depth` (K) is stored. It is plain data.

    - By default, each stored row is padded by 16 bytes. Asynchronous copies are slower to those.
    - With `piece_bytes`, pieces of that size trade places within each stored row.
    - With `swizzle_bytes`, it is cut into panels whose rows are that long, each swizzled as tensor
      maps (TMA) and group MMA (`wgmma`) have it.
    """

    rows: int
    depth: int
    dtype: DType
    is_k_major: bool = True
    piece_bytes: int = 0
    swizzle_bytes: int = 0

    @classmethod
    def in_panels(
        cls, rows: int, depth: int, dtype: DType, is_k_major: bool = True
    ) -> SharedLayout:
        """The widest panels that fit."""
        row_bytes = (depth if is_k_major else rows) * dtype.itemsize
        fitting = (width for width in _SWIZZLES if row_bytes % width == 0)
        return cls(rows, depth, dtype, is_k_major, 0, next(fitting, _SWIZZLES[-1]))

    @classmethod
    def for_planes(
        cls, rows: int, depth: int, dtype: DType, is_k_major: bool, target: ir.Target
    ) -> SharedLayout:
        """The best for `SharedTile.shares`. Rows that no swizzle fits are padded."""
        # A matrix load takes a line from each of 8 rows. Four plain loads take neighbours.
        lines = 4 if is_k_major and dtype.itemsize == LINE_BYTES else 2
        lines = 1 if _loads_matrices(target, dtype, is_k_major) else lines
        layout = cls(rows, depth, dtype, is_k_major, lines * LINE_BYTES)
        return layout._replace(piece_bytes=0) if layout.obstacle else layout

    @property
    def stored_shape(self) -> tuple[int, int]:
        """With the contiguous axis last."""
        return (self.rows, self.depth) if self.is_k_major else (self.depth, self.rows)

    @property
    def bytes(self) -> int:
        return self._panels * self.stored_shape[0] * self._pitch * self.dtype.itemsize

    @property
    def box(self) -> tuple[int, int]:
        """The box of a tensor map that fills or stores such a tile, in the stored order."""
        if self.is_one_row:
            return self.stored_shape
        self._require_panels("a box")
        outer = self.stored_shape[0]
        return next(n for n in range(_MOST_BOX_ROWS, 0, -8) if outer % n == 0), self._side

    @property
    def is_one_row(self) -> bool:
        """Of whole pieces, which have nothing to trade places with. A tensor map can fill it."""
        outer, inner = self.stored_shape
        is_whole = self.piece_bytes == _BANK_BYTES and self.bytes % _BANK_BYTES == 0
        return is_whole and outer == 1 and inner <= _MOST_BOX_ROWS

    @property
    def obstacle(self) -> str | None:
        """Why no tile can have this layout, if none can."""
        outer, row_bytes = self.stored_shape[0], self.stored_shape[1] * self.dtype.itemsize
        if min(self.stored_shape) < 1:
            return "a tile has at least one row and one column"
        if self.swizzle_bytes:
            if self.piece_bytes or self.swizzle_bytes not in _SWIZZLES:
                return "swizzle_bytes is 32, 64 or 128, and does not go with piece_bytes"
            if outer % _PERIOD_ROWS or row_bytes % self.swizzle_bytes:
                return (
                    f"panels take stored rows in eights, of multiples of {self.swizzle_bytes} bytes"
                )
        elif self.piece_bytes not in (0, LINE_BYTES, *_SWIZZLES):
            return "piece_bytes is 16, 32, 64 or 128"
        elif self.piece_bytes and _BANK_BYTES % row_bytes and row_bytes % _BANK_BYTES:
            return f"pieces take stored rows that divide {_BANK_BYTES} bytes, or are multiples"
        return None

    def allocate(self, *stages: int) -> SharedTile:
        """One tile, or an array of them with that shape."""
        self._require_possible()
        shape = *stages, self._panels * self.stored_shape[0], self._pitch
        alignment = _PERIOD_ROWS * self.swizzle_bytes or (_BANK_BYTES if self.piece_bytes else 1)
        return SharedTile(shared(shape, self.dtype, align=alignment)[..., : self._side], self)

    @property
    def _side(self) -> int:
        """The elements in a row of one panel. Other layouts count as a single panel."""
        return self.swizzle_bytes // self.dtype.itemsize or self.stored_shape[1]

    @property
    def _panels(self) -> int:
        return self.stored_shape[1] // self._side

    @property
    def _piece(self) -> int:
        """The bytes that stay together when they are swizzled, or 0 if none are."""
        piece = LINE_BYTES if self.swizzle_bytes else self.piece_bytes
        return piece if piece < self._side * self.dtype.itemsize else 0

    @property
    def _pitch(self) -> int:
        is_padded = not (self.piece_bytes or self.swizzle_bytes)
        return self._side + is_padded * LINE_BYTES // self.dtype.itemsize

    def _place(self, start: Position, steps: Position, width: int) -> Position:
        """Where the line at `start + steps` is kept, all in the stored order and in lines.

        Steps of whole periods are added last, so that they cost an access no register.
        """
        row_bytes, line_bytes = (n * self.dtype.itemsize for n in (self._side, width))
        outer = start[0] + steps[0]
        if not self._piece:
            return outer, start[1] + steps[1]
        if self._piece % line_bytes:
            raise CompileError(f"a swizzle would split a line of {line_bytes} bytes in {self}")
        period_bytes = min(row_bytes, _BANK_BYTES)
        level = (start[0] + steps[0] % _PERIOD_ROWS) // (_BANK_BYTES // period_bytes)
        flips = level % (period_bytes // self._piece) * (self._piece // line_bytes)
        within = steps[1] % (period_bytes // line_bytes)
        if self._panels == 1:
            return outer, ((start[1] + within) ^ flips) + (steps[1] - within)
        panel, inner = divmod(start[1] + within, self._side // width)
        panel += steps[1] // (self._side // width)
        return outer + panel * self.stored_shape[0], inner ^ flips

    def _require_possible(self) -> None:
        if self.obstacle:
            raise CompileError(f"{self} is impossible: {self.obstacle}")

    def _require_panels(self, what: str) -> None:
        if not self.swizzle_bytes:
            raise CompileError(f"{what} needs a layout with swizzle_bytes, and not {self}")
        self._require_possible()


@dataclass(frozen=True, eq=False)
class SharedTile:
    """A matrix in shared memory, or an array of them to index. Positions are (row, K)."""

    storage: Tensor
    layout: Const[SharedLayout]

    def __getitem__(self, number: Any) -> SharedTile:
        if (storage := self.storage[number, ...]).ndim < 2:
            raise CompileError("this is one tile, not an array of them; `.at` finds an element")
        return SharedTile(storage, self.layout)

    def __len__(self) -> int:
        return len(self.storage)

    @property
    def matrix(self) -> Tensor:
        """A padded tile as a plain tensor."""
        if self.layout._piece:
            raise CompileError(f"a tile of {self.layout} is swizzled; `.at` finds an element")
        return self._one if self.layout.is_k_major else self._one.T

    def at(self, start: Position, steps: Position = (0, 0), width: int = 0) -> Any:
        """A view of the element at `start + steps`. Constant `steps` cost no register.

        With `width`, it is of the line that starts there, which both must align along the
        contiguous axis. Read and write a view with `[()]`.
        """
        if not self.layout.is_k_major:
            start, steps = start[::-1], steps[::-1]
        if width:
            return self.line(width, (start[0], start[1] // width), (steps[0], steps[1] // width))
        return self._one[(*self.layout._place(start, steps, 1), ...)]

    def line(self, width: int, start: Position, steps: Position = (0, 0)) -> Any:
        """A view of a line, for positions that are in the stored order and count whole lines."""
        return self._one.lines(width)[(*self.layout._place(start, steps, width), ...)]

    def box(self, row: Any = 0, k: Any = 0) -> Any:
        """Where a tensor map keeps the box whose corner is there, at the start of a panel's row."""
        self.layout._require_panels("a box")
        return self._panel_row(*((row, k) if self.layout.is_k_major else (k, row)))

    def boxes(self) -> list[tuple[Tensor, tuple[int, int]]]:
        """Each box of `layout.box`, with its corner in the stored order, as a map takes it."""
        (outer, inner), (down, across) = self.layout.stored_shape, self.layout.box
        corners = [(i, j) for j in range(0, inner, across) for i in range(0, outer, down)]
        return [(self._panel_row(*corner), corner) for corner in corners]

    def descriptor(self, row: Any = 0, step: Any = 0) -> MatrixDescriptor:
        """For a group MMA on the rows from `row`, and on that `step` of 32 bytes along K.

        `row` is a multiple of 8. If K is not contiguous, an operand that spans several panels
        must start with one.
        """
        layout = self.layout
        layout._require_panels("a descriptor")
        width, panel_bytes = layout.swizzle_bytes, layout.stored_shape[0] * layout.swizzle_bytes
        if layout.is_k_major:
            panel, within = divmod(step * _STEP_BYTES, width)
            start, onward = self._one[row], panel * panel_bytes + within
        else:
            start = self._panel_row(0, row)[row % layout._side, ...]
            onward = step * (_STEP_BYTES // layout.dtype.itemsize * width)
        # The hardware reads the distance between panels only where K is not contiguous.
        leading_bytes = layout._side * width if layout.is_k_major else panel_bytes
        first = MatrixDescriptor.of(
            start, k_major=layout.is_k_major, swizzle_bytes=width, leading_bytes=leading_bytes
        )
        return first.advanced(onward)

    def shares(
        self, operand: OperandLayout, top: Any, k: Any, rows: int, *, in_words: bool = False
    ) -> list[list[Any]]:
        """This lane's share of each operand that the `rows` from `top` hold at `k`, for `mma`.

        `operand` is `instruction.a` or `instruction.b.transposed()`. With `in_words`, each of the
        tile's elements packs a register's worth of the operand's.
        """
        layout, lane = self.layout, UNIT_POS_PLANE
        firsts, packing = range(0, rows, operand.rows.size), operand.per_register if in_words else 1
        if _loads_matrices(tracing.current().target, layout.dtype, layout.is_k_major):
            registers = operand.cells[:: operand.per_register]
            corners = [(first + i, k + j // packing) for first in firsts for i, j in registers]
            words = self.load_matrices(top, corners)
            return [words[n : n + len(registers)] for n in range(0, len(words), len(registers))]
        width = operand.columns.neighbours if layout.is_k_major and not in_words else 1
        width = min(width, layout._piece // layout.dtype.itemsize or width)
        start = top + operand.rows.start(lane), operand.columns.start(lane) // packing

        def read(row: int, depth: Any) -> Any:
            if width == 1:
                return [self.at(start, (row, depth))[()]]
            return self.at(start, (row, depth), width)[()]

        cells = [(i, j // packing) for i, j in operand.cells[:: width * packing]]
        return [[x for i, j in cells for x in read(first + i, k + j)] for first in firsts]

    def load_matrices(self, top: Any, corners: Sequence[Position]) -> list[Any]:
        """A word of each matrix of 8 rows by 16 bytes (`ldmatrix`), whose rows count from `top`.

        Each four corners must make the same parallelogram, so that a lane needs just one address.
        """
        if not corners:
            return []
        count, is_k_major = min(1 << len(corners).bit_length() - 1, 4), self.layout.is_k_major
        matrix, within = divmod(UNIT_POS_PLANE % (8 * count), 8)
        row, k = (top + within, 0) if is_k_major else (top, within)
        for bit in range(count // 2):
            row += (matrix >> bit & 1) * (corners[1 << bit][0] - corners[0][0])
            k += (matrix >> bit & 1) * (corners[1 << bit][1] - corners[0][1])
        words, end = [], len(corners) // count * count
        for corner in corners[:end:count]:
            words += load_matrices(self.at((row, k), corner), count, transposed=not is_k_major)
        return words + self.load_matrices(top, corners[end:])

    def store_sums(self, values: Sequence[Any], top: Any = 0, left: Any = 0) -> None:
        """A plane stores its 16 rows of an accumulator, from `values` in the registers' order.

        The tile is K-major, and `top` and `left` are multiples of 8.
        """
        dtype, lane, values = self.layout.dtype, UNIT_POS_PLANE, list(values)
        if not self.layout.is_k_major or not values or len(values) % 4 or PLANE_DIM != 32:
            raise CompileError(
                "a plane of 32 stores sums to a K-major tile, with 4 values for each 8 columns"
            )
        if dtype.itemsize == 2 and tracing.current().target.supports(ir.Feature.MATRIX_STORES):
            half, row = divmod(lane, PLANE_ROWS)
            for first in range(0, len(values), 8):
                column = 8 * half if first + 8 <= len(values) else 0
                start = self.at((row, column), (top, left + 2 * first))
                store_matrices(start, values[first : first + 8])
            return
        sums = group_sums(dtype.element, 2 * len(values))
        corner = sums.rows.start(lane), sums.columns.start(lane)
        for n, (i, j) in enumerate(sums.cells[::2]):
            pair = line([dtype(value) for value in values[2 * n : 2 * n + 2]])
            self.at(corner, (top + i, left + j), 2)[()] = pair

    @property
    def _one(self) -> Tensor:
        if self.storage.ndim > 2:
            raise CompileError("this is an array of tiles; index it to get one")
        return self.storage

    def _panel_row(self, outer: Any, inner: Any) -> Any:
        panel = inner // self.layout._side if self.layout._panels > 1 else 0
        return self._one[panel * self.layout.stored_shape[0] + outer]


def _loads_matrices(target: ir.Target, dtype: DType, is_k_major: bool) -> bool:
    is_fit = dtype.itemsize == 2 or (is_k_major and dtype.itemsize <= 4)
    return is_fit and target.supports(ir.Feature.MATRIX_LOADS)
