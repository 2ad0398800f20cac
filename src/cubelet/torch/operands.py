"""Checks that an operator and its fake share, and the type in which it sums."""

from typing import Any

import torch

import cubelet as cl

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def require_floats(**tensors: Any) -> None:
    """Each is None, or real floats of 16 bits or more on the first one's device."""
    for name, x in tensors.items():
        if x is not None and not (isinstance(x, torch.Tensor) and x.dtype in _FLOATS):
            found = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
            raise cl.ArgumentError(
                f"argument `{name}` is {found}; expected a tensor of real floats of 16 bits or more"
            )
    require_one_device(**tensors)


def require_one_device(**tensors: Any) -> None:
    first, *others = tensors
    for name in others:
        if (x := tensors[name]) is not None and x.device != tensors[first].device:
            raise cl.ArgumentError(
                f"argument `{name}` is on {x.device}, but `{first}` is on {tensors[first].device}"
            )


def require_shape(name: str, x: Any, shape: Any) -> None:
    if x is not None and tuple(x.shape) != tuple(shape):
        raise cl.ArgumentError(
            f"argument `{name}` has shape {tuple(x.shape)}; expected {tuple(shape)}"
        )


def wide_type(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def views(*tensors: Any) -> list[Any]:
    return [None if x is None else cl.view(x) for x in tensors]


def with_placeholders(found: Any, wanted: Any, model: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """An operator gives a fixed number of tensors, so an empty one stands for each not wanted."""
    rest = iter(found)
    return tuple(next(rest) if is_wanted else model.new_empty(0) for is_wanted in wanted)
