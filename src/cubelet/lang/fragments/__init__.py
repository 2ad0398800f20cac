"""Portable matrices that a plane holds between its units."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from cubelet.errors import CompileError
from cubelet.ir.targets import OpaqueProduct
from cubelet.lang import dtypes, tracing
from cubelet.lang.fragments.opaque import OpaqueFragment, corners, scratch
from cubelet.lang.fragments.padding import Sides
from cubelet.lang.fragments.registers import RegisterFragment
from cubelet.lang.functions import compile_time_int
from cubelet.lang.hardware.mma import require_whole_planes
from cubelet.lang.memory import sync_plane
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import PLANE_DIM

Shape = tuple[int, int, int]
Role = Literal["a", "b", "accumulator"]

# Their axes, among M, N and K.
_ROLES: dict[Role, Sides] = {"a": (0, 2), "b": (2, 1), "accumulator": (0, 1)}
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
        self._sizes = _sides(role, self.shape)
        fitting = [x for x in _products() if x[1 + list(_ROLES).index(role)] is self.dtype.element]
        least = min(fitting, key=lambda product: _work(self.shape, product), default=None)
        self._matrix = self._new_matrix(least)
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
        types = a.dtype.element, b.dtype.element, self.dtype.element
        product = min(
            (x for x in _products() if x[1:] == types),
            key=lambda x: (sum(not y._is_held_for(x) for y in (self, a, b)), _work((m, n, k), x)),
            default=None,
        )
        sums, left, right = (fragment._held_for(product) for fragment in (self, a, b))
        sums.multiply(left, right, *[product] if product else [])
        if sums is not self._matrix:
            self._copy(sums, self._matrix)

    def _new_matrix(self, product: OpaqueProduct | None) -> OpaqueFragment | RegisterFragment:
        if product is None:
            return RegisterFragment(self.role, self._sizes, self.dtype)
        return OpaqueFragment(self.role, self._sizes, self.dtype, _sides(self.role, product.shape))

    def _is_held_for(self, product: OpaqueProduct | None) -> bool:
        block = self._matrix.block if isinstance(self._matrix, OpaqueFragment) else None
        return block == (product and _sides(self.role, product.shape))

    def _held_for(self, product: OpaqueProduct | None) -> Any:
        """Its matrix, or a copy in the form that the product takes."""
        if self._is_held_for(product):
            return self._matrix
        matrix = self._new_matrix(product)
        self._copy(self._matrix, matrix)
        return matrix

    def _copy(
        self,
        source: OpaqueFragment | RegisterFragment,
        destination: OpaqueFragment | RegisterFragment,
    ) -> None:
        """Through shared memory, and where there are blocks, in parts as small as they allow."""
        if destination.take(source):
            return
        blocks = [x.block for x in (source, destination) if isinstance(x, OpaqueFragment)] or [
            self._sizes
        ]
        height, width = map(math.lcm, *blocks, (1, 1))
        matrix = scratch((height, width), destination.dtype)
        for top, left in corners(self._sizes, (height, width)):
            sizes = min(height, self._sizes[0] - top), min(width, self._sizes[1] - left)
            sync_plane()
            source.part((top, left), sizes).store(matrix, False)
            sync_plane()
            destination.part((top, left), sizes).load(matrix, False)

    def _require_matrix(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.ndim != 2 or tensor.line_width:
            raise CompileError(f"{self!r} moves to and from a matrix of scalars, not {tensor!r}")

    def __repr__(self) -> str:
        return f"the {self._sizes[0]}x{self._sizes[1]} {self.dtype.name} fragment `{self.role}`"


def _sides(role: Role, shape: Shape) -> Sides:
    return shape[_ROLES[role][0]], shape[_ROLES[role][1]]


def _products() -> list[OpaqueProduct]:
    """Those of the target whose elements a plane's lanes can share evenly."""
    return [
        product
        for product in tracing.current().target.opaque_products
        if not any(math.prod(_sides(role, product.shape)) % PLANE_DIM for role in _ROLES)
    ]


def _work(shape: Shape, product: OpaqueProduct) -> int:
    """The multiply-adds that it takes for that shape, the padding included."""
    return math.prod(side + -side % step for side, step in zip(shape, product.shape, strict=True))
