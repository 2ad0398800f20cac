"""Chooses the tiles of each kernel, and how many cubes share a sequence's keys."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.interning import interned

MOST_SPLITS = 128
LINE = 8  # elements of 16 bits
_PLANE_ROWS = 16  # of a matrix instruction
_GROUP_ROWS = 64
_MOST_STACKED_QUERIES = 64
_DECODING_STAGES = 3
_MOST_STEPS_OF_A_SHORT_WALK = 3
_LEAST_TILE_IN_A_PAGE = 16  # keys. Pages that are no multiple of this are gathered row by row.
_LEAST_KEYS_IN_A_SPLIT = 128
_CUBES_OF_A_CPU = 16  # not from its threads, whose number must not change a result
_RESIDENT_PLANES = 4  # of a multiprocessor. Their stages then fill its shared memory.


@dataclass(frozen=True)
class AttentionTiling:
    """A cube keeps one tile of queries and walks along the keys, or the other way round."""

    queries: int
    keys: int
    depth: int  # rounded up
    value_depth: int
    stacked: int = 1  # heads whose queries take turns in the rows of one tile
    has_one_query: bool = False  # so stacked heads are evenly spaced
    keeps_keys: bool = False
    page_length: int = 0  # where keys and values have the same
    gathers_pages: bool = False  # since a tile may cross from one page to the next
    has_whole_lines: bool = False  # so no code is needed for a line that a row's end cuts
    planes: int = 0  # 0 leaves it to the compiler
    stages: int = 0
    delays_products: bool = True  # as for `cl.kernel`

    @property
    def kept(self) -> int:
        return self.keys if self.keeps_keys else self.queries

    @property
    def walked(self) -> int:
        return self.queries if self.keeps_keys else self.keys

    @property
    def hints(self) -> dict[str, int]:
        return {name: n for name, n in (("planes", self.planes), ("stages", self.stages)) if n}


class Problem(NamedTuple):
    """All that a plan depends on."""

    target: cl.Target
    dtype: cl.DType
    depth: int
    value_depth: int
    group: int  # query heads for each head of keys
    queries: int  # of a usual sequence
    keys: int
    is_packed: bool
    page_lengths: tuple[int, ...]
    drops: bool  # the random numbers take registers
    has_functions: bool  # of the user's, or a mask, which do too
    has_band: bool  # `causal` or a window

    @property
    def depths(self) -> tuple[int, int]:
        return _rounded(self.depth), _rounded(self.value_depth)

    @property
    def has_matrix_unit(self) -> bool:
        return self.dtype.bits == 16 and bool(self.target.fragment_shapes(self.dtype, cl.f32))

    @property
    def has_groups(self) -> bool:
        """Group MMA (`wgmma`), where two groups of 64 rows take turns."""
        return self.dtype.bits == 16 and self.target.supports(cl.hardware.Feature.GROUP_MMA)


def _rounded(depth: int) -> int:
    return 16 if depth <= 16 else 32 * next(n for n in range(1, 9) if depth <= 32 * n)


def forward(problem: Problem) -> AttentionTiling:
    target, (depth, value_depth) = problem.target, problem.depths
    if target.vector_bytes:
        rows, keys = 256, 256
    elif problem.has_groups:
        rows, keys = _group_rows(problem), 128 if depth + value_depth <= 256 else 64
    elif problem.has_matrix_unit:
        rows, keys = _fitted(problem, 128, 64 if value_depth <= 128 else 32)
    else:
        rows, keys = _fitted(problem, *_plain_shape(problem))
    stacked = int(problem.group) if problem.queries <= _MOST_STACKED_QUERIES else 1
    least = 1 if target.vector_bytes else _PLANE_ROWS
    rows = min(max(axes.next_power_of_two(problem.queries * stacked, rows), least), rows)
    has_one = stacked > 1 and not problem.is_packed and bool(problem.queries == 1)
    tiling = AttentionTiling(
        rows, keys, depth, value_depth, stacked, has_one, planes=_planes(problem, rows)
    )
    if problem.has_groups and rows >= _GROUP_ROWS and not _gains_by_delay(problem, keys):
        tiling = replace(tiling, delays_products=False)
    if problem.has_matrix_unit and problem.depth % LINE == problem.value_depth % LINE == 0:
        tiling = replace(tiling, has_whole_lines=True)
    if target.vector_bytes and rows <= _PLANE_ROWS:  # so that a tile of keys stays in the L1 cache
        tiling = replace(tiling, keys=64)
    elif problem.has_matrix_unit and rows <= 2 * _PLANE_ROWS:
        tiling = _for_decoding(tiling, problem)
    return interned(_within_pages(tiling, problem))


def _gains_by_delay(problem: Problem, keys: int) -> bool:
    """A delay overlaps nothing at a walk's two ends, and doubles a function's code."""
    twice_those_seen = 2 * problem.keys - problem.has_band * min(problem.queries, problem.keys)
    return not problem.has_functions and twice_those_seen > 2 * _MOST_STEPS_OF_A_SHORT_WALK * keys


def _for_decoding(tiling: AttentionTiling, problem: Problem) -> AttentionTiling:
    """Memory is the limit. Where a tile of keys can be long, four planes share it."""
    bytes_of_a_key = (tiling.depth + tiling.value_depth) * problem.dtype.itemsize
    fitting = problem.target.max_shared_bytes // (_DECODING_STAGES * bytes_of_a_key)
    keys = math.gcd(min(axes.next_power_of_two(fitting + 1, 512) // 2, 128), *problem.page_lengths)
    if keys >= 4 * _PLANE_ROWS and problem.target.matrix_instructions:
        return replace(tiling, keys=keys, planes=4, stages=_DECODING_STAGES)
    # Each plane has whole rows, so none waits for another's scores.
    keys = min(tiling.keys, 32 if bytes_of_a_key > 256 else 64)
    return replace(tiling, keys=keys, planes=tiling.queries // _PLANE_ROWS, stages=_DECODING_STAGES)


def _group_rows(problem: Problem) -> int:
    """At small depths the softmax outweighs the products, so a third group helps if it has work."""
    two, three = (n * _GROUP_ROWS for n in (2, 3))
    wasted = -problem.queries % three + problem.has_band * three
    has_room = max(problem.depths) <= 64 and not (problem.drops or problem.has_functions)
    return three if has_room and 10 * wasted <= problem.queries else two


def _within_pages(tiling: AttentionTiling, problem: Problem) -> AttentionTiling:
    """A tile that lies in one page is a plain load, which is made ahead of its step."""
    keys, lengths = math.gcd(tiling.keys, *problem.page_lengths), set(problem.page_lengths)
    tiling = replace(tiling, page_length=lengths.pop() if len(lengths) == 1 else 0)
    if keys < _LEAST_TILE_IN_A_PAGE:
        return replace(tiling, keys=min(tiling.keys, 64), gathers_pages=True)
    return replace(tiling, keys=keys, stages=min(tiling.stages * tiling.keys // keys, 6))


def query_gradient(problem: Problem) -> AttentionTiling:
    kept, walked = _backward_shape(problem, problem.depths[0])
    return interned(AttentionTiling(kept, walked, *problem.depths, planes=_planes(problem, kept)))


def key_gradients(problem: Problem) -> tuple[AttentionTiling, bool]:
    """Also whether one cube's registers hold the gradients of both keys and values."""
    sums = sum(problem.depths)
    is_one_pass = sums <= 256 or bool(problem.target.vector_bytes)
    kept, walked = _backward_shape(problem, sums if is_one_pass else max(problem.depths))
    walked = min(walked, query_gradient(problem).queries)  # see `backward.Rows`
    tiling = AttentionTiling(
        walked, kept, *problem.depths, keeps_keys=True, planes=_planes(problem, kept)
    )
    return interned(tiling), is_one_pass


