"""The library. A function of yours can be fused into its kernels."""

import numpy as np
from playground import show

import cubelet as cl
from cubelet import ops

angles = np.linspace(0, 4 * np.pi, 96, dtype=np.float32)[:, None] * np.float32([1, 2, 3])
features = np.hstack([np.sin(angles), np.cos(angles)])

x = cl.asarray(features)
scores = ops.matmul(x, x.T, epilogue=lambda value: 0.7 * value)
weights = ops.softmax(scores)

expected = np.exp(0.7 * features @ features.T)
np.testing.assert_allclose(weights.numpy(), expected / expected.sum(1, keepdims=True), rtol=1e-4)
show(weights, "softmax(0.7 x xᵀ)")
print(f"It matches NumPy. The greatest weight is {float(ops.max(weights)):.4f}.")
