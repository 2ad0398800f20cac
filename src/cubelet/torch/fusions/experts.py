"""The experts of a mixture (MoE), as `transformers` holds them, in one parameter a projection."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cubelet.torch import autocast, formulas
from cubelet.torch.elementwise import GATES
from cubelet.torch.experts import grouped_matmul
from cubelet.torch.fusions import probing
from cubelet.torch.fusions.base import DiffersError, Fusion, code_of
from cubelet.torch.fusions.gates import activation_objection, activation_of
from cubelet.torch.routing import route, routes

_WEIGHTS, _BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
_WIDTH, _INNER, _TOKENS = 16, 24, 6  # of a probe


class Form(NamedTuple):
    is_transposed: bool  # whether a weight is (experts, inputs, outputs)
    has_bias: bool
    gate: str | None  # among `GATES`, or None for the layer's own `_apply_gate`
    activation: tuple[str, type] | None


class ExpertsFusion(Fusion):
    kind = "matmul"

    @classmethod
    def recognises(cls, layer: Any) -> bool:
        has_weights = all(getattr(layer._parameters.get(x), "ndim", 0) == 3 for x in _WEIGHTS)
        return has_weights and code_of(type(layer).forward).co_argcount == 4

    @classmethod
    def probe(cls, layer: Any, stock: Any) -> Form:
        names = {name for name, x in layer._parameters.items() if x is not None}
        if names not in ({*_WEIGHTS}, {*_WEIGHTS, *_BIASES}):
            raise DiffersError("it has other parameters than two projections and their biases")
        activation, bare = activation_of(layer._modules)
        form = Form(getattr(layer, "is_transposed", False), len(names) == 4, None, activation)
        count, parts = layer.down_proj.shape[0], {}
        for name, sizes in zip(_WEIGHTS, ((2 * _INNER, _WIDTH), (_WIDTH, _INNER)), strict=True):
            parts[name] = probing.random(count, *(sizes[::-1] if form.is_transposed else sizes))
            parts |= {f"{name}_bias": probing.random(count, sizes[0])} if form.has_bias else {}
        x = probing.random(_TOKENS, _WIDTH, scales=(0.1, 1, 30))
        chosen = probing.random(_TOKENS, count).topk(min(2, count)).indices
        shares = probing.random(*chosen.shape)
        copies = [probing.stand_in(layer, parts | bare, mode) for mode in (True, False)]
        results = [probing.result(stock, copied, x, chosen, shares) for copied in copies]
        for gate in [*GATES, None] if hasattr(layer, "_apply_gate") else GATES:
            gated = _halved(getattr(formulas, gate)) if gate else copies[1]._apply_gate
            expected = formulas.experts(x, chosen, shares, gated, *_parameters(copies[1], form))
            if all(probing.agree(y, expected, [x, shares, *parts.values()]) for y in results):
                return form._replace(gate=gate)
        raise DiffersError("on a probe, it is not a weighted sum of gated MLPs")

    def by_cubelet(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        names = code_of(type(layer).forward).co_varnames[1 + len(args) : 4] if kwargs else ()
        if len(args) + len(kwargs) != 3 or not all(name in kwargs for name in names):
            return "it was called with other arguments than tokens, their experts and their shares"
        x, chosen, shares = *args, *[kwargs[name] for name in names]
        (*_, gate, activation), parameters = self.form, _parameters(layer, self.form)
        if reason := self.objection(x, chosen, shares, *parameters):
            return reason
        if gate and activation and (reason := activation_objection(layer._modules, *activation)):
            return reason
        if x.ndim != 2 or chosen.ndim != 2 or shares.shape != chosen.shape:
            return "its input has a shape that no probe had"
        gated = _halved(GATES[gate]) if gate else layer._apply_gate
        return self.attempt(_mix, x, chosen, shares, gated, *parameters)


def _halved(gate: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda both: gate(*both.chunk(2, -1))


def _parameters(layer: Any, form: Form) -> list[Any]:
    """The weights as (experts, inputs, outputs), and then the biases."""
    weights = [getattr(layer, name) for name in _WEIGHTS]
    biases = [getattr(layer, name) if form.has_bias else None for name in _BIASES]
    return [*(weights if form.is_transposed else [x.mT for x in weights]), *biases]


def _mix(
    x: Any, chosen: Any, shares: Any, gated: Any, up: Any, down: Any, up_bias: Any, down_bias: Any
) -> Any:
    """A choice past the last expert, which stands for one on another rank, adds nothing."""
    ends, order, tokens, places = routes(chosen, up.shape[0])
    rows = route(autocast.narrowed(x), tokens, places)
    rows = grouped_matmul(gated(grouped_matmul(rows, up, ends, up_bias)), down, ends, down_bias)
    rows = rows * shares.to(rows.dtype).flatten().gather(0, order)[:, None]
    return route(rows, places, tokens).to(x.dtype)
