"""The library. Its kernels are ordinary Cubelet code, and use only Cubelet's public names."""

from cubelet.ops import random
from cubelet.ops.conv.entry import conv, conv_dgrad, conv_wgrad
from cubelet.ops.copies.entry import cast, contiguous, convert_layout, copy
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.chained import chained_matmul
from cubelet.ops.matmul.entry import gemm, matmul, matmul_algorithms
from cubelet.ops.matmul.factors import Planar
from cubelet.ops.matmul.grouped import grouped_matmul
from cubelet.ops.quantisation import Quantised, dequantise, quantise
from cubelet.ops.reductions.entry import argmax, argmin, max, mean, min, prod, softmax, sum

__all__ = [
    "Algorithm", "Planar", "Quantised", "argmax", "argmin", "cast", "chained_matmul", "contiguous",
    "conv", "conv_dgrad", "conv_wgrad", "convert_layout", "copy", "dequantise", "gemm",
    "grouped_matmul", "matmul", "matmul_algorithms", "max", "mean", "min", "prod", "quantise",
    "random", "softmax", "sum",
]  # fmt: skip
