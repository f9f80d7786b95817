"""Unit-normal queries and caches, generated on the device and shared by all implementations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

import mixmla
from mixmla import reference
from mixmla._formats import FORMATS
from mixmla.bench.case import SOFTMAX_SCALE, Case, get_block_scales

ROTATION_BYTES = 400_000_000
"""Timed calls rotate over copies of the cache that total this much, so each finds L2 cold."""

MAX_COPIES = 4096
DISTINCT_ROWS = 65521
"""A pool repeats this many random rows. It is prime, so no two pages of one size are equal."""

_COPY_ALIGNMENT_ROWS = 128


def count_copies(nbytes: int) -> int:
    return min(math.ceil(ROTATION_BYTES / nbytes), MAX_COPIES)


def make_generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def make_normal(*shape: int, device: torch.device, seed: int) -> Tensor:
    return torch.randn(
        shape, dtype=torch.bfloat16, device=device, generator=make_generator(device, seed)
    )


class CachePools:
    """One large cache per format and width. A slot holds the same row in every format."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pools: dict[tuple[str, tuple[int, int]], mixmla.Cache] = {}

    def get(self, format: str, width: tuple[int, int], slots: int) -> mixmla.Cache:
        """Returns a cache with page size 1 and at least `slots` slots."""
        key = (format, width)
        if key not in self._pools:
            rows = make_normal(DISTINCT_ROWS, sum(width), device=self.device, seed=0)
            self._pools[key] = mixmla.quantize(rows, format, latent_dim=width[0])
        pool = self._pools[key]
        if len(pool.data) < slots:
            self._pools[key] = _map_rows(pool, lambda rows: _repeat_rows(rows, slots))
        return self._pools[key]


class Inputs:
    """The tensors of one case. Copies of a cache differ in their rows and share an index."""

    def __init__(self, case: Case, pools: CachePools) -> None:
        self.case = case
        self.device = pools.device
        self._pools = pools
        self._pages_per_request = [math.ceil(length / case.page_size) for length in case.lengths]
        self._caches: dict[str, list[mixmla.Cache]] = {}
        self._expected: dict[str, reference.Result] = {}

        tokens = case.batch * case.query_tokens
        self.q = make_normal(tokens, case.heads, case.row_dim, device=self.device, seed=1)
        self.lengths = self._make_int32(list(case.lengths))
        self.q_indptr = self._make_indptr([case.query_tokens] * case.batch)
        self.kv_indptr = self._make_indptr(list(case.lengths))
        self.page_indptr = self._make_indptr(self._pages_per_request)

    @cached_property
    def pages(self) -> Tensor:
        """The page indices of all requests, concatenated."""
        count = sum(self._pages_per_request)
        if not self.case.shuffled:
            return torch.arange(count, dtype=torch.int32, device=self.device)
        return torch.randperm(
            count, device=self.device, generator=make_generator(self.device, 2)
        ).int()

    @cached_property
    def table(self) -> Tensor:
        """[batch, pages]. Peers may read past a length, so the padding is valid page indices."""
        columns = torch.arange(max(self._pages_per_request), device=self.device)
        return self.pages[(self.page_indptr[:-1, None] + columns).clamp(max=len(self.pages) - 1)]

    @cached_property
    def top_k_slots(self) -> Tensor:
        """[tokens, k]: distinct random tokens of each query's request."""
        case = self.case
        assert case.top_k is not None
        shape = (case.batch, case.query_tokens, max(case.lengths))
        scores = torch.rand(shape, device=self.device, generator=make_generator(self.device, 3))
        past_end = torch.arange(shape[-1], device=self.device) >= self.lengths[:, None, None]
        positions = scores.masked_fill(past_end, -1).topk(case.top_k).indices.flatten(1)
        pages = self.table.gather(1, positions // case.page_size)
        return (pages * case.page_size + positions % case.page_size).int().view(-1, case.top_k)

    @cached_property
    def index(self) -> mixmla.Index:
        if self.case.top_k is not None:
            return mixmla.TopK(self.top_k_slots)
        if self.case.index == "ragged":
            return mixmla.Ragged(self.kv_indptr)
        if self.case.index == "block_table":
            return mixmla.BlockTable(self.table, self.lengths)
        last_page_len = (self.lengths - 1) % self.case.page_size + 1
        return mixmla.PageList(self.page_indptr, self.pages, last_page_len)

    def get_query(self, format: str) -> Tensor:
        """Returns the query in the dtype that a cache of `format` takes."""
        return self.q.half() if FORMATS[format].element_dtype is torch.float16 else self.q

    def get_caches(self, format: str, copies: int) -> list[mixmla.Cache]:
        """Returns `copies` disjoint views of a pool, each [pages, page_size, row]."""
        if len(self._caches.get(format, [])) < copies:
            shape = (sum(self._pages_per_request), self.case.page_size)
            stride = math.ceil(math.prod(shape) / _COPY_ALIGNMENT_ROWS) * _COPY_ALIGNMENT_ROWS
            pool = self._pools.get(format, self.case.width, copies * stride)
            self._caches[format] = [
                _view_pages(pool, copy * stride, shape) for copy in range(copies)
            ]
        return self._caches[format][:copies]

    def get_expected(self, format: str) -> reference.Result:
        """Returns the fp64 reference result for the first copy of the cache."""
        if format not in self._expected:
            self._expected[format] = reference.decode(
                self.get_query(format),
                self.get_caches(format, 1)[0],
                self.index,
                softmax_scale=SOFTMAX_SCALE,
            )
        return self._expected[format]

    def _make_int32(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _make_indptr(self, counts: list[int]) -> Tensor:
        return self._make_int32([0, *accumulate(counts)])


def _map_rows(cache: mixmla.Cache, function: Callable[[Tensor], Tensor]) -> mixmla.Cache:
    """Returns `cache` with `function` applied to its data and its block scales."""
    block_scales = get_block_scales(cache)
    scale = cache.scale if block_scales is None else function(block_scales)
    return mixmla.Cache(function(cache.data), cache.format, scale, cache.latent_dim)


def _repeat_rows(rows: Tensor, slots: int) -> Tensor:
    distinct = rows[:DISTINCT_ROWS].view(torch.uint8)
    return distinct.repeat(math.ceil(slots / DISTINCT_ROWS), 1).view(rows.dtype)


def _view_pages(pool: mixmla.Cache, first_slot: int, shape: tuple[int, int]) -> mixmla.Cache:
    return _map_rows(
        pool, lambda rows: rows.narrow(0, first_slot, math.prod(shape)).view(*shape, -1)
    )
