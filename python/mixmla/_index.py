"""Which slots of a cache each request attends to. Every tensor here is int32."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

_FlatIndex: TypeAlias = tuple[str, Tensor, Tensor | None, Tensor | None]


@dataclass(eq=False)
class Ragged:
    """Request b owns the slots from `kv_indptr[b]` up to `kv_indptr[b + 1]`."""

    kv_indptr: Tensor

    def _flatten(self) -> _FlatIndex:
        return "Ragged", self.kv_indptr, None, None


@dataclass(eq=False)
class BlockTable:
    """Request b owns the first `lengths[b]` slots of the pages in `table[b]`."""

    table: Tensor
    lengths: Tensor

    def _flatten(self) -> _FlatIndex:
        return "BlockTable", self.table, self.lengths, None


@dataclass(eq=False)
class PageList:
    """Request b owns `pages[indptr[b]:indptr[b + 1]]`, and `last_page_len[b]` slots of the last.

    At page size 1 `last_page_len` is unused.
    """

    indptr: Tensor
    pages: Tensor
    last_page_len: Tensor | None = None

    def _flatten(self) -> _FlatIndex:
        return "PageList", self.indptr, self.pages, self.last_page_len


@dataclass(eq=False)
class TopK:
    """Query token t attends to the slots in `slots[t]`, with no mask; -1 is skipped."""

    slots: Tensor

    def _flatten(self) -> _FlatIndex:
        return "TopK", self.slots, None, None


Index: TypeAlias = Ragged | BlockTable | PageList | TopK


@dataclass(eq=False)
class Shard:
    """The cache holds every `ranks`-th token of each request, from token `rank` on.

    `global_lengths[b]` is the length of request b over all ranks; the causal mask needs it.
    """

    rank: int
    ranks: int
    global_lengths: Tensor

    def _flatten(self) -> tuple[int, int, Tensor | None]:
        return self.rank, self.ranks, self.global_lengths
