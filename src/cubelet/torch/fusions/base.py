"""What all fusions share: the mark on a layer, and the choice of who takes a call."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, ClassVar

import torch
from torch._C import _is_any_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling

import cubelet as cl
from cubelet.torch import autocast, rules
from cubelet.torch.eager import PLAIN, is_watched, saving_hooks
from cubelet.torch.switching import ATTRIBUTE, log_once

_LEFT_TO_COMPILER = "the compiler fuses it with its neighbours"


class _Running(threading.local):
    """What a marked layer tells the functions that its own `forward` calls."""

    def __init__(self) -> None:
        self.rotation: Any = None
        self.loss: Any = None


running = _Running()


class DiffersError(Exception):
    """A layer does something that its fusion does not. The message is for `coverage`."""


class Chooser:
    """Chooses who takes each call of one step, and remembers why for `coverage`."""

    kind: ClassVar[str] = "rows"  # for `rules.speed_objection`. Other kinds follow autocast.

    def __init__(self, everywhere: bool, form: Any, difference: str | None = None) -> None:
        """`form` is what the probe found. It is None if that found a `difference`."""
        self.everywhere, self.form, self.difference = everywhere, form, difference
        self.was_called = False
        self.reason: str | None = None  # that PyTorch took the latest call
        self._failure: str | None = None  # after which PyTorch takes them all

    def __reduce__(self) -> Any:
        return type(self), (self.everywhere, self.form, self.difference)

    def objection(self, x: Any, *others: Any) -> str | None:
        """To Cubelet's taking a call on these tensors. The others may be None."""
        if not isinstance(x, torch.Tensor):
            return f"its input is a {type(x).__name__}, which is no plain tensor"
        if not self.everywhere and type(x) is torch.Tensor and x.is_cpu:
            return rules.ON_THE_CPU  # at once, since a decoding model asks at each small step
        for value in x, *others:
            if type(value) not in PLAIN and (reason := rules.subclass_objection(value, None, None)):
                return reason.replace("its input", "one of its operands", value is not x)
        if is_watched() and (reason := self._watcher_objection()):
            return reason
        if x.is_nested or x.layout is not torch.strided or not x.numel():
            return rules.IRREGULAR
        return self.speed_objection(x)

    def speed_objection(self, x: Any) -> str | None:
        is_narrowed = self.kind != "rows" and _is_any_autocast_enabled()
        dtype = autocast.target_type(x) if is_narrowed else x.dtype
        if not dtype.is_floating_point:
            return f"Cubelet's fused layers take no {dtype}"
        return self._failure or rules.speed_objection(x.device, dtype, self.kind, self.everywhere)

    def _watcher_objection(self) -> str | None:
        """Under a checkpoint's hooks modes have no say, since both passes must save the same."""
        if is_compiling():
            return _LEFT_TO_COMPILER if self.kind == "rows" else rules.watcher_objection()
        if is_grad_enabled() and saving_hooks() and not torch._C._is_tracing():
            return rules.transform_objection()
        if rules.is_default_device_set():
            with torch._C.DisableTorchFunction():
                return rules.watcher_objection() if is_watched() else None
        return rules.watcher_objection()

    def attempt(self, operator: Callable[..., Any], *args: Any) -> Any:
        """Its result, or the reason that there is none."""
        try:
            return operator(*args)
        except cl.ArgumentError as error:
            return f"Cubelet refused its operands: {error}"
        except (cl.UnsupportedError, cl.CompileError) as error:
            self._failure = f"Cubelet could not run it: {error}"
            return self._failure

    def is_taken(self, outcome: Any) -> bool:
        """An outcome is a result or a reason. A compiled graph must not note its own."""
        if type(outcome) is not str:
            if not is_compiling():
                self.was_called, self.reason = True, None
            return True
        if not is_compiling():
            self.was_called, self.reason = True, outcome
            log_once(outcome)
        return False

    def why_left(self, layer: Any) -> str | None:
        if self.difference or self.was_called:
            return self.difference or self.reason
        weights = (x for x in layer.parameters() if x.is_floating_point() and not x.is_meta)
        weight = next(weights, None)
        return None if weight is None else self.speed_objection(weight)


class Fusion(Chooser):
    """A layer's mark. As for a `Switch`, the class gets a `forward` that looks for it."""

    def __init__(self, stock_class: Any, everywhere: bool, form: Any, difference: Any) -> None:
        super().__init__(everywhere, form, difference)
        self.stock_class = stock_class  # which defines the layer's `forward`; None if it is left
        if stock_class and not is_wrapper(stock_class.forward):
            setattr(stock_class, ATTRIBUTE, None)
            stock_class.forward = _forward_around(stock_class.forward, stock_class)

    def __reduce__(self) -> Any:
        return type(self), (self.stock_class, *super().__reduce__()[1])

    @classmethod
    def recognises(cls, layer: Any) -> bool:
        """From its parts alone."""
        raise NotImplementedError

    @classmethod
    def probe(cls, layer: Any, stock: Any) -> Any:
        """Its form, which is plain data. It raises `DiffersError` if no formula fits."""
        raise NotImplementedError

    def by_cubelet(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """The result, or the reason that PyTorch should take the call."""
        raise NotImplementedError

    def call(self, stock: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        outcome = self.by_cubelet(layer, *args, **kwargs)
        return outcome if self.is_taken(outcome) else stock(layer, *args, **kwargs)


def _forward_around(stock: Any, stock_class: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        fusion = self._cubelet
        if fusion is None or fusion.stock_class is not stock_class:
            return stock(self, *args, **kwargs)
        return fusion.call(stock, self, args, kwargs)

    # `torch.jit.script` reads the source of what a method wraps, and looks in the method's globals.
    code = forward.__code__.replace()  # Dynamo counts recompilations for each code object
    return wrapper(FunctionType(code, stock.__globals__, closure=forward.__closure__), stock)


def wrapper(function: Any, stock: Any) -> Any:
    functools.update_wrapper(function, stock)
    function._cubelet_wraps = stock
    return function


def is_wrapper(function: Any) -> bool:
    """Another library's wrapper around ours may have copied the attribute."""
    stock = getattr(function, "_cubelet_wraps", None)
    return stock is not None and stock is function.__wrapped__


def is_stock_function(function: Any) -> bool:
    """Whether `torch.nn.functional` itself defined it."""
    return getattr(function, "__globals__", None) is torch.nn.functional.__dict__


def stock_of(function: Any) -> Any:
    return function.__wrapped__ if is_wrapper(function) else function


def source_of(layer: Any) -> Any:
    """The function that was written as its `forward`, under any decorators."""
    return inspect.unwrap(type(layer).forward)


def code_of(function: Any) -> CodeType:
    """Empty for a callable that is no function."""
    return getattr(inspect.unwrap(function), "__code__", None) or (lambda: None).__code__
