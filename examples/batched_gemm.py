"""Many products in one launch: a strided batch, a broadcast one, and a list of differing sizes."""

import numpy as np

import cubelet as cl
from cubelet import ops

rng = np.random.default_rng(0)
a, b = rng.standard_normal((6, 40, 24), np.float32), rng.standard_normal((6, 24, 32), np.float32)

# Leading axes are the batch. `gemm` updates c in place.
c = rng.standard_normal((6, 40, 32), np.float32)
expected = 2 * a @ b + 0.5 * c
ops.gemm(a, b, c, alpha=2, beta=0.5)
np.testing.assert_allclose(c, expected, atol=1e-4)

# They broadcast as in np.matmul, with no copy: this is every pair of two As and six Bs.
pairs = ops.matmul(a[:2, None], b)
np.testing.assert_allclose(pairs, a[:2, None] @ b, atol=1e-4)

# Matrices that lie apart, or differ in size, go in lists.
tokens = [rng.standard_normal((count, 24), np.float32) for count in (5, 70, 0, 33, 1, 16)]
for result, left, right in zip(ops.grouped_matmul(tokens, list(b)), tokens, b, strict=True):
    np.testing.assert_allclose(result, left @ right, atol=1e-4)

print(f"Strided, broadcast and grouped batches match NumPy on {cl.device()}.")
