"""Any Python name works, whatever it means to a back end, and so do postponed annotations."""

from __future__ import annotations

import dataclasses

import cubelet
import cubelet as cl
from cubelet import sqrt as root

from .support import for_each, i32, poisoned, store


@cl.kernel
def main(out: cl.Tensor, double, const):
    loop, č, threadIdx, __global__, _ = double, const, 3, 4, 5
    for int in range(double):
        loop, č, threadIdx, __global__, _ = loop + int, č + 1, threadIdx + 1, __global__ + 1, _ + 1
    store(out, loop, č, threadIdx, __global__, _)


def test_variables_may_have_names_that_a_back_end_reserves():
    out = poisoned(5)
    main[1, 1](out, 2, 10)
    assert out.tolist() == [3, 12, 5, 6, 7]


@cl.kernel
def double(float: cl.Tensor):
    float[0] *= 2


@cl.kernel
def loop(kernel: cl.Tensor):
    kernel[0] *= 2


@cl.kernel
def č(数: cl.Tensor):
    """A docstring is no statement. */ \\"""
    数[0] *= 2


@cl.kernel
def exp(self: cl.Tensor):
    self[0] *= 2


@for_each("name", ["double", "loop", "č", "exp"])
def test_kernels_may_have_names_that_a_back_end_reserves(name):
    x = i32(21)
    globals()[name][1, 1](x)
    assert x[0] == 42


def test_names_are_resolved_by_what_they_are_bound_to():
    def abs(x):
        return x + 100

    @cl.kernel
    def resolve(out: cl.Tensor, x: cl.f32):
        min = max
        store(out, abs(x), min(x, 20), root(x), cubelet.CUBE_COUNT)

    out = poisoned(4)
    resolve[1, 1](out, 9)
    assert out.tolist() == [109, 20, 3, 1]


@dataclasses.dataclass
class Options:
    byte: cl.u8
    word: cl.Const[str]


def test_postponed_annotations_are_honoured():
    @cl.kernel
    def wrap(out: cl.Tensor, byte: cl.u8, count: cl.Const[int], options: Options):
        store(out, byte + 200, len("." * count), options.byte + 200, len(options.word))

    out = poisoned(4)
    wrap[1, 1](out, 100, 3, Options(101, "four"))
    assert out.tolist() == [44, 3, 45, 4]
