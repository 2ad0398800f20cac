"""Lists whose products differ only in their rows are experts, and run as one with `offsets` does.

Nothing here looks at one member at a time, since there may be hundreds.
"""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.ragged import running
from cubelet.ops.matmul.statement import renaming_arguments

_CUBE_DIM, _CUBE_LINES = 256, 1024
_MOST_LISTS = 256
_SENT_NUMBERS = 64  # by one launch
_TYPES = cl.f16, cl.bf16, cl.f32, cl.f64, cl.e4m3, cl.e5m2, cl.i8, cl.u8


class _JoinedRows(NamedTuple):
    """How members with rows of one length make one matrix."""

    length: int
    counts: tuple[int, ...]
    ends: tuple[int, ...]
    table: tuple[int, ...] = ()  # for `_join_rows`, unless they already lie as one matrix
    width: int = 1  # of the lines that the table counts in


class _Experts(NamedTuple):
    """How matrices of one shape, each without gaps, make a batch."""

    shape: tuple[int, int]
    is_transposed: bool
    grain: int = 0  # that their offsets count in, unless they already lie as a batch
    indices: tuple[int, ...] = ()


def products(a: Any, b: Any, bias: Any, **options: Any) -> list[Any] | None:
    """None if the lists are not of that kind, or are in error."""
    lefts, rights = _layouts(a, len(a), 2), _layouts(b, len(a), 2)
    if not (lefts and rights):
        return None
    tokens, experts = _rows(*lefts[1:], _widest_line(lefts.memory)), _experts(*rights[1:])
    if not (tokens and experts and _can_pick(experts, rights.memory)):
        return None
    if tokens.length != experts.shape[0]:
        return None
    if bias is not None:
        biases = _layouts(bias, len(a), 1)
        rows = biases and _rows(*biases[1:], _widest_line(biases.memory))
        if not rows or rows.length != experts.shape[1]:
            return None
        bias = _joined(biases.memory, rows, None, bias[0])
    ends, like = _stored_by_kernel(tokens.ends, a[0]), a[0][:0]
    x, (w, picks) = _joined(lefts.memory, tokens, ends, like), _batch(rights.memory, experts, b[0])
    with renaming_arguments(a="a[0]", b="b[0]", bias="bias[0]"):
        whole = running.product(x, w, ends, None, bias=bias, picks=picks, like=like, **options)
    if isinstance(whole, tuple):  # a list's products have one output each
        return None
    if hasattr(whole, "unsafe_split_with_sizes"):  # PyTorch's, whose slices take twice as long
        return list(whole.unsafe_split_with_sizes(tokens.counts))
    return [whole[start:end] for start, end in itertools.pairwise([0, *tokens.ends])]


def _layouts(members: Any, count: int, rank: int) -> Any:
    if not isinstance(members, (list, tuple)) or not len(members) == count > 0:
        return None
    try:
        found = cl.span_layouts(members)
    except cl.ArgumentError:  # the other path names the member
        return None
    is_fit = found and len(found.shapes[0]) == rank and found.memory.dtype in _TYPES
    return found if found and is_fit and not found.memory.requires_grad else None


def _widest_line(memory: cl.Array) -> int:
    bits = (memory.address | LINE_BYTES) // memory.dtype.itemsize
    return 1 if memory.device.target.vector_bytes else bits & -bits


