"""Fused attention on fragments: softmax(q @ k.T / sqrt(d)) @ v, with no matrix of scores.

A plane takes 16 queries, and walks along the keys 16 at a time. A softmax needs its row's greatest
score, which is not known until the end. So the *online softmax* keeps the greatest so far. When
that rises, it multiplies what it has summed by exp(old - new), as if it had known all along.

Both products use `cl.Fragment`, a matrix that a plane holds between its units. That runs on the
matrix unit where there is one, and is emulated elsewhere. Operands are f16, and sums are f32.

It is written to be read. A fast one gives a cube several planes, which share the keys and values
through shared memory, and takes more keys at a step.
"""

import math

import numpy as np

import cubelet as cl

TILE = 16
SHAPE = TILE, TILE, TILE  # the M, N and K of each product of fragments


@cl.func
def load(role, matrix):
    """The corner of a matrix, as an operand. What is past its edges is 0."""
    fragment = cl.Fragment(role, SHAPE, cl.f16)
    fragment.load(matrix, pad=True)
    return fragment


@cl.func
def update_softmax(scores, keys, greatest, totals, decay):
    """Turns a tile of scores into weights, in place. Only its first `keys` columns are real."""
    for row in range(cl.UNIT_POS, TILE, cl.CUBE_DIM):  # a plane may have fewer units than rows
        old = new = greatest[row]
        for column in range(keys):
            new = max(new, scores[row, column])
        total = 0.0
        for column in range(TILE):
            # A key of padding has a score of 0, but must have no weight.
            weight = cl.exp(scores[row, column] - new) if column < keys else 0.0
            scores[row, column] = weight
            total += weight
        greatest[row], decay[row] = new, cl.exp(old - new)
        totals[row] = totals[row] * decay[row] + total


@cl.kernel
def attention(q: cl.Tensor, k: cl.Tensor, v: cl.Tensor, out: cl.Tensor, depth: cl.Const[int]):
    """Each tensor is (heads, sequence, depth). A cube is one plane."""
    head, top = cl.CUBE_POS_Y, cl.CUBE_POS_X * TILE
    starts = [*range(0, depth, TILE)]  # a list, so that loops over it are unrolled

    # These stay in registers throughout: the queries, and the weighted sums of values.
    queries = [load("a", q[head, top:, start:]) for start in starts]
    sums = [cl.Fragment("accumulator", SHAPE, cl.f32, fill=0) for _ in starts]

    # Which unit holds which element of a fragment differs between targets. So the work on rows is
    # done in shared memory. The least float stands for -inf, on which shaders' arithmetic is loose.
    scores = cl.shared((TILE, TILE), cl.f32)
    greatest = cl.shared(TILE, cl.f32, fill=cl.f32.min)
    totals = cl.shared(TILE, cl.f32, fill=0)
    decay = cl.shared(TILE, cl.f32)

    for first in range(0, k.shape[1], TILE):
        # 1. The scores of these queries against 16 keys.
        product = cl.Fragment("accumulator", SHAPE, cl.f32, fill=0)
        for query, start in zip(queries, starts, strict=True):
            product.multiply(query, load("b", k[head, first:, start:].T))
        product.apply(lambda score, row, column: score / math.sqrt(depth))
        product.store(scores)
        cl.sync_cube()

        # 2. Their weights, relative to the greatest score so far.
        update_softmax(scores, min(TILE, k.shape[1] - first), greatest, totals, decay)
        cl.sync_cube()

        # 3. Bring the sums to that same scale, and add these values. The load rounds to f16.
        weights = load("a", scores)
        for total, start in zip(sums, starts, strict=True):
            total.apply(lambda value, row, column: value * decay[row])
            total.multiply(weights, load("b", v[head, first:, start:]))
        cl.sync_cube()

    # Divide by the sum of the weights only once. `clip` drops the rows that were padding.
    for total, start in zip(sums, starts, strict=True):
        total.apply(lambda value, row, column: value / totals[row])
        total.store(out[head, top:, start:], clip=True)


def reference(q, k, v):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return weights / weights.sum(axis=2, keepdims=True) @ v


rng, heads, depth = np.random.default_rng(0), 2, 32
# No length is a multiple of 16. With the greater spread, exp(score) would overflow an f32.
for query_count, key_count, spread in (37, 53, 1), (5, 70, 50):
    q = (spread * rng.standard_normal((heads, query_count, depth))).astype(np.float16)
    k, v = rng.standard_normal((2, heads, key_count, depth)).astype(np.float16)
    out = np.full_like(q, np.nan)
    attention[(-(-query_count // TILE), heads), cl.target().plane_dim](q, k, v, out, depth)
    error = abs(out - reference(q, k, v)).max()
    assert error < 4e-3, error
    print(f"{query_count} queries, {key_count} keys: within {error:.1e} of NumPy on {cl.device()}.")
