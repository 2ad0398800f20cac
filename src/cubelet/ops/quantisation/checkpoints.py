"""Weights as GPTQ and AWQ store them: fields of 32-bit words, for a matrix of (K, N)."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import next_power_of_two, pieces, unravelled
from cubelet.ops.quantisation.quantised import SCALE_TYPES, Quantised
from cubelet.ops.records import record

_WORD_BITS = 32
_ONE_GROUP = -1  # as a checkpoint's `group_size`


@record
class _Fields:
    """Integers of (..., K, N), several to a word along one of those axes."""

    words: Any
    bits: cl.Const[int]
    packs_k: cl.Const[bool]
    is_interleaved: cl.Const[bool] = False  # as AWQ's, whose word has 0, 2, 4, 6, 1, 3, 5 and 7

    def get(self, batch: list[Any], k: Any, n: Any) -> Any:
        count = _WORD_BITS // self.bits
        word, place = divmod(k if self.packs_k else n, count)
        if self.is_interleaved:
            place = place % 2 * (count // 2) + place // 2
        bits = cl.u32(self.words[(*batch, word, n) if self.packs_k else (*batch, k, word)])
        return bits >> cl.u32(place * self.bits) & (1 << self.bits) - 1


def from_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any, version: int, group_size: int | None
) -> Quantised:
    operands.require_choice("version", version, (1, 2))
    words, zeros, factors = _checked(qweight, qzeros, scales)
    *batch, groups, n = factors.shape
    count = n // max(zeros.shape[-1], 1)
    if count not in (4, 8) or zeros.shape[-1] * count != n or words.shape[-1] != n:
        raise _misshapen(words, zeros, factors, "(K/8, N), (groups, N/8)", ", or /4 for 8 bits")
    k, bits, order = words.shape[-2] * count, _WORD_BITS // count, None
    if g_idx is None:
        block, sources = _group_size(group_size, k, groups), None
    else:
        order, block, sources = _sorted_groups(g_idx, k, groups, words)
    fields = _Fields(words, bits, packs_k=True), _Fields(zeros, bits, packs_k=False)
    return _converted(*fields, factors, (*batch, n, k), block, qweight, 2 - version, order, sources)


def from_awq(qweight: Any, qzeros: Any, scales: Any, group_size: int | None) -> Quantised:
    words, zeros, factors = _checked(qweight, qzeros, scales)
    (*batch, groups, n), k = factors.shape, words.shape[-2]
    if not 8 * words.shape[-1] == 8 * zeros.shape[-1] == n:
        raise _misshapen(words, zeros, factors, "(K, N/8), (groups, N/8)")
    values, points = (_Fields(x, 4, packs_k=False, is_interleaved=True) for x in (words, zeros))
    block = _group_size(group_size, k, groups)
    return _converted(values, points, factors, (*batch, n, k), block, qweight)


def _checked(qweight: Any, qzeros: Any, scales: Any) -> list[cl.Array]:
    given = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    arrays = {name: operands.array(name, x) for name, x in given.items()}
    operands.require_one_device(arrays)
    for name, array in arrays.items():
        operands.dtype(name, array.dtype, SCALE_TYPES if name == "scales" else (cl.i32, cl.u32))
        if array.ndim < 2 or not array.size or array.shape[:-2] != arrays["qweight"].shape[:-2]:
            expected = "matrices that are not empty, in the same batch as `qweight`"
            raise cl.ArgumentError(f"argument `{name}` is {array!r}; expected {expected}")
    if (rows := arrays["qzeros"].shape[-2]) != (groups := arrays["scales"].shape[-2]):
        raise cl.ArgumentError(f"argument `qzeros` has {rows} groups, and `scales` has {groups}")
    return list(arrays.values())


def _misshapen(words: Any, zeros: Any, scales: Any, expected: str, note: str = "") -> Exception:
    found = f"`qweight` has shape {words.shape}, `qzeros` {zeros.shape} and `scales` {scales.shape}"
    return cl.ArgumentError(f"argument {found}; expected {expected} and (groups, N){note}")


def _group_size(given: Any, k: int, groups: int) -> int:
    """The shapes do not always tell: 8 groups in 960 are 120 long, or 128 with a short last one."""
    if given is not None:
        size = k if given == _ONE_GROUP else given
        if not operands.is_integer(size, 1) or pieces(k, size) != groups:
            found = f"`scales` has {groups} groups for a K of {k}"
            raise cl.ArgumentError(f"argument `group_size` is {given!r}, but {found}")
        return int(size)
    likely = {k // groups if k % groups == 0 else None, next_power_of_two(pieces(k, groups))}
    sizes = sorted(size for size in likely if size and pieces(k, size) == groups)
    if len(sizes) != 1 and groups > 1:
        reading = f"may be {sizes[0]} or {sizes[1]} long" if sizes else "have no usual length"
        raise cl.ArgumentError(
            f"argument `scales` has {groups} groups for a K of {k}, which {reading}; "
            "pass the checkpoint's `group_size`"
        )
    return sizes[0]


def _sorted_groups(g_idx: Any, k: int, groups: int, words: cl.Array) -> tuple[Any, int, cl.Array]:
    """The order of K that puts each group together, or None; a block; and each block's group."""
    indices = operands.array("g_idx", g_idx)
    operands.dtype("g_idx", indices.dtype, (cl.i32, cl.i64))
    if indices.shape != (k,):
        raise cl.ArgumentError(f"argument `g_idx` has shape {indices.shape}; expected ({k},)")
    of_column = indices.numpy().tolist()
    if not 0 <= min(of_column) <= max(of_column) < groups:
        raise cl.ArgumentError(f"argument `g_idx` names a group that is not among the {groups}")
    order = sorted(range(k), key=of_column.__getitem__)
    of_place = sorted(of_column)
    starts = [n for n, pair in enumerate(itertools.pairwise(of_place), 1) if pair[0] != pair[1]]
    block = math.gcd(*starts) or k
    sources = _table(of_place[::block], words)
    return None if of_place == of_column else _table(order, words), block, sources


