"""What `cl.Array` and `kernel.backward` need from a later layer.

The package's `__init__` says who provides it.
"""

from collections.abc import Callable
from typing import Any, Protocol


class ArrayMethods(Protocol):
    """Those that launch kernels."""

    def calculate(self, function: Any, *given: Any, in_place: bool = False) -> Any: ...

    def assign(self, view: Any, value: Any) -> None: ...

    def copy(self, view: Any) -> Any: ...

    def sum(self, x: Any, axis: int, **options: Any) -> Any: ...

    def matmul(self, a: Any, b: Any, **options: Any) -> Any: ...


load: Callable[[], ArrayMethods]
