"""The library. Its kernels are ordinary Cubelet code, and use only Cubelet's public names."""

from cubelet.ops.matmul.entry import matmul

__all__ = ["matmul"]
