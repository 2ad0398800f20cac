"""A convolution's three operators on small integers, with PyTorch's answers."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from cubelet import ops

from ..conformance.support import POISON, guarded
from .support import small

torch = pytest.importorskip("torch")

OPERATORS = "fprop", "dgrad", "wgrad"


def by_torch(x, w, stride, pads, dilation, groups):
    """PyTorch stops at three axes, so a higher rank sums slices along the first."""
    x = torch.nn.functional.pad(x, [side for pair in reversed(pads) for side in pair])
    if x.ndim <= 5:
        return getattr(torch, f"conv{x.ndim - 2}d")(x, w, None, stride, 0, dilation, groups)
    rest = stride[1:], [(0, 0)] * (x.ndim - 3), dilation[1:], groups
    starts = range(0, x.shape[2] - (w.shape[2] - 1) * dilation[0], stride[0])
    slices = [
        sum(by_torch(x[:, :, at + r * dilation[0]], w[:, :, r], *rest) for r in range(w.shape[2]))
        for at in starts
    ]
    return torch.stack(slices, 2)


@dataclass
class Case:
    """Shapes are channels-first."""

    x_shape: tuple
    w_shape: tuple
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1
    flip: bool = False
    is_complex: bool = False
    arrays: dict = field(init=False, repr=False)
    expected: dict = field(init=False, repr=False)

    def __post_init__(self):
        rank = len(self.x_shape) - 2
        stride, dilation = (np.broadcast_to(n, rank).tolist() for n in (self.stride, self.dilation))
        pads = np.broadcast_to(self.padding, (rank, 2)).tolist()
        x, w = (
            torch.tensor(self.values(s), requires_grad=True) for s in (self.x_shape, self.w_shape)
        )
        turned = w.flip(tuple(range(2, 2 + rank))) if self.flip else w
        y = by_torch(x, turned, stride, pads, dilation, self.groups)
        y.backward(dy := torch.tensor(self.values(y.shape, low=-1)))
        self.arrays = {name: t.detach().numpy() for name, t in {"x": x, "w": w, "dy": dy}.items()}
        results = y.detach(), x.grad, w.grad
        self.expected = {
            name: t.resolve_conj().numpy() for name, t in zip(OPERATORS, results, strict=True)
        }

    def values(self, shape, low=-2):
        real = small(*shape, dtype=np.float64, low=low)
        return real + 1j * small(*shape, dtype=np.float64, low=-3) if self.is_complex else real

    @property
    def geometry(self):
        names = "stride", "padding", "dilation", "groups", "flip"
        return {name: getattr(self, name) for name in names}

    def call(self, operator, arrange, functions=None, **options):
        """`arrange` takes each operand's name and values to what is passed."""
        x, w, dy = (arrange(*item) for item in self.arrays.items())
        arguments = {"fprop": (x, w), "dgrad": (dy, w, x.shape), "wgrad": (dy, x, w.shape)}
        function = (functions or (ops.conv, ops.conv_dgrad, ops.conv_wgrad))[
            OPERATORS.index(operator)
        ]
        return function(*arguments[operator], **self.geometry, **options)

    def check(self, dtype=np.float32, operators=OPERATORS, out_dtype=None, **options):
        """In channels-last, into a dense result between guard bands."""
        for operator in operators:
            expected = last(self.expected[operator]).astype(out_dtype or dtype)
            arrange = lambda _, values: last(values).astype(dtype, order="C")  # noqa: E731
            with guarded(expected.size + 8, dtype=expected.dtype) as room:
                out = room[4:-4].reshape(expected.shape)
                self.call(operator, arrange, layout="channels_last", out=out, **options)
                assert (room[:4] == POISON).all() and (room[-4:] == POISON).all()
            assert (out == expected).all(), (operator, self)


def last(values):
    return np.moveaxis(values, 1, -1)


def interleaved(name, values, grain):
    split = values.reshape(len(values), -1, grain, *values.shape[2:])
    images = np.moveaxis(split, 2, -1)
    return np.moveaxis(images, 0, -2) if name == "w" else images


def random_case(
    rng, channel_choices=(1, 2, 3, 8, 12, 20), ranks=(1, 2, 2, 2, 3, 4), groups=(1, 1, 1, 2, 5)
):
    rank, groups = (int(rng.choice(choices)) for choices in (ranks, groups))
    while True:
        channels, filters = rng.choice(channel_choices, 2).tolist()
        taps, stride, dilation = (rng.integers(1, 4, rank) for _ in range(3))
        sizes, pads = rng.integers(1, 3 + 24 // rank**2 + 2, rank), rng.integers(0, 3, (rank, 2))
        if (sizes + pads.sum(1) > (taps - 1) * dilation).all():
            return Case(
                (int(rng.integers(1, 4)), groups * channels, *sizes.tolist()),
                (groups * filters, channels, *taps.tolist()),
                *(x.tolist() for x in (stride, pads, dilation)),
                groups,
                bool(rng.integers(2)),
            )
