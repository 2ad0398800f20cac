"""The table of algorithms, and the heuristic that picks among their variants."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.interning import interned
from cubelet.ops.matmul.algorithms import planes
from cubelet.ops.matmul.algorithms.costs import Model, Speeds
from cubelet.ops.matmul.algorithms.family import Family
from cubelet.ops.matmul.algorithms.groups import GroupFamily
from cubelet.ops.matmul.algorithms.panels import PanelFamily
from cubelet.ops.matmul.algorithms.plan import Plan, Variant
from cubelet.ops.matmul.algorithms.registers import RegisterFamily
from cubelet.ops.matmul.algorithms.rings import RingFamily
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.algorithms.unpacked import UnpackedFamily
from cubelet.ops.matmul.algorithms.vectors import VectorFamily
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.streaming import Streaming

FAMILIES: dict[str, Family] = {
    "group_mma": GroupFamily(takes_turns=False),
    "group_mma_ping_pong": GroupFamily(takes_turns=True),
    "mma_sync": RingFamily(),
    "mma_sync_two_stage": planes.TwoStageFamily(),
    "fragments": planes.FragmentFamily((1, 1)),
    "fragments_double": planes.FragmentFamily((2, 2)),
    "fragments_ordered": planes.OrderedFamily((1, 2)),
    "fragments_ahead": planes.AheadFamily((1, 1)),
    "fragments_specialised": planes.LoadingPlanesFamily((2, 2)),
    "matvec": VectorFamily(),
    "packed_panels": PanelFamily(),
    "register_tiles": RegisterFamily(2),
    "register_tiles_single": RegisterFamily(1),
}
_ON_A_CPU = FAMILIES | {"matvec": UnpackedFamily()}
_LEAST_SLICE_STAGES, _LEAST_STREAM_STAGES = 4, 12
_MOST_STREAM_SLICES = 6  # one cube adds them all, so more are better left to a second kernel
_LEAST_IDLE_SHARE = 0.05  # of the device, for stream-K to be weighed
_MOST_PLANS = 4096
_UNSPLIT = "K can be split only in a single product or a batch"


class _Candidate(NamedTuple):
    clocks: float
    name: str
    variant: Variant
    most_slices: int
    streaming: Streaming | None = None
    respaces: tuple[bool, bool] = (False, False)

    def algorithm(self, k: int) -> Algorithm:
        settings = {key: getattr(self.variant, key) or None for key in FAMILIES[self.name].settings}
        if self.variant.cluster_k > 1:
            return Algorithm(self.name, **settings)
        settings.pop("cluster_k", None)
        if self.streaming:
            return Algorithm(self.name, stream_k=self.streaming.most_slices, **settings)
        return Algorithm(self.name, split_k=self.variant.slices(self.most_slices, k), **settings)


class Offer(NamedTuple):
    """What one algorithm can do for a problem."""

    name: str
    obstacle: str | None  # why it can do nothing
    variants: list[Algorithm]  # the most promising first


def families_for(problem: Problem) -> dict[str, Family]:
    if problem.has_weights:
        from cubelet.ops.matmul.weights.families import FAMILIES as FOR_WEIGHTS

        return FAMILIES | FOR_WEIGHTS
    if problem.a.form != "sparse":
        return _ON_A_CPU if problem.target.vector_bytes else FAMILIES
    from cubelet.ops.matmul.sparse import families  # which few programs need

    return families.FAMILIES


@lru_cache(maxsize=_MOST_PLANS)
def choose(
    problem: Problem,
    wanted: Algorithm | None = None,
    split_k: int | None = None,
    in_boxes: Problem | None = None,
) -> Plan | None:
    """None only for a chain that nothing can fuse, or a sparse A that no instruction takes.

    `in_boxes` is the same problem, with the padding that the copy engine needs.
    """
    forms = problem, in_boxes or problem
    candidates: list[_Candidate] = []
    if wanted is None:
        for name, family in families_for(problem).items():
            if family.is_contender(problem):
                least = min(map(_clocks, candidates), default=math.inf)
                found = _candidates(forms[family.takes_boxes], name, {}, split_k, to_beat=least)
                candidates += () if isinstance(found, str) else found
    else:
        found = _candidates_for_wanted(
            forms[families_for(problem)[wanted.name].takes_boxes], wanted, split_k
        )
        if isinstance(found, str):
            refusal = f"'{wanted}' cannot take this problem: {found}"
            raise cl.ArgumentError(f"argument `algorithm`: {refusal}")
        candidates = found
    if not candidates:
        return None
    _, name, variant, slices, *_ = best = min(candidates, key=_clocks)
    family = families_for(problem)[name]
    problem = forms[family.takes_boxes]
    is_transposed, most_cubes = family.transposes(problem), family.most_cubes(problem)
    if variant.cluster > 1:
        most_cubes = min(most_cubes, problem.machine.reach(variant.cluster))
    design = family.design(problem.transposed() if is_transposed else problem, variant)
    algorithm, boxes = best.algorithm(problem.sizes[2]), family.takes_boxes
    return Plan(
        algorithm,
        variant,
        slices,
        most_cubes,
        is_transposed,
        boxes,
        interned(design),
        best.streaming,
        best.respaces,
    )


def offers(problem: Problem, k: int, wanted: Algorithm | None, split_k: int | None) -> list[Offer]:
    """`k` is the true length, which decides how many slices have any work."""
    asked = [wanted] if wanted else map(Algorithm, families_for(problem))
    found = {
        algorithm.name: _candidates_for_wanted(problem, algorithm, split_k) for algorithm in asked
    }
    able = {name: sorted(x, key=_clocks) for name, x in found.items() if not isinstance(x, str)}
    families = families_for(problem)
    ranked = sorted(able, key=lambda x: (not families[x].is_contender(problem), able[x][0].clocks))
    return [
        Offer(name, None, list(dict.fromkeys(x.algorithm(k) for x in able[name])))
        for name in ranked
    ] + [Offer(name, obstacle, []) for name, obstacle in found.items() if isinstance(obstacle, str)]


def _clocks(candidate: _Candidate) -> float:
    return candidate.clocks


def _candidates_for_wanted(
    problem: Problem, wanted: Algorithm, split_k: int | None
) -> list[_Candidate] | str:
    family, fixed = families_for(problem)[wanted.name], wanted.settings()
    fixed.pop("split_k", None)
    stream_k = fixed.pop("stream_k", None)
    if unknown := fixed.keys() - family.settings:
        return f"it has no setting `{min(unknown)}`, only {', '.join(family.settings)} and split_k"
    split_k = split_k or wanted.split_k
    if fixed.get("cluster_k", 1) > 1:
        if max(split_k or 1, stream_k or 1) > 1:
            return "it takes only one of split_k, stream_k and cluster_k"
        if not _may_split(problem) or problem.results.are_ragged:
            return _UNSPLIT
    if (stream_k or 1) > 1 and (obstacle := _streaming_obstacle(problem, family, split_k)):
        return obstacle
    return _candidates(problem, wanted.name, fixed, split_k, stream_k)


def _streaming_obstacle(problem: Problem, family: Family, split_k: int | None) -> str | None:
    if not family.can_stream:
        return "it has no stream-K"
    if (split_k or 1) > 1:
        return "it takes either split_k or stream_k"
    if not _may_split(problem):
        return _UNSPLIT
    if not problem.target.forward_progress:
        return f"stream-K's cubes wait for each other, which {problem.target.name} does not allow"
    return None


def _may_split(problem: Problem) -> bool:
    return not (problem.is_listed or problem.then)


def _candidates(
    problem: Problem,
    name: str,
    fixed: dict[str, Any],
    slices: int | None,
    stream_k: int | None = None,
    to_beat: float | None = None,
) -> list[_Candidate] | str:
    """An algorithm's variants, with the `fixed` settings; or why there are none.

    With `to_beat`, those are left out that cannot beat it, or each other.
    """
    family = families_for(problem)[name]
    if (slices or 1) > 1 and not _may_split(problem):
        return _UNSPLIT
    if family.transposes(problem):
        problem = problem.transposed()
    if obstacle := family.obstacle(problem):
        return obstacle
    variants = (
        variant._replace(**fixed) if fixed else variant for variant in family.variants(problem)
    )
    if (slices or stream_k) and "cluster_k" not in fixed:
        variants = (variant for variant in variants if variant.cluster_k == 1)
    known = _appraisals(name, kind := problem.without_lengths())
    appraisals = {
        x: known.get(x) or known.setdefault(x, family.flaw(kind, x) or family.speeds(kind, x))
        for x in variants
    }
    able = {variant: x for variant, x in appraisals.items() if not isinstance(x, str)}
    if not able:
        return str(appraisals[min(appraisals)])
    may_stream = not (slices or stream_k or _streaming_obstacle(problem, family, None))
    penalty, candidates = family.layout_penalty(problem), list[_Candidate]()
    for respaces in _respacings(problem, family):
        model = Model(problem, penalty, respaces)
        if candidates and model.copy_clocks > min(map(_clocks, candidates)) / 2:
            continue
        bounds = {variant: model.least_clocks(variant, speeds) for variant, speeds in able.items()}
        for variant in sorted(able, key=bounds.__getitem__):
            if to_beat is not None and bounds[variant] > to_beat:
                break
            speeds = able[variant]
            if variant.cluster_k > 1:
                ways: list[Any] = [(1, model.sliced(variant, speeds), None)]
            elif stream_k and stream_k > 1:
                ways = [(1, *model.streamed(variant, stream_k, speeds))]
            else:
                ways = _splits(problem, model, variant, speeds, slices, may_stream)
            candidates += [_Candidate(x, name, variant, n, how, respaces) for n, x, how in ways]
            to_beat = to_beat and min(to_beat, *(way[1] for way in ways))
    return candidates


def _respacings(problem: Problem, family: Family) -> list[tuple[bool, bool]]:
    """Which operands might be copied to a better pitch. The first is neither."""
    a, b = (
        [False, True] if family.takes_boxes and x.storage.better_grain is not None else [False]
        for x in (problem.a, problem.b)
    )
    return list(itertools.product(a, b))


def _splits(
    problem: Problem,
    model: Model,
    variant: Variant,
    speeds: Speeds,
    slices: int | None,
    may_stream: bool,
) -> list[tuple[int, float, Any]]:
    """The slices, the clocks and the streaming of each way to share out K that is worth a try."""
    k, processors = problem.sizes[2], problem.machine.multiprocessors
    tiles = model.tiles(variant)
    ways: list[tuple[int, float, Any]] = [
        (count, model.clocks(variant, variant.slices(count, k) if count > 1 else 1, speeds), None)
        for count in (
            [slices]
            if slices
            else _slice_counts(problem, variant, max(tiles, 1), speeds.resident_cubes)
        )
    ]
    waves, rest = divmod(tiles, processors)
    may_stream = may_stream and variant.cluster <= 2 and k >= _LEAST_STREAM_STAGES * variant.tile[2]
    if may_stream and rest and processors - rest > _LEAST_IDLE_SHARE * (waves + 1) * processors:
        most = min(pieces(processors, rest), _MOST_STREAM_SLICES)
        counts = {2, pieces(most + 2, 2), most}
        streamed = min(model.streamed(variant, count, speeds) for count in counts)
        if streamed[0] < ways[0][1]:
            ways.append((1, *streamed))
    return ways


@lru_cache(maxsize=_MOST_PLANS)
def _appraisals(name: str, kind: Problem) -> dict[Variant, Speeds | str]:
    """Where each variant's speeds are kept, or its flaw. They serve every class of lengths."""
    return {}


def _slice_counts(problem: Problem, variant: Variant, tiles: int, resident_cubes: int) -> list[int]:
    """One, and those that would fill a device which the tiles alone do not."""
    if variant.cluster > 2 or not _may_split(problem) or problem.target.vector_bytes:
        return [1]
    processors = problem.machine.multiprocessors
    most = problem.sizes[2] // (_LEAST_SLICE_STAGES * variant.tile[2])
    fillings = processors // tiles, max(resident_cubes, 2) * processors // tiles
    return sorted({1, *[max(min(filling, most), 1) for filling in fillings]})
