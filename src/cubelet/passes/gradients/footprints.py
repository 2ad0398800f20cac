"""Proves, for one launch, that a tensor's elements have at most one access each, or exactly one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import combinations
from typing import NamedTuple, TypeAlias

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.passes.gradients.activity import LOADS, WRITES
from cubelet.passes.gradients.building import only_counts
from cubelet.passes.gradients.program import ForwardProgram
from cubelet.passes.gradients.sizes import Affine, Sizes
from cubelet.passes.tiles.graph import MAPS

_Path: TypeAlias = tuple[tuple[ir.Op, int], ...]  # the sides of the branches around an access


class Access(NamedTuple):
    op: ir.Op
    counters: tuple[ir.Value, ...]  # it runs once for each of their values
    path: _Path


class Footprint(NamedTuple):
    is_unshared: bool = False
    is_whole: bool = False  # each element has its access


def accesses(program: ForwardProgram) -> dict[ir.Buffer, list[Access]]:
    def visit(region: ir.Region, counters: tuple[ir.Value, ...], path: _Path) -> Iterator[Access]:
        for op in region:
            if op.opcode in (*LOADS, *WRITES):
                yield Access(op, counters, path)
            elif op.opcode in MAPS:
                function, rank = op.attributes["function"], len(op.attributes["extents"])
                yield from visit(function.body, (*counters, *function.params[:rank]), path)
            for n, inner in enumerate(() if only_counts(op) else op.regions):
                side = ((op, n),) if op.opcode is opcodes.IF else ()
                yield from visit(inner, (*counters, *op.params[:1]), path + side)

    found = defaultdict(list)
    for access in visit(
        program.body, tuple(program.positions[: 3 if program.has_tiles else 6]), ()
    ):
        found[access.op.buffer].append(access)
    return found


def footprint(sizes: Sizes, found: list[Access], size: int) -> Footprint:
    """`sizes` has the strides of a dense tensor of that size, so an offset names an element."""
    paths: defaultdict[int, list[_Path]] = defaultdict(list)
    forms, is_whole = set(), True
    for access in found:
        offset, counters, is_inside = _offset(sizes, access)
        if counters != {x for x in offset.terms if x in sizes.counts}:
            return Footprint()
        forms.add(Affine(0, offset.terms))
        is_whole &= is_inside and sizes.always_holds(access.op.operands[1])
        is_line = access.op.opcode in (opcodes.LOAD, opcodes.STORE)
        for lane in range(len(access.op.operands[2:] or access.op.results) if is_line else 1):
            paths[offset.constant + lane].append(access.path)
    pairs = (pair for each in paths.values() for pair in combinations(each, 2))
    if len(forms) != 1 or not all(_are_rivals(*pair) for pair in pairs):
        return Footprint()
    first = min(paths)
    step = math.gcd(*(x - first for x in paths)) or 1
    count = (max(paths) - first) // step + 1
    spread = sizes.spread(forms.pop() + sizes.variable("lane", count) * step + Affine(first))
    is_whole &= spread.is_dense and spread[:2] == (0, size - 1) and len(paths) == count
    return Footprint(spread.is_distinct, is_whole and all(map(_always_one, paths.values())))


def _offset(sizes: Sizes, access: Access) -> tuple[Affine, set[Hashable], bool]:
    """With the variables that it must tell apart, and whether no edge cuts what is left of it."""
    op = access.op
    counters = {x for counter in access.counters for x in sizes.of(counter).terms}
    if op.opcode not in opcodes.ON_TILES:
        return sizes.of(op.operands[0]), counters, True
    (offset, *rest), is_inside = map(sizes.of, op.operands[2:]), True
    shape = (op.results or op.operands)[0].shape
    for axis, side in enumerate(shape):
        corner, extent, stride = rest[axis :: len(shape)]
        within = sizes.variable((axis, side), side)
        counters |= within.terms.keys()
        place = corner + within
        lowest, highest, _, is_dense = sizes.spread(place)
        if stride.terms:
            return offset, {None}, False
        if is_dense and lowest == 0 and not extent.terms and counters >= place.terms.keys():
            # What is past the edge is dropped, so these become one variable that stops there.
            counters -= place.terms.keys()
            place = sizes.variable((place, extent), min(highest + 1, extent.constant))
            counters |= place.terms.keys()
        else:
            is_inside &= not extent.terms and highest < extent.constant
        offset += place * stride.constant
    return offset, counters, is_inside


def _are_rivals(a: _Path, b: _Path) -> bool:
    return any((op, 1 - side) in b for op, side in a)


def _always_one(paths: list[_Path]) -> bool:
    if not paths or () in paths:
        return bool(paths)
    op = paths[0][0][0]
    return all(_always_one([x[1:] for x in paths if x[0] == (op, side)]) for side in (0, 1))
