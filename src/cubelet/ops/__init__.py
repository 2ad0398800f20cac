"""The library. Its kernels are ordinary Cubelet code, and use only Cubelet's public names."""

from cubelet.ops import random
from cubelet.ops.copies.entry import cast, contiguous, convert_layout, copy
from cubelet.ops.matmul.entry import matmul
from cubelet.ops.quantisation import Quantised, dequantise, quantise
from cubelet.ops.reductions.entry import argmax, argmin, max, mean, min, prod, softmax, sum

__all__ = [
    "Quantised", "argmax", "argmin", "cast", "contiguous", "convert_layout", "copy", "dequantise",
    "matmul", "max", "mean", "min", "prod", "quantise", "random", "softmax", "sum",
]  # fmt: skip
