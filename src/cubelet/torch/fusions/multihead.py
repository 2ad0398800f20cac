"""`nn.MultiheadAttention`, when it is not asked for its weights."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from cubelet.torch import attending
from cubelet.torch.fusions.attention import SDPA
from cubelet.torch.fusions.base import DiffersError, Fusion, is_stock_function
from cubelet.torch.products import linear
from cubelet.torch.switching import PATCHED, is_stock


class MultiheadFusion(Fusion):
    kind = "attention"

    @classmethod
    def recognises(cls, layer: Any) -> bool:
        return isinstance(layer, nn.MultiheadAttention)

    @classmethod
    def probe(cls, layer: Any, stock: Any) -> bool:
        """PyTorch's own code needs none."""
        if not is_stock(stock, nn.MultiheadAttention):
            raise DiffersError(f"its class, {type(layer).__name__}, has a `forward` of its own")
        return True

    def by_cubelet(
        self, layer: Any, query: Any, key: Any, value: Any, key_padding_mask: Any = None,
        need_weights: bool = True, attn_mask: Any = None, average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:  # fmt: skip
        if layer._qkv_same_embed_dim:
            weights = [layer.in_proj_weight]
        else:
            weights = [layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight]
        masks = [x for x in (key_padding_mask, attn_mask) if x is not None]
        if reason := self.objection(query, key, value, *masks, *weights, layer.out_proj.weight):
            return reason
        if need_weights:
            return "it returns its attention weights unless it is given `need_weights=False`"
        if layer.bias_k is not None or layer.add_zero_attn or any(x.requires_grad for x in masks):
            return "Cubelet takes no `add_bias_kv`, `add_zero_attn` or learnt mask"
        if not query.ndim == key.ndim == value.ndim == 3 or (is_causal and attn_mask is None):
            return "its input has no batch, or `is_causal` came without its mask"
        is_whole = is_stock_function(functional.multi_head_attention_forward)
        if not is_whole or functional.scaled_dot_product_attention is not SDPA:
            return PATCHED
        given = query, key, value, key_padding_mask, attn_mask, is_causal
        return self.attempt(_attend, layer, weights, *given)


def _attend(
    layer: Any, weights: list[Any], query: Any, key: Any, value: Any,
    padding: Any, mask: Any, is_causal: bool,
) -> Any:  # fmt: skip
    bias, heads = layer.in_proj_bias, layer.num_heads
    if query is key and key is value and len(weights) == 1:
        projected = linear(query, weights[0], bias).chunk(3, -1)
    else:
        biases = [None] * 3 if bias is None else bias.chunk(3)
        matrices = weights[0].chunk(3) if len(weights) == 1 else weights
        projected = [linear(*x) for x in zip((query, key, value), matrices, biases, strict=True)]
    order = (0, 2, 1, 3) if layer.batch_first else (1, 2, 0, 3)
    q, k, v = (x.unflatten(-1, (heads, -1)).permute(order) for x in projected)
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if mask is not None and tuple(mask.shape) not in (
        (queries, keys),
        (batch * heads, queries, keys),
    ):
        return "its mask has the wrong shape"
    if padding is not None and tuple(padding.shape) != (batch, keys):
        return "its padding mask has the wrong shape"
    is_causal = is_causal and padding is None  # PyTorch then takes the caller's word for the mask
    added = None if mask is None or is_causal else _additive(mask, q)
    added = added.unflatten(0, (batch, heads)) if added is not None and added.ndim == 3 else added
    if padding is not None:
        hidden = _additive(padding, q)[:, None, None]
        added = hidden if added is None else added + hidden
    dropout = layer.dropout if layer.training else 0.0
    out = attending.scaled_dot_product_attention(q, k, v, added, dropout, is_causal)
    out = out.permute((0, 2, 1, 3) if layer.batch_first else (2, 0, 1, 3)).flatten(2)
    return linear(out, layer.out_proj.weight, layer.out_proj.bias), None


def _additive(mask: Any, q: Any) -> Any:
    if mask.dtype is not torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=q.dtype).masked_fill_(mask, -math.inf)