def all_gradients(problem: Problem) -> AttentionTiling | None:
    """For one kernel that also adds to the queries' gradients, where registers and groups allow."""
    depth, value_depth = problem.depths
    if not problem.has_groups or depth not in (64, 128) or value_depth > depth:
        return None
    return interned(AttentionTiling(128 * 64 // depth, 128, depth, value_depth, keeps_keys=True))


def _backward_shape(problem: Problem, sums: int) -> tuple[int, int]:
    """The tile kept and the tile walked, where each kept row has so many sums."""
    if problem.target.vector_bytes:
        return 128 if problem.queries > 64 else 64, 64
    if problem.has_groups:
        is_crowded = sum(problem.depths) > 256 or (problem.drops and sums > 192)
        return 128, 32 if is_crowded else 64
    if problem.has_matrix_unit:
        return _fitted(problem, 128, 64 if sums <= 128 else 32, keeps_both=True)
    return _fitted(problem, _plain_shape(problem)[0], 32, keeps_both=True)


def _planes(problem: Problem, rows: int) -> int:
    """If each plane has whole rows, its weights go from one product to the next in registers."""
    if problem.has_groups or not (problem.has_matrix_unit and problem.target.matrix_instructions):
        return 0
    return max(rows // problem.target.fragment_shapes(problem.dtype, cl.f32)[0][0], 1)


def _plain_shape(problem: Problem) -> tuple[int, int]:
    return (32, 32) if problem.dtype.bits == 64 or problem.value_depth > 128 else (64, 64)


def _fitted(problem: Problem, kept: int, walked: int, keeps_both: bool = False) -> tuple[int, int]:
    """Halves the tiles until the operands fit shared memory, with room for a second stage."""
    target, (depth, value_depth) = problem.target, problem.depths
    is_widened = target.is_shader and not problem.has_matrix_unit
    size = max(problem.dtype.itemsize, 4 * is_widened)
    stages = 2 if target.supports(cl.hardware.Feature.ASYNC_COPIES) else 1

    def fits() -> bool:
        held = kept * (depth + value_depth * keeps_both + walked)
        elements = held + stages * walked * (depth + value_depth)
        return 9 * elements * size <= 8 * target.max_shared_bytes  # rows may be padded

    while not fits() and max(kept, walked) > _PLANE_ROWS:
        kept, walked = (
            (kept // 2, walked) if kept > 2 * walked or walked == 16 else (kept, walked // 2)
        )
    return kept, walked


def splits(device: cl.Device, tiling: AttentionTiling, cubes: Any, keys: Any) -> Any:
    """Among how many cubes to share the keys of a tile of queries, so that the device is full."""
    wanted = device.multiprocessors
    if device.target.vector_bytes:
        wanted = _CUBES_OF_A_CPU
    elif tiling.queries <= 2 * _PLANE_ROWS and tiling.planes < _RESIDENT_PLANES:
        wanted *= _RESIDENT_PLANES
    least_keys = max(_LEAST_KEYS_IN_A_SPLIT, 4 * tiling.keys)
    return max(min(wanted // cubes, keys // least_keys, MOST_SPLITS), 1)
