"""Autotuning. Each setting is checked against the others, then timed on this device."""

import numpy as np

import cubelet as cl


@cl.autotune([{"rows": 1, "width": 256}, {"rows": 4, "width": 64}, {"rows": 32, "width": 8}])
@cl.kernel
def row_sums(x: cl.Tensor, out: cl.Tensor, rows: cl.Const[int], width: cl.Const[int]):
    parts, sums = x.tiles((rows, width)), cl.tile((rows, width), cl.f32, fill=0)
    for j in range(parts.shape[1]):
        sums += parts[cl.CUBE_POS, j]
    out.tiles(rows)[cl.CUBE_POS] = sums.sum(axis=1)


shape = (32, 256) if cl.target().is_simulated else (512, 2048)
x = np.random.default_rng(0).random(shape, np.float32)
out = cl.empty(len(x), cl.f32)
row_sums.cubes(lambda x, rows: cl.ceil_div(len(x), rows))(cl.asarray(x), out)
np.testing.assert_allclose(out.numpy(), x.sum(axis=1), rtol=1e-5)

(outcome,) = row_sums.outcomes.values()
for name, seconds in outcome.seconds.items():
    print(f"{name:<20}{seconds * 1e3:8.2f} ms", "(the winner)" * (name == outcome.winner))
