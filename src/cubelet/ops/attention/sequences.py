"""Where a sequence's rows are: in a batch entry, packed among others, or in pages."""

from typing import Any

import cubelet as cl
from cubelet.ops.attention.paged import Paged, PagedGrid, signed
from cubelet.ops.attention.plans import AttentionTiling
from cubelet.ops.records import record


@record
class Sequence:
    number: Any
    entry: Any  # along the arrays' first axis
    query_count: Any
    key_count: Any
    # An axis is sliced only where it has to be, since a tensor map (TMA) takes whole ones.
    query_rows: slice | None
    key_rows: slice | None  # all that it owns, which may be more than are real
    is_padded: cl.Const[bool]

    def queries(self, x: cl.Tensor, head: Any) -> Any:
        """The matrix of one head."""
        return self._heads(x, self.entry)[head]

    def stack(self, x: cl.Tensor, entry: Any, head: Any, tiling: AttentionTiling) -> Any:
        """A matrix whose rows take `tiling.stacked` heads in turn."""
        heads, stacked = self._heads(x, entry), tiling.stacked
        if stacked == 1:
            return heads[head]
        if tiling.has_one_query:
            return heads[head : head + stacked, 0]
        shape = self.query_count * stacked, x.shape[3]
        return heads.view(shape, lambda row, n: (head + row % stacked, row // stacked, n))

    def query_tile(self, q: cl.Tensor, head: Any, i: Any, tiling: AttentionTiling) -> Any:
        shape, stacked = (tiling.queries, tiling.depth), tiling.stacked
        if stacked == 1 or tiling.has_one_query:
            return self.stack(q, self.entry, head, tiling).tiles(shape)[i, 0]
        # A view's bounds checks would make each element wait for the last.
        rows, columns = cl.indices(shape)
        query, turn = divmod(i * tiling.queries + rows, stacked)
        return self._heads(q, self.entry).get((head + turn, query, columns))

    def _heads(self, x: cl.Tensor, entry: Any) -> Any:
        return x[entry] if self.query_rows is None else x[entry, :, self.query_rows]

    def keys(self, x: cl.Tensor, head: Any) -> Any:
        return x[self.entry, head] if self.key_rows is None else x[self.entry, head, self.key_rows]

    def key_tiles(self, x: Any, head: Any, depth: int, tiling: AttentionTiling) -> Any:
        """A grid, which has zeros past the real keys whatever the memory holds."""
        shape = tiling.keys, depth
        if isinstance(x, Paged):
            pages, table = x.pages[:, head], x.table[self.number]
            return PagedGrid(pages, table, self.key_count, depth, tiling)
        rows = self.keys(x, head)
        return (rows[: self.key_count] if self.is_padded else rows).tiles(shape)


@record
class KeptTile:
    """The tile of queries, or of keys, that a cube keeps."""

    sequence: Sequence
    number: Any  # within the sequence
    slot: Any  # among the tiles of the batch entry
    is_real: Any  # packed sequences get a few tiles more than they need


@record
class Batch:
    """The sizes of a call. Those of packed sequences are known only on the device."""

    query_count: int
    key_count: int
    key_lengths: Any
    query_starts: Any
    key_starts: Any
    is_paged: cl.Const[bool]

    def slots(self, tiling: AttentionTiling) -> Any:
        """How many tiles to keep for each entry and head. It works on the host too."""
        rows = self.key_count if tiling.keeps_keys else self.query_count * tiling.stacked
        if self.query_starts is None:
            return (rows + tiling.kept - 1) // tiling.kept
        return rows // tiling.kept + self.query_starts.shape[0]

    @cl.func
    def block(self, entry: Any, slot: Any, tiling: AttentionTiling) -> KeptTile:
        if self.query_starts is None:
            return KeptTile(self._sequence(entry, entry, None, None), slot, slot, True)
        # Sequence n begins at this slot or before. One more, with no keys, has the rows left over.
        starts = self.key_starts if tiling.keeps_keys else self.query_starts

        def first_slot(n: Any) -> Any:
            return cl.index(starts[n]) * tiling.stacked // tiling.kept + n

        _check_start(self.query_starts, slot, self.query_count)
        key_total = None if self.is_paged else self.key_count  # with pages, starts only count keys
        if self.key_starts is not None:
            _check_start(self.key_starts, slot, key_total)
        number, beyond = 0, len(starts)
        while beyond - number > 1:
            middle = (number + beyond) // 2
            number, beyond = (middle, beyond) if first_slot(middle) <= slot else (number, middle)
        is_extra = number == len(starts) - 1
        query_rows = _span(self.query_starts, number, self.query_count)
        key_rows = None if self.key_starts is None else _span(self.key_starts, number, key_total)
        sequence = self._sequence(
            cl.minimum(number, len(starts) - 2), 0, query_rows, key_rows, is_extra
        )
        rows: Any = key_rows if tiling.keeps_keys else query_rows
        tile = slot - first_slot(number)
        is_real = 0 <= tile * tiling.kept < (rows.stop - rows.start) * tiling.stacked
        return KeptTile(sequence, tile, slot, is_real)

    @cl.func
    def _sequence(
        self, number: Any, entry: Any, query_rows: Any, key_rows: Any, is_extra: Any = False
    ) -> Sequence:
        queries = self.query_count if query_rows is None else query_rows.stop - query_rows.start
        keys = self.key_count if key_rows is None else key_rows.stop - key_rows.start
        room = self.key_count if self.is_paged else keys
        if self.key_lengths is not None:
            keys = signed(self.key_lengths[number])
        if self.key_lengths is not None or self.is_paged:
            assert is_extra or 0 <= keys <= room, (
                f"sequence {number} is said to have {keys} keys, but has room for {room}"
            )
            keys = cl.index(cl.clip(keys, 0, room))
        is_padded = self.key_lengths is not None or query_rows is not None
        keys = 0 if is_extra else keys
        return Sequence(number, entry, queries, keys, query_rows, key_rows, is_padded)


def _span(starts: cl.Tensor, n: Any, total: Any) -> slice:
    """It stays within a `total`, even where `_check_start` fails."""
    first = cl.maximum(signed(starts[n]), 0)
    end = signed(starts.get(n + 1, 0 if total is None else total))
    first, end = (cl.index(x if total is None else cl.minimum(x, total)) for x in (first, end))
    return slice(first, cl.maximum(end, first))


@cl.func
def _check_start(starts: cl.Tensor, n: Any, total: Any) -> None:
    """There are at least as many slots as starts, so each checks one."""
    if n < len(starts):
        start = signed(starts[n])
        is_in_order = start == 0 if n == 0 else start >= signed(starts[n - 1])
        assert is_in_order, f"`offsets` start at 0 and never fall, but item {n} is {start}"
        if total is not None:
            assert start <= total, f"item {n} of `offsets` is {start}, in a length of {total}"
