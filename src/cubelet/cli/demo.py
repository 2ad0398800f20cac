"""`cubelet demo`."""

import math
from typing import Any

import numpy as np

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.options import DeviceOption, chosen_device, console


def gelu(x: Any, tanh: Any = cl.tanh) -> Any:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@cl.kernel
def apply_gelu(x: cl.Tensor, out: cl.Tensor) -> None:
    i = cl.ABSOLUTE_POS
    out[i] = gelu(x[i])


def demo(device: DeviceOption = None) -> None:
    """Run a small kernel and a fused matmul, check both against NumPy, and time them."""
    with chosen_device(device) as chosen:
        console.print(f"Running on {chosen} ({chosen.description})")
        is_small, random = chosen.target.is_simulated, np.random.default_rng(0)
        _kernel(random, 1 << (16 if is_small else 24))
        has_matrix_units = chosen.target.supports(cl.hardware.Feature.GROUP_MMA)
        side = 256 if is_small else 4096 if has_matrix_units else 1024
        _matmul(random, side, np.float16 if has_matrix_units else np.float32)
        if is_small:
            console.print("The simulator is for checking kernels, so these speeds are low.")


def _kernel(random: np.random.Generator, count: int) -> None:
    values = random.standard_normal(count, np.float32)
    x, out = cl.asarray(values), cl.empty(count, cl.f32)
    apply_gelu.over(count)(x, out)
    timing.require_close("GELU", out.numpy(), gelu(values.astype(np.float64), np.tanh), 1e-5)
    seconds = cl.benchmark(lambda: apply_gelu.over(count)(x, out)).seconds
    speed = f"{timing.duration(seconds)}, {8 * count / seconds / 1e9:,.2f} GB/s"
    console.print(f"GELU of {count:,} f32 values: matches NumPy; {speed}")


def _matmul(random: np.random.Generator, side: int, dtype: Any) -> None:
    scaled = (random.standard_normal(shape) / side**0.25 for shape in [(side, side)] * 2 + [side])
    on_host = [values.astype(dtype) for values in scaled]
    a, b, bias = map(cl.asarray, on_host)
    out = ops.matmul(a, b, bias=bias, epilogue=gelu)
    left, right, shift = (values.astype(np.float64) for values in on_host)
    expected = gelu(left @ right + shift, np.tanh)
    timing.require_close("matmul", out.numpy(), expected, max(float(np.finfo(dtype).eps), 1e-4))
    seconds = cl.benchmark(lambda: ops.matmul(a, b, bias=bias, epilogue=gelu, out=out)).seconds
    speed = f"{timing.duration(seconds)}, {2 * side**3 / seconds / 1e9:,.1f} GFLOP/s"
    console.print(f"gelu(a @ b + bias), {side}³ in {a.dtype.name}: matches NumPy; {speed}")