@lru_cache(maxsize=_MOST_LISTS)
def _rows(offsets: Any, shapes: Any, strides: Any, widest: int) -> _JoinedRows | None:
    """A vector is one row."""
    if len(lengths := {shape[-1] for shape in shapes}) > 1:
        return None
    counts = tuple([shape[0] if len(shape) > 1 else 1 for shape in shapes])
    (length,), rows, places, steps = lengths, *map(np.array, (counts, offsets, strides))
    ends, is_used = rows.cumsum(), rows > 0
    starts, pitches = ends - rows, np.where(rows > 1, steps[:, 0], length)
    are_neighbours = length == 1 or (steps[is_used, -1] == 1).all()
    if are_neighbours and (pitches == length).all() and (places == starts * length)[is_used].all():
        return _JoinedRows(length, counts, tuple(ends.tolist()))
    bits = int(np.bitwise_or.reduce(places | pitches)) | length | (widest if are_neighbours else 1)
    width = bits & -bits
    table = np.stack([places // width, pitches // width, steps[:, -1]], 1)
    return _JoinedRows(length, counts, tuple(ends.tolist()), tuple(table.ravel().tolist()), width)


def _joined(memory: cl.Array, rows: _JoinedRows, ends: cl.Array | None, member: Any) -> cl.Array:
    """`ends` are those of `rows`, if they have been sent."""
    shape = rows.ends[-1], rows.length
    if not rows.table:
        return memory.reshape(shape)
    ends = _stored_by_kernel(rows.ends, member) if ends is None else ends
    joined = cl.view(cl.empty(shape, memory.dtype, like=member))
    table = _stored_by_kernel(rows.table, member)
    parts = pieces(max(rows.counts) * rows.length // rows.width, _CUBE_LINES)
    _join_rows[len(rows.ends) * parts, _CUBE_DIM](memory, table, ends, joined, parts, rows.width)
    return joined


@lru_cache(maxsize=_MOST_LISTS)
def _experts(offsets: Any, shapes: Any, strides: Any) -> _Experts | None:
    (k, n), steps = shapes[0], strides[0]
    if len({*shapes}) > 1 or len({*strides}) > 1 or steps not in ((n, 1), (1, k)):
        return None
    if offsets == tuple(range(0, len(offsets) * k * n, k * n)):
        return _Experts((k, n), steps != (n, 1))
    bits = int(np.bitwise_or.reduce(offsets)) | k * n
    grain = bits & -bits
    return _Experts((k, n), steps != (n, 1), grain, tuple([x // grain for x in offsets]))


def _can_pick(experts: _Experts, memory: cl.Array) -> bool:
    """A CPU would pack picked matrices an element at a time, and bytes may have to be copied."""
    if not experts.grain:
        return True
    is_slow = memory.device.target.vector_bytes or memory.dtype.itemsize == 1
    return not is_slow and memory.size // experts.grain < 2**30


def _batch(memory: cl.Array, experts: _Experts, member: Any) -> tuple[cl.Array, Any]:
    """With no `picks`; or else repeats of one matrix, and the `picks` that stand for those."""
    (k, n), is_transposed, grain, indices = experts
    places = memory.windows(k * n)[::grain] if grain else memory
    matrices = (
        places.reshape(-1, n, k).transpose(0, 2, 1) if is_transposed else places.reshape(-1, k, n)
    )
    if not grain:
        return matrices, None
    return matrices[:1].broadcast_to((len(indices), k, n)), (
        matrices,
        _stored_by_kernel(indices, member),
    )


@cl.kernel(checked=False, dependent_launch=True)
def _join_rows(
    memory: cl.Tensor,
    table: cl.Tensor,
    ends: cl.Tensor,
    out: cl.Tensor,
    parts: int,
    width: cl.Const[int],
) -> None:
    """Each member has `parts` cubes. Its offset and its pitch count in lines."""
    member, part = divmod(cl.CUBE_POS, parts)
    offset, pitch, step = (cl.index(table[3 * member + n]) for n in range(3))
    start = cl.index(ends.get(member - 1))
    rows = cl.index(ends[member]) - start
    source, lines = memory.lines(width), out.lines(width)
    numbers = [part * _CUBE_LINES + n + cl.UNIT_POS for n in range(0, _CUBE_LINES, _CUBE_DIM)]
    places = [divmod(number, lines.shape[1]) for number in numbers]
    if places[0][0] < rows:
        last = rows - 1
        values = [source[offset + min(row, last) * pitch + line * step] for row, line in places]
        for (row, line), value in zip(places, values, strict=True):
            if row < rows:
                lines[start + row, line] = value


def _stored_by_kernel(numbers: tuple[int, ...], like: Any) -> cl.Array:
    """They go as a kernel's arguments, since an upload would wait for the stream to drain."""
    count, is_wide = len(numbers), max(max(numbers), -min(numbers)) >= 2**30
    padded = numbers + (0,) * (-count % _SENT_NUMBERS)
    table = cl.view(cl.empty(count, cl.i64 if is_wide else cl.i32, like=like))
    for first in range(0, count, _SENT_NUMBERS):
        _store_numbers[1, _SENT_NUMBERS](table, first, padded[first : first + _SENT_NUMBERS])
    return table


@cl.kernel(checked=False, dependent_launch=True)
def _store_numbers(table: cl.Tensor, first: int, numbers: tuple[int, ...]) -> None:
    own = numbers[0]
    for n, number in enumerate(numbers):
        own = cl.select(n == cl.UNIT_POS, number, own)
    if first + cl.UNIT_POS < len(table):
        table[first + cl.UNIT_POS] = table.dtype(own)
