"""Runs a layer's own code on small tensors on the CPU, to compare it with a formula."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from cubelet.torch.fusions.base import DiffersError
from cubelet.torch.switching import ATTRIBUTE

_TOLERANCE = 2e-5  # of a row's norm, in f32. The two forms of GELU differ by 4e-4.


@contextmanager
def isolated() -> Iterator[None]:
    """From the caller's modes and random numbers. A layer that fails on a probe differs."""
    with (
        _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False),
        torch.enable_grad(), torch._C._DisableAutocast(), torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):  # fmt: skip
        torch.default_generator.manual_seed(0)
        try:
            yield
        except DiffersError:
            raise
        except Exception as error:
            raise DiffersError(f"it failed on a small probe, with {error!r}") from None


class TensorThatCubeletWouldIgnore:
    """Any use of it fails the probe. The real one may be neutral now, and change later."""


def stand_in(layer: Any, parts: dict[str, Any], is_training: bool = True) -> Any:
    """A shallow copy of a layer, with other parameters or children, and without its mark."""
    copied = object.__new__(type(layer))
    for name, value in vars(layer).items():
        if name != "forward" and not name.endswith(("_hook", "_forward")):
            vars(copied)[name] = copy.copy(value) if isinstance(value, dict | list) else value
    for name, value in (vars(layer) | layer._parameters | layer._buffers).items():
        if isinstance(value, torch.Tensor):
            vars(copied)[name] = TensorThatCubeletWouldIgnore()
    vars(copied).update(parts, training=is_training, **{ATTRIBUTE: None})
    return copied


def result(forward: Callable[..., Any], copied: Any, *args: Any) -> Any:
    """Of code that a fused call would skip, and which must therefore leave no trace."""
    before = dict(vars(copied))
    lengths = {name: len(x) for name, x in before.items() if isinstance(x, dict | list)}
    found = forward(copied, *args)
    for name, value in vars(copied).items():
        is_same = name in before and value is before[name]
        if not is_same or (name in lengths and len(value) != lengths[name]):
            raise DiffersError(f"it changes its `{name}`, which a fused call would not")
    return found


def random(*shape: int, scales: Sequence[float] = (1,)) -> torch.Tensor:
    """A leaf. Rows take the `scales` in turn, so that a clamp or a small constant shows."""
    x = torch.randn(shape, dtype=torch.float32, device="cpu") + 0.5
    for n, scale in enumerate(scales):
        x.view(-1, shape[-1])[n :: len(scales)] *= scale
    return x.requires_grad_()


def projection(inputs: int, outputs: int) -> Any:
    return torch.nn.Linear(inputs, outputs, bias=False, device="cpu", dtype=torch.float32)


def agree(found: Any, expected: Any, leaves: Sequence[Any], tolerance: float = _TOLERANCE) -> bool:
    """In their values, and in the gradients of the leaves."""
    if not isinstance(found, torch.Tensor) or not _is_near(found, expected, tolerance, -1):
        return False
    grad, leaves = random(*found.shape).detach(), [x for x in leaves if x is not None]
    differentiate: Callable[[Any], Any] = lambda y: torch.autograd.grad(  # noqa: E731
        y, leaves, grad, retain_graph=True, materialize_grads=True
    )
    pairs = zip(differentiate(found), differentiate(expected), strict=True)
    return all(_is_near(*pair, tolerance) for pair in pairs)


def _is_near(found: Any, expected: Any, tolerance: float, axis: int | None = None) -> bool:
    if found.shape != expected.shape or found.dtype is not expected.dtype:
        return False
    error, size = (torch.linalg.vector_norm(x, dim=axis) for x in (found - expected, expected))
    return bool((error <= tolerance * size + 1e-6).all())
