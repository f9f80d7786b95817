"""Allocates shuffled pages to requests, and builds each kind of index for that allocation."""

import itertools

import torch

import mixmla

INDEX_TYPES = {
    "ragged": mixmla.Ragged,
    "block_table": mixmla.BlockTable,
    "page_list": mixmla.PageList,
    "top_k": mixmla.TopK,
}


def make_int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_indptr(counts, device, first=0):
    return make_int32(list(itertools.accumulate(counts, initial=first)), device)


def expand_segments(counts):
    """Returns each element's segment and offset, for consecutive segments of lengths `counts`."""
    counts = torch.tensor(counts, dtype=torch.int64)
    segment_ids = torch.repeat_interleave(counts)
    return segment_ids, torch.arange(len(segment_ids)) - (counts.cumsum(0) - counts)[segment_ids]


def get_allocated_lengths(case):
    """Returns the lengths that need slots: a single one if the requests share their pages."""
    if case.shared_pages and case.index != "ragged":
        return [max(case.stored_lengths)]
    return case.stored_lengths


def get_first_ragged_slot(case):
    """Returns a slot that is not aligned to a page or tile, if the pool has unused pages."""
    return 3 if case.unused_pages else 0


def allocate_slots(case):
    """Returns (number of pages, page table, the slot of each stored token), on the CPU.

    The table has the minimum width and is padded with -1. With `unused_pages`, page 0 is unused.
    """
    lengths = get_allocated_lengths(case)
    unused_page_count = 3 if case.unused_pages else 0
    if case.index == "ragged":
        end = get_first_ragged_slot(case) + sum(lengths)
        return (
            -(-end // case.page_size) + unused_page_count,
            None,
            torch.arange(get_first_ragged_slot(case), end),
        )

    pages = [-(-length // case.page_size) for length in lengths]
    num_pages = sum(pages) + unused_page_count
    first = int(case.unused_pages)
    generator = torch.Generator().manual_seed(case.page_seed)
    order = first + torch.randperm(num_pages - first, generator=generator)
    table = torch.full((len(pages), max(pages, default=0)), -1)
    table[expand_segments(pages)] = order[: sum(pages)]

    requests, positions = expand_segments(lengths)
    slots = table[requests, positions // case.page_size] * case.page_size
    table = table.expand(len(case.lengths), -1).int().contiguous()
    return num_pages, table, slots + positions % case.page_size


def make_index_tensors(case, table, device):
    """Returns the constructor arguments of `case.index` for the page table `table`."""
    lengths = case.stored_lengths
    if case.index == "ragged":
        return [make_indptr(lengths, device, get_first_ragged_slot(case))]
    if case.index == "block_table":
        return [table.to(device, copy=True), make_int32(lengths, device)]
    if case.index == "top_k":
        return [_make_top_k_slots(case, table, device)]

    pages = [-(-length // case.page_size) for length in lengths]
    last = [length and (length - 1) % case.page_size + 1 for length in lengths]
    # At page size 1 the leaderboard passes whole lengths here, which must be ignored.
    last = lengths if case.page_size == 1 else last
    page_ids = table[expand_segments(pages)]
    return [make_indptr(pages, device), page_ids.to(device), make_int32(last, device)]


def _make_top_k_slots(case, table, device):
    """Returns [tokens, k]: the slots that each query token would see through the other indexes."""
    requests, query_offsets = expand_segments(case.tokens_per_request)
    kv_end = torch.tensor(case.lengths, dtype=torch.int64)[requests]
    if case.causal:
        kv_end -= (
            torch.tensor(case.tokens_per_request, dtype=torch.int64)[requests] - 1 - query_offsets
        )
    positions = torch.arange(max(case.lengths, default=0), dtype=torch.int32, device=device)
    pages = table[requests].to(device)[:, positions // case.page_size]
    slots = pages * case.page_size + positions % case.page_size
    slots.masked_fill_(positions >= kv_end.to(device)[:, None], -1)
    return torch.cat([slots, slots.new_full((case.padding_tokens, len(positions)), -1)])
