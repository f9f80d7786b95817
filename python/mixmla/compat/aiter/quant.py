"""AITER's per-tensor quantization, which entries apply to the query."""

import torch
from torch import Tensor

from mixmla.compat.aiter import dtypes

_FP8_MAX = torch.finfo(dtypes.fp8).max
_MIN_SCALE = torch.finfo(torch.float32).tiny


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Writes `input`'s largest magnitude over 448 to `scale`, and `input / scale` to `out`."""
    if out.dtype is not dtypes.fp8:
        raise TypeError(f"out: got dtype {out.dtype}, expected {dtypes.fp8}")
    if out.numel() != input.numel():
        raise ValueError(f"out: got shape {list(out.shape)}, expected {list(input.shape)}")
    if scale.dtype is not torch.float32 or scale.numel() != 1:
        raise ValueError(
            f"scale: got {scale.dtype} of shape {list(scale.shape)}, expected one float32"
        )
    values = input.float().reshape(out.shape)
    amax = values.abs().max() if values.numel() > 0 else values.new_zeros(())
    divisor = (amax / _FP8_MAX).clamp_min(_MIN_SCALE)
    out.copy_(values / divisor)
    scale.copy_(divisor)
