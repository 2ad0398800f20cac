"""Random numbers. Each depends only on a seed, its position in the stream, and its parameters."""

from cubelet.ops.random.discrete import Bernoulli, Integers
from cubelet.ops.random.entry import bernoulli, integers, normal, uniform
from cubelet.ops.random.gaussian import Normal
from cubelet.ops.random.intervals import Uniform

__all__ = [
    "Bernoulli", "Integers", "Normal", "Uniform", "bernoulli", "integers", "normal", "uniform",
]  # fmt: skip
