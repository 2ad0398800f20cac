"""Checks and times one operator on one layer, beside PyTorch."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.bench.conv.layers import Layer
from cubelet.cli.bench.gemm.types import Numbers
from cubelet.cli.bench.report import Row

LAYOUTS = "channels_last", "channels_first"
FUSED = "fprop-bias-relu"
# The operands, then the result.
OPERATORS = {
    "fprop": ("x", "w", "dy"),
    "dgrad": ("dy", "w", "x"),
    "wgrad": ("dy", "x", "w"),
    FUSED: ("x", "w", "dy"),
}
_FUNCTIONS: dict[str, Any] = {"dy": ops.conv, "x": ops.conv_dgrad, "w": ops.conv_wgrad}
_SEED = 0


class Case(NamedTuple):
    layer: Layer
    operator: str
    numbers: Numbers
    layout: str
    algorithm: ops.Algorithm | None

    @property
    def labels(self) -> dict[str, Any]:
        layer, operator, numbers, layout, _ = self
        return {"layer": str(layer), "operator": operator, "dtype": numbers.name, "layout": layout}

    def call(self, arrays: dict[str, Any]) -> Callable[[], Any]:
        """Cubelet's side, on arrays in the case's layout."""
        layer, (*given, result) = self.layer, OPERATORS[self.operator]
        options: dict[str, Any] = {"stride": layer.stride, "padding": layer.pad}
        options |= {"dilation": layer.dilation, "groups": layer.groups, "layout": self.layout}
        options |= {"algorithm": self.algorithm, "precision": self.numbers.precision}
        if self.operator == FUSED:
            options |= {"bias": arrays["bias"], "epilogue": _relu}
        out = arrays[result]
        shape = [] if result == "dy" else [tuple(out.shape)]
        return partial(_FUNCTIONS[result], *map(arrays.get, given), *shape, out=out, **options)

    @property
    def least_bytes(self) -> int:
        counts = {role: math.prod(shape) for role, shape in self.layer.shapes.items()}
        if self.operator != "dgrad":  # which writes all of x
            counts["x"] = self.layer.inputs_read
        if self.operator == FUSED:
            counts["bias"] = self.layer.k
        return sum(counts.values()) * self.numbers.dtype.itemsize


def _relu(x: Any) -> Any:
    return cl.maximum(x, 0)


@contextmanager
def _logged_plans() -> Iterator[list[str]]:
    log, handler, plans = logging.getLogger("cubelet.plan"), logging.Handler(), []
    handler.emit = lambda record: plans.append(record.getMessage())  # type: ignore[method-assign]
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield plans
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class Bench:
    def __init__(self, device: cl.Device) -> None:
        self._device, on_host = device, device.uses_host_memory
        self._torch = timing.pytorch() if on_host else timing.cuda_torch()
        self.peer = "PyTorch" if on_host else "MIOpen" if self._torch.version.hip else "cuDNN"
        self._place = timing.torch_place(device)
        self._torch.backends.cudnn.benchmark = True
        self._generator = self._torch.Generator(self._place).manual_seed(_SEED)

    def measure(self, case: Case) -> Row:
        try:
            with _logged_plans() as plans:
                outcome = self._timed(case)
        except (cl.ArgumentError, cl.UnsupportedError) as error:
            outcome = error.message
        except self._torch.OutOfMemoryError as error:
            raise cl.OutOfMemoryError(str(error)) from None
        algorithm = "; ".join(dict.fromkeys(plans)) or (case.algorithm and str(case.algorithm))
        labels = case.labels | {"algorithm": algorithm}
        return Row(labels, case.layer.multiply_adds, case.least_bytes, outcome)

    def _timed(self, case: Case) -> Any:
        torch, (layer, operator, numbers, layout, _) = self._torch, case
        *given, result = OPERATORS[operator]
        torch.backends.cudnn.allow_tf32 = numbers.precision == "tf32"
        arrays = {role: self._normal(shape, case) for role, shape in layer.shapes.items()}
        terms = layer.multiply_adds / arrays[result].numel()
        arrays[given[1]] /= math.sqrt(terms)  # so that sums are near 1
        arrays[result].fill_(math.nan)
        arrays["bias"] = self._normal((layer.k,), case)
        own = {role: self._for_cubelet(x, layout) for role, x in arrays.items()}
        ours, out = case.call(own), own[result]
        ours()

        # Images do not depend on each other, so the first and the last stand for all.
        sample = slice(None, None, max(layer.n - 1, 1) if result != "w" else 1)
        exact = {
            role: (x[sample] if role in ("x", "dy") else x).double() for role, x in arrays.items()
        }
        expected = _arranged(self._peer_call(case, exact)(), layout)
        work, tolerance = f"{operator} of {layer}", numbers.tolerance
        timing.require_close(work, cl.view(out)[sample], expected, tolerance, atol=tolerance)
        devices = {"device": self._device, "peer_device": cl.view(arrays["w"]).device}
        return timing.compare_checked(ours, self._peer_call(case, arrays), **devices)

    def _peer_call(self, case: Case, arrays: dict[str, Any]) -> Callable[[], Any]:
        layer, aten, rank = case.layer, self._torch.ops.aten, len(case.layer.sizes)
        steps = [[layer.stride] * rank, [layer.pad] * rank, [layer.dilation] * rank]
        x, w, dy, bias = (arrays[role] for role in ("x", "w", "dy", "bias"))
        forward = getattr(self._torch, f"conv{rank}d")
        if case.operator == FUSED:
            return lambda: forward(x, w, bias, *steps, layer.groups).relu_()
        if case.operator == "fprop":
            return partial(forward, x, w, None, *steps, layer.groups)
        wanted = [case.operator == "dgrad", case.operator == "wgrad", False]
        arguments = dy, x, w, None, *steps, False, [0] * rank, layer.groups, wanted
        return lambda: aten.convolution_backward(*arguments)[wanted.index(True)]

    def _normal(self, shape: tuple[int, ...], case: Case) -> Any:
        torch, dtype = self._torch, getattr(self._torch, case.numbers.dtype.numpy.name)
        values = torch.randn(shape, generator=self._generator, device=self._place, dtype=dtype)
        if case.layout == "channels_first" or len(shape) == 1:
            return values
        return values.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)

    def _for_cubelet(self, x: Any, layout: str) -> Any:
        x = _arranged(x, layout)
        return cl.asarray(x, self._device) if self._device.target.is_shader else x


def _arranged(x: Any, layout: str) -> Any:
    return x.movedim(1, -1) if layout == "channels_last" and x.ndim > 1 else x
