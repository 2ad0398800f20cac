"""PyTorch's autograd as the oracle of `cl.grad`, and random functions to give both.

For a longer run than the suite's: python -m tests.derivatives FIRST_SEED COUNT DEVICE...
"""

import linecache
import random
import sys

import numpy as np
import pytest

import cubelet as cl

from .conformance.support import elementwise, poisoned

torch = pytest.importorskip("torch")


class Torch:
    """PyTorch under the names of `cl`."""

    rint, power, select = map(staticmethod, (torch.round, torch.pow, torch.where))
    degrees, radians, clip = map(staticmethod, (torch.rad2deg, torch.deg2rad, torch.clamp))

    def __getattr__(self, name):
        return getattr(torch, name)

    def f64(self, x):
        return torch.tensor(x, dtype=torch.float64)

    def cbrt(self, x):
        return x ** (1 / 3)

    def fma(self, a, b, c):
        return a * b + c

    def line(self, *lanes):
        return torch.stack(lanes)

    def norm(self, line):
        return torch.linalg.vector_norm(line, dim=0)

    def dot(self, a, b):
        return (a * b).sum(0)


TORCH = Torch()


def autograd(function, operands, order=1):
    """Of a function that works element by element. A higher order is by the first operand first."""
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in operands]
    found = [function(*inputs)]
    for _ in range(order):
        total = found[0].sum()
        if not total.requires_grad:
            return np.zeros((len(inputs), *inputs[0].shape))
        found = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
    return np.array([x.numpy(force=True) for x in found])


# Each keeps its result of a moderate size, and its operands where the slopes are finite.
FORMS = [
    *("({} + {})", "({} - {})", "m.sin({} * {})", "({} / (1.5 + m.cos({})))", "(-{})", "abs({})"),
    *("m.tanh({})", "m.sigmoid({})", "m.exp(m.cos({}))", "m.log1p(m.square({}))", "m.erf({})"),
    *("m.arctan2({}, 3 + m.sin({}))", "m.hypot({}, 2 + m.sin({}))", "m.logaddexp({}, {})"),
    *("m.maximum({}, {})", "m.minimum({}, {})", "m.clip({}, -0.7, 0.9)", "({} % 1.37)"),
    *("(m.floor({} + 0.123) * 0.3)", "(1.5 + m.sin({})) ** m.cos({})"),
    "m.sqrt(m.maximum({} - 0.11, m.f64(0)))",  # an infinite slope, after a choice
]
VARIABLES = "a", "b", "c", "d"


class Writer:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []
        for name, result in ("helper", "a - d"), ("function", "a + b * c - d"):
            self.lines += ["@mark", f"def {name}(a, b):", "    c, d = m.f64(0.4), a * b"]
            self.may_call = name == "function"
            self.block(1, 2 + 2 * self.may_call, is_in_loop=False)
            self.lines.append(f"    return {result}")

    def number(self, depth=2):
        roll = self.random.random()
        if depth == 0 or roll < 0.15:
            return self.random.choice([*VARIABLES, *VARIABLES, f"m.f64({roll:.2f} + 0.05)"])
        if roll < 0.25:
            return f"({self.number(depth - 1)} if {self.condition()} else {self.number(depth - 1)})"
        form = self.random.choice(FORMS + ["helper({}, {})"] * 2 * self.may_call)
        return form.format(*(self.number(depth - 1) for _ in range(form.count("{}"))))

    def condition(self):
        return f"{self.number(1)} < {self.number(0)} + 0.0137"  # so that rounding decides nothing

    def block(self, indent, length, is_in_loop):
        for _ in range(length):
            self.statement(indent, is_in_loop)

    def statement(self, indent, is_in_loop):
        def line(text):
            self.lines.append("    " * indent + text)

        roll, choose = self.random.random() * (1 if indent < 3 else 0.5), self.random.choice
        if roll < 0.3:
            line(f"{choose(VARIABLES)} = {self.number()}")
        elif roll < 0.37:
            first, second = self.random.sample(VARIABLES, 2)
            line(f"{first}, {second} = {second}, {self.number()}")
        elif roll < 0.5:
            line(f"if {self.condition()}:")
            line(f"    {choose([f'return {self.number()}', *['break', 'continue'] * is_in_loop])}")
        elif roll < 0.7:
            for head in [f"if {self.condition()}:", "else:"][: choose([1, 2])]:
                line(head)
                self.block(indent + 1, choose([1, 2]), is_in_loop)
        else:
            counter = f"n{len(self.lines)}"
            if roll < 0.85:
                line(f"for {counter} in range(int(abs({self.number(1)}) * 3.1 + 0.013) % 4):")
            else:
                line(f"{counter} = 0")
                line(f"while {counter} < 3 and {self.condition()}:")
                line(f"    {counter} += 1")
            self.block(indent + 1, choose([1, 2, 3]), is_in_loop=True)


def random_function(seed):
    """Its source, and the names that this defines for Cubelet and for PyTorch."""
    source, filename = "\n".join(Writer(seed).lines) + "\n", f"<function {seed}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    ours, theirs = (
        {"m": cl, "mark": cl.func, "__name__": "random_function"},
        {"m": TORCH, "mark": lambda f: f},
    )
    for names in ours, theirs:
        exec(compile(source, filename, "exec"), names)
    return source, ours, theirs


def check_random_function(seed):
    """Its slopes by both arguments, and for every other seed its second derivatives too."""
    source, ours, theirs = random_function(seed)
    points, order = np.random.default_rng(seed).uniform(-2, 2, (2, 24)), 1 + seed % 2
    function = cl.grad(ours["function"]) if order == 2 else ours["function"]
    out = poisoned(points.shape, np.float64)
    elementwise.over(out.shape[1])(cl.grad(function, (0, 1)), tuple(points), out)
    expected = np.array([autograd(theirs["function"], x, order) for x in points.T]).T
    # Where PyTorch multiplies 0 by an infinite slope, it has no answer to compare with.
    is_known = np.isfinite(expected)
    assert np.isfinite(out).all() and (order == 2 or is_known.mean() > 0.5), source
    np.testing.assert_allclose(out[is_known], expected[is_known], 1e-8, 1e-10, err_msg=source)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for name in sys.argv[3:]:
        with cl.device(name):
            for seed in range(first, first + count):
                check_random_function(seed)
        print(f"{count} functions agree on {name}")
