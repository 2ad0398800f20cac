"""The loss of a causal language model of `transformers`, without its logits.

The model's own `forward` runs. Its output layer gives the mean loss in the logits' place, and its
loss function passes that on. So hooks that gather a sharded weight work, and so do added losses.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from cubelet.torch.fusions import probing
from cubelet.torch.fusions.base import DiffersError, Fusion, running, source_of
from cubelet.torch.losses import shared_loss
from cubelet.torch.switches import LinearSwitch
from cubelet.torch.switching import ATTRIBUTE

_IGNORED, _WIDTH = -100, 8
_OFFLOADING = "AlignDevicesHook"  # of Hugging Face's `accelerate`, which only moves tensors
_TOLERANCE = 1e-3  # of a probe, whose large logits magnify the rounding of their scale


class Form(NamedTuple):
    head: str  # the output layer's name
    scale: float  # of the logits


@dataclass
class _Request:
    fusion: Any
    head: Any
    labels: Any  # one for each row of the head's input
    ignored: int
    outcome: str | None = "its output layer was not called"  # None once that has given the loss

    def count(self) -> Any:
        return (self.labels != self.ignored).sum()


class LossFusion(Fusion):
    """The user asked for it, so it runs on every device, and not only where it is faster."""

    kind = "matmul"

    @classmethod
    def recognises(cls, layer: Any) -> bool:
        return hasattr(type(layer), "loss_function") and bool(_head_name(layer))

    @classmethod
    def probe(cls, layer: Any, stock: Any) -> Form:
        """All its children but the output layer are replaced by one that gives random states."""
        name, states = _head_name(layer), probing.random(2, 3, _WIDTH, scales=(1, 10, 100))
        assert name is not None
        if not isinstance(vars(layer._modules[name]).get(ATTRIBUTE), LinearSwitch):
            raise DiffersError("its output layer is no plain `nn.Linear`")
        head = probing.projection(_WIDTH, classes := layer._modules[name].out_features)
        labels = torch.tensor([[1, 0, _IGNORED], [0, 1, classes - 1]], device="cpu")
        usual = _usual_function(layer)
        # A probe has too few tokens and arguments to show what else someone's own code may heed.
        for role, function in ("loss_function", usual), ("forward", source_of(layer)):
            home = getattr(function, "__globals__", {}).get("__name__", "")
            if not home.startswith("transformers."):
                raise DiffersError(f"it has a `{role}` of its own")

        def run(head: Any, function: Any, **options: Any) -> Any:
            parts = {child: _Backbone(states) for child in layer._modules}
            copied = probing.stand_in(layer, parts | {name: head, "_loss_function": function})
            if getattr(layer.config, "output_router_logits", False):  # the stand-in routes nothing
                options["output_router_logits"] = False
            return stock(copied, input_ids=labels.abs(), labels=labels, return_dict=True, **options)

        logits = head(states)
        scale = float(run(head, usual).logits.double().norm() / logits.double().norm())
        scale = 1.0 if abs(scale - 1) < 1e-6 else scale
        for options in {}, {"num_items_in_batch": 7}:
            request = _Request(None, None, _next_tokens(labels, options), _IGNORED, None)
            mean = functional.cross_entropy((logits * scale).mT, request.labels).view(1, 1, 1)
            expected = run(head, usual, **options).loss
            running.loss = request
            try:
                found = run(_ConstantLayer(mean), LossFunction(usual, scale), **options).loss
            except (RuntimeError, ValueError, IndexError):
                raise DiffersError("it does not pass its logits to its `loss_function`") from None
            finally:
                running.loss = None
            if not probing.agree(found[None], expected[None], [states, head.weight], _TOLERANCE):
                raise DiffersError(
                    "on a probe, its loss is not the cross-entropy of the next token, "
                    "or it does more to its logits than scale them"
                )
        return Form(name, scale)

    def attach(self, model: Any) -> None:
        head = model._modules[self.form.head]
        vars(head)[ATTRIBUTE] = HeadSwitch(nn.Linear, vars(head)[ATTRIBUTE].everywhere)
        vars(model)["_loss_function"] = LossFunction(_usual_function(model), self.form.scale)

    def call(self, stock: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("labels") is None:
            return stock(layer, *args, **kwargs)
        head = layer._modules[self.form.head]
        if reason := _model_objection(layer, head):
            self.is_taken(reason)
            return stock(layer, *args, **kwargs)
        ignored = kwargs.get("ignore_index", _IGNORED)
        request = _Request(self, head, _next_tokens(kwargs["labels"], kwargs), ignored)
        outer, running.loss = running.loss, request
        try:
            result = stock(layer, *args, **kwargs)
        finally:
            running.loss = outer
        if not self.is_taken(request.outcome):
            return result
        if isinstance(result, tuple):  # which has the losses first
            place = next(n for n, x in enumerate(result) if x.ndim)
            return *result[:place], None, *result[place + 1 :]
        return type(result)(**{name: x for name, x in result.items() if name != "logits"})

    def mean(self, request: _Request, x: Any, weight: Any, bias: Any) -> Any:
        if reason := self.objection(x, weight, bias, request.labels):
            return reason
        if request.labels.shape != x.shape[:-1]:
            return "it has not one label for each token"
        scale, labels = self.form.scale, request.labels.to(x.device).flatten()
        if scale != 1:
            x, bias = x * scale, None if bias is None else bias * scale
        terms = labels, request.count().to(x.device).clamp(min=1), request.ignored, 0.0
        found = self.attempt(shared_loss, x.flatten(0, -2), weight, bias, *terms)
        return found if type(found) is str else found.view([1] * x.ndim)


class HeadSwitch(LinearSwitch):
    def call(self, layer: Any, x: Any) -> Any:
        request = running.loss
        if request is not None and request.head is layer:
            operands = x, layer.weight, layer.bias
            outcome = self.patch_objection(layer) or request.fusion.mean(request, *operands)
            request.outcome = outcome if type(outcome) is str else None
            if request.outcome is None:
                if not torch.compiler.is_compiling():
                    self.was_called, self.reason, self._settled_for = True, None, None
                return outcome
        return super().call(layer, x)


class LossFunction:
    """The model's `loss_function`."""

    def __init__(self, usual: Any, scale: float) -> None:
        self.usual, self.scale = usual, scale

    def __call__(self, logits: Any, *args: Any, **kwargs: Any) -> Any:
        request = running.loss
        if request is None or request.outcome is not None:
            return self.usual(logits, *args, **kwargs)
        mean, count = logits.float().sum(), request.count().to(logits.device)
        mean = mean if self.scale == 1 else mean / self.scale  # by which the model multiplied it
        if (items := kwargs.get("num_items_in_batch")) is None:
            return mean.where(count > 0, math.nan)  # with gradients of zero, as from PyTorch
        return mean * count / (items.to(mean.device) if isinstance(items, torch.Tensor) else items)


