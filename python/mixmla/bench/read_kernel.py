# mypy: ignore-errors
"""A Triton kernel that only reads a buffer, to measure the GPU's read bandwidth."""

import torch
import triton
import triton.language as tl

WARPS = 8
WORDS_PER_BLOCK = WARPS * 32 * 4  # One 16-byte load per thread; more were no faster on an H100.


@triton.jit
def _read(words, scratch, count, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + lanes
    loaded = tl.load(words + offsets, mask=offsets < count, other=0, cache_modifier=".cg")
    # A store that almost never happens keeps the compiler from dropping the load.
    tl.store(scratch + lanes, loaded, mask=loaded == 0x5BD1E995)


def read(words: torch.Tensor, scratch: torch.Tensor) -> None:
    """Reads the int32 tensor `words`. `scratch` has WORDS_PER_BLOCK elements."""
    blocks = triton.cdiv(len(words), WORDS_PER_BLOCK)
    _read[(blocks,)](words, scratch, len(words), WORDS_PER_BLOCK, num_warps=WARPS)
