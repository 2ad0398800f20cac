"""A differentiable simulation: fit the length and the friction of a pendulum to its swings.

`swing.backward` is the gradient of the whole run, through every step of its loop. It needs no
tape from you, and no library for training. The plot needs Matplotlib.
"""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cubelet as cl

GRAVITY, STEP = 9.81, 0.04


# Each unit lets the pendulum go from an angle of its own, and notes where it is at each step.
@cl.kernel
def swing(parameters: cl.Tensor, starts: cl.Tensor, angles: cl.Tensor):
    i, length, friction = cl.ABSOLUTE_POS, parameters[0], parameters[1]
    angle, speed = starts[i], 0.0
    for step in range(angles.shape[1]):
        speed -= STEP * (GRAVITY / length * cl.sin(angle) + friction * speed)
        angle += STEP * speed
        if angle < -0.5:  # it bounces off a wall, and the gradient follows that path
            angle, speed = -1 - angle, -speed
        angles[i, step] = angle


starts = np.linspace(0.2, 1.4, 16, dtype=np.float32)
truth, guess = np.float32([1.3, 0.4]), np.float32([1.8, 0.0])
observed, angles = np.empty((2, len(starts), 30), np.float32)
swing.over(len(starts))(truth, starts, observed)

losses, momentum = [], np.zeros(2, np.float32)
for _ in range(40):
    swing.over(len(starts))(guess, starts, angles)
    errors = angles - observed
    losses.append(np.mean(errors**2))
    # The same launch and arguments. It reads the gradient of what `swing` writes, and adds to that
    # of what it reads. `starts` gets none, since none is passed.
    gradient = np.zeros(2, np.float32)
    swing.backward.over(len(starts))(
        guess, starts, angles, grad_angles=2 * errors / errors.size, grad_parameters=gradient
    )
    momentum = 0.7 * momentum + gradient
    guess -= np.float32([1, 10]) * momentum

np.testing.assert_allclose(guess, truth, atol=0.01)

figure, path = Figure(), Path(tempfile.mkdtemp()) / "loss.png"
figure.add_subplot(xlabel="Step of the fit", ylabel="Mean squared error", yscale="log").plot(losses)
figure.savefig(path)
print(f"Length {guess[0]:.3f} and friction {guess[1]:.3f}, fitted on {cl.device()}. See {path}")
