"""The switch that `accelerate` gives a layer. It chooses, at each call, who takes the call.

The layer's class stays, since many tools match a layer by it. A `forward` on the layer itself
could not tell it from a copy that shares its `__dict__`. So the class gets a `forward` that looks
for a switch, and calls the one that it replaced if the layer has none.
"""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _is_any_autocast_enabled, is_grad_enabled
from torch.autograd import profiler
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

import cubelet as cl
from cubelet.torch import autocast, eager, on_the_cpu, rules
from cubelet.torch.eager import PLAIN, is_watched, saving_hooks
from cubelet.torch.registry import allows_tf32

ATTRIBUTE = "_cubelet"
PATCHED = "something has replaced a function that its `forward` calls"
IS_FASTER_ON_CPU = 3  # its index in `Switch._circumstances`: a named tuple would slow every call
_UNLIKE = "it ran under checkpointing or other hooks, for which PyTorch would save other tensors"
_switching_forwards: set[Callable[..., Any]] = set()
_log = logging.getLogger("cubelet.torch")


def is_stock(function: Any, stock_class: type) -> bool:
    """Whether the class's own module defined it. A wrapper may have copied all its names."""
    return getattr(function, "__globals__", None) is vars(sys.modules[stock_class.__module__])


def is_switching(function: Any) -> bool:
    return any(function is forward for forward in _switching_forwards)


