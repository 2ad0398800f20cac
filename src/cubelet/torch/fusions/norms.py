"""RMS norms and layer norms over the last axis."""

import itertools
import re
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C import _is_any_autocast_enabled, _is_tracing
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional

from cubelet.torch import autocast, formulas, operands, rules
from cubelet.torch.fusions import probing
from cubelet.torch.fusions.base import DiffersError, Fusion, code_of, is_stock_function
from cubelet.torch.norms import norm
from cubelet.torch.switching import PATCHED

_EPSILONS = "eps", "variance_epsilon", "epsilon"
_CLASS_NAMES = re.compile("(RMS|Layer)Norm", re.IGNORECASE)  # which only make it worth a probe
_RANKS = 2, 3, 4
_LEAST_ELEMENTS = 1 << 22  # below which the host's time decides, against PyTorch's fused norms


class Form(NamedTuple):
    eps: str  # the attribute's name
    parameters: tuple[bool, bool]  # whether it has a weight, and a bias
    width: int | None
    centres: bool
    adds_one: bool  # to its weight
    keeps_order: bool  # of its input's axes in memory
    function: str | None  # of `torch.nn.functional`, if it calls one of PyTorch's fused norms


class NormFusion(Fusion):
    was_small = False

    @classmethod
    def recognises(cls, layer: Any) -> bool:
        if layer._modules or layer._buffers or isinstance(layer, nn.GroupNorm):
            return False
        is_like = _eps_name(layer) and getattr(layer._parameters.get("weight"), "ndim", 0) == 1
        return bool(is_like or _CLASS_NAMES.search(type(layer).__name__))

    @classmethod
    def probe(cls, layer: Any, stock: Any) -> Form:
        own = {name: x for name, x in layer._parameters.items() if x is not None}
        shapes = {tuple(x.shape) for x in own.values()} or {getattr(layer, "normalized_shape", ())}
        shape, eps_name = shapes.pop(), _eps_name(layer)
        if shapes or len(shape) > 1 or own.keys() - {"weight", "bias"} or not eps_name:
            raise DiffersError("Cubelet's norms take one axis, an `eps`, a `weight` and a `bias`")
        width, present = shape[0] if shape else None, ("weight" in own, "bias" in own)
        parts = {name: probing.random(*shape) for name in own}
        eps = _eps(layer, eps_name, torch.empty(0, dtype=torch.float32))
        scales = 1, eps**0.5, 1000, 0.01
        inputs = [probing.random(*(3, 2, 4)[1 - n :], width or 48, scales=scales) for n in _RANKS]
        copies = [probing.stand_in(layer, parts, is_training) for is_training in (True, False)]
        results = [(x, probing.result(stock, copied, x)) for copied in copies for x in inputs]
        weight, bias = parts.get("weight"), parts.get("bias")
        for centres, adds_one in itertools.product((False, True), (False, True)[: 1 + present[0]]):
            terms = weight + 1 if weight is not None and adds_one else weight, bias, eps, centres
            if all(
                probing.agree(y, formulas.norm(x, *terms), [x, weight, bias]) for x, y in results
            ):
                break
        else:
            raise DiffersError("on a probe, it is neither an RMS norm nor a layer norm")
        narrow = probing.stand_in(layer, {name: x.bfloat16() for name, x in parts.items()})
        result = stock(narrow, inputs[-1].bfloat16().transpose(1, 2))
        if result.dtype is not torch.bfloat16:
            raise DiffersError("its result has another type than its input")
        function = next(
            (x for x in code_of(stock).co_names if x in ("layer_norm", "rms_norm")), None
        )
        return Form(
            eps_name, present, width, centres, adds_one, not result.is_contiguous(), function
        )

    def call(self, stock: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        """A small input after a small one costs little to leave."""
        if not is_dynamo_compiling() and self.was_small and args and _is_small(args[0]):
            return stock(layer, *args, **kwargs)
        return super().call(stock, layer, args, kwargs)

    def by_cubelet(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) != 1:
            return "it was called with more than its input"
        x = args[0] if args else next(iter(kwargs.values()))
        eps, (has_weight, has_bias), width, centres, adds_one, keeps_order, function = self.form
        if function and not (self.everywhere or is_compiling()):
            self.was_small = _is_small(x)
            if self.was_small:
                return self.speed_objection(x) or rules.SMALL
        weight, bias = layer.weight if has_weight else None, layer.bias if has_bias else None
        if reason := self.objection(x, weight, bias):
            return reason
        if x.ndim not in _RANKS or (width and x.shape[-1] != width):
            return "its input has a shape that no probe had"
        if any(y is not None and y.dtype is not x.dtype for y in (weight, bias)):
            return "its input and its parameters differ in type"
        if function and not is_stock_function(getattr(functional, function)):
            return PATCHED
        if function and x.itemsize < 4 and _is_any_autocast_enabled() and autocast.is_active(x):
            return "autocast may widen its result"
        if adds_one:
            weight = weight.to(operands.wide_type(x)) + 1  # type: ignore[union-attr]
        terms = weight, bias, _eps(layer, eps, x), centres
        if not keeps_order or x.is_contiguous():
            found = self.attempt(norm, x, *terms)
            return found if type(found) is str else found[0]
        order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
        if order[-1] != x.ndim - 1:
            return "its input's last axis is not the one that is contiguous"
        found = self.attempt(norm, x.permute(order), *terms)
        return found if type(found) is str else found[0].permute([*map(order.index, range(x.ndim))])


def _is_small(x: Any) -> bool:
    return type(x) is torch.Tensor and not _is_tracing() and x.numel() < _LEAST_ELEMENTS


def _eps_name(layer: Any) -> str | None:
    return next((name for name in _EPSILONS if name in vars(layer)), None)


def _eps(layer: Any, name: str, x: Any) -> float:
    given = getattr(layer, name)
    return float(torch.finfo(operands.wide_type(x)).eps if given is None else given)
