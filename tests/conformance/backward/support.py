"""Compares `kernel.backward` with PyTorch's autograd in f64."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_gradients(launch, plain, inputs, tolerance=2e-5, **others):
    """The kernel has those `inputs` by name, and writes `plain(*inputs)` to `out`."""
    __tracebackhide__ = True
    leaves = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in inputs.values()]
    result, dtype = plain(*leaves), next(iter(inputs.values())).dtype
    given = np.random.default_rng(1).standard_normal(tuple(result.shape)).astype(dtype)
    expected = torch.autograd.grad(result, leaves, torch.tensor(given.astype(np.float64)))
    found = {f"grad_{name}": np.ones(x.shape, x.dtype) for name, x in inputs.items()}
    out, kept = np.full(given.shape, 113, dtype), given.copy()
    launch(**inputs, out=out, **others, grad_out=given, **found)
    assert (out == 113).all() and (given == kept).all()
    for (name, actual), wanted in zip(found.items(), expected, strict=True):
        scale = max(float(wanted.abs().max()), 1)
        actual = actual.astype(np.float64) - 1
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * scale, err_msg=name)


def slopes(kernel, x, *others):
    """Of a kernel that has a unit for each element of `x`, and writes as many to `out`."""
    x = np.array(x, np.float32)
    found = np.zeros_like(x)
    kernel.backward.over(len(x))(x, x.copy(), *others, grad_x=found, grad_out=np.ones_like(x))
    return found.tolist()
