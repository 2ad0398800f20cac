"""All that choosing needs to know of a matrix product: hashable data, with no array or address.

Lengths are rounded up to their class, so that products of nearly one size are one problem.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic


class Machine(NamedTuple):
    target: cl.Target
    multiprocessors: int

    def __hash__(self) -> int:
        return hash(self.target.architecture)  # a whole target takes microseconds

    def reach(self, cluster: int) -> int:
        """The multiprocessors that clusters of that size can fill. Each lies within one GPC."""
        return self.multiprocessors if cluster <= 2 else max(self.multiprocessors * 10 // 11, 1)

    def __repr__(self) -> str:
        return f"<{self.multiprocessors} multiprocessors of {self.target.name}>"


class Storage(NamedTuple):
    """How an operand lies in memory."""

    is_k_major: bool  # neighbours along K are the nearer ones
    becomes_k_major: bool  # in a copy
    has_unit_stride: bool  # between the nearer neighbours
    sector_grain: int  # 16 or 32 if rows start on lines but not on sectors, else 0
    is_batched: bool  # else the whole batch shares one matrix
    is_padded: bool  # past the end of K
    box_obstacle: str | None  # why no tensor map (TMA) describes it
    better_grain: int | None = None  # the `sector_grain` of a copy that may be made for its sake


class Coded(NamedTuple):
    """How an operand is quantised."""

    scaled_depth: int  # along K, of the blocks whose scales are applied in the loop; or 0
    packs_k: bool  # else lanes are rows
    zeros: cl.DType | None  # the type of its zero points


class Operand(NamedTuple):
    dtype: cl.DType
    form: Literal["array", "list", "gathered", "implicit", "sparse"]
    storage: Storage
    coding: Coded | None
    read_bytes: int  # by the whole batch
    stored_bytes: int  # which a copy would move
    narrow_bytes: int  # those of them that cannot be read in whole lines


class ResultFormat(NamedTuple):
    dtypes: tuple[cl.DType, ...]
    has_terms: bool  # that the epilogue takes besides the sum
    order: Literal["rows", "columns"] | None = "rows"  # of neighbours; None if boxes cannot pass
    sector_grain: int = 0  # as a `Storage` has it; or 1 if rows start on no line
    are_ragged: bool = False  # their rows are only the usual number for a group


class Problem(NamedTuple):
    machine: Machine
    batch_shape: tuple[int, ...]
    sizes: tuple[int, int, int]  # M, N and K. In a product of lists, they are the largest.
    a: Operand
    b: Operand
    results: ResultFormat
    arithmetic: Arithmetic
    may_repack: bool  # else the scratch for that is spent, or an operand is implicit
    then: Problem | None  # takes the result as its `a`

    @property
    def target(self) -> cl.Target:
        return self.machine.target

    @property
    def accumulator(self) -> cl.DType:
        return self.arithmetic.accumulator

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def is_listed(self) -> bool:
        return self.a.form == "list"

    @property
    def is_coded(self) -> bool:
        return bool(self.a.coding or self.b.coding)

    @property
    def has_weights(self) -> bool:
        """Whether one operand is narrow, and can be widened in pairs to the other's 16 bits."""
        narrow, wide = sorted((self.a, self.b), key=lambda x: x.dtype.itemsize)
        return (
            narrow.coding is not None
            and narrow.dtype.itemsize == 1
            and wide.dtype in (cl.f16, cl.bf16)
            and self.target.supports(cl.hardware.Feature.PAIRS)
        )

    @property
    def is_scattered(self) -> bool:
        """Whether A's rows lie where no tensor map could describe them, so that units copy them."""
        return self.a.form in ("list", "gathered")

    @property
    def has_zeros(self) -> bool:
        return any(x and x.zeros for x in (self.a.coding, self.b.coding))

    @property
    def scaled_depths(self) -> list[int]:
        return [x.scaled_depth for x in (self.a.coding, self.b.coding) if x and x.scaled_depth]

    @property
    def narrow_bytes(self) -> int:
        return self.a.narrow_bytes + self.b.narrow_bytes

    def without_lengths(self) -> Problem:
        """All that decides whether a variant fits, and how fast it runs. A chain's lengths do."""
        if self.then:
            return self
        a, b = (Operand(*operand[:4], 0, 0, 0) for operand in (self.a, self.b))
        return self._replace(batch_shape=(), sizes=(0, 0, 0), a=a, b=b)

    def transposed(self) -> Problem:
        """The same product, stated for the transpose of the result."""
        (m, n, k), arithmetic = self.sizes, self.arithmetic.transposed()
        return self._replace(sizes=(n, m, k), a=self.b, b=self.a, arithmetic=arithmetic)