def _table(numbers: list[int], like: cl.Array) -> cl.Array:
    return cl.asarray(np.array(numbers, np.int32), like.device)


def _converted(
    values: _Fields,
    zeros: _Fields,
    scales: cl.Array,
    shape: tuple[int, ...],
    block: int,
    like: Any,
    shortfall: int = 0,
    order: Any = None,
    sources: Any = None,
) -> Quantised:
    """Each stored zero is too small by `shortfall`."""
    dtype, extents = cl.u4x2 if values.bits == 4 else cl.u8, (*[1] * (len(shape) - 1), block)
    made = Quantised._empty(shape, extents, dtype, scales.dtype, like, True, order)
    _convert_values.over(made.values.size)(values, made.values.view(cl.u8), shape[-1], order)
    _convert_groups.over(made.scales.size)(
        zeros, scales, made.zeros, made.scales, sources, shortfall
    )
    return made


@cl.kernel(dependent_launch=True)
def _convert_values(fields: _Fields, out: cl.Tensor, depth: int, order: Any) -> None:
    *batch, n, byte = unravelled(cl.ABSOLUTE_POS, out.shape)
    lanes, packed = 8 // fields.bits, cl.u32(0)
    for lane in cl.unroll(range(lanes)):
        if (k := byte * lanes + lane) < depth:
            column = k if order is None else cl.index(order[k])
            packed |= fields.get(batch, column, n) << lane * fields.bits
    out[(*batch, n, byte)] = packed


@cl.kernel(dependent_launch=True)
def _convert_groups(
    fields: _Fields, factors: Any, zeros: Any, scales: Any, sources: Any, shortfall: cl.Const[int]
) -> None:
    *batch, n, block = place = unravelled(cl.ABSOLUTE_POS, scales.shape)
    group = block if sources is None else cl.index(sources[block])
    scales[place] = factors[(*batch, group, n)]
    zeros[place] = fields.get(batch, group, n) + shortfall & (1 << fields.bits) - 1
