"""Autotuning: let each device and shape choose among several launches.

The best number of units for a row depends on the row's length and on the device. `cl.autotune`
times the candidates once for each key, checks that they agree, and saves the winner in the cache.
So a second run of this file times nothing. `cubelet cache clear --tuning` forgets the results.
"""

import numpy as np

import cubelet as cl


@cl.kernel
def add_row_sums(x: cl.Tensor, totals: cl.Tensor):
    row, total = x[cl.CUBE_POS], 0.0
    for j in range(cl.UNIT_POS, len(row), cl.CUBE_DIM):
        total += row[j]
    total = cl.plane_sum(total)
    if cl.plane_elect():
        cl.atomic_add(totals, cl.CUBE_POS, total)


# A candidate is a host function. It may launch any kernels, or call `ops`. All take the same
# arguments, and must give the same result.
def with_cubes_of(units):
    def launch(x, totals):
        add_row_sums[len(x), units](x, totals)

    return launch


accumulate = cl.autotune(
    # A candidate that raises is dropped, so list what only some devices can run. None has cubes
    # of 4,096 units.
    {f"{units} units": with_cubes_of(units) for units in (4096, 64, 256)},
    # Calls with one key share a winner. `bucket` rounds up to a power of two, so that a new length
    # seldom tunes again. The device and the dtypes are always part of the key.
    key=lambda x, totals: cl.bucket(x.shape[1]),
)

rng = np.random.default_rng(0)
for length in 50, 60, 2000:  # the first two share a bucket
    x = rng.random((16, length), np.float32)
    totals = cl.zeros(16, cl.f32)
    accumulate(cl.asarray(x), totals)  # arrays on the device, so that no transfer is timed
    # The trials ran on copies, so the sums were added only once.
    np.testing.assert_allclose(totals.numpy(), x.sum(axis=1), rtol=1e-5)

assert len(accumulate.outcomes) == 2
for (device, _, bucket), outcome in accumulate.outcomes.items():
    assert "4096 units" in outcome.dropped
    times = ", ".join(f"{name} {seconds * 1e6:.0f} us" for name, seconds in outcome.seconds.items())
    print(f"For rows of up to {bucket} on {device}, {outcome.winner} won: {times}.")
