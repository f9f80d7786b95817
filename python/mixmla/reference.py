"""The operation in plain fp64 PyTorch, and the error measure of the accuracy guarantee.

This module is independent of the native library, so that a bug there cannot affect the reference.
It reads only the tensors of caches and indexes, on any device, and does not validate arguments.

    expected = reference.decode(q, cache, index, softmax_scale=scale)
    assert reference.error(expected, out, lse).acceptable
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mixmla import BlockTable, Cache, Index, Ragged, Shard, TopK

WORST_CASE_TOLERANCE = 1.25e-2
UNDERFLOW_TOLERANCE = 2.0**-31
ROW_TOLERANCE = 1e-2
TENSOR_TOLERANCE = 5e-3
LSE_ABSOLUTE_TOLERANCE = 2e-3
LSE_RELATIVE_TOLERANCE = 1e-4

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# Elements in the largest temporary. Small enough for CPU caches; large on a GPU, for few launches.
_CPU_CHUNK_ELEMENTS = 1 << 20
_GPU_CHUNK_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Result:
    """Exact attention, in fp64."""

    out: Tensor
    """[tokens, heads, latent_dim]"""
    lse: Tensor
    """[tokens, heads]"""
    uncancelled_norm: Tensor
    """[tokens, heads]: sqrt(sum p_i^2 |v_i|^2), the norm of `out` for orthogonal values."""
    worst_case_bound: Tensor
    """[tokens, heads]: the L2 error that the guarantee for every input allows."""


@dataclass(frozen=True)
class Error:
    """The error of a result against the reference. NaN in a result counts as an infinite error."""

    row: float
    """The largest relative L2 error of any (token, head)."""
    tensor: float
    """The relative L2 error of the whole output."""
    lse: float
    """The largest error of lse, as a multiple of its tolerance; 0 if no lse was given."""
    worst_case: float = 0
    """The largest L2 error of any (token, head), as a multiple of its `worst_case_bound`."""

    @property
    def acceptable(self) -> bool:
        """Whether the bounds for typical data hold. Those for every input are `worst_case` <= 1."""
        return self.row <= ROW_TOLERANCE and self.tensor <= TENSOR_TOLERANCE and self.lse <= 1


def gather(cache: Cache, slots: Tensor) -> Tensor:
    """The values at `slots` (of any shape) as fp64 rows; -1 gives zeros."""
    clamped_slots = slots.long().clamp(min=0)
    raw = _select_bytes(cache.data, clamped_slots)
    if cache.format == "mxfp4":
        assert cache.scale is not None
        rows = _dequantize_mxfp4(raw, _select_bytes(cache.scale, clamped_slots))
    elif cache.format == "fp8":
        assert cache.scale is not None
        rows = raw.view(torch.float8_e4m3fn).double().mul_(cache.scale.double().reshape(()))
    elif cache.format == "fp8_block":
        rows = _dequantize_fp8_block(raw)
    else:
        rows = raw.view({"bf16": torch.bfloat16, "fp16": torch.float16}[cache.format]).double()
    return rows.masked_fill_((slots < 0)[..., None], 0)


def decode(
    q: Tensor | tuple[Tensor, Tensor],
    cache: Cache,
    index: Index,
    *,
    softmax_scale: float,
    q_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    shard: Shard | None = None,
) -> Result:
    """The reference for `mixmla.decode`. Memory beyond `q` and the result is bounded."""
    queries = q.double() if isinstance(q, Tensor) else torch.cat([p.double() for p in q], dim=-1)
    queries = queries * softmax_scale
    if q_scale is not None:
        queries *= q_scale.double().reshape(())
    tokens, heads, width = queries.shape
    device = queries.device

    lengths = _get_lengths(index, _get_page_size(cache))
    if isinstance(index, TopK):
        q_indptr, causal = None, False
    if q_indptr is None:
        q_indptr = torch.arange(len(lengths) + 1, device=device) * (tokens // max(len(lengths), 1))
    global_lengths = lengths if shard is None else shard.global_lengths.long()
    rank, ranks = (0, 1) if shard is None else (shard.rank, shard.ranks)

    result = Result(
        out=queries.new_zeros(tokens, heads, cache.latent_dim),
        lse=queries.new_full((tokens, heads), -math.inf),
        uncancelled_norm=queries.new_zeros(tokens, heads),
        worst_case_bound=queries.new_zeros(tokens, heads),
    )
    for group in _group_requests(lengths, q_indptr.diff(), heads, width):
        requests = torch.tensor(group.requests, device=device)
        query_offsets = torch.arange(group.q_len, device=device)
        group_tokens = q_indptr[requests, None] + query_offsets
        group_queries = queries[group_tokens]
        query_positions = global_lengths[requests, None] - group.q_len + query_offsets

        softmax = _OnlineSoftmax(group_queries, cache.latent_dim)
        for positions in torch.arange(group.length, device=device).split(group.chunk_size):
            in_request = positions < lengths[requests, None]
            slots = _get_slots(index, _get_page_size(cache), requests, positions, in_request)
            mask = (slots >= 0)[:, None, :]
            if causal:
                mask = mask & (positions * ranks + rank <= query_positions[:, :, None])
            softmax.update(gather(cache, slots), mask)
        softmax.store(result, group_tokens)
    return result if sinks is None else _apply_sinks(result, sinks)


def merge(outs: Tensor, lses: Tensor, sinks: Tensor | None = None) -> Result:
    """The reference for `mixmla.merge`."""
    lses = lses.masked_fill(lses == math.inf, -math.inf)
    lse = lses.double().logsumexp(dim=0)
    terms = outs.double() * (lses.double() - lse).exp()[..., None]
    terms.masked_fill_((lses == -math.inf)[..., None], 0)
    norms = terms.norm(dim=-1)
    result = Result(terms.sum(dim=0), lse, norms.norm(dim=0), WORST_CASE_TOLERANCE * norms.sum(0))
    return result if sinks is None else _apply_sinks(result, sinks)


def row_errors(expected: Result, out: Tensor) -> Tensor:
    """The relative L2 error of each (token, head). An expected zero row must match exactly."""
    return _compute_relative_error(
        (out.double() - expected.out).norm(dim=-1), _compute_row_norms(expected)
    )


def compute_worst_case_errors(expected: Result, out: Tensor) -> Tensor:
    """The L2 error of each (token, head), as a multiple of its `worst_case_bound`."""
    distance = (out.double() - expected.out).norm(dim=-1)
    return _compute_relative_error(distance, expected.worst_case_bound)


def lse_errors(expected: Result, lse: Tensor) -> Tensor:
    """The error of each lse as a multiple of its tolerance. -inf must match exactly."""
    distance = (lse.double() - expected.lse).abs().masked_fill(lse == expected.lse, 0)
    return _compute_relative_error(
        distance, LSE_ABSOLUTE_TOLERANCE + LSE_RELATIVE_TOLERANCE * expected.lse.abs()
    )


def error(expected: Result, out: Tensor, lse: Tensor | None = None) -> Error:
    """Returns the error of `out` and `lse` against `expected`. No outlier is excluded."""
    if out.shape != expected.out.shape:
        raise ValueError(f"out: got shape {list(out.shape)}, expected {list(expected.out.shape)}")
    if lse is not None and lse.shape != expected.lse.shape:
        raise ValueError(f"lse: got shape {list(lse.shape)}, expected {list(expected.lse.shape)}")
    if out.numel() == 0:
        return Error(row=0, tensor=0, lse=0)
    tensor_norm = torch.maximum(expected.out.norm(), expected.uncancelled_norm.norm())
    return Error(
        row=float(row_errors(expected, out).max()),
        tensor=float(_compute_relative_error((out.double() - expected.out).norm(), tensor_norm)),
        lse=0 if lse is None else float(lse_errors(expected, lse).max()),
        worst_case=float(compute_worst_case_errors(expected, out).max()),
    )


def _compute_row_norms(expected: Result) -> Tensor:
    return torch.maximum(expected.out.norm(dim=-1), expected.uncancelled_norm)


def _compute_relative_error(distance: Tensor, norm: Tensor) -> Tensor:
    return (distance / norm).masked_fill(distance == 0, 0).nan_to_num(math.inf, math.inf)


def _apply_sinks(result: Result, sinks: Tensor) -> Result:
    factor = (result.lse - sinks.double()).sigmoid().masked_fill(result.lse == -math.inf, 0)
    return Result(
        result.out * factor[..., None],
        result.lse,
        result.uncancelled_norm * factor,
        result.worst_case_bound * factor,
    )


# Formats


def _get_page_size(cache: Cache) -> int:
    return 1 if cache.data.dim() == 2 else cache.data.shape[1]


def _select_bytes(table: Tensor, slots: Tensor) -> Tensor:
    """The rows of a [slots, row] or [pages, page_size, ..., row] tensor, as bytes."""
    table = table.view(torch.uint8)
    if table.dim() == 2:
        return table[slots]
    page_size = table.shape[1]
    return table[slots // page_size, slots % page_size].flatten(slots.dim())


def _dequantize_mxfp4(packed: Tensor, exponents: Tensor) -> Tensor:
    values = [*E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES)]
    pairs = [(values[byte % 16], values[byte // 16]) for byte in range(256)]
    powers = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]
    pair_table = torch.tensor(pairs, dtype=torch.float64, device=packed.device)
    power_table = torch.tensor(powers, dtype=torch.float64, device=packed.device)

    blocks: Tensor = pair_table[packed.int()].flatten(-2).unflatten(-1, (-1, 32))
    scales = power_table[exponents[..., : blocks.shape[-2]].int()]
    return blocks.mul_(scales[..., None]).flatten(-2)


def _dequantize_fp8_block(rows: Tensor) -> Tensor:
    codes = rows[..., :512].view(torch.float8_e4m3fn).double().unflatten(-1, (4, 128))
    scales = rows[..., 512:528].view(torch.float32).double()
    rope = rows[..., 528:].view(torch.bfloat16).double()
    return torch.cat([codes.mul_(scales[..., None]).flatten(-2), rope], dim=-1)


# Indexes


def _get_lengths(index: Index, page_size: int) -> Tensor:
    if isinstance(index, Ragged):
        return index.kv_indptr.diff().long()
    if isinstance(index, BlockTable):
        return index.lengths.long()
    if isinstance(index, TopK):
        tokens, k = index.slots.shape
        return torch.full((tokens,), k, device=index.slots.device)
    pages = index.indptr.diff().long()
    if page_size == 1:
        return pages
    assert index.last_page_len is not None
    return torch.where(pages > 0, (pages - 1) * page_size + index.last_page_len, 0)


def _get_slots(
    index: Index, page_size: int, requests: Tensor, positions: Tensor, in_request: Tensor
) -> Tensor:
    """[requests, positions]: each token's slot, or -1 where there is none."""
    requests = requests[:, None]
    positions = positions * in_request
    if isinstance(index, Ragged):
        slots = index.kv_indptr[requests] + positions
    elif isinstance(index, TopK):
        slots = index.slots[requests, positions].long()
    else:
        if isinstance(index, BlockTable):
            pages = index.table[requests, positions // page_size]
        else:
            pages = index.pages[index.indptr[requests] + positions // page_size]
        slots = pages.long() * page_size + positions % page_size
    return slots.masked_fill(~in_request, -1)


# Attention


@dataclass(frozen=True)
class _RequestGroup:
    """Requests with equally many query tokens, computed together and padded to `length`."""

    requests: list[int]
    q_len: int
    length: int
    chunk_size: int


def _group_requests(
    lengths: Tensor, q_lens: Tensor, heads: int, width: int
) -> Iterator[_RequestGroup]:
    """Yields groups that partition the requests with both query tokens and cache tokens."""
    max_elements = _GPU_CHUNK_ELEMENTS if lengths.is_cuda else _CPU_CHUNK_ELEMENTS
    by_q_len: dict[int, list[tuple[int, int]]] = {}
    for request, (length, q_len) in enumerate(zip(lengths.tolist(), q_lens.tolist(), strict=True)):
        if length > 0 and q_len > 0:
            by_q_len.setdefault(q_len, []).append((length, request))

    for q_len, candidates in by_q_len.items():
        candidates.sort(reverse=True)
        chunk_size = max(max_elements // max(width, q_len * heads), 1)
        begin = 0
        while begin < len(candidates):
            max_length = candidates[begin][0]
            end = begin + max(chunk_size // max(max_length, q_len * heads), 1)
            requests = [request for _, request in candidates[begin:end]]
            yield _RequestGroup(requests, q_len, max_length, chunk_size)
            begin = end


class _OnlineSoftmax:
    """Online softmax state: sums over the tokens so far, with probs = exp(logit - row_max)."""

    def __init__(self, queries: Tensor, latent_dim: int) -> None:
        self.queries = queries  # [requests, q_len, heads, width]
        self.latent_dim = latent_dim
        rows = queries.shape[:-1]
        self.row_max = queries.new_full(rows, torch.finfo(torch.float64).min)
        self.row_sum = queries.new_zeros(rows)
        self.acc_o = queries.new_zeros(*rows, latent_dim)
        self.acc_norm = queries.new_zeros(rows)
        self.acc_squared_norm = queries.new_zeros(rows)
        self.max_norm = queries.new_zeros(rows)
        self.token_count = queries.new_zeros(rows)

    def update(self, keys: Tensor, mask: Tensor) -> None:
        """keys: [requests, positions, width]; mask: [requests, q_len or 1, positions]."""
        logits = torch.einsum("rthw,rpw->rthp", self.queries, keys)
        logits.masked_fill_(~mask[:, :, None, :], -math.inf)
        row_max = torch.maximum(self.row_max, logits.amax(dim=-1))
        rescale_factor = (self.row_max - row_max).exp()
        probs = logits.sub_(row_max[..., None]).exp_()
        values = keys[..., : self.latent_dim]

        self.row_max = row_max
        self.row_sum = self.row_sum * rescale_factor + probs.sum(dim=-1)
        self.acc_o = self.acc_o * rescale_factor[..., None] + torch.einsum(
            "rthp,rpv->rthv", probs, values
        )
        norms = values.norm(dim=-1)[:, None, None, :]
        self.max_norm = torch.maximum(self.max_norm, (norms * mask[:, :, None, :]).amax(dim=-1))
        self.token_count += mask.sum(dim=-1, keepdim=True)
        terms = probs * norms
        self.acc_norm = self.acc_norm * rescale_factor + terms.sum(dim=-1)
        self.acc_squared_norm = (
            self.acc_squared_norm * rescale_factor.square() + terms.square().sum(dim=-1)
        )

    def store(self, result: Result, tokens: Tensor) -> None:
        row_sum = self.row_sum.masked_fill(self.row_sum == 0, 1)
        result.out[tokens] = self.acc_o / row_sum[..., None]
        result.lse[tokens] = self.row_max + self.row_sum.log()
        result.uncancelled_norm[tokens] = self.acc_squared_norm.sqrt() / row_sum
        result.worst_case_bound[tokens] = (
            WORST_CASE_TOLERANCE * self.acc_norm / row_sum
            + UNDERFLOW_TOLERANCE * self.token_count * self.max_norm
        )
