"""The decode interface of vllm-project/FlashMLA, with vLLM's wrappers of its dense fp8 kernel.

mixmla schedules on the device at every call, so the scheduler metadata is a placeholder: any value
may be passed, and it stays valid when shapes or lengths change.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, nan
from typing import NoReturn

import torch
from torch import Tensor

from mixmla.compat._decode import IndexTensors, decode_tensors

_METADATA_COLUMNS = 8
_FP8_BLOCK_ROW_BYTES = 656


@dataclass
class FlashMLASchedMeta:
    """FlashMLA's scheduler state. The first decode call fills `config`; nothing here is read."""

    @dataclass
    class Config:
        b: int
        s_q: int
        h_q: int
        page_block_size: int
        h_k: int
        causal: bool
        is_fp8_kvcache: bool
        topk: int | None
        extra_page_block_size: int | None
        extra_topk: int | None
        enable_batch_invariant: bool

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*_args: object, **_kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Returns a new `tile_scheduler_metadata` and `num_splits`. The arguments are ignored."""
    return FlashMLASchedMeta(), None


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, *_args: object, **_kwargs: object
) -> tuple[Tensor, Tensor]:
    """Returns placeholders for `tile_scheduler_metadata` and `num_splits`."""
    metadata = cache_seqlens.new_zeros((1, _METADATA_COLUMNS), dtype=torch.int32)
    return metadata, metadata.new_zeros(len(cache_seqlens) + 1)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Dense decode, or sparse decode over `indices` [batch, q_len, k].

    q is [batch, q_len, heads, width] and k_cache [pages, page_size, kv_heads, row]. Returns out
    [batch, q_len, heads, head_dim_v] and lse [batch, heads, q_len], +inf for a query with no token.
    An element of `indices` outside the cache is skipped.
    """
    if not (extra_k_cache is extra_indices_in_kvcache is extra_topk_length is None):
        raise ValueError(
            "extra_k_cache, extra_indices_in_kvcache, extra_topk_length: got a second cache, "
            "expected None: DeepSeek-V4's attention is not supported"
        )
    if not is_fp8_kvcache:
        format = "fp16" if k_cache.dtype is torch.float16 else "bf16"
    elif k_cache.shape[-1] == _FP8_BLOCK_ROW_BYTES:
        format = "fp8_block"
        if k_cache.dtype is torch.int8:
            k_cache = k_cache.view(torch.uint8)
    else:
        raise ValueError(
            f"k_cache: got rows of {k_cache.shape[-1]}, expected {_FP8_BLOCK_ROW_BYTES} bytes with "
            "is_fp8_kvcache; use flash_mla_with_kvcache_fp8 for plain e4m3 rows. "
            "DeepSeek-V4's 584 bytes are not supported"
        )

    if indices is not None:
        if causal:
            raise ValueError("causal: got True, expected False with indices")
        index = _make_top_k(q, indices, topk_length)
    elif topk_length is not None:
        raise ValueError("topk_length: got a tensor, expected None without indices")
    else:
        index = _make_block_table(block_table, cache_seqlens)

    result = _decode(
        q, k_cache, format, None, head_dim_v, index,
        softmax_scale, causal, None, enable_batch_invariant, attn_sink, out,
    )  # fmt: skip

    metadata = tile_scheduler_metadata
    if isinstance(metadata, FlashMLASchedMeta) and not metadata.have_initialized:
        metadata.have_initialized = True
        metadata.config = FlashMLASchedMeta.Config(
            b=q.shape[0],
            s_q=q.shape[1],
            h_q=q.shape[2],
            page_block_size=k_cache.shape[1],
            h_k=k_cache.shape[2],
            causal=causal,
            is_fp8_kvcache=is_fp8_kvcache,
            topk=None if indices is None else indices.shape[-1],
            extra_page_block_size=None,
            extra_topk=None,
            enable_batch_invariant=enable_batch_invariant,
        )
    return result


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode over e4m3 rows. A value is its code times its descale, which defaults to 1."""
    if descale_q is None and q.dtype == torch.float8_e4m3fn:
        descale_q = q.new_ones(1, dtype=torch.float32)
    if descale_k is None:
        descale_k = q.new_ones(1, dtype=torch.float32)

    index = _make_block_table(block_table, cache_seqlens)
    return _decode(
        q, k_cache, "fp8", descale_k, head_dim_v, index, softmax_scale, causal, descale_q
    )


def _raise_query_shape_error(q: Tensor) -> NoReturn:
    raise ValueError(f"q: got shape {list(q.shape)}, expected [batch, q_len, heads, width]")


def _make_block_table(table: Tensor | None, lengths: Tensor | None) -> IndexTensors:
    if table is None or lengths is None:
        raise ValueError("block_table, cache_seqlens: got None, expected both without indices")
    return "BlockTable", table, lengths, None


def _make_top_k(q: Tensor, indices: Tensor, topk_length: Tensor | None) -> IndexTensors:
    q_shape, shape = q.shape, indices.shape
    if len(q_shape) != 4:
        _raise_query_shape_error(q)
    batch, q_len = q_shape[0], q_shape[1]
    if len(shape) != 3 or shape[0] != batch or shape[1] != q_len:
        raise ValueError(f"indices: got shape {list(shape)}, expected [{batch}, {q_len}, k]")
    if topk_length is not None:
        if topk_length.shape != (batch,):
            raise ValueError(
                f"topk_length: got shape {list(topk_length.shape)}, expected [{batch}]"
            )
        columns = torch.arange(shape[2], device=indices.device)
        indices = indices.masked_fill(columns >= topk_length[:, None, None], -1)
    if q_len > 1 and not _can_flatten(indices, batch, q_len):
        indices = indices.contiguous()
    return "LenientTopK", indices, None, None


def _can_flatten(tensor: Tensor, batch: int, q_len: int) -> bool:
    """Returns whether [batch, q_len] can be viewed as one dimension, given that q_len > 1."""
    strides = tensor.stride()
    return batch <= 1 or strides[0] == q_len * strides[1]


def _decode(
    q: Tensor,
    k_cache: Tensor,
    format: str,
    scale: Tensor | None,
    latent_dim: int,
    index: IndexTensors,
    softmax_scale: float | None,
    causal: bool,
    q_scale: Tensor | None,
    batch_invariant: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes in FlashMLA's shapes, with one launch for each KV head."""
    q_shape = q.shape
    if len(q_shape) != 4:
        _raise_query_shape_error(q)
    batch, q_len, heads, width = q_shape
    out_shape = (batch, q_len, heads, latent_dim)
    if out is not None and out.shape != out_shape:
        raise ValueError(f"out: got shape {list(out.shape)}, expected {list(out_shape)}")
    cache_shape = k_cache.shape
    kv_heads = cache_shape[2] if len(cache_shape) == 4 else 0
    if kv_heads != 1:
        if kv_heads == 0 or heads % kv_heads != 0:
            raise ValueError(
                f"k_cache: got shape {list(cache_shape)}, expected "
                f"[pages, page_size, kv_heads, row], where kv_heads divides q's {heads} heads"
            )
        sinks_by_group = [None] * kv_heads if sinks is None else sinks.chunk(kv_heads)
        groups = zip(q.chunk(kv_heads, 2), k_cache.chunk(kv_heads, 2), sinks_by_group, strict=True)
        options = (format, scale, latent_dim, index, softmax_scale, causal, q_scale)
        results = [
            _decode(group_q, rows, *options, batch_invariant, group_sinks)
            for group_q, rows, group_sinks in groups
        ]
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs, dim=2, out=out), torch.cat(lses, dim=1)

    kernel_out = out
    if q_len == 1:
        lse = q.new_empty(batch, heads, 1, dtype=torch.float32)
    else:
        lse = q.new_empty(batch, q_len, heads, dtype=torch.float32)
        if not _can_flatten(q, batch, q_len):
            q = q.contiguous()
        if out is not None and not _can_flatten(out, batch, q_len):
            kernel_out = None
    result = decode_tensors(
        q, k_cache, format, scale, index, width**-0.5 if softmax_scale is None else softmax_scale,
        out_shape, None, q_scale, causal, sinks, batch_invariant, kernel_out, lse,
    )  # fmt: skip
    torch.nan_to_num_(lse, nan, inf, inf)
    if q_len == 1:
        return result, lse
    if out is not None and kernel_out is None:
        result = out.copy_(result)
    return result, lse.mT.contiguous()
