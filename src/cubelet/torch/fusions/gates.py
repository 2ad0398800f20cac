"""Gated MLPs: `down(activation(gate(x)) * up(x))`.

The projections are still called as layers, so their hooks and any LoRA on them work.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn.modules import module

from cubelet.torch import formulas
from cubelet.torch.eager import saving_hooks
from cubelet.torch.elementwise import GATES
from cubelet.torch.fusions import probing
from cubelet.torch.fusions.base import DiffersError, Fusion, code_of

_WIDTH, _INNER = 8, 16  # of a probe


class Form(NamedTuple):
    first: tuple[str, ...]  # the names of the gate and of `up`, or of one layer that is both
    down: str
    gate: str  # among `GATES`
    activation: tuple[str, type] | None  # the name and the class of a child that is not called


class GateFusion(Fusion):
    @classmethod
    def recognises(cls, layer: Any) -> bool:
        takes_one = code_of(type(layer).forward).co_argcount == 2
        return takes_one and not layer._parameters and bool(_arrangements(layer))

    @classmethod
    def probe(cls, layer: Any, stock: Any) -> Form:
        children = layer._modules.items()
        activation, bare = activation_of({n: x for n, x in children if not _is_projection(x)})
        x = probing.random(2, 3, _WIDTH, scales=(1, 4, 100))
        for first, down in _arrangements(layer):
            parts = {name: probing.projection(_WIDTH, 2 * _INNER // len(first)) for name in first}
            parts[down] = probing.projection(_INNER, _WIDTH)
            leaves = [x, *(part.weight for part in parts.values())]
            copies = [probing.stand_in(layer, parts | bare, mode) for mode in (True, False)]
            try:
                results = [probing.result(stock, copied, x) for copied in copies]
            except RuntimeError:  # the projections have other parts to play
                continue
            for gate in GATES:
                expected = parts[down](getattr(formulas, gate)(*_projected(parts, first, x)))
                if all(probing.agree(y, expected, leaves) for y in results):
                    return Form(first, down, gate, activation)
        raise DiffersError("on a probe, it is not gated by SiLU, or by GELU in its tanh form")

    def call(self, stock: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        (first, down, gate, activation), children = self.form, layer._modules
        x = args[0] if args else next(iter(kwargs.values()), None)
        if reason := self.objection(x) or (
            activation and activation_objection(children, *activation)
        ):
            self.is_taken(reason)
            return stock(layer, *args, **kwargs)
        pair = _projected(children, first, x)
        outcome = self.objection(*pair) or self.attempt(GATES[gate], *pair)
        formula: Callable[..., Any] = getattr(formulas, gate)
        return children[down](outcome if self.is_taken(outcome) else formula(*pair))


def activation_of(children: Any) -> tuple[tuple[str, type] | None, dict[str, Any]]:
    """The name and the class of the only one, and its stand-in, which runs no hooks."""
    if len(children) > 1 or any(x._parameters or x._modules for x in children.values()):
        raise DiffersError("it has more parts than its projections and a plain activation")
    for name, child in children.items():
        return (name, type(child)), {name: probing.stand_in(child, {}).forward}
    return None, {}


def activation_objection(children: Any, name: str, probed: Any) -> str | None:
    child = children.get(name)
    if type(child) is not probed or "forward" in child.__dict__:
        return "its activation has been replaced; call `accelerate` again"
    is_hooked = child._forward_hooks or child._forward_pre_hooks
    is_hooked = is_hooked or child._backward_hooks or child._backward_pre_hooks
    if module._global_forward_hooks or module._global_forward_pre_hooks:
        is_hooked = is_hooked or not saving_hooks()  # they come and go with modes
    return "its activation has hooks, which a fused call would skip" if is_hooked else None


def _projected(children: Any, first: tuple[str, ...], x: Any) -> Any:
    if len(first) == 1:
        return children[first[0]](x).chunk(2, -1)
    return children[first[0]](x), children[first[1]](x)


def _is_projection(layer: Any) -> bool:
    """A linear layer, or an adapter or a quantised layer that stands for one."""
    return {"in_features", "out_features"} <= vars(layer).keys() if layer is not None else False


def _arrangements(layer: Any) -> list[tuple[tuple[str, ...], str]]:
    """The ways in which its projections' sizes fit a gated MLP."""
    children = layer._modules.items()
    sizes = {name: (x.in_features, x.out_features) for name, x in children if _is_projection(x)}
    found = []
    for *first, down in itertools.permutations(sizes) if len(sizes) in (2, 3) else ():
        inner, width = sizes[down]
        is_distinct = inner != width or "gate" in first[0]  # from the three of an attention
        if is_distinct and all(sizes[name] == (width, 2 * inner // len(first)) for name in first):
            found.append((tuple(first), down))
    return found
