"""`aiter.mla.mla_decode_fwd`."""

from __future__ import annotations

import torch
from torch import Tensor

from mixmla._formats import get_plain_format
from mixmla.compat._decode import decode_tensors


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool | None = None,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
    kv_layout: str = "token_major",
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_csr_layout: str = "page",
    fast_mode: bool = True,
    *,
    q_aux: Tensor | None = None,
    kv_aux: Tensor | None = None,
    nvfp4_params: Tensor | None = None,
    nvfp4_lse: Tensor | None = None,
    has_partials: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Writes attention into `o`, and returns `o` with lse [tokens, heads] or None.

    As in AITER, a scale applies only to an fp8 tensor, a `kv_last_page_lens` above `page_size`
    means a full page, and `seq_lens` and `page_table` are not read in the "token_major" layout.
    Split counts, metadata buffers, `fast_mode` and `has_partials` only affect AITER's schedule, and
    are ignored.
    """
    if kv_layout != "token_major":
        raise ValueError(f"kv_layout: got {kv_layout!r}, expected 'token_major'")
    if kv_csr_layout != "page":
        raise ValueError(f"kv_csr_layout: got {kv_csr_layout!r}, expected 'page'")
    if not (q_aux is kv_aux is nvfp4_params is nvfp4_lse is None):
        raise ValueError(
            "q_aux, kv_aux, nvfp4_params, nvfp4_lse: got a tensor, expected None: NVFP4 is not "
            "supported"
        )
    if logit_cap > 0:
        raise ValueError(f"logit_cap: got {logit_cap}, expected 0: capping is not supported")
    if return_logits:
        raise ValueError("return_logits: got True, expected False: partial results are not kept")
    lse = q.new_empty(*q.shape[:2], dtype=torch.float32) if return_lse else None
    decode_pages(
        q, kv_buffer, o, lse, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q,
        page_size, nhead_kv, sm_scale, q_scale, kv_scale, g_kv_indptr, cp_world_size, cp_rank,
        causal,
    )  # fmt: skip
    return o, lse


def decode_pages(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    lse: Tensor | None,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int,
    nhead_kv: int,
    sm_scale: float | None,
    q_scale: Tensor | None,
    kv_scale: Tensor | None,
    g_kv_indptr: Tensor | None,
    cp_world_size: int,
    cp_rank: int,
    causal: bool,
) -> None:
    """Writes `o` and `lse`. The arguments are those of `mla_decode_fwd`."""
    if q.ndim != 3:
        raise ValueError(f"q: got shape {list(q.shape)}, expected [tokens, heads, width]")
    if nhead_kv != 1:
        raise ValueError(f"nhead_kv: got {nhead_kv}, expected 1")
    if kv_buffer.shape[1:-1] != (page_size, 1):
        raise ValueError(
            f"kv_buffer: got shape {list(kv_buffer.shape)}, expected [pages, page_size, 1, width] "
            f"with page_size={page_size}"
        )
    format = get_plain_format("kv_buffer", kv_buffer.dtype)
    if not format.has_per_tensor_scale:
        kv_scale = None
    elif kv_scale is None:
        raise ValueError("kv_scale: got None, expected a float32 tensor [1] for an fp8 kv_buffer")
    if q.dtype is not torch.float8_e4m3fn:
        q_scale = None
    shard = _make_shard(cp_rank, cp_world_size, g_kv_indptr, page_size)
    if page_size > 1 and isinstance(kv_last_page_lens, Tensor):
        kv_last_page_lens = kv_last_page_lens.clamp_max(page_size)

    decode_tensors(
        q,
        kv_buffer,
        format.name,
        kv_scale,
        ("PageList", kv_indptr, kv_indices, kv_last_page_lens),
        q.shape[-1] ** -0.5 if sm_scale is None else sm_scale,
        o.shape,
        qo_indptr,
        q_scale,
        causal,
        out=o,
        lse=lse,
        max_q_len=max(max_seqlen_q, 1),
        shard=shard,
    )


def _make_shard(
    rank: int, ranks: int, g_kv_indptr: Tensor | None, page_size: int
) -> tuple[int, int, Tensor | None]:
    if ranks == 1:
        return 0, 1, None
    if g_kv_indptr is None:
        raise ValueError(
            f"g_kv_indptr: got None, expected int32 [batch + 1] for cp_world_size={ranks}"
        )
    if page_size != 1:
        # g_kv_indptr counts pages, which gives lengths only when a page is a token.
        raise ValueError(f"page_size: got {page_size}, expected 1 for cp_world_size={ranks}")
    return rank, ranks, g_kv_indptr.diff()
