"""Two products back to back: relu(x @ up + up_bias) @ down + down_bias.

On a GPU this is one kernel, and the hidden matrix never reaches global memory, as long as one tile
spans a hidden row. Otherwise, and on the CPU, the two products alternate over bands of rows.
"""

import numpy as np

import cubelet as cl
from cubelet import ops

rng = np.random.default_rng(0)
x = rng.standard_normal((100, 48)).astype(np.float16)
up, down = ((rng.standard_normal(shape) / 8).astype(np.float16) for shape in ((48, 64), (64, 24)))
up_bias, down_bias = (rng.standard_normal(size).astype(np.float16) for size in (64, 24))

y = ops.chained_matmul(
    x, up, down, hidden_bias=up_bias, activation=lambda total: max(total, 0), bias=down_bias
)

# The hidden matrix is rounded to x's type, as it would be between two calls.
hidden = np.maximum(x.astype(np.float64) @ up + up_bias, 0).astype(np.float16)
np.testing.assert_allclose(y, hidden.astype(np.float64) @ down + down_bias, rtol=2e-3, atol=2e-3)

print(f"A two-layer perceptron on {len(x)} rows matches NumPy on {cl.device()}.")
