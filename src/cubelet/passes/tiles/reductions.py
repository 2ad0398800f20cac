"""Reductions and scans: first within each unit, then across a plane, then through shared memory.

An element past the tile's edge is left out, so a function needs no identity. Every unit combines
the same values in the same order, so copies of a result are equal bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubelet import ir
from cubelet.ir.layouts import Axis, Digit, holders
from cubelet.lang import maths
from cubelet.lang.planes import plane_shuffle_xor
from cubelet.lang.tensors import unravelled
from cubelet.lang.values import Value
from cubelet.passes.tiles import shares
from cubelet.passes.tiles.control import all_of, computed_if, counted_loop, when
from cubelet.passes.tiles.graph import scalars_of
from cubelet.passes.tiles.shares import Share
from cubelet.passes.tiles.team import SCRATCH, Team

_Values = list[Value]
_Weighted = list[tuple[Digit, int]]


class Combination:
    """Of the `sources` along an axis. For a scan, or to keep the order, that axis is in runs."""

    def __init__(self, team: Team, op: ir.Op, sources: list[Share], results: list[Share]) -> None:
        self._team, self._op, self._sources, self._results = team, op, sources, results
        self._number: int = op.attributes["axis"]
        self._is_scan = op.opcode is ir.opcodes.TILE_SCAN
        layout, shape = sources[0].layout, sources[0].shape
        self._axis, self._extent = layout[self._number], shape[self._number]
        self._rows = shares.with_axis(layout, self._number, Axis())
        self._unrolls = team.unrolls(layout)
        self._start = self._axis.start(team.unit)
        self._in_plane, self._across = self._unit_digits()
        self._totals = results
        if self._is_scan:
            self._totals = [team.share(shape, self._rows, x.dtype.element) for x in results]

    def run(self) -> None:
        for cell in shares.cells(self._rows, self._team.unit, self._unrolls):
            row = cell.registers
            _write(self._totals, row, self._across_plane(row, self._within_unit(row)))
        if self._across:
            self._through_memory()

    def _unit_digits(self) -> tuple[_Weighted, _Weighted]:
        """The bits that a shuffle reaches, and the digits above those."""
        plane_dim = self._team.target.plane_dim
        digits = [pair for pair in self._axis.weighted() if pair[0].unit_step]
        bits: _Weighted = []
        while digits and self._team.units % plane_dim == 0:
            (size, step), weight = digits[0]
            if size % 2 or plane_dim % (2 * step):
                break
            bits.append((Digit(2, step), weight))
            digits[:1] = [(Digit(size // 2, 2 * step), 2 * weight)] * (size > 2)
        return bits, digits

    def _exists(self, row: Sequence[Any], position: Any) -> Any:
        unit, pairs = self._team.unit, zip(self._rows, row, strict=True)
        at = [axis.start(unit) + axis.step(register) for axis, register in pairs]
        is_row = shares.is_within(self._rows, self._sources[0].shape, at)
        return all_of(is_row, self._axis.size == self._extent or position < self._extent)

    def _combined(self, is_wanted: Any, a: _Values, b: _Values, otherwise: _Values) -> _Values:
        scalars = map(Value.of, scalars_of(self._op.operands))
        function = self._op.attributes["function"]
        return computed_if(
            is_wanted, lambda: self._team.call(function, *a, *b, *scalars), otherwise
        )

    def _at(self, row: Sequence[Any], register: Any) -> tuple[Any, ...]:
        return (*row[: self._number], register, *row[self._number + 1 :])

    def _within_unit(self, row: Sequence[Any]) -> _Values:
        total = _read(self._sources, row)
        if self._is_scan:
            _write(self._results, row, total)
        for register in counted_loop(self._axis.registers, self._unrolls, total, first=1):
            exists = self._exists(row, self._start + self._axis.step(register))
            following = _read(self._sources, self._at(row, register))
            total[:] = self._combined(exists, total, following, total)
            if self._is_scan:
                _write(self._results, self._at(row, register), total)
        return total

    def _across_plane(self, row: Sequence[Any], total: _Values) -> _Values:
        first, exists = self._start, self._exists(row, self._start)  # of the units joined so far
        before, has_before = total, False
        for digit, weight in self._in_plane:
            bit = digit.of(self._team.unit)
            is_high, first = bit == 1, first - bit * weight
            other = [plane_shuffle_xor(value, digit.unit_step) for value in total]
            if self._is_scan:
                joined = self._combined(all_of(exists, is_high, has_before), other, before, other)
                before, has_before = _selected(is_high, joined, before), is_high | has_before
            low, high = _selected(is_high, other, total), _selected(is_high, total, other)
            is_paired = self._exists(row, first + weight)
            if is_paired is True and self._op.attributes["commutes"]:
                low, high = total, other
            total = self._combined(is_paired, low, high, low)
        if self._is_scan:
            self._prepend(row, before, has_before)
        return total

    def _prepend(self, row: Sequence[Any], before: _Values, has_before: Any) -> None:
        with when(has_before):
            for register in counted_loop(self._axis.registers, self._unrolls):
                exists = self._exists(row, self._start + self._axis.step(register))
                own = _read(self._results, at := self._at(row, register))
                _write(self._results, at, self._combined(exists, before, own, own))

    def _through_memory(self) -> None:
        team, parts = self._team, Axis(tuple(digit for digit, _ in self._across))
        digits = (digit for axis in self._rows for digit in axis.digits if digit.unit_step)
        others = Axis(tuple(digits))
        row_bytes = holders((parts, others)) * sum(x.dtype.itemsize for x in self._totals)
        counts = tuple(axis.registers for axis in self._rows)
        rows = math.prod(counts)
        most = min(rows, max(team.scratch_bytes // row_bytes, 1))
        at_once = next(n for n in range(most, 0, -1) if rows % n == 0)
        slots = at_once, parts.size, others.size
        memory = team.scratch(*((slots, total.dtype.element) for total in self._totals))
        part, other = parts.start(team.unit), others.start(team.unit)
        for batch in counted_loop(rows // at_once, self._unrolls):
            team.touch(writes=[SCRATCH])
            with when(team.is_first_holder((parts, others))):
                for n in counted_loop(at_once, self._unrolls):
                    row = unravelled(batch * at_once + n, counts)
                    _write(memory, (n, part, other), _read(self._totals, row))
            team.touch(reads=[SCRATCH])
            for n in counted_loop(at_once, self._unrolls):
                row = unravelled(batch * at_once + n, counts)
                self._across_parts(row, [x[n, :, other] for x in memory], part)

    def _across_parts(self, row: Sequence[Any], partials: Sequence[Any], own: Any) -> None:
        total, count = _read(partials, 0), len(partials[0])
        for part in counted_loop(count, self._unrolls and count <= 32, total, first=1):
            start, rest = 0, part
            for digit, weight in self._across:
                start, rest = start + rest % digit.size * weight, rest // digit.size
            is_wanted = all_of(self._exists(row, start), not self._is_scan or part < own)
            total[:] = self._combined(is_wanted, total, _read(partials, part), total)
        if self._is_scan:
            self._prepend(row, total, own > 0)
        else:
            _write(self._results, row, total)


def _read(arrays: Sequence[Any], at: Any) -> _Values:
    return [array[at] for array in arrays]


def _write(arrays: Sequence[Any], at: Any, values: _Values) -> None:
    for array, value in zip(arrays, values, strict=True):
        array[at] = value


def _selected(condition: Any, if_true: _Values, if_false: _Values) -> _Values:
    return [maths.select(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]
