"""The switch of each kind of layer. Pickled models name these classes."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch._C import _any_requires_grad, is_grad_enabled
from torch.jit import is_scripting
from torch.nn import functional

import cubelet as cl
from cubelet.torch import on_the_cpu, rules
from cubelet.torch.convolutions import conv, conv_transpose
from cubelet.torch.eager import saving_hooks
from cubelet.torch.products import linear, matmul, product
from cubelet.torch.registry import precision
from cubelet.torch.switching import ATTRIBUTE, IS_FASTER_ON_CPU, Switch, is_stock

# From where no patch reaches, since one may be older than this module.
_BUILT_IN: Any = torch._C._VariableFunctions
_SIZED = "it was given an `output_size`"
_LINEAR, _ADDMM = torch._C._nn.linear, _BUILT_IN.addmm


class _ProductSwitch(Switch):
    is_linear: ClassVar[bool]  # whether the weight's last axis is the one that is summed

    def _repeat_on_cubelet(
        self, layer: Any, x: Any, weight: Any, bias: Any, is_autocast: bool, circumstances: Any
    ) -> Any:
        """Decoding is bound by the host, so this goes straight to the replay."""
        if x.numel() and not self.is_patched(layer):
            try:
                if circumstances[IS_FASTER_ON_CPU]:
                    operands = x, weight, bias, self.is_linear, "exact"
                    return on_the_cpu.on_pytorchs_threads(product, *operands)
                if not (is_autocast or (is_grad_enabled() and _any_requires_grad(x, weight, bias))):
                    return product(x, weight, bias, self.is_linear, precision(x, "matmul"))
                if not saving_hooks():
                    return self.by_cubelet(layer, x, weight, bias)
            except cl.KernelError:
                raise
            except (cl.Error, RuntimeError):  # the longer way has an answer to each
                pass
        return self._try_cubelet(layer, x, weight, bias, circumstances)

    def by_cubelet_under_hooks(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        """PyTorch makes one `addmm` or `mm` of plain rows. For other inputs it has several ways."""
        if bias is not None and (bias.ndim != 1 or not bias.is_contiguous()):
            return None
        if x.ndim == 2:
            return self.by_cubelet(layer, x, weight, bias)
        shape, strides = x.shape, x.stride()
        are_rows = all(strides[n - 1] == strides[n] * shape[n] for n in range(1, x.ndim))
        if x.ndim < 2 or strides[-1] != 1 or not are_rows:
            return None
        return self.by_cubelet(layer, x.view(-1, shape[-1]), weight, bias).view(*shape[:-1], -1)


class LinearSwitch(_ProductSwitch):
    is_linear = True
    is_faster_on_cpu = staticmethod(on_the_cpu.is_faster)

    @staticmethod
    def forward_around(stock: Any) -> Callable[..., Any]:
        def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
            if is_scripting():
                return functional.linear(input, self.weight, self.bias)
            switch = getattr(self, ATTRIBUTE, None)
            return stock(self, input) if switch is None else switch.call(self, input)

        return forward

    def is_patched(self, layer: Any) -> bool:
        return functional.linear is not _LINEAR

    def by_cubelet(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        return linear(x, weight, bias)

    def by_pytorch(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        return functional.linear(x, weight, bias)


class TransposedLinearSwitch(_ProductSwitch):
    """For the `Conv1D` of Hugging Face's `transformers`, which is GPT-2's linear layer."""

    is_linear = False

    @staticmethod
    def forward_around(stock: Any) -> Callable[..., Any]:
        def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
            if is_scripting():
                return torch.matmul(x, self.weight) + self.bias
            switch = getattr(self, ATTRIBUTE, None)
            return stock(self, x) if switch is None else switch.call(self, x)

        return forward

    def is_patched(self, layer: Any) -> bool:
        return torch.addmm is not _ADDMM

    def by_cubelet(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        return matmul(x, weight, bias)

    def by_pytorch(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        rows = torch.addmm(bias, x.view(-1, x.size(-1)), weight)
        return rows.view(x.size()[:-1] + (layer.nf,))  # noqa: RUF005 - a tracer's size has no length


class ConvSwitch(Switch):
    kind = "conv"

    def __init__(self, stock_class: Any, everywhere: bool) -> None:
        super().__init__(stock_class, everywhere)
        self._name, method = stock_class.__name__.lower(), stock_class._conv_forward
        self._function = getattr(_BUILT_IN, self._name)
        self._method = method if is_stock(method, stock_class) else None

    @staticmethod
    def forward_around(stock: Any) -> Callable[..., Any]:
        def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
            if is_scripting():
                return self._conv_forward(input, self.weight, self.bias)
            switch = getattr(self, ATTRIBUTE, None)
            return stock(self, input) if switch is None else switch.call(self, input)

        return forward

    def is_patched(self, layer: Any) -> bool:
        return (
            "_conv_forward" in layer.__dict__
            or type(layer)._conv_forward is not self._method
            or getattr(functional, self._name) is not self._function
        )

    def input_objection(self, layer: Any, x: Any, weight: Any) -> str | None:
        return None if self.everywhere else rules.convolution_objection(layer, x, weight.ndim)

    def by_cubelet_under_hooks(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        """PyTorch splits a complex convolution, and saves a padded copy where margins differ."""
        margins = layer._reversed_padding_repeated_twice
        if x.is_complex() or (layer.padding_mode == "zeros" and margins[::2] != margins[1::2]):
            return None
        return self.by_cubelet(layer, x, weight, bias)

    def by_cubelet(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        padding = layer.padding
        if layer.padding_mode != "zeros":
            x = functional.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode)
            padding = 0
        return conv(x, weight, bias, layer.stride, padding, layer.dilation, layer.groups)

    def by_pytorch(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        return layer._conv_forward(x, weight, bias)


class TransposedConvSwitch(Switch):
    kind, input_objection = "conv", ConvSwitch.input_objection

    def __init__(self, stock_class: Any, everywhere: bool) -> None:
        super().__init__(stock_class, everywhere)
        self._name = _transposing_name(stock_class.__name__)
        self._function = getattr(_BUILT_IN, self._name)

    @staticmethod
    def forward_around(stock: Any) -> Callable[..., Any]:
        function = getattr(_BUILT_IN, _transposing_name(stock.__qualname__))

        def forward(
            self: Any, input: torch.Tensor, output_size: list[int] | None = None
        ) -> torch.Tensor:
            if is_scripting():
                stride, padding, dilation = self.stride, self.padding, self.dilation
                extra = self._output_padding(
                    input, output_size, stride, padding, self.kernel_size, len(stride), dilation
                )
                return function(
                    input, self.weight, self.bias, stride, padding, extra, self.groups, dilation
                )
            switch = getattr(self, ATTRIBUTE, None)
            if switch is not None and output_size is None and self.padding_mode == "zeros":
                return switch.call(self, input)
            if switch is not None and not torch.compiler.is_compiling():
                switch.note_left(_SIZED)
            return stock(self, input, output_size)

        return forward

    def is_patched(self, layer: Any) -> bool:
        return getattr(functional, self._name) is not self._function

    def by_cubelet_under_hooks(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        """PyTorch splits a complex convolution, and never saves a padded copy."""
        if x.is_complex() or any(map(operator.ge, layer.output_padding, layer.stride)):
            return None
        return self.by_cubelet(layer, x, weight, bias)

    def by_cubelet(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        return conv_transpose(x, weight, bias, *_transposing_options(layer))

    def by_pytorch(self, layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        return getattr(functional, self._name)(x, weight, bias, *_transposing_options(layer))


def _transposing_name(class_name: str) -> str:
    return "conv_transpose" + class_name.removeprefix("ConvTranspose")[:2]


def _transposing_options(layer: Any) -> tuple[Any, ...]:
    return layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
