"""Which calls of an accelerated layer are ours to take. Each function gives a reason not to."""

import functools
import sys
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._device import DeviceContext

import cubelet as cl
from cubelet.jit import devices
from cubelet.torch.eager import PLAIN
from cubelet.torch.registry import allows_tf32

_NARROW = torch.float16, torch.bfloat16
_TYPES = *_NARROW, torch.float32, torch.float64, torch.complex64, torch.complex128
_TRACED = (*PLAIN, FakeTensor, FunctionalTensor)  # what stands for a plain tensor in an export
_OVERRIDE = "`accelerate(model, everywhere=True)` takes such calls too"
AS_F32 = f"whole layers in f32 are known to gain only with tf32 or autocast; {_OVERRIDE}"
IRREGULAR = "its input is nested, sparse or empty"
_ATTENDS_IN_F32 = f"Cubelet's attention is made for f16 and bf16; {_OVERRIDE}"
SMALL = f"PyTorch starts its own kernel sooner, which decides for so small an input; {_OVERRIDE}"
ON_THE_CPU = (
    "PyTorch is often faster on the CPU, unless a large `Linear` gets a few rows and needs no "
    f"gradients; {_OVERRIDE}"
)
_IN_GROUPS = f"the gradients of convolutions in groups are not known to gain; {_OVERRIDE}"
_CHANNELS_FIRST = f"PyTorch is often faster unless the input is channels-last; {_OVERRIDE}"


def speed_objection(place: Any, dtype: Any, kind: str, everywhere: bool) -> str | None:
    """Cubelet is level with PyTorch where it multiplies by group MMA (`wgmma`), and not elsewhere.

    `kind` is "rows", "attention", or the name of PyTorch's switch for tf32.
    """
    reason = _device_or_type_objection(place, dtype, everywhere)
    if reason is not AS_F32:
        return reason
    if kind == "attention":
        return _ATTENDS_IN_F32
    return None if kind == "rows" or allows_tf32(kind) else reason


speed_objection._dynamo_marked_constant = True  # type: ignore[attr-defined]  # called, and never traced


@functools.cache
def _device_or_type_objection(place: Any, dtype: Any, everywhere: bool) -> str | None:
    if place.type not in ("cpu", "cuda"):
        return f"Cubelet takes no tensors on {place.type}"
    if dtype not in _TYPES:
        return f"Cubelet's layers take no {dtype}"
    if place.type == "cpu":
        return None if everywhere else ON_THE_CPU
    try:
        target = devices.of_torch(torch, place.index).target
    except cl.Error as error:
        return f"Cubelet cannot use {place}: {error}"
    if everywhere:
        return None
    if not target.supports(cl.hardware.Feature.GROUP_MMA):
        return f"Cubelet is known to match PyTorch only on a GPU with group MMA; {_OVERRIDE}"
    if dtype is torch.float32:
        return AS_F32
    return None if dtype in _NARROW else f"PyTorch is as fast or faster in {dtype}; {_OVERRIDE}"


def convolution_objection(layer: Any, x: Any, rank: int) -> str | None:
    """Of speed again. `rank` counts all the weight's axes."""
    if layer.groups != 1:
        return _IN_GROUPS
    return (
        None if x.ndim == rank and (x.stride(1) == 1 or _cuts_patches(layer)) else _CHANNELS_FIRST
    )


def _cuts_patches(layer: Any) -> bool:
    """As a vision transformer's first layer does. cuDNN is slow at that in either layout."""
    is_of_image = layer.in_channels == 3 and not layer.transposed and len(layer.stride) == 2
    return bool(is_of_image and layer.stride == layer.kernel_size and min(layer.stride) >= 4)


def subclass_objection(x: Any, weight: Any, bias: Any) -> str | None:
    """A subclass knows PyTorch's operators, and not ours."""
    known = _TRACED if torch.compiler.is_compiling() else PLAIN
    for name, value in ("weight", weight), ("bias", bias), ("input", x):
        if type(value) not in known:
            return f"its {name} is a {type(value).__name__}, which is no plain tensor"
    return None


def transform_objection() -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "it ran under a transform of torch.func"
    if torch.autograd.forward_ad._current_level >= 0:
        return "it ran in forward mode"
    return None


def watcher_objection() -> str | None:
    """Only `torch.compile` and `torch.export` are shown Cubelet's operators."""
    if reason := transform_objection():
        return reason
    if torch.compiler.is_dynamo_compiling():
        return None
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        return "it ran under torch.onnx.export"
    if torch.compiler.is_exporting():
        return None
    return "it ran under a tracer or a mode, which may know only PyTorch's operators"


def is_default_device_set() -> bool:
    """Whether the only mode for functions is that of `torch.device`, which ignores products."""
    if torch.compiler.is_dynamo_compiling() or not torch._C._is_torch_function_mode_enabled():
        return False
    count = torch._C._len_torch_function_stack()
    return all(type(torch._C._get_function_stack_at(n)) is DeviceContext for n in range(count))
