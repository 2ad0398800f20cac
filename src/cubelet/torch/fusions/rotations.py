"""Rotary embeddings, which an attention layer of `transformers` applies by a function beside it."""

from typing import Any

from torch import nn
from torch.compiler import is_compiling

from cubelet.torch import autocast, formulas
from cubelet.torch.elementwise import rotate
from cubelet.torch.fusions import probing
from cubelet.torch.fusions.base import Chooser, DiffersError, is_wrapper, running, stock_of, wrapper

FUNCTION = "apply_rotary_pos_emb"


class Rotation(Chooser):
    @staticmethod
    def probe(namespace: dict[str, Any]) -> bool:
        q, k = probing.random(2, 4, 3, 16), probing.random(2, 2, 3, 16)
        cos, sin = probing.random(2, 3, 16), probing.random(2, 3, 16)
        for x, y in zip((q, k), stock_of(namespace[FUNCTION])(q, k, cos, sin), strict=True):
            expected = x * cos[:, None] + formulas.half_rotated(x) * sin[:, None]
            if not probing.agree(y, expected, [x, cos, sin]):
                raise DiffersError("on a probe, it is not `x * cos + rotate_half(x) * sin`")
        return True

    def by_cubelet(self, q: Any, k: Any, cos: Any, sin: Any) -> Any:
        if reason := self.objection(q, k, cos, sin):
            return reason
        if q.ndim != 4 or cos.ndim != 3 or not q.shape[3] == k.shape[3] == cos.shape[2]:
            return "it rotates only part of each head, or has other axes"
        # Under autocast, attention would narrow a wider result again.
        if cos.dtype is not q.dtype and not (autocast.is_active(q) and q.itemsize == 2):
            return "its angles have another type than its queries"
        return self.attempt(_rotated, q, k, cos.unsqueeze(1), sin.unsqueeze(1))


def _rotated(q: Any, k: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    return rotate(q, cos, sin, False), rotate(k, cos, sin, False)


def intercept(namespace: dict[str, Any]) -> None:
    """The function is not told of its layer, so a marked one leaves word in `running`."""
    # The package `kernels` makes it a module, which must stay where it is for models to unpickle.
    is_module = isinstance(found := namespace[FUNCTION], nn.Module)
    if is_wrapper(stock := type(found).forward if is_module else found):
        return

    def apply(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (rotation := running.rotation) and rotation.form:
            is_probed = len(given := args[1:] if is_module else args) == 4 and not kwargs
            outcome = rotation.by_cubelet(*given) if is_probed else "it was called with options"
            if rotation.is_taken(outcome):
                return outcome
        return stock(*args, **kwargs)

    if is_module:
        type(found).forward = wrapper(apply, stock)
    else:
        namespace[FUNCTION] = wrapper(apply, stock)
