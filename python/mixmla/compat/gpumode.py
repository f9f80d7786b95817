"""The entry point of GPU MODE's `amd-mixed-mla` leaderboard."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from mixmla._library import raise_type_error
from mixmla.compat._decode import decode_tensors

_LATENT_DIM = 512

LeaderboardInput = tuple[Tensor, Mapping[str, Any], Tensor, Tensor, Mapping[str, Any]]
"""(q, kv_data, qo_indptr, kv_indptr, config)"""


def custom_kernel(
    data: LeaderboardInput, format: Literal["bf16", "fp8", "mxfp4"] = "fp8"
) -> Tensor:
    """Attends to the copy of the cache that `kv_data` holds in `format`."""
    q, kv_data, qo_indptr, kv_indptr, config = data
    if format not in kv_data:
        raise ValueError(f"format: got {format!r}, expected one of {list(kv_data)}")
    entry = kv_data[format]
    rows, scale = entry if isinstance(entry, (tuple, list)) else (entry, None)
    if not isinstance(q, Tensor):
        raise_type_error("q", q, "a tensor")
    shape = q.shape
    if len(shape) != 3:
        raise ValueError(f"q: got shape {list(shape)}, expected [tokens, heads, width]")
    index, out_shape = ("Ragged", kv_indptr, None, None), (shape[0], shape[1], _LATENT_DIM)
    return decode_tensors(q, rows, format, scale, index, config["sm_scale"], out_shape, qo_indptr)
