"""References and comparisons, for testing kernels."""

from cubelet.testing.comparison import assert_close
from cubelet.testing.references import device_matmul, reference_matmul

__all__ = ["assert_close", "device_matmul", "reference_matmul"]
