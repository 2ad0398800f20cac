"""Heat spreads through a plate whose edges are kept cold. The picture needs Matplotlib."""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cubelet as cl

RATE, STEPS = 0.2, 200


# A unit for each point inside the edges.
@cl.kernel
def diffuse(u: cl.Tensor, following: cl.Tensor):
    i, j = (n + 1 for n in cl.INDEX)
    around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
    following[i, j] = u[i, j] + RATE * (around - 4 * u[i, j])


start = np.zeros((96, 128), np.float32)
start[20:40, 20:70] = start[55:80, 85:100] = 100

u, following = cl.asarray(start), cl.asarray(start)
for _ in range(STEPS):
    diffuse.over_indices((u.shape[0] - 2, u.shape[1] - 2))(u, following)
    u, following = following, u

v = start.astype(np.float64)
for _ in range(STEPS):
    v[1:-1, 1:-1] += RATE * (np.diff(v[:, 1:-1], 2, axis=0) + np.diff(v[1:-1], 2, axis=1))
np.testing.assert_allclose(u.numpy(), v, atol=1e-3)

figure, path = Figure(figsize=(9, 3)), Path(tempfile.mkdtemp()) / "heat.png"
for axes, plate, step in zip(figure.subplots(1, 2), (start, u.numpy()), (0, STEPS), strict=True):
    figure.colorbar(axes.imshow(plate, cmap="inferno"), label="Temperature")
    axes.set_title(f"After {step} steps")
figure.savefig(path)
print(f"Heat spread for {STEPS} steps on {cl.device()}. See {path}")
