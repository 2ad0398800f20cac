"""`accelerate`, which gives a model's layers to Cubelet, and `coverage`, which lists the rest."""

import logging
import re
import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any, TypeVar

from torch import nn

import cubelet as cl
from cubelet.torch import rules
from cubelet.torch.eager import is_dense
from cubelet.torch.fusions import marking
from cubelet.torch.fusions.base import Fusion, is_wrapper, stock_of
from cubelet.torch.fusions.loss import LossFusion
from cubelet.torch.registry import aligned
from cubelet.torch.switches import (
    ConvSwitch,
    LinearSwitch,
    TransposedConvSwitch,
    TransposedLinearSwitch,
)
from cubelet.torch.switching import ATTRIBUTE, Switch, is_stock, is_switching, log_once

_Model = TypeVar("_Model")

_HOOKED_FORWARD = "_old_forward"  # which the offload hooks of Hugging Face's `accelerate` call
# PyTorch's other layers that spend their time on products.
_NOT_SWITCHED = nn.Bilinear, nn.RNNBase, nn.RNNCellBase
# Layers, and names of parameters, whose weights have several axes and enter no product.
_WITHOUT_PRODUCTS = (
    nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm,
    nn.utils.parametrize.ParametrizationList,
)  # fmt: skip
_ADDED = re.compile("embed|bias|token|(^|_)pos(ition|_|$)")
_REPLACED = "something has replaced its `forward`"
_NEVER_CALLED = "no eager call has reached it, so its model may be reading its weight directly"
_log = logging.getLogger("cubelet.torch")


def accelerate(model: _Model, *, everywhere: bool = False, fused_loss: bool = False) -> _Model:
    """Switches the model's layers to Cubelet, in place, and returns it.

    Those are its linear layers, convolutions, attention, norms, rotary embeddings, gated MLPs and
    experts. With `fused_loss`, a causal language model that is given labels returns no logits.

    Classes, parameters, hooks and the state dict stay. PyTorch still takes the calls that are not
    Cubelet's to take, and unless `everywhere` those that it runs faster. `coverage` lists them.
    """
    layers = [layer for _, layer, obstacle in _layers(model) if not obstacle]
    language_models = [*filter(LossFusion.recognises, nn.Module.modules(model))]
    if fused_loss and not language_models:
        raise cl.ArgumentError(
            f"`fused_loss` needs a causal language model of `transformers`, and this "
            f"{type(model).__name__} has none; see `linear_cross_entropy`"
        )
    for layer in layers:
        if type(layer).__module__.startswith(f"{__package__}."):  # as Cubelet 0.1 pickled it
            layer.__class__ = type(layer).__bases__[-1]
        if isinstance(layer, tuple(_switch_classes())):
            switch_layer(layer, everywhere)
        else:
            _fuse(layer, marking.fusion_class(layer), everywhere)
        for parameter in layer.parameters(recurse=False) if everywhere else ():
            if type(parameter) is nn.Parameter and is_dense(parameter):
                parameter.data = aligned(parameter.data)  # or each call would copy it
    for layer in language_models:
        vars(layer).pop(ATTRIBUTE, None)
        if fused_loss:
            _fuse(layer, LossFusion, everywhere=True)
    if not layers:
        _log.warning("`accelerate` switched no layer of this %s", type(model).__name__)
    return model


def coverage(model: Any) -> dict[str, str]:
    """By its name, each layer that is left to PyTorch, and the reason.

    A layer that has been called answers for its latest call, and any other for its weights.
    """
    layers = list(_layers(model))
    switches = {name: vars(layer).get(ATTRIBUTE) for name, layer, _ in layers}
    has_run = any(switch and switch.was_called for switch in switches.values())
    # Outside training, these may run as one fused operator that calls none of their layers.
    fused = [x for x in model.modules() if type(x) is nn.TransformerEncoderLayer and not x.training]
    bypassed, left = {id(layer) for parent in fused for layer in parent.children()}, {}
    for name, layer, obstacle in layers:
        is_expected = id(layer) in bypassed or (has_run and isinstance(switches[name], Switch))
        if reason := obstacle or _why_left(layer, switches[name], is_expected):
            left[name] = reason
    for name, layer in model.named_modules():
        mark = vars(layer).get(ATTRIBUTE)
        if isinstance(mark, LossFusion) and (reason := _why_left(layer, mark, False)):
            left[name] = f"for its loss, {reason}"
    return left


def switch_layer(layer: Any, everywhere: bool) -> None:
    stock_class, switch = _switch_class(layer)
    vars(layer)[ATTRIBUTE], name = switch(stock_class, everywhere), _forward_attribute(layer)
    if name in vars(layer):  # it may have been bound before the class had Cubelet's
        vars(layer)[name] = MethodType(stock_class.forward, layer)


