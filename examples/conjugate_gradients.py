"""Solves Poisson's equation by conjugate gradients, on a SciPy sparse matrix.

The numbers that steer the method stay on the device, so the host never waits inside the loop.
The picture needs Matplotlib.
"""

import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from matplotlib.figure import Figure

import cubelet as cl
from cubelet import ops

SIDE, STEPS = 48, 120


# A unit for each row of a matrix in CSR form.
@cl.kernel
def multiply(matrix, x: cl.Tensor, out: cl.Tensor):
    (data, indices, indptr), row, total = matrix, cl.ABSOLUTE_POS, 0.0
    for k in range(indptr[row], indptr[row + 1]):
        total += data[k] * x[indices[k]]
    out[row] = total


line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
a = scipy.sparse.kronsum(line, line, format="csr").astype(np.float32)
charges = np.zeros((SIDE, SIDE), np.float32)
charges[12, 15], charges[33, 30] = 1, -1

matrix = tuple(map(cl.asarray, (a.data, a.indices, a.indptr)))
residual = cl.asarray(charges.ravel())
x, direction, product = cl.zeros(SIDE**2), residual.copy(), cl.empty(SIDE**2)
squares = [ops.sum(residual * residual)]
for _ in range(STEPS):
    multiply.over(SIDE**2)(matrix, direction, product)
    step = squares[-1] / ops.sum(direction * product)
    x += step * direction
    residual -= step * product
    squares.append(ops.sum(residual * residual))
    direction = residual + squares[-1] / squares[-2] * direction

exact = scipy.sparse.linalg.spsolve(a.astype(np.float64), charges.ravel())
np.testing.assert_allclose(x.numpy(), exact, atol=1e-4)

figure, path = Figure(figsize=(9, 4), layout="tight"), Path(tempfile.mkdtemp()) / "potential.png"
left, right = figure.subplots(1, 2)
figure.colorbar(left.imshow(x.numpy().reshape(SIDE, SIDE), cmap="RdBu_r"), label="Potential")
right.semilogy([float(square) ** 0.5 for square in squares])
right.set(xlabel="Step", ylabel="Length of the residual")
figure.savefig(path)
print(f"Solved for {SIDE**2} unknowns in {STEPS} steps on {cl.device()}. See {path}")
