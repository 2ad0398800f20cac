"""Tiles. Under "Generated code", see the same product use TMA and wgmma on an H100."""

import numpy as np

import cubelet as cl


@cl.kernel
def matmul(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor):
    i, j = cl.CUBE_POS_Y, cl.CUBE_POS_X  # a cube is a thread block
    left, right = a.tiles((64, 16)), b.tiles((16, 64))
    total = cl.tile((64, 64), cl.f32, fill=0)
    for k in range(left.shape[1]):
        total += left[i, k] @ right[k, j]
    out.tiles((64, 64))[i, j] = total


random = np.random.default_rng(0)
a = random.standard_normal((120, 80)).astype(np.float16)
b = random.standard_normal((80, 104)).astype(np.float16)
product = cl.empty((120, 104), cl.f32)
cubes = cl.ceil_div(104, 64), cl.ceil_div(120, 64)
matmul.cubes(cubes)(cl.asarray(a), cl.asarray(b), product)

out = product.numpy()
expected = a.astype(np.float64) @ b.astype(np.float64)
np.testing.assert_allclose(out, expected, atol=1e-4)
print(out[:4, :4])
print(f"It matches NumPy, to within {abs(out - expected).max():.1e}.")
