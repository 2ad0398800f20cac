"""The libraries that make the operands, work out the answers, and are timed beside Cubelet."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.cli.bench import timing
from cubelet.cli.bench.gemm.types import Numbers
from cubelet.ops.operands import transposed

_SEED = 0


class Peer:
    """NumPy, unless a subclass says otherwise."""

    name, default_dtype = "NumPy", "f32"
    functions: Any = np

    def __init__(self, device: cl.Device) -> None:
        self.device = self.own_device = device
        self._generator: Any = np.random.default_rng(_SEED)

    def matrices(
        self, shape: tuple[int, ...], dtype: cl.DType, order: str = "n", scale: float = 1
    ) -> Any:
        """Normal values, stored row by row if `order` is n, and column by column if it is t."""
        if order == "t":
            return self.matrices((*shape[:-2], shape[-1], shape[-2]), dtype, scale=scale).mT
        values = (
            self._normal(shape) + 1j * self._normal(shape)
            if dtype.is_complex
            else self._normal(shape)
        )
        return self.cast(values * scale, dtype)

    def set_precision(self, precision: str) -> None:
        """For the calls that follow."""

    def product(self, numbers: Numbers, a: Any, b: Any, out: Any) -> Callable[[], Any]:
        if numbers.result:  # NumPy multiplies no narrow type into a wider one
            a, b = self.cast(a, numbers.result), self.cast(b, numbers.result)
        return partial(np.matmul, a, b, out=out)

    def taken(self, x: Any) -> Any:
        """From Cubelet."""
        return cl.view(x).numpy()

    def poisoned(self, shape: tuple[int, ...], dtype: cl.DType) -> Any:
        return np.full(shape, _poison(dtype), dtype.numpy)

    def for_cubelet(self, x: Any) -> Any:
        return x

    def cast(self, x: Any, dtype: cl.DType) -> Any:
        return x.astype(dtype.numpy)

    def relu_in_place(self, x: Any) -> None:
        np.maximum(x, 0, out=x)

    def bias_gelu(self, a: Any, b: Any, bias: Any, out: Any) -> Any:
        """With GELU's tanh form, since NumPy has no erf."""
        x = np.add(np.matmul(a, b, out=out), bias, out=out)
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def _normal(self, shape: tuple[int, ...]) -> Any:
        return self._generator.standard_normal(shape)


class _TorchOnHost(Peer):
    """PyTorch multiplies NumPy's arrays."""

    name = "PyTorch"

    def __init__(self, device: cl.Device) -> None:
        super().__init__(device)
        self._torch = timing.pytorch()

    def product(self, numbers: Numbers, a: Any, b: Any, out: Any) -> Callable[[], Any]:
        a, b, out = map(self._torch.from_numpy, (a, b, out))
        return partial(self._torch.matmul, a, b, out=out)


class _Torch(Peer):
    default_dtype = "bf16"

    def __init__(self, device: cl.Device) -> None:
        self.functions, self.device = timing.cuda_torch(), device
        self._place = timing.torch_place(device)
        self.name = "hipBLAS" if self.functions.version.hip else "cuBLAS"
        self.own_device = cl.view(self.poisoned((1,), cl.f32)).device
        self._generator = self.functions.Generator(self._place).manual_seed(_SEED)

    def poisoned(self, shape: tuple[int, ...], dtype: cl.DType) -> Any:
        return self.functions.full(
            shape, _poison(dtype), dtype=self._dtype(dtype), device=self._place
        )

    def set_precision(self, precision: str) -> None:
        backends = self.functions.backends
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = precision == "tf32"

    def product(self, numbers: Numbers, a: Any, b: Any, out: Any) -> Callable[[], Any]:
        torch = self.functions
        if numbers.dtype.itemsize > 1:
            return partial(torch.matmul, a, b, out=out)
        if a.ndim > 2 or len(a) <= 16 or a.stride(0) % 16 or b.stride(1) % 16 or b.shape[1] % 16:
            shapes = "single matrices in layout nt, with M over 16, and N and K in sixteens"
            raise cl.ArgumentError(f"PyTorch multiplies {numbers.name} only as {shapes}")
        if numbers.dtype is cl.i8:
            return partial(torch._int_mm, a, b, out=out)
        one, is_fast = torch.ones((), device=self._place), numbers.precision == "fast"
        return partial(
            torch._scaled_mm, a, b, one, one, out_dtype=out.dtype, use_fast_accum=is_fast
        )

    def taken(self, x: Any) -> Any:
        return self.functions.from_numpy(super().taken(x)).to(self._place)

    def for_cubelet(self, x: Any) -> Any:
        if not self.device.target.is_shader:  # a shader cannot use PyTorch's memory
            return x
        if x.is_contiguous():
            return cl.asarray(x, self.device)
        return transposed(cl.asarray(x.mT, self.device))

    def cast(self, x: Any, dtype: cl.DType) -> Any:
        return x.to(self._dtype(dtype))

    def relu_in_place(self, x: Any) -> None:
        x.relu_()

    def bias_gelu(self, a: Any, b: Any, bias: Any, out: Any) -> Any:
        multiply_add = self.functions.addmm if a.ndim == 2 else self.functions.baddbmm
        return self.functions.nn.functional.gelu(multiply_add(bias, a, b, out=out))

    def _normal(self, shape: tuple[int, ...]) -> Any:
        return self.functions.randn(shape, generator=self._generator, device=self._place)

    def _dtype(self, dtype: cl.DType) -> Any:
        return getattr(self.functions, dtype.numpy.name)


def _poison(dtype: cl.DType) -> Any:
    return dtype.min if dtype.is_integer else math.nan


@contextmanager
def beside(device: cl.Device, wants_torch: bool = False) -> Iterator[Peer]:
    on_host = _TorchOnHost if wants_torch else Peer
    peer = on_host(device) if device.uses_host_memory else _Torch(device)
    try:
        yield peer
    except getattr(peer.functions, "OutOfMemoryError", MemoryError) as error:
        raise cl.OutOfMemoryError(str(error)) from None
