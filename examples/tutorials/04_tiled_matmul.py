"""A tiled matmul: shared memory, barriers, and sums in registers.

A unit that computes one element alone reads two numbers from global memory for each multiply-add.
Here a cube computes a 64 x 64 tile. It copies a strip of each operand to shared memory, and uses
every number there 64 times. Each unit keeps 4 x 4 sums, so it uses each one that it reads 4 times.

This runs on anything. For the matrix units see `examples/fragment_gemm.py`, and for speed use
`ops.matmul`.
"""

import numpy as np

import cubelet as cl

# Globals are compile-time values.
SIDE = 16  # a cube is SIDE x SIDE units
SHARE = 4  # a unit has SHARE x SHARE sums
TILE = SIDE * SHARE
DEPTH = 16  # how much of K is in shared memory at a time


@cl.func
def stage(strip, matrix, top, left):
    """The whole cube copies a block of `matrix`. Zeros stand for what is past its edges."""
    for n in range(cl.UNIT_POS, strip.size, cl.CUBE_DIM):
        i, j = divmod(n, strip.shape[1])
        strip[i, j] = matrix.get((top + i, left + j), 0)


@cl.kernel
def matmul(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor):
    top, left = cl.CUBE_POS_Y * TILE, cl.CUBE_POS_X * TILE
    a_strip, b_strip = cl.shared((TILE, DEPTH), a.dtype), cl.shared((DEPTH, TILE), b.dtype)

    # This unit's rows and columns in the tile. They are SIDE apart, so that neighbouring units
    # have neighbouring columns. The lists exist only at compile time: their items are registers.
    rows = [cl.UNIT_POS_Y + SIDE * i for i in range(SHARE)]
    columns = [cl.UNIT_POS_X + SIDE * j for j in range(SHARE)]
    sums = cl.local((SHARE, SHARE), cl.f32, fill=0)

    for first in range(0, a.shape[1], DEPTH):  # `for` over a range is a loop on the device
        stage(a_strip, a, top, first)
        stage(b_strip, b, first, left)
        cl.sync_cube()  # the strips are whole before any unit reads them
        for k in range(DEPTH):
            for i, row in enumerate(rows):  # `for` over a list is unrolled
                for j, column in enumerate(columns):
                    sums[i, j] += cl.f32(a_strip[row, k]) * cl.f32(b_strip[k, column])
        cl.sync_cube()  # every unit has read them before the next ones are written

    # Units past the edge could not return early: the others needed their loads and their barriers.
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            if top + row < out.shape[0] and left + column < out.shape[1]:
                out[top + row, left + column] = sums[i, j]


m, n, k = 100, 70, 50  # no multiples of the tile
rng = np.random.default_rng(0)
a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
out = np.empty((m, n), np.float32)

cube_count = -(-n // TILE), -(-m // TILE)  # x, then y
matmul[cube_count, (SIDE, SIDE)](a, b, out)
np.testing.assert_allclose(out, a @ b, atol=1e-4)

print(f"A {m} x {n} x {k} product in {cube_count} tiles matches NumPy on {cl.device()}.")
