"""The table of algorithms, and the heuristic that picks among their variants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.algorithms import costs, planes
from cubelet.ops.matmul.algorithms.family import Family, Variant
from cubelet.ops.matmul.algorithms.groups import GroupFamily
from cubelet.ops.matmul.algorithms.panels import PanelFamily
from cubelet.ops.matmul.algorithms.registers import RegisterFamily
from cubelet.ops.matmul.algorithms.rings import RingFamily
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.algorithms.vectors import VectorFamily
from cubelet.ops.matmul.problem import Problem

FAMILIES: dict[str, Family] = {
    "group_mma": GroupFamily(takes_turns=False),
    "group_mma_ping_pong": GroupFamily(takes_turns=True),
    "mma_sync": RingFamily(),
    "mma_sync_two_stage": planes.TwoStageFamily(),
    "fragments": planes.FragmentFamily((1, 1)),
    "fragments_double": planes.FragmentFamily((2, 2)),
    "fragments_ordered": planes.OrderedFamily((1, 2)),
    "fragments_specialised": planes.LoadingPlanesFamily((2, 2)),
    "matvec": VectorFamily(),
    "packed_panels": PanelFamily(),
    "register_tiles": RegisterFamily(2),
    "register_tiles_single": RegisterFamily(1),
}
_LEAST_SLICE_STAGES = 4


class Choice(NamedTuple):
    clocks: float
    name: str
    variant: Variant
    slices: int
    problem: Problem  # as the family takes it

    @property
    def algorithm(self) -> Algorithm:
        settings = {key: getattr(self.variant, key) or None for key in FAMILIES[self.name].settings}
        return Algorithm(self.name, split_k=self.slices, **settings)


class Offer(NamedTuple):
    """What one algorithm can do for a problem."""

    name: str
    obstacle: str | None  # why it can do nothing
    variants: list[Algorithm]  # the most promising first


def choose(problem: Problem, wanted: Algorithm | None, split_k: int | None) -> Choice | None:
    """None only for a chain that nothing can fuse."""
    if wanted is None:
        names = (name for name, family in FAMILIES.items() if family.is_contender(problem))
        found = (_choices(problem, Algorithm(name), split_k) for name in names)
        return min((x[0] for x in found if not isinstance(x, str)), key=_clocks, default=None)
    if isinstance(choices := _choices(problem, wanted, split_k), str):
        refusal = f"'{wanted}' cannot take this problem: {choices}"
        raise cl.ArgumentError(f"argument `algorithm`: {refusal}")
    return choices[0]


def offers(problem: Problem, wanted: Algorithm | None, split_k: int | None) -> list[Offer]:
    asked = [wanted] if wanted else map(Algorithm, FAMILIES)
    found = {algorithm.name: _choices(problem, algorithm, split_k) for algorithm in asked}
    able = {name: choices for name, choices in found.items() if not isinstance(choices, str)}
    ranked = sorted(able, key=lambda x: (not FAMILIES[x].is_contender(problem), able[x][0].clocks))
    return [Offer(name, None, [choice.algorithm for choice in able[name]]) for name in ranked] + [
        Offer(name, obstacle, []) for name, obstacle in found.items() if isinstance(obstacle, str)
    ]


def _clocks(choice: Choice) -> float:
    return choice.clocks


def _choices(problem: Problem, wanted: Algorithm, split_k: int | None) -> list[Choice] | str:
    """The variants that have the wanted settings, the fastest first; or why there are none."""
    family, fixed = FAMILIES[wanted.name], wanted.settings()
    slices = split_k or wanted.split_k
    fixed.pop("split_k", None)
    if unknown := fixed.keys() - family.settings:
        return f"it has no setting `{min(unknown)}`, only {', '.join(family.settings)} and split_k"
    if (slices or 1) > 1 and (problem.is_listed or problem.then):
        return "K can be split only in a single product or a batch"
    problem = family.oriented(problem)
    if obstacle := family.obstacle(problem):
        return obstacle
    variants = (
        variant._replace(**fixed) if fixed else variant for variant in family.variants(problem)
    )
    flaws = {variant: family.flaw(problem, variant) for variant in variants}
    choices = []
    for variant in (variant for variant, flaw in flaws.items() if not flaw):
        speeds = family.speeds(problem, variant)
        counts = [slices] if slices else _slice_counts(problem, variant, speeds.resident_cubes)
        for count in {_evened(problem, variant, count) for count in counts}:
            estimate = costs.clocks(problem, variant, count, speeds)
            choices.append(Choice(estimate, wanted.name, variant, count, problem))
    return sorted(choices, key=_clocks) or str(min(flaws.items())[1])


def _slice_counts(problem: Problem, variant: Variant, resident_cubes: int) -> Iterator[int]:
    """Those that would fill a device which the tiles alone do not."""
    yield 1
    if problem.is_listed or problem.then or variant.cluster > 1 or problem.target.vector_bytes:
        return
    (m, n, k), (rows, columns, depth) = problem.sizes, variant.tile
    tiles = max(problem.batch_size * pieces(m, rows) * pieces(n, columns), 1)
    for cubes in {1, max(resident_cubes, 2)}:
        filling = cubes * problem.device.multiprocessors // tiles
        yield max(min(filling, k // (_LEAST_SLICE_STAGES * depth)), 1)


def _evened(problem: Problem, variant: Variant, slices: int) -> int:
    """Slices are equal numbers of whole stages, but for the last, and none is empty."""
    stages = max(pieces(problem.sizes[2], variant.tile[2]), 1)
    return int(pieces(stages, pieces(stages, slices)))
