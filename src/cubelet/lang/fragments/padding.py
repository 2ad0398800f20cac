"""What both kinds of fragment do at their edges, where they hold more than the matrix has."""

from typing import Any

from cubelet.lang.functions import func
from cubelet.lang.maths import select
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType

Sides = tuple[int, int]


class PaddedFragment:
    """A matrix that is padded up to whole instructions."""

    dtype: DType
    _sizes: Sides

    def _is_padded(self, axis: int) -> bool:
        raise NotImplementedError

    def _has(self, row: Any, column: Any) -> Any:
        """False in the padding."""
        is_inside = True
        for axis, position in enumerate((row, column)):
            is_inside &= not self._is_padded(axis) or position < self._sizes[axis]
        return is_inside

    def _unless_padding(self, at: tuple[Any, Any], value: Any) -> Any:
        """The padding is 0, so that it adds nothing to a product."""
        return select(self._has(*at), self.dtype(value), self.dtype(0))

    def _load_element(self, source: Tensor, pad: bool, at: tuple[Any, ...]) -> Any:
        return source.get(at) if pad else _load_if(self._has(*at), source, at)

    def _is_stored(self, destination: Tensor, clip: bool, row: Any, column: Any) -> Any:
        is_wanted = self._has(row, column)
        if clip:
            is_wanted &= (row < destination.shape[0]) & (column < destination.shape[1])
        return is_wanted


@func
def _load_if(condition: Any, tensor: Tensor, index: Any) -> Any:
    return tensor[index] if condition else tensor.dtype(0)


@func
def store_if(condition: Any, tensor: Tensor, index: Any, value: Any) -> None:
    if condition:
        tensor[index] = value
