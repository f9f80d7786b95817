"""The shape and options of one decode problem."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

import mixmla
from mixmla._formats import FORMATS

INDEXES = ("block_table", "page_list", "ragged")
WIDTHS = tuple(dict.fromkeys(dims for format in FORMATS.values() for dims in format.supported_dims))
DEFAULT_WIDTH = (512, 64)
SOFTMAX_SCALE = 1 / 24


@dataclass(frozen=True)
class Case:
    """The defaults are those of the `eight` suite."""

    lengths: tuple[int, ...]
    heads: int = 16
    query_tokens: int = 1
    width: tuple[int, int] = DEFAULT_WIDTH
    """(latent_dim, rope_dim)"""
    index: str = "block_table"
    page_size: int = 64
    shuffled: bool = True
    top_k: int | None = None
    """If set, each query token sees this many random tokens of its request, through a TopK."""
    batch_invariant: bool = False
    threads: int | None = None
    """CPU threads; None keeps PyTorch's count."""

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def latent_dim(self) -> int:
        return self.width[0]

    @property
    def row_dim(self) -> int:
        return sum(self.width)

    @property
    def rows_read(self) -> int:
        """Cache rows that a call must read."""
        if self.top_k is None:
            return sum(self.lengths)
        return self.batch * self.query_tokens * self.top_k

    @property
    def flops(self) -> int:
        queries_per_row = self.heads * (self.query_tokens if self.top_k is None else 1)
        return 2 * self.rows_read * queries_per_row * (self.row_dim + self.latent_dim)

    def get_nbytes(self, format: str) -> int:
        """Returns the cache bytes that a call must read."""
        return self.rows_read * get_row_bytes(format, self.width)

    def to_ragged(self) -> Case:
        """Returns this case with contiguous requests and a `Ragged` index."""
        return replace(self, index="ragged", page_size=1, shuffled=False)

    def to_paged(self) -> Case:
        """Returns this case if it is paged, or else with a `BlockTable` of contiguous pages."""
        if self.index != "ragged":
            return self
        return replace(self, index="block_table", page_size=64, shuffled=False)

    def get_labels(self) -> list[str]:
        """Returns a label for each property, the shape first. Most defaults have no label."""
        min_length, max_length = _format_count(min(self.lengths)), _format_count(max(self.lengths))
        order = "shuffled" if self.shuffled else "contiguous"
        labels = {
            f"{self.batch}x{min_length}": min_length == max_length,
            f"{self.batch}x({min_length}..{max_length})": min_length != max_length,
            "1 head" if self.heads == 1 else f"{self.heads} heads": True,
            f"{self.query_tokens} tokens": self.query_tokens > 1,
            "{}+{}".format(*self.width): self.width != DEFAULT_WIDTH,
            f"top {self.top_k}": self.top_k is not None,
            "Ragged": self.index == "ragged" and self.top_k is None,
            "PageList": self.index == "page_list" and self.top_k is None,
            f"{order} pages of {self.page_size}": self.index != "ragged",
            "batch invariant": self.batch_invariant,
            "1 thread" if self.threads == 1 else f"{self.threads} threads": bool(self.threads),
        }
        return [label for label, applies in labels.items() if applies]


@functools.cache
def get_row_bytes(format: str, width: tuple[int, int]) -> int:
    """Returns the bytes per token, block scales included."""
    cache = mixmla.quantize(torch.zeros(1, sum(width)), format, latent_dim=width[0])
    block_scales = get_block_scales(cache)
    return cache.data.nbytes + (0 if block_scales is None else block_scales.nbytes)


def get_block_scales(cache: mixmla.Cache) -> torch.Tensor | None:
    """Returns `cache.scale` if it has a row for each slot, and otherwise None."""
    return cache.scale if FORMATS[cache.format].has_block_scale_tensor else None


def _format_count(tokens: int) -> str:
    return f"{tokens // 1024}K" if tokens > 0 and tokens % 1024 == 0 else str(tokens)