def _fuse(layer: Any, kind: Any, everywhere: bool) -> None:
    name, owner = _forward_attribute(layer), marking.owner_of_forward(layer)
    fusion = vars(layer)[ATTRIBUTE] = marking.mark(
        layer, kind, everywhere, _own_forward_objection(layer)
    )
    if fusion.stock_class and name in vars(layer):
        vars(layer)[name] = MethodType(owner.forward, layer)
    if fusion.difference:
        log_once(fusion.difference)


def _own_forward_objection(layer: Any) -> str | None:
    forward = getattr(layer, _forward_attribute(layer))
    function = stock_of(getattr(forward, "__func__", None))
    is_usual = getattr(forward, "__self__", None) is layer
    return None if is_usual and function is stock_of(type(layer).forward) else _REPLACED


def _why_left(layer: Any, switch: Switch | Fusion | None, expects_call: bool) -> str | None:
    if switch is None:
        return "it has not been given to `accelerate`"
    forward = getattr(getattr(layer, _forward_attribute(layer)), "__func__", None)
    if isinstance(switch, Fusion):
        if switch.stock_class and not is_wrapper(forward):
            return _REPLACED
        is_missed = expects_call and not (switch.was_called or switch.difference)
        return _NEVER_CALLED if is_missed else switch.why_left(layer)
    if not is_switching(forward):
        return "something has put PyTorch's own `forward` back; call `accelerate` again"
    if reason := switch.patch_objection(layer):
        return reason
    if switch.was_called:
        return switch.reason
    if expects_call:
        return _NEVER_CALLED
    parameters = dict(layer.named_parameters(recurse=False))
    weight, kind = parameters.get("weight"), switch.kind
    if weight is None or weight.is_meta or nn.parameter.is_lazy(weight):  # only a call can tell
        return None
    reason = rules.subclass_objection(None, weight, parameters.get("bias"))
    reason = reason or rules.speed_objection(weight.device, weight.dtype, kind, switch.everywhere)
    if reason or switch.everywhere or kind != "conv":
        return reason
    return rules.convolution_objection(layer, weight, weight.ndim)  # inputs tend to lie as it does


def _layers(model: Any) -> Iterator[tuple[str, Any, str | None]]:
    """Each layer that matters, with its name and with what keeps it from being switched."""
    if not isinstance(model, nn.Module):
        raise cl.ArgumentError(
            f"argument `model` is a {type(model).__name__}; expected an nn.Module"
        )
    kinds, unused = tuple(_switch_classes()), set()
    for name, layer in model.named_modules():
        if type(layer).forward is nn.MultiheadAttention.forward:
            unused.add(id(layer.out_proj))  # whose parent reads its weight, and answers for it
        if id(layer) in unused:
            continue
        if isinstance(layer, kinds):
            yield name, layer, _obstacle(layer)
        elif marking.fusion_class(layer):
            yield name, layer, None
        elif isinstance(layer, _NOT_SWITCHED):
            yield name, layer, f"Cubelet has no {type(layer).__name__}"
        elif weight := _own_matrix(layer):
            yield name, layer, f"it uses `{weight}` itself, so any product with that is PyTorch's"


def _own_matrix(layer: Any) -> str | None:
    """The name of a weight that looks like a product's, as those of a mixture's experts do."""
    for name, x in () if isinstance(layer, _WITHOUT_PRODUCTS) else layer._parameters.items():
        has_shape = x is not None and not (nn.parameter.is_lazy(x) or x.is_nested)
        if has_shape and sum(size > 1 for size in x.shape) > 1 and not _ADDED.search(name):
            return str(name)
    return None


def _obstacle(layer: Any) -> str | None:
    base, _ = _switch_class(layer)
    for method in "forward", "_conv_forward":
        if getattr(type(layer), method, None) is not getattr(base, method, None):
            return f"its class, {type(layer).__name__}, has a `{method}` of its own"
    forward = getattr(layer, _forward_attribute(layer))
    owner, function = getattr(forward, "__self__", None), getattr(forward, "__func__", None)
    is_usual = owner is layer and (is_switching(function) or is_stock(function, base))
    return None if is_usual else _REPLACED


def _forward_attribute(layer: Any) -> str:
    return _HOOKED_FORWARD if {_HOOKED_FORWARD, "_hf_hook"} <= vars(layer).keys() else "forward"


def _switch_class(layer: Any) -> tuple[Any, type[Switch]]:
    return next(pair for pair in _switch_classes().items() if isinstance(layer, pair[0]))


def _switch_classes() -> dict[Any, type[Switch]]:
    """By the class of layer that each is for."""
    found: dict[Any, type[Switch]] = {nn.Linear: LinearSwitch}
    found |= dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), ConvSwitch)
    transposed = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
    found |= dict.fromkeys(transposed, TransposedConvSwitch)
    if library := sys.modules.get("transformers.pytorch_utils"):
        found[library.Conv1D] = TransposedLinearSwitch
    return found
