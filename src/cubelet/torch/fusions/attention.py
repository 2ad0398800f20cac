"""The attention layers of `transformers`, through its attention interface.

The entry "sdpa" of that interface gets a wrapper that looks for the layer's mark. So the model's
configuration and masks stay as they were, and a call that Cubelet leaves goes where it went before.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.nn import functional

from cubelet.torch import attending, formulas
from cubelet.torch.fusions import probing, rotations
from cubelet.torch.fusions.base import (
    DiffersError,
    Fusion,
    code_of,
    is_wrapper,
    running,
    source_of,
    stock_of,
    wrapper,
)  # fmt: skip
from cubelet.torch.switching import ATTRIBUTE, PATCHED

SDPA = torch._C._nn.scaled_dot_product_attention
_INTERFACE, _EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
_MOST_DEPTH = 256
_BYPASSED = "its attention implementation has changed; call `accelerate` again"


class Form(NamedTuple):
    implementation: str  # "sdpa" or "eager"
    caps: bool  # whether it heeds the option `softcap`
    has_sinks: bool
    unknown: frozenset[str]  # options that it may read, and that no probe has tried


class AttentionFusion(Fusion):
    """It runs the layer's own `forward`, and takes the two functions which that calls."""

    kind = "attention"

    def __init__(
        self, stock_class: Any, everywhere: bool, form: Any, difference: Any, rotation: Any = None
    ) -> None:
        super().__init__(stock_class, everywhere, form, difference)
        self.rotation: rotations.Rotation | None = rotation
        if stock_class:
            namespace = sys.modules[stock_class.__module__].__dict__
            if rotation and rotation.form:
                rotations.intercept(namespace)
            if form:
                _intercept(namespace, form.implementation)

    def __reduce__(self) -> Any:
        return type(self), (*super().__reduce__()[1], self.rotation)

    @classmethod
    def recognises(cls, layer: Any) -> bool:
        names = set(code_of(type(layer).forward).co_names)
        is_by_hand = "Attention" in type(layer).__name__ and names & {"softmax", SDPA.__name__}
        return bool(_INTERFACE in names or is_by_hand)

    @classmethod
    def probe(cls, layer: Any, stock: Any) -> Form:
        if _INTERFACE not in code_of(stock).co_names:
            raise DiffersError("it does not use the attention interface of `transformers`")
        namespace, implementation = source_of(layer).__globals__, layer.config._attn_implementation
        if implementation == "eager" and _does_without_weights(namespace, stock):
            function = stock_of(namespace[_EAGER])
        elif implementation == "sdpa":
            function = stock_of(namespace[_INTERFACE]["sdpa"])
        else:
            raise DiffersError(f'it was asked for "{implementation}" attention, and not for "sdpa"')
        code, is_sdpa = code_of(function), implementation == "sdpa"
        named = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
        form = Form(implementation, "softcap" in named, "sinks" in code.co_names, frozenset())
        if not _agrees(function, layer, form):
            raise DiffersError("on a probe, its attention function does something of its own")
        tried = {"attention_mask", "scaling", "dropout", *["softcap"] * form.caps}
        tried |= {"is_causal"} if is_sdpa else set()
        words = {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
        return form._replace(unknown=frozenset((named | words) - tried))

    def call(self, stock: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        if is_compiling():
            return stock(layer, *args, **kwargs)
        self.was_called, self.reason = True, _BYPASSED  # until `by_cubelet` is reached
        outer, running.rotation = running.rotation, self.rotation
        try:
            return stock(layer, *args, **kwargs)
        finally:
            running.rotation = outer

    def by_cubelet(
        self, layer: Any, query: Any, key: Any, value: Any, attention_mask: Any = None,
        *others: Any, **options: Any,
    ) -> Any:  # fmt: skip
        implementation, caps, has_sinks, unknown = self.form
        sinks, mask = layer.sinks if has_sinks else None, attention_mask
        if reason := self.objection(query, key, value, mask, sinks):
            return reason
        for name, given in options.items():
            if name in unknown and given is not None and given is not False:
                return f"it was given `{name}`"
        if others or query.ndim != 4 or max(query.shape[3], value.shape[3]) > _MOST_DEPTH:
            return "its operands have a form that Cubelet's attention does not take"
        if mask is not None and mask.requires_grad:
            return "its mask is learnt, and Cubelet would hold that gradient for each sequence"
        dropout, scale = options.get("dropout", 0.0), options.get("scaling")
        if implementation == "sdpa":
            if functional.scaled_dot_product_attention is not SDPA:
                return PATCHED
            terms = mask, dropout, _is_causal(layer, query, mask, options), scale, True
            out = self.attempt(attending.scaled_dot_product_attention, query, key, value, *terms)
        elif layer._forward_hooks or options.get("output_attentions"):
            return "its attention weights may be wanted, and Cubelet never holds them"
        elif scale is None or (mask is not None and not mask.is_floating_point()):
            return "it was given no scale, or a mask that is not additive"
        else:
            softcap = options.get("softcap") if caps else None
            rest = scale, softcap, sinks, dropout if layer.training else 0
            out = self.attempt(_as_eager, query, key, value, mask, *rest)
        return out if type(out) is str else (out.transpose(1, 2).contiguous(), None)

    def why_left(self, layer: Any) -> str | None:
        own, rotary = super().why_left(layer), self.rotation and self.rotation.why_left(layer)
        if not rotary or rotary == own:
            return own
        return f"{f'{own}; and for' if own else 'for'} its rotary embedding, {rotary}"


def rotation_of(layer: Any, everywhere: bool) -> rotations.Rotation | None:
    names = code_of(type(layer).forward).co_names
    if rotations.FUNCTION not in names:
        is_rotary = any("rotary" in name and name.startswith("apply") for name in names)
        reason = f"it has another function than `{rotations.FUNCTION}`"
        return rotations.Rotation(everywhere, None, reason) if is_rotary else None
    try:
        with probing.isolated():
            namespace = source_of(layer).__globals__
            return rotations.Rotation(everywhere, rotations.Rotation.probe(namespace))
    except DiffersError as error:
        return rotations.Rotation(everywhere, None, str(error))


def _as_eager(q: Any, k: Any, v: Any, mask: Any, scale: Any, cap: Any, sinks: Any, p: Any) -> Any:
    return attending.attention(q, k, v, mask=mask, scale=scale, softcap=cap, sinks=sinks, dropout=p)


def _is_causal(layer: Any, query: Any, mask: Any, options: dict[str, Any]) -> bool:
    if mask is not None or query.shape[2] == 1:
        return False
    given = options.get("is_causal")
    return bool(getattr(layer, "is_causal", True) if given is None else given)


def _does_without_weights(namespace: dict[str, Any], stock: Any) -> bool:
    """Whether the layer is eager only because "sdpa" cannot run it, as with a soft cap or sinks."""
    classes: list[Any] = [x for x in namespace.values() if isinstance(x, type)]
    own = [x for x in classes if x.__module__ == namespace["__name__"]]
    family = [x for x in own if hasattr(x, "_supports_sdpa")]
    return (
        any(x._supports_flash_attn or x._supports_flex_attn for x in family)
        and not any(x._supports_sdpa for x in family)
        and "output_attentions" not in code_of(stock).co_varnames
    )


def _agrees(function: Any, layer: Any, form: Form) -> bool:
    """With and without a mask, for a prompt, for one new token, and for a cache with room left."""
    heads, is_sdpa = 2 * getattr(layer, "num_key_value_groups", 1), form.implementation == "sdpa"
    sinks, softcap = probing.random(heads) if form.has_sinks else None, 2.0 if form.caps else None
    copied = probing.stand_in(layer, {"sinks": sinks} if form.has_sinks else {})
    for queries, is_masked in (5, False), (1, False), (3, False), (3, True):
        q, k, v = probing.random(2, heads, queries, 8), *(probing.random(2, 2, 5, 8) for _ in "kv")
        mask = probing.random(2, 1, queries, 5).detach() if is_masked else None
        options = {"scaling": 0.7, "dropout": 0.0} | ({"softcap": softcap} if softcap else {})
        after = queries - 5 if is_sdpa and _is_causal(layer, q, mask, {}) else None
        expected = formulas.attention(q, k, v, mask, sinks, 0.7, after=after, softcap=softcap)
        found, _ = function(copied, q, k, v, mask, **options)
        if not probing.agree(found, expected.transpose(1, 2), [q, k, v, sinks]):
            return False
    return True


def _intercept(namespace: dict[str, Any], implementation: str) -> None:
    """The interface has no entry for "eager". It falls back on a function beside the layer."""
    stock = namespace[_INTERFACE]["sdpa"] if implementation == "sdpa" else namespace[_EAGER]
    if is_wrapper(stock):
        return

    def attend(module: Any, *args: Any, **kwargs: Any) -> Any:
        fusion = getattr(module, ATTRIBUTE, None)
        if type(fusion) is AttentionFusion and fusion.form and fusion.form[0] == implementation:
            outcome = fusion.by_cubelet(module, *args, **kwargs)
            if fusion.is_taken(outcome):
                return outcome
        return stock(module, *args, **kwargs)

    if implementation == "sdpa":
        namespace[_INTERFACE].register("sdpa", wrapper(attend, stock))
    else:
        namespace[_EAGER] = wrapper(attend, stock)
