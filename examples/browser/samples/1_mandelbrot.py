"""A picture. Each unit (a thread, in CUDA's words) works out one pixel."""

import numpy as np
from playground import show

import cubelet as cl


@cl.kernel
def mandelbrot(image: cl.Tensor, x: float, y: float, width: float, most_steps: int):
    row, column = cl.INDEX
    pixel = width / image.shape[1]
    cx = x + (column - image.shape[1] / 2) * pixel
    cy = y + (row - image.shape[0] / 2) * pixel
    zx, zy, steps = 0.0, 0.0, 0
    while steps < most_steps and zx * zx + zy * zy < 256:
        zx, zy = zx * zx - zy * zy + cx, 2 * zx * zy + cy
        steps += 1
    if steps < most_steps:  # it escaped; the logarithms smooth the bands
        image[row, column] = cl.sqrt(steps + 4 - cl.log2(cl.log2(zx * zx + zy * zy)))


# The simulator checks every access, so give it less to do.
size = (120, 160) if cl.target().is_simulated else (600, 800)
image = np.zeros(size, np.float32)

# Try x=-0.745, y=0.113, width=0.02, most_steps=500.
mandelbrot.over_indices(image.shape)(image, x=-0.7, y=0.0, width=3.2, most_steps=80)
show(image)
print(f"{image.size:,} pixels on {cl.device()}")
