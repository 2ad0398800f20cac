"""Light bodies circle a heavy one, and all attract each other. The picture needs Matplotlib."""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cubelet as cl

COUNT, STEPS, DT, SOFTENING = 64, 400, 0.01, 0.01


@cl.kernel
def kick(position: cl.Tensor, velocity: cl.Tensor, mass: cl.Tensor):
    i = cl.ABSOLUTE_POS
    here, pull = cl.vector(position[i], 3), cl.line(0.0, 0.0, 0.0)
    for j in range(len(mass)):
        apart = position[j] - here
        pull += mass[j] * apart * cl.rsqrt(apart @ apart + SOFTENING) ** 3
    velocity[i] += DT * pull


# A launch of its own, since no body may move while another still reads where it is.
@cl.kernel
def drift(position: cl.Tensor, velocity: cl.Tensor, trail: cl.Tensor):
    i = cl.ABSOLUTE_POS
    position[i] = trail[i] = position[i] + DT * cl.vector(velocity[i], 3)


def energy(position, velocity, mass):
    squares = ((position[:, None] - position) ** 2).sum(axis=2)
    pairs = np.triu(np.outer(mass, mass) / np.sqrt(squares + SOFTENING), 1)
    return mass @ (velocity**2).sum(axis=1) / 2 - pairs.sum()


rng = np.random.default_rng(0)
radius, angle = rng.uniform(1, 3, (COUNT, 1)), rng.uniform(0, 2 * np.pi, COUNT)
outward = np.stack([np.cos(angle), np.sin(angle), rng.normal(0, 0.1, COUNT)], axis=1)
start = radius * outward, np.cross([0, 0, 0.9], outward) / radius**0.5, np.full(COUNT, 1e-3)
start[0][0], start[1][0], start[2][0] = 0, 0, 1  # the heavy one

position, velocity, mass = (cl.asarray(x.astype(np.float32)) for x in start)
trails = cl.empty((STEPS, COUNT, 3))
for step in range(STEPS):
    kick.over(COUNT)(position, velocity, mass)
    drift.over(COUNT)(position, velocity, trails[step])

np.testing.assert_allclose(
    energy(position.numpy(), velocity.numpy(), start[2]), energy(*start), 0.01
)

figure, path = Figure(), Path(tempfile.mkdtemp()) / "orbits.png"
axes, (x, y, _) = figure.add_subplot(aspect="equal"), trails.numpy().transpose(2, 0, 1)
axes.plot(x, y, linewidth=0.7)
axes.scatter(x[-1], y[-1], s=200 * start[2] ** 0.5, color="black")
figure.savefig(path)
print(f"{COUNT} bodies kept their energy for {STEPS} steps on {cl.device()}. See {path}")
