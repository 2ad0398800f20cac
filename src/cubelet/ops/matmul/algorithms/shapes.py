"""The tiles and clusters that group MMA tries. Every one is another kernel to compile."""

from __future__ import annotations

from collections.abc import Iterator

from cubelet.ops.axes import pieces, rounded_up
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.loaders.boxes import box_side
from cubelet.ops.matmul.problem import Problem

# The usual tiles, each with the shapes of its clusters.
_ONE, _DOWN, _ACROSS, _SQUARE = (1, 1), (2, 1), (1, 2), (2, 2)
_TILES = {
    (64, 16): [_ONE],
    (64, 32): [_ONE],
    (64, 64): [_ONE],
    (64, 96): [_ONE, (4, 1)],
    (64, 128): [_ONE, _DOWN, _SQUARE],
    (64, 192): [_ONE, (4, 1)],
    (64, 256): [_ONE],
    (128, 32): [_ONE],
    (128, 64): [_ONE, _SQUARE, (1, 4)],
    (128, 96): [_ONE],
    (128, 128): [_ONE, _DOWN, _ACROSS, _SQUARE],
    (128, 160): [_ONE],
    (128, 192): [_ONE, _DOWN, _SQUARE],
    (128, 224): [_DOWN],
    (128, 256): [_ONE, _DOWN],
    (192, 128): [_ACROSS],
    (192, 192): [_ONE, _DOWN, _ACROSS],
    (256, 8): [_ONE],
    (256, 32): [_ONE],
    (256, 64): [_ONE],
    (256, 128): [_ONE, _DOWN, _ACROSS],
    (256, 160): [_DOWN, _ACROSS],
}
_TURN_TILES = {
    (64, 128): [_ONE],
    (128, 64): [_ONE],
    (128, 128): [_ONE, _DOWN],
    (128, 160): [_ONE, _DOWN],
    (128, 192): [_ONE, _DOWN],
}
_SLICED_TILES = (
    (64, 16), (64, 32), (64, 64), (64, 96), (64, 128), (64, 192),
    (128, 64), (128, 96), (128, 128), (128, 160), (128, 192),
)  # fmt: skip
_WIDEST = {64: 256, 128: 256, 192: 192, 256: 160}  # by a tile's rows
_COLUMN_STEP = 16
_MOST_FITTED_WAVES = 4  # with more, the usual tiles leave little idle
_LEAST_SLICE_STEPS = 2


def ping_pong(problem: Problem) -> Iterator[Variant]:
    return _of_table(problem, _TURN_TILES)


def cooperative(problem: Problem) -> Iterator[Variant]:
    """For consumers that share each tile."""
    yield from _of_table(problem, _TILES)
    is_plain = not (problem.then or problem.is_scattered or problem.results.are_ragged)
    if is_plain and problem.a.dtype.itemsize == 2 and problem.a.form != "sparse":
        yield from _fitted(problem)
        yield from _sliced(problem)


def is_usual(variant: Variant) -> bool:
    tile = variant.tile[0], variant.tile[1]
    is_listed = any(variant.cluster_shape in x.get(tile, ()) for x in (_TILES, _TURN_TILES))
    return is_listed and variant.cluster_k == 1


def _of_table(
    problem: Problem, table: dict[tuple[int, int], list[tuple[int, int]]]
) -> Iterator[Variant]:
    for tile, clusters in table.items():
        for cluster in clusters:
            yield from _clustered(problem, tile, cluster)


def _clustered(
    problem: Problem, tile: tuple[int, int], cluster: tuple[int, int]
) -> Iterator[Variant]:
    """If every cube has work. Large clusters leave multiprocessors idle, so they get one wave."""
    (m, n, _), (rows, columns), (down, across) = problem.sizes, tile, cluster
    is_filled, count = m > rows * (down - 1) and n > columns * (across - 1), down * across
    cubes = problem.batch_size * pieces(m, rows * down) * pieces(n, columns * across) * count
    if is_filled and (count <= 2 or cubes <= problem.machine.reach(count)):
        yield Variant((*tile, box_side(problem.a.dtype)), cluster=count, cluster_columns=across)


def _fitted(problem: Problem) -> Iterator[Variant]:
    """The narrowest tiles that take no more waves than the widest, and those that take one more."""
    m, n, _ = problem.sizes
    for rows, widest in _WIDEST.items():
        for down, across in _ONE, _DOWN, _ACROSS, _SQUARE, (1, 4):
            reach = max(problem.machine.reach(down * across) // (down * across), 1)  # in clusters
            stacked = problem.batch_size * pieces(m, rows * down)
            fewest = pieces(stacked * pieces(n, widest * across), reach)
            for waves in range(fewest, min(fewest + 1, _MOST_FITTED_WAVES) + 1):
                columns = rounded_up(pieces(n, waves * reach // stacked * across), _COLUMN_STEP)
                yield from _clustered(problem, (rows, columns), (down, across))


def _sliced(problem: Problem) -> Iterator[Variant]:
    """With the most slices of K, each for one cube of a cluster, that fit one wave."""
    (m, n, k), depth = problem.sizes, box_side(problem.a.dtype)
    for rows, columns in _SLICED_TILES:
        tiles = problem.batch_size * pieces(m, rows) * pieces(n, columns)
        for slices in 8, 4, 2:
            if (
                tiles * slices <= problem.machine.reach(slices)
                and k >= slices * _LEAST_SLICE_STEPS * depth
            ):
                yield Variant((rows, columns, depth), cluster_k=slices)
                break
