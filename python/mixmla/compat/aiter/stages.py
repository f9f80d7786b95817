"""The two stages of AITER's persistent decode, for a schedule that splits no request.

Stage 1 therefore writes the whole output, and the reduction only has the lse left to copy.
"""

import torch
from torch import Tensor

from mixmla.compat.aiter.mla import decode_pages


def mla_decode_stage1_asm_fwd(
    Q: Tensor,
    KV: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    kv_last_page_lens: Tensor,
    num_kv_splits_indptr: Tensor | None,
    work_meta_data: Tensor | None,
    work_indptr: Tensor | None,
    work_info_set: Tensor | None,
    max_seqlen_q: int,
    page_size: int,
    nhead_kv: int,
    softmax_scale: float,
    splitData: Tensor,
    splitLse: Tensor,
    output: Tensor,
    lse: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    valid_split_count: Tensor | None = None,
    use_valid_split_count_reduce: int = 0,
    causal: bool = True,
) -> None:
    """Writes attention to `output`, and its lse to `lse` and to the first rows of `splitLse`.

    Also accepts AITER's signature without `lse`, in which the two scales follow `output`.
    """
    if num_kv_splits_indptr is not None:
        raise ValueError(
            "num_kv_splits_indptr: got a tensor, expected None: partial results are not kept"
        )
    lse_shape = Q.shape[:2]
    if _is_lse_omitted(lse_shape, KV, lse, kv_scale):
        lse, q_scale, kv_scale = None, lse, q_scale if kv_scale is None else kv_scale
    if lse is not None:
        _check_lse("lse", lse, lse_shape)
    split_lse = _view_first_rows(splitLse, lse_shape)
    decode_pages(
        Q, KV, output, lse if split_lse is None else split_lse, qo_indptr, kv_indptr,
        kv_page_indices, kv_last_page_lens, max_seqlen_q, page_size, nhead_kv, softmax_scale,
        q_scale, kv_scale, g_kv_indptr, cp_world_size, cp_rank, causal,
    )  # fmt: skip
    if lse is not None and split_lse is not None:
        lse.copy_(split_lse)


def mla_reduce_v1(
    partial_output: Tensor,
    partial_lse: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor | None,
    reduce_partial_map: Tensor,
    max_seqlen_q: int,
    num_kv_splits: int | Tensor | None = None,
    final_output: Tensor | None = None,
    final_lse: Tensor | None = None,
) -> None:
    """Writes `final_lse`. `final_output` is stage 1's `output`, which is already complete.

    Also accepts AITER's signature without `num_kv_splits`.
    """
    if isinstance(num_kv_splits, Tensor):
        final_output, final_lse = num_kv_splits, final_output if final_lse is None else final_lse
    if final_output is None:
        raise TypeError("final_output: got None, expected the output of stage 1")
    if final_lse is None:
        return
    lse_shape = final_output.shape[:2]
    _check_lse("final_lse", final_lse, lse_shape)
    split_lse = _view_first_rows(partial_lse, lse_shape)
    if split_lse is None:
        raise ValueError(
            f"partial_lse: got {partial_lse.dtype} of shape {list(partial_lse.shape)}, expected "
            f"at least {lse_shape.numel()} contiguous float32 elements for final_lse"
        )
    final_lse.copy_(split_lse)


def _is_lse_omitted(
    lse_shape: torch.Size, kv_buffer: Tensor, lse: Tensor | None, kv_scale: Tensor | None
) -> bool:
    """Returns whether `lse` holds a scale, or `q_scale` holds the required `kv_scale`."""
    if lse is not None:
        return lse.numel() == 1 and lse.shape != lse_shape
    return kv_scale is None and kv_buffer.dtype is torch.float8_e4m3fn


def _check_lse(name: str, lse: Tensor, shape: torch.Size) -> None:
    if lse.dtype is not torch.float32 or lse.shape != shape:
        raise ValueError(
            f"{name}: got {lse.dtype} of shape {list(lse.shape)}, expected float32 {list(shape)}"
        )


def _view_first_rows(split_lse: Tensor, shape: torch.Size) -> Tensor | None:
    """Returns the start of `split_lse` as [tokens, heads], or None if it cannot hold that."""
    if (
        split_lse.dtype is not torch.float32
        or split_lse.numel() < shape.numel()
        or not split_lse.is_contiguous()
    ):
        return None
    return split_lse.as_strided(shape, (shape[-1], 1))
