"""Rearranges vectors, between the order of memory and a vector for each place in a line."""

from cubelet.backends.cpu.assembly import Operand
from cubelet.backends.cpu.gang import Gang


def transpose_squares(gang: Gang, lines: list[Operand]) -> list[Operand]:
    """From each lane's short line to a vector for each place in it, within squares of lanes."""
    side = lines[0].type.count
    rows = [concatenate(gang, lines[n::side]) for n in range(side)]
    starts, half = range(0, gang.width, side), side // 2
    low = [start + n + of for start in starts for n in range(half) for of in (0, gang.width)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [gang.shuffle((n + up for n in low), a, b) for a, b in pairs for up in (0, half)]
    return rows


def concatenate(gang: Gang, vectors: list[Operand]) -> Operand:
    """Takes a power of two of them."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [gang.shuffle(range(2 * a.type.count), a, b) for a, b in pairs]
    return vectors[0]


def deinterleave(gang: Gang, block: Operand) -> list[Operand]:
    """From each lane's line in turn to a vector for each place in the line, by halves."""
    length = block.type.count
    count = length // gang.width
    if count % 2:
        return [gang.shuffle(range(n, length, count), block) for n in range(count)]
    even, odd = (deinterleave(gang, gang.shuffle(range(n, length, 2), block)) for n in (0, 1))
    return [column for pair in zip(even, odd, strict=True) for column in pair]


def interleave(gang: Gang, columns: list[Operand]) -> Operand:
    count = len(columns)
    if count == 1:
        return columns[0]
    if count % 2:
        padded = columns + columns[:1] * ((1 << count.bit_length()) - count)
        order = (n * gang.width + lane for lane in range(gang.width) for n in range(count))
        return gang.shuffle(order, concatenate(gang, padded))
    even, odd = interleave(gang, columns[::2]), interleave(gang, columns[1::2])
    length = even.type.count
    return gang.shuffle((n + side for n in range(length) for side in (0, length)), even, odd)
