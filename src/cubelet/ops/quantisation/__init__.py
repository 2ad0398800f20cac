"""Narrow values that share scales.

`quantised` is the format, `scales` and `elements` its arithmetic, `walks` which unit takes which
elements, `teams` the heuristics, and `planning` the choice of kernels.
"""

from cubelet.ops.quantisation.entry import dequantise, quantise
from cubelet.ops.quantisation.quantised import Quantised

__all__ = ["Quantised", "dequantise", "quantise"]
