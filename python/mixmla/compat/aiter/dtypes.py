"""AITER's names for torch dtypes. `fp8` is e4m3fn, as on gfx950, not gfx942's e4m3fnuz."""

import torch

fp8 = torch.float8_e4m3fn
fp8_e8m0 = torch.float8_e8m0fnu
fp4x2 = torch.float4_e2m1fn_x2
fp16 = torch.float16
bf16 = torch.bfloat16
fp32 = torch.float32
i32 = torch.int32
