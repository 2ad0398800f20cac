"""Complex products: interleaved, conjugated, and with the two parts in separate arrays."""

import numpy as np

import cubelet as cl
from cubelet import ops

rng = np.random.default_rng(0)
a, b, c = (
    (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(np.complex64)
    for shape in ((24, 40), (24, 32), (40, 32))
)

# BLAS's cgemm. "c" is the conjugate transpose, and alpha and beta may be complex.
expected = (1 + 2j) * a.conj().T @ b + 0.5j * c
ops.gemm(a, b, c, alpha=1 + 2j, beta=0.5j, trans_a="c")
np.testing.assert_allclose(c, expected, atol=1e-4)

# No complex type has 16-bit parts, so those are planar. Sums are in f32.
left, right = (ops.Planar(z.real.astype(np.float16), z.imag.astype(np.float16)) for z in (a.T, b))
product = ops.matmul(left, right)
np.testing.assert_allclose(product.real + 1j * product.imag, a.T @ b, atol=0.03)

print(f"Interleaved and planar complex products match NumPy on {cl.device()}.")
