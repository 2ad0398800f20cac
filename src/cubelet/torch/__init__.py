"""Cubelet's library, and users' kernels, as PyTorch operators."""

from cubelet.torch.attending import attention, scaled_dot_product_attention
from cubelet.torch.convolutions import conv_transpose
from cubelet.torch.elementwise import rope, swiglu
from cubelet.torch.epilogues import linear
from cubelet.torch.experts import grouped_matmul
from cubelet.torch.fused_convolutions import conv
from cubelet.torch.kernels import operator
from cubelet.torch.losses import cross_entropy, linear_cross_entropy
from cubelet.torch.models import accelerate, coverage
from cubelet.torch.norms import layer_norm, rms_norm
from cubelet.torch.products import matmul

__all__ = [
    "accelerate", "attention", "conv", "conv_transpose", "coverage", "cross_entropy",
    "grouped_matmul", "layer_norm", "linear", "linear_cross_entropy", "matmul", "operator",
    "rms_norm", "rope", "scaled_dot_product_attention", "swiglu",
]  # fmt: skip
