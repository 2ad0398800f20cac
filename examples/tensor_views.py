"""Views: slices and strides on the host, and layouts of your own in a kernel. None copies."""

import numpy as np

import cubelet as cl


@cl.kernel
def copy(source: cl.Tensor, destination: cl.Tensor):
    destination.flat[cl.ABSOLUTE_POS] = source.flat[cl.ABSOLUTE_POS]  # in row-major order


# A kernel follows any strides: here a transposed, reversed window, into part of a larger array.
x = np.arange(8 * 12, dtype=np.int32).reshape(8, 12)
window, canvas = x[1:7:2, ::-3].T, np.zeros((6, 5), np.int32)
copy.over(window.size)(window, canvas[1:-1, 1:-1])
np.testing.assert_array_equal(canvas, np.pad(window, 1))


# A layout is a function from coordinates to a row-major position, or to other coordinates.
@cl.kernel
def gather(source: cl.Tensor, out: cl.Tensor, layout):
    i, j = cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X
    out[i, j] = source.view(out.shape, layout)[i, j]


tiles = x.reshape(2, 4, 3, 4).swapaxes(1, 2).copy()  # (2, 3) tiles of 4 x 4
for source, layout in [
    (x.T.copy(), lambda i, j: j * 8 + i),  # column-major
    (tiles, lambda i, j: (i // 4, j // 4, i % 4, j % 4)),
]:
    out = np.zeros_like(x)
    gather.over((12, 8))(source, out, layout)
    np.testing.assert_array_equal(out, x)


# Views can be written too. This swizzle puts the elements of a column in different banks.
@cl.kernel
def transpose(x: cl.Tensor, out: cl.Tensor):
    tile = cl.shared((16, 16), x.dtype).view((16, 16), lambda i, j: (i, i ^ j))
    i, j = cl.UNIT_POS_Y, cl.UNIT_POS_X
    top, left = 16 * cl.CUBE_POS_Y, 16 * cl.CUBE_POS_X
    tile[i, j] = x.get((top + i, left + j), 0)
    cl.sync_cube()
    block = out[left:, top:]  # a slice is clamped to the edges
    if i < block.shape[0] and j < block.shape[1]:
        block[i, j] = tile[j, i]


x, out = np.arange(20 * 40, dtype=np.int32).reshape(20, 40), np.zeros((40, 20), np.int32)
transpose[(3, 2), (16, 16)](x, out)
np.testing.assert_array_equal(out, x.T)

print(f"Strided, column-major, tiled and swizzled views match NumPy on {cl.device()}.")
