"""The library. Its kernels are ordinary Cubelet code, and use only Cubelet's public names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cubelet.ops import random
    from cubelet.ops.attention.entry import attention, attention_backward
    from cubelet.ops.attention.paged import Paged
    from cubelet.ops.conv.entry import conv, conv_dgrad, conv_wgrad
    from cubelet.ops.copies.entry import cast, contiguous, convert_layout, copy
    from cubelet.ops.counting.bins import bincount
    from cubelet.ops.counting.compression import compress
    from cubelet.ops.elementwise.entry import map
    from cubelet.ops.matmul.algorithms.settings import Algorithm
    from cubelet.ops.matmul.chained import chained_matmul
    from cubelet.ops.matmul.entry import gemm, matmul, matmul_algorithms
    from cubelet.ops.matmul.factors import Planar
    from cubelet.ops.matmul.grouped import grouped_matmul
    from cubelet.ops.matmul.sparse.weights import sparsify
    from cubelet.ops.matmul.weights.operands import prepack
    from cubelet.ops.norms.entry import layer_norm, rms_norm
    from cubelet.ops.quantisation.entry import dequantise, quantise
    from cubelet.ops.quantisation.quantised import Quantised
    from cubelet.ops.reductions.entry import (
        argmax,
        argmin,
        log_softmax,
        logsumexp,
        max,
        mean,
        min,
        prod,
        reduce,
        softmax,
        sum,
    )
    from cubelet.ops.scans.entry import cumsum, scan
    from cubelet.ops.sorting.entry import argsort, sort, topk
else:
    _NAMES = {
        "attention.entry": ("attention", "attention_backward"),
        "attention.paged": ("Paged",),
        "conv.entry": ("conv", "conv_dgrad", "conv_wgrad"),
        "copies.entry": ("cast", "contiguous", "convert_layout", "copy"),
        "counting.bins": ("bincount",),
        "counting.compression": ("compress",),
        "elementwise.entry": ("map",),
        "matmul.algorithms.settings": ("Algorithm",),
        "matmul.chained": ("chained_matmul",),
        "matmul.entry": ("gemm", "matmul", "matmul_algorithms"),
        "matmul.factors": ("Planar",),
        "matmul.grouped": ("grouped_matmul",),
        "matmul.sparse.weights": ("sparsify",),
        "matmul.weights.operands": ("prepack",),
        "norms.entry": ("layer_norm", "rms_norm"),
        "quantisation.entry": ("dequantise", "quantise"),
        "quantisation.quantised": ("Quantised",),
        "reductions.entry": (
            "argmax", "argmin", "log_softmax", "logsumexp", "max", "mean", "min", "prod", "reduce",
            "softmax", "sum",
        ),
        "scans.entry": ("cumsum", "scan"),
        "sorting.entry": ("argsort", "sort", "topk"),
    }  # fmt: skip

    # Importing a package binds its name here, once. These names belong to ops.
    for _package in "attention", "conv", "matmul":
        importlib.import_module(f"cubelet.ops.{_package}")
        del globals()[_package]

    def __getattr__(name: str) -> Any:
        """Each family of ops is loaded on first use, so a program pays only for those it calls."""
        if name == "random":
            return importlib.import_module("cubelet.ops.random")
        for home, names in _NAMES.items():
            if name in names:
                module = importlib.import_module(f"cubelet.ops.{home}")
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'cubelet.ops' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Algorithm", "Paged", "Planar", "Quantised", "argmax", "argmin", "argsort", "attention",
    "attention_backward", "bincount", "cast", "chained_matmul", "compress", "contiguous", "conv",
    "conv_dgrad", "conv_wgrad", "convert_layout", "copy", "cumsum", "dequantise", "gemm",
    "grouped_matmul", "layer_norm", "log_softmax", "logsumexp", "map", "matmul",
    "matmul_algorithms", "max", "mean", "min", "prepack", "prod", "quantise", "random", "reduce",
    "rms_norm", "scan", "softmax", "sort", "sparsify", "sum", "topk",
]  # fmt: skip
