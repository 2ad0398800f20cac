"""Portable matrices that a plane holds between its units."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from cubelet.errors import CompileError
from cubelet.ir.targets import OpaqueProduct
from cubelet.lang import dtypes, tracing
from cubelet.lang.fragments.opaque import Opaque, scratch
from cubelet.lang.fragments.spread import Spread
from cubelet.lang.functions import compile_time_int
from cubelet.lang.hardware.mma import require_whole_planes
from cubelet.lang.memory import sync_plane
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import PLANE_DIM

Shape = tuple[int, int, int]
Role = Literal["a", "b", "accumulator"]

_ROLES = {"a": (0, 2), "b": (2, 1), "accumulator": (0, 1)}  # their axes, among M, N and K
_LARGEST_SIDE = 256


class Fragment:
    """One operand of `accumulator += a @ b`, where `shape` is that product's (M, N, K).

    The whole plane must take part in every call, with the same arguments.
    """

    def __init__(self, role: Role, shape: Shape, dtype: Any, *, fill: Any = None) -> None:
        require_whole_planes("a fragment")
        if role not in _ROLES or len(shape) != 3:
            raise CompileError(f"a fragment takes a role among {list(_ROLES)}, then (M, N, K)")
        self.role, self.dtype = role, dtypes.dtype(dtype)
        m, n, k = (compile_time_int(n, "a fragment's side", 1, _LARGEST_SIDE) for n in shape)
        self.shape = m, n, k
        self._sizes = self.shape[_ROLES[role][0]], self.shape[_ROLES[role][1]]
        is_opaque = self._sizes[0] * self._sizes[1] % PLANE_DIM == 0 and any(
            (product.shape, product[1 + list(_ROLES).index(role)])
            == (self.shape, self.dtype.element)
            for product in tracing.current().target.opaque_products
        )
        self._matrix = (Opaque if is_opaque else Spread)(role, self._sizes, self.dtype)
        if fill is not None:
            self.fill(fill)

    def fill(self, value: Any) -> None:
        self._matrix.fill(value)

    def load(self, source: Tensor, *, pad: bool = False) -> None:
        """From the corner of a matrix. With `pad`, what is past its edges is 0."""
        self._require_matrix(source)
        self._matrix.load(source, pad)

    def store(self, destination: Tensor, *, clip: bool = False) -> None:
        """To the corner of a matrix. With `clip`, what is past its edges is dropped."""
        self._require_matrix(destination)
        self._matrix.store(destination, clip)

    def apply(self, function: Callable[[Any, Any, Any], Any]) -> None:
        """Replaces each element by `function(element, row, column)`."""
        self._matrix.apply(function)

    def elements(self) -> list[tuple[Any, Any, Any]]:
        """This unit's share, as (row, column, value).

        In a shape that is not the target's own, some may be zeros past the fragment's edges.
        """
        return self._matrix.elements()

    def cast(self, dtype: Any, role: Role | None = None, shape: Shape | None = None) -> Fragment:
        """The same matrix in another type, or as another operand of another product."""
        result = Fragment(role or self.role, shape or self.shape, dtype)
        if result._sizes != self._sizes:
            raise CompileError(f"{self!r} has other sides than {result!r}")
        self._copy(self._matrix, result._matrix)
        return result

    def multiply(self, a: Fragment, b: Fragment) -> None:
        """Adds `a @ b` to this accumulator."""
        if (self.role, a.role, b.role) != ("accumulator", "a", "b"):
            raise CompileError("a product is accumulator.multiply(a, b), in those roles")
        (m, n), k = self._sizes, a.shape[2]
        if (a._sizes, b._sizes) != ((m, k), (k, n)):
            raise CompileError(f"{self!r} cannot take the product of {a!r} and {b!r}")
        product = OpaqueProduct((m, n, k), a.dtype.element, b.dtype.element, self.dtype.element)
        sums, left, right = self._matrix, a._matrix, b._matrix
        if isinstance(sums, Opaque) and isinstance(left, Opaque) and isinstance(right, Opaque):  # noqa: SIM102
            if product in tracing.current().target.opaque_products:
                sums.multiply(left, right, product)
                return
        spread = self._spread()
        spread.multiply(a._spread(), b._spread())
        if spread is not sums:
            self._copy(spread, sums)

    def _spread(self) -> Spread:
        if isinstance(self._matrix, Spread):
            return self._matrix
        spread = Spread(self.role, self._sizes, self.dtype)
        self._copy(self._matrix, spread)
        return spread

    def _copy(self, source: Opaque | Spread, destination: Opaque | Spread) -> None:
        if destination.take(source):
            return
        matrix = scratch(self._sizes, destination.dtype)
        sync_plane()
        source.store(matrix, False)
        sync_plane()
        destination.load(matrix, False)

    def _require_matrix(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.ndim != 2 or tensor.line_width:
            raise CompileError(f"{self!r} moves to and from a matrix of scalars, not {tensor!r}")

    def __repr__(self) -> str:
        return f"the {self._sizes[0]}x{self._sizes[1]} {self.dtype.name} fragment `{self.role}`"
