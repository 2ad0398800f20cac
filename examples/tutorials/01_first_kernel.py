"""A first kernel: positions, the two ways to launch, and what a stray index does.

    python examples/tutorials/01_first_kernel.py

It runs on the CPU. Set CUBELET_DEVICE to cuda, vulkan, webgpu or sim:sm_90a to run it there.
"""

import numpy as np

import cubelet as cl


# A kernel says what one *unit* does. Many units run it at once, and each finds its share of the
# work from its position. A kernel returns nothing: it writes into its arguments.
@cl.kernel
def axpy(a: float, x: cl.Tensor, y: cl.Tensor, out: cl.Tensor):
    i = cl.ABSOLUTE_POS
    out[i] = a * x[i] + y[i]


x, y = np.random.default_rng(0).random((2, 1000), np.float32)
out = np.empty_like(x)

# `over(n)` runs exactly n units. The first call compiles the kernel for these types and ranks.
# Other sizes, and other values of `a`, reuse that code.
axpy.over(len(x))(2.0, x, y, out)
np.testing.assert_allclose(out, 2 * x + y, rtol=1e-6)

# Units come in *cubes*, and `kernel[cube_count, cube_dim]` says how many of each. Units that work
# together need this form. Four cubes of 256 are 24 units too many, and Cubelet notices.
try:
    axpy[4, 256](2.0, x, y, out)
except cl.KernelError as error:
    print(f"As expected:\n{error}\n")
else:
    raise AssertionError("the stray index was not reported")


# So such a kernel guards its edge, with an ordinary `if`.
@cl.kernel
def guarded_axpy(a: float, x: cl.Tensor, y: cl.Tensor, out: cl.Tensor):
    i = cl.ABSOLUTE_POS  # CUBE_POS * CUBE_DIM + UNIT_POS
    if i < len(out):
        out[i] = a * x[i] + y[i]


guarded_axpy[4, 256](3.0, x, y, out)
np.testing.assert_allclose(out, 3 * x + y, rtol=1e-6)


# Positions have up to three axes. X varies fastest, so give it the last axis of the array: a
# kernel is fast when neighbouring units touch neighbouring elements.
@cl.kernel
def outer(x: cl.Tensor, y: cl.Tensor, table: cl.Tensor):
    row, column = cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X
    table[row, column] = x[row] * y[column]


# NumPy's arrays are copied to a GPU and back at each launch. A `cl.Array` stays on the device.
table = cl.empty((30, 50), cl.f32)
outer.over((50, 30))(cl.asarray(x), cl.asarray(y), table)
np.testing.assert_allclose(table.numpy(), np.outer(x[:30], y[:50]), rtol=1e-6)

print(f"Three kernels match NumPy on {cl.device()}.")
