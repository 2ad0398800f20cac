"""Kernels for index.html. Export one, then choose its two files on the page:

cubelet compile kernels.py:look_up --target webgpu --over 1 \
    --arg "values=f32[1]" --arg "indices=i32[1]" --arg "out=f32[1]"
cubelet compile kernels.py:row_sums --target webgpu --cube-dim 64 \
    --arg "x=f32[2]" --arg "out=f32[1]" --arg width=64
"""

import numpy as np

import cubelet as cl

WEIGHTS = np.array([1, 0.5, 0.25, 0.125], np.float32)


@cl.kernel
def look_up(values: cl.Tensor, indices: cl.Tensor, out: cl.Tensor, scale: cl.f32 = 2.0) -> None:
    i = cl.ABSOLUTE_POS
    if i == 0:
        print("looking up", len(indices), "values")
    out[i] = scale * values[indices[i]] * WEIGHTS[i % 4]


@cl.kernel
def row_sums(x: cl.Tensor, out: cl.Tensor, width: cl.Const[int]) -> None:
    partial = cl.shared(width, x.dtype)
    total = 0.0
    for j in range(cl.UNIT_POS, x.shape[1], width):
        total += x[cl.CUBE_POS, j]
    partial[cl.UNIT_POS] = total
    cl.sync_cube()
    if cl.UNIT_POS == 0:
        total = 0.0
        for value in partial:
            total += value
        out[cl.CUBE_POS] = total
