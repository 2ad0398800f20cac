"""A GEMM on the matrix unit, with portable fragments: out = alpha * a @ b + beta * c.

Each plane computes one tile. Where the target has no matrix unit, the fragments are emulated.
"""

import numpy as np

import cubelet as cl

PLANES = 4  # in a cube, one below another


@cl.kernel
def gemm(a, b, c, out, alpha: float, beta: float, shape: cl.Const[tuple]):
    m, n, k = shape
    top, left = (cl.CUBE_POS_Y * PLANES + cl.PLANE_POS) * m, cl.CUBE_POS_X * n
    a_tile, b_tile = cl.Fragment("a", shape, a.dtype), cl.Fragment("b", shape, b.dtype)
    sums = cl.Fragment("accumulator", shape, cl.f32, fill=0)
    for first in range(0, a.shape[1], k):
        a_tile.load(a[top:, first:], pad=True)  # zeros past the edges
        b_tile.load(b[first:, left:], pad=True)
        sums.multiply(a_tile, b_tile)
    sums.apply(lambda total, i, j: alpha * total + beta * c.get((top + i, left + j), 0))
    sums.store(out[top:, left:], clip=True)


# Any shape works, but the target's own wastes nothing.
target = cl.target()
native = target.fragment_shapes(cl.f16, cl.f32)
shape = native[0] if native else (8, 8, 8)

m, n, k = 70, 50, 40
rng = np.random.default_rng(0)
a, b = (rng.standard_normal(sides).astype(np.float16) for sides in ((m, k), (k, n)))
c, out = rng.standard_normal((m, n), np.float32), np.empty((m, n), np.float32)

cube_count = -(-n // shape[1]), -(-m // (PLANES * shape[0]))
gemm[cube_count, PLANES * target.plane_dim](a, b, c, out, 2.0, 0.5, shape)
np.testing.assert_allclose(out, 2 * (a.astype(np.float64) @ b) + 0.5 * c, atol=1e-3)

print(f"{'Native' if native else 'Emulated'} fragments of {shape} match NumPy on {cl.device()}.")