class Switch:
    """It holds no layer, so shallow copies may share it, and a deleted model is freed at once."""

    kind: ClassVar[str] = "matmul"  # which of PyTorch's switches for tf32 applies

    def __init__(self, stock_class: Any, everywhere: bool) -> None:
        self.stock_class, self.everywhere, self.was_called = stock_class, everywhere, False
        self.reason: str | None = None  # that PyTorch took the latest call
        self._failure: str | None = None  # after which PyTorch takes them all
        self._settled_for: Any = None  # the circumstances in which the next goes the same way
        if is_stock(stock := stock_class.forward, stock_class):
            forward = self.forward_around(stock)
            forward.__module__, forward.__qualname__ = stock.__module__, stock.__qualname__
            _switching_forwards.add(forward)
            setattr(stock_class, ATTRIBUTE, None)  # a module is slow to find that it lacks one
            stock_class.forward = forward

    def __reduce__(self) -> Any:
        return type(self), (self.stock_class, self.everywhere)

    @staticmethod
    def forward_around(stock: Any) -> Callable[..., Any]:
        """The class's new `forward`, with a branch that `torch.jit.script` compiles alone."""
        raise NotImplementedError

    def by_cubelet(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        raise NotImplementedError

    def by_pytorch(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        raise NotImplementedError

    def is_patched(self, layer: Any) -> bool:
        """Whether `by_pytorch` would call something that `by_cubelet` does not stand for."""
        raise NotImplementedError

    def by_cubelet_under_hooks(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        """`by_cubelet`, saving for the backward pass just what `by_pytorch` would, or else None.

        A checkpoint runs a layer twice, and gives what the second call saved to the first call's
        node. A mode, a switch or a failure may send the two calls different ways.
        """
        raise NotImplementedError

    def input_objection(self, layer: Any, x: Any, weight: Any) -> str | None:
        """Why PyTorch is faster for this input, where it is not for all."""
        return None

    def is_faster_on_cpu(self, x: Any, weight: Any, bias: Any) -> bool:
        """Whether Cubelet is, although the CPU is mostly left to PyTorch."""
        return False

    def patch_objection(self, layer: Any) -> str | None:
        return PATCHED if self.is_patched(layer) else None

    def call(self, layer: Any, x: Any) -> Any:
        """A plain call like the last one goes the same way, so that deciding costs little."""
        is_left = not is_dynamo_compiling() and self.reason is not None  # then whoever watches
        if not is_left and is_watched():
            return self._decide(layer, x)
        if profiler._is_profiler_enabled or type(layer) is not self.stock_class:
            return self._decide(layer, x)
        fields = layer.__dict__  # a module's own search for a parameter is slow
        weight, bias = fields["_parameters"].get("weight"), fields["_parameters"].get("bias", ())
        is_autocast, settled = _is_any_autocast_enabled(), self._settled_for  # threads share it
        if (
            type(x) is not Tensor
            or type(weight) is not Parameter
            or type(bias) not in PLAIN
            or "weight" in fields
            or "bias" in fields
            or self._circumstances(x, weight, bias, is_autocast) != settled
        ):
            return self._decide(layer, x)
        if is_left:
            return self.by_pytorch(layer, x, weight, bias)
        return self._repeat_on_cubelet(layer, x, weight, bias, is_autocast, settled)

    def _circumstances(self, x: Any, weight: Any, bias: Any, is_autocast: bool) -> Any:
        """All that `_weight_objection` depends on, and then `is_faster_on_cpu`."""
        dtype = autocast.target_type(weight) if is_autocast else weight.dtype
        is_faster = weight.is_cpu and not is_autocast and self.is_faster_on_cpu(x, weight, bias)
        return dtype, weight.device, dtype is torch.float32 and allows_tf32(self.kind), is_faster

    def _repeat_on_cubelet(
        self, layer: Any, x: Any, weight: Any, bias: Any, is_autocast: bool, circumstances: Any
    ) -> Any:
        """After a call that Cubelet took."""
        return self._try_cubelet(layer, x, weight, bias, circumstances)

    def _decide(self, layer: Any, x: Any) -> Any:
        weight, bias = layer.weight, layer.bias
        if x is not None and type(x) in PLAIN and type(weight) in PLAIN and type(bias) in PLAIN:
            if not is_watched():
                return self._decide_eagerly(layer, x, weight, bias)
            if rules.is_default_device_set():
                with torch._C.DisableTorchFunction():  # its mode slows each look at a tensor
                    if not is_watched():
                        return self._decide_eagerly(layer, x, weight, bias)
        reason = rules.subclass_objection(x, weight, bias) or rules.watcher_objection()
        if is_compiling():  # a compiled graph must not depend on earlier calls, or note its own
            reason = reason or self._weight_objection(weight) or self.patch_objection(layer)
            is_ours = not (reason or self.input_objection(layer, x, weight))
            return (self.by_cubelet if is_ours else self.by_pytorch)(layer, x, weight, bias)
        return self._leave(reason, layer, x, weight, bias)

    def _decide_eagerly(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        """An eager call on plain tensors."""
        circumstances = self._circumstances(x, weight, bias, _is_any_autocast_enabled())
        reason = None if circumstances[IS_FASTER_ON_CPU] else self._weight_objection(weight)
        if not (reason := reason or self._failure):
            return self._try_cubelet(layer, x, weight, bias, circumstances)
        log_once(reason)
        result = self._leave(reason, layer, x, weight, bias)
        self._settled_for = circumstances
        return result

    def _try_cubelet(self, layer: Any, x: Any, weight: Any, bias: Any, circumstances: Any) -> Any:
        """One whose weight suits Cubelet."""
        if x.is_nested or x.layout is not torch.strided or not x.numel():
            return self._leave(rules.IRREGULAR, layer, x, weight, bias)
        if reason := self.patch_objection(layer) or self.input_objection(layer, x, weight):
            log_once(reason)
            return self._leave(reason, layer, x, weight, bias)
        is_hooked = is_grad_enabled() and saving_hooks() and _any_requires_grad(x, weight, bias)
        run = self.by_cubelet_under_hooks if is_hooked else self.by_cubelet
        if circumstances[IS_FASTER_ON_CPU]:
            run = functools.partial(on_the_cpu.on_pytorchs_threads, run)
        try:
            result = run(layer, x, weight, bias)
        except cl.ArgumentError as error:
            reason = f"Cubelet refused its operands: {error}"
        except (cl.UnsupportedError, cl.CompileError) as error:
            reason = self._failure = f"Cubelet could not run it: {error}"
            log_once(reason)
        else:
            if result is not None:
                self.was_called, self.reason, self._settled_for = True, None, circumstances
                return result
            log_once(reason := _UNLIKE)
        return self._leave(reason, layer, x, weight, bias)

    def _weight_objection(self, weight: Any) -> str | None:
        dtype = autocast.target_type(weight) if _is_any_autocast_enabled() else weight.dtype
        return rules.speed_objection(weight.device, dtype, self.kind, self.everywhere)

    def note_left(self, reason: str | None) -> None:
        self.was_called, self.reason, self._settled_for = True, reason, None

    def _leave(self, reason: str | None, layer: Any, *operands: Any) -> Any:
        self.note_left(reason)
        if not profiler._is_profiler_enabled:
            return self.by_pytorch(layer, *operands)
        with eager.profiled("cubelet::left_to_pytorch", ()):
            return self.by_pytorch(layer, *operands)


@functools.cache
def log_once(reason: str) -> None:
    _log.warning("An accelerated layer was left to PyTorch: %s", reason)
