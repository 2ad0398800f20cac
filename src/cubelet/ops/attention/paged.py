"""Keys or values in a paged cache."""

from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.attention.plans import AttentionTiling
from cubelet.ops.records import record


@dataclass(frozen=True, eq=False)
class Paged:
    """Stands for `k` or `v`.

    `pages` is (count, heads, page length, depth), and `table[batch]` lists a sequence's pages.
    """

    pages: Any
    table: Any


def signed(number: Any) -> Any:
    """An item of a table, of lengths or of offsets, in a type that mixes with sizes."""
    return cl.index(number) if number.dtype is cl.u32 else number


@record
class PagedGrid:
    """One sequence and head of a cache, indexed as a grid of tiles is."""

    pages: cl.Tensor  # (count, page length, depth)
    table: cl.Tensor
    length: Any
    depth: cl.Const[int]
    tiling: cl.Const[AttentionTiling]

    def __getitem__(self, cell: tuple[Any, Any]) -> Any:
        shape = self.tiling.keys, self.depth
        if self.tiling.gathers_pages:
            return self.pages.view((self.length, self.pages.shape[2]), self._place).tiles(shape)[
                cell
            ]
        page, first = divmod(cell[0] * shape[0], self._page_length)
        real = self.pages[self._listed(page), first : self.length - page * self._page_length]
        return real.tiles(shape)[0, cell[1]]

    @property
    def _page_length(self) -> Any:
        return self.tiling.page_length or self.pages.shape[1]

    def _place(self, key: Any, column: Any) -> tuple[Any, ...]:
        # The table may hold anything past the sequence's last page.
        page, row = divmod(cl.minimum(key, self.length - 1), self._page_length)
        return self._listed(page), row, column

    @cl.func
    def _listed(self, page: Any) -> Any:
        number, count = signed(self.table[page]), len(self.pages)
        assert 0 <= number < count, f"the table lists page {number}, but there are {count} pages"
        return cl.clip(number, 0, count - 1)
