"""Inputs of the drop-in tests, created on the default device."""

import torch

import mixmla
from mixmla import reference

HEADS = 6
DEFAULT_SCALE = 576**-0.5


def make_int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def make_normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def make_permutation(count):
    return torch.randperm(count, dtype=torch.int32)


def assert_matches(expected, out, lse=None):
    error = reference.error(expected, out, lse)
    assert error.acceptable, error


def make_leaderboard_input():
    rows = make_normal(300, 576)
    caches = {format: mixmla.quantize(rows, format) for format in ("bf16", "fp8", "mxfp4")}
    # AITER's quantizer pads the scales to a multiple of 256 rows and 8 columns.
    block_scales = torch.full((512, 24), 0xFF, dtype=torch.uint8)
    block_scales[:300, :18] = caches["mxfp4"].scale
    kv_data = {
        "bf16": rows[:, None],
        "fp8": (caches["fp8"].data[:, None], caches["fp8"].scale),
        "mxfp4": (
            caches["mxfp4"].data[:, None].view(torch.float4_e2m1fn_x2),
            block_scales.view(torch.float8_e8m0fnu),
        ),
    }
    config = {"sm_scale": 0.1}
    return (
        make_normal(4, 16, 576),
        kv_data,
        make_int32(0, 1, 4),
        make_int32(0, 170, 300),
        config,
    ), caches


def make_paged_requests():
    return make_permutation(12).view(4, 3), make_int32(130, 0, 1, 64)


def make_aiter_arguments(q_dtype=torch.bfloat16, kv_dtype=torch.bfloat16, page_size=1):
    """Requests of 70 and 30 pages. Scales are passed for every dtype, as vLLM does."""
    return {
        "q": make_normal(4, 16, 576, dtype=q_dtype),
        "kv_buffer": make_normal(100, page_size, 1, 576, dtype=kv_dtype),
        "o": make_normal(4, 16, 512),
        "qo_indptr": make_int32(0, 1, 4),
        "kv_indptr": make_int32(0, 70, 100),
        "kv_indices": make_permutation(100),
        # At page size 1 the leaderboard passes whole lengths here.
        "kv_last_page_lens": make_int32(70, 30) if page_size == 1 else make_int32(page_size, 3),
        "max_seqlen_q": 3,
        "page_size": page_size,
        "q_scale": torch.tensor([0.5]),
        "kv_scale": torch.tensor([0.75]),
    }
