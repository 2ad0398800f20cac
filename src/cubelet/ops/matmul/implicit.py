"""Matrices that no strided array describes. Loaders and writers reach them through methods."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.radix import Radix
from cubelet.ops.records import record


class Implicit(ABC):
    """Stands for a tensor of (..., row, K), on the host and in kernels."""

    tensor: Any  # that the elements come from
    form = "implicit"

    @property
    @abstractmethod
    def dtype(self) -> cl.DType: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[Any, ...]: ...

    @property
    @abstractmethod
    def is_k_major(self) -> bool: ...

    @abstractmethod
    def line_width(self, most: int) -> int:
        """The most neighbours along K that `lines` can take."""

    @abstractmethod
    def __getitem__(self, key: tuple[Any, ...]) -> Self:
        """One matrix, for a `key` of its place in the batch and an ellipsis."""

    @abstractmethod
    def lines(self, width: int) -> Self: ...

    @abstractmethod
    def get(self, coordinates: tuple[Any, ...]) -> Any:
        """Zero past the end of K."""

    def prefetch(self, coordinates: tuple[Any, ...]) -> None:
        return


@record
class Indexed(Implicit):
    """Each element is that of `tensor` at an index which is worked out, or zero outside it.

    The matrices' `inner` axis ends in the tensor's last axis. It is K, unless `is_transposed`.
    """

    tensor: Any
    outer: Radix
    inner: Radix
    _: KW_ONLY
    batch_rank: cl.Const[int]
    is_transposed: cl.Const[bool] = False
    width: cl.Const[int] = 1  # how many elements along `inner` a line or word of the tensor holds

    @abstractmethod
    def index(self, outer: Any, inner: Any) -> tuple[Any, ...]:
        """Within one matrix, counting single elements."""

    @abstractmethod
    def boxes(self, rows: int) -> Any:
        """For the copy engine, with so many rows along `outer`; or why it cannot move them."""

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return *self.tensor.shape[: self.batch_rank], *self._ordered(
            self.outer.count, self.inner.count
        )

    @property
    def is_k_major(self) -> bool:
        return not self.is_transposed

    @property
    def T(self) -> Self:  # noqa: N802
        return replace(self, is_transposed=not self.is_transposed)

    def line_width(self, most: int) -> int:
        width = math.gcd(operands.line_width(self.tensor, most), self.inner.last_extent)
        return 1 if self.is_transposed else width

    def view(self, dtype: cl.DType) -> Self:
        width = self.width * dtype.itemsize // self.dtype.itemsize
        return replace(self, tensor=self.tensor.view(dtype), width=width)

    def __getitem__(self, key: tuple[Any, ...]) -> Self:
        return replace(self, tensor=self.tensor[key], batch_rank=0)

    def lines(self, width: int) -> Self:
        return replace(self, tensor=self.tensor.lines(width), width=self.width * width)

    def locate(self, coordinates: tuple[Any, ...]) -> tuple[Any, ...]:
        """The index into `tensor`."""
        outer, inner = self._ordered(*coordinates[-2:])
        *index, last = self.index(outer, inner * self.width)
        return *coordinates[:-2], *index, last // self.width

    def get(self, coordinates: tuple[Any, ...]) -> Any:
        return self.tensor.get(self.locate(coordinates))

    def _ordered(self, first: Any, second: Any) -> tuple[Any, Any]:
        return (second, first) if self.is_transposed else (first, second)