def _model_objection(model: Any, head: Any) -> str | None:
    if type(model.__dict__.get("_loss_function")) is not LossFunction:
        return "its `loss_function` has been replaced; call `accelerate` again"
    if type(head.__dict__.get(ATTRIBUTE)) is not HeadSwitch:
        return "its output layer has been replaced; call `accelerate` again"
    is_sharded = hasattr(type(head), "unshard")  # FSDP2 has one hook there
    if len(head._forward_hooks) > is_sharded or head._backward_hooks or head._backward_pre_hooks:
        return "its output layer has hooks, which expect logits"
    if "forward" in head.__dict__ and type(head.__dict__.get("_hf_hook")).__name__ != _OFFLOADING:
        return "its output layer's `forward` has been replaced, and expects logits"
    return None


def _next_tokens(labels: Any, options: dict[str, Any]) -> Any:
    if options.get("shift_labels") is not None:
        return options["shift_labels"]
    return functional.pad(labels[..., 1:], (0, 1), value=options.get("ignore_index", _IGNORED))


def _usual_function(model: Any) -> Any:
    function = model.loss_function
    return function.usual if type(function) is LossFunction else function


def _head_name(model: Any) -> str | None:
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None
    return next((name for name, x in model._modules.items() if x is head is not None), None)


class _Backbone:
    """It stands for a model without its head, for any part of that, and for their results."""

    def __init__(self, states: Any) -> None:
        self.last_hidden_state, self.dtype = states, states.dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def __getitem__(self, place: int) -> Any:
        return [self.last_hidden_state][place]

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else None


class _ConstantLayer:
    def __init__(self, result: Any) -> None:
        self.result = self.weight = result

    def __call__(self, x: Any) -> Any:
        return self.result
