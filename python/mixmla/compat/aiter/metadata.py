"""AITER's metadata calls. mixmla schedules on the device, so the metadata is a placeholder."""

import torch
from torch import Tensor


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
    """Returns (shape, dtype) of the six metadata buffers.

    Callers size stage 1's `splitLse` by `reduce_partial_map`, so that has an element per request.
    """
    return (
        ((2,), torch.uint64),  # work_metadata_ptrs
        ((2,), torch.int32),  # work_indptr
        ((1, 8), torch.int32),  # work_info_set
        ((2,), torch.int32),  # reduce_indptr
        ((1, 2), torch.int32),  # reduce_final_map
        ((max(batch_size, 1),), torch.int32),  # reduce_partial_map
    )


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int | None = None,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Leaves the buffers unchanged. The mask is selected by `mla_decode_fwd`'s `causal`."""
    if topk >= 0:
        # In AITER such metadata changes how `mla_decode_fwd` reads kv_indices.
        raise ValueError(f"topk: got {topk}, expected -1; for sparse decode, use mixmla.TopK")
