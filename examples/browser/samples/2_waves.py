"""A film. The arrays stay on the device, and only the frames come back."""

from time import sleep

from playground import show

import cubelet as cl


@cl.kernel
def step(now: cl.Tensor, before: cl.Tensor, time: float):
    """One step of the wave equation. The new heights overwrite those of `before`."""
    i, j = cl.INDEX
    n = now.shape[0]
    around = now[(i - 1) % n, j] + now[(i + 1) % n, j]
    around += now[i, (j - 1) % n] + now[i, (j + 1) % n]
    height = 0.997 * (now[i, j] + around / 4 - before[i, j])
    if abs(j - n // 2) == n // 8 and i == n // 2:  # two sources
        height = cl.sin(time / 5)
    before[i, j] = height


n, frames = (64, 6) if cl.target().is_simulated else (160, 30)
now, before = cl.zeros((n, n), cl.f32), cl.zeros((n, n), cl.f32)
for time in range(8 * frames):
    step.over_indices((n, n))(now, before, time)
    now, before = before, now
    if time % 8 == 7:
        show(now.numpy().clip(-0.3, 0.3), "Two sources interfere")
        sleep(1 / 30)
