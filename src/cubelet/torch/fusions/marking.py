"""Finds the fusion that may suit a layer, probes the layer, and makes its mark."""

from types import FunctionType
from typing import Any

from cubelet.torch.fusions import probing
from cubelet.torch.fusions.attention import AttentionFusion, rotation_of
from cubelet.torch.fusions.base import DiffersError, Fusion, stock_of
from cubelet.torch.fusions.experts import ExpertsFusion
from cubelet.torch.fusions.gates import GateFusion
from cubelet.torch.fusions.loss import LossFusion
from cubelet.torch.fusions.multihead import MultiheadFusion
from cubelet.torch.fusions.norms import NormFusion

_FUSIONS: tuple[type[Fusion], ...] = (
    MultiheadFusion, AttentionFusion, NormFusion, GateFusion, ExpertsFusion,
)  # fmt: skip


def fusion_class(layer: Any) -> type[Fusion] | None:
    if type(vars(owner_of_forward(layer))["forward"]) is not FunctionType:  # as when it is scripted
        return None
    return next((kind for kind in _FUSIONS if kind.recognises(layer)), None)


def owner_of_forward(layer: Any) -> Any:
    return next(base for base in type(layer).__mro__ if "forward" in vars(base))


def mark(layer: Any, kind: type[Fusion], everywhere: bool, obstacle: str | None) -> Fusion:
    """A layer that differs gets one too, which only holds the reason."""
    if obstacle:
        return kind(None, everywhere, None, obstacle)
    owner, form, difference = owner_of_forward(layer), None, None
    try:
        with probing.isolated():
            form = kind.probe(layer, stock_of(owner.forward))
    except DiffersError as error:
        difference = str(error)
    if kind is AttentionFusion:
        rotation = rotation_of(layer, everywhere)
        is_used = form or (rotation and rotation.form)
        return AttentionFusion(owner if is_used else None, everywhere, form, difference, rotation)
    fusion = kind(owner if form else None, everywhere, form, difference)
    if form and isinstance(fusion, LossFusion):
        fusion.attach(layer)
    return fusion
