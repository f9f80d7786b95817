"""The encoded rows of one layer: a `mixmla.Cache` that grows with the sequences."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor

import mixmla

_GROWTH_TOKENS = 256
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
# An fp8 scale times the softmax scale must not underflow in fp32, and times 448 must not overflow.
_MIN_FP8_SCALE_EXPONENT = -80
_MAX_FP8_SCALE_EXPONENT = 119


def is_encodable(rows: Tensor) -> bool:
    """Whether mixmla supports the dtype and the device of `rows`."""
    return rows.dtype != torch.float64 and (rows.is_cuda or rows.is_cpu)


class RowStorage:
    """Each sequence has one page, which holds its rows in order, padding included.

    Rows are passed as `latent` [batch, 1, tokens, latent_dim] and `rope` [batch, 1, tokens,
    rope_dim]. Every scale is a power of two, so encoding the result of `gather` is lossless.
    """

    def __init__(self, format: mixmla.Format, latent: Tensor, rope: Tensor) -> None:
        self.length = 0
        self._format = format
        self._device = latent.device
        self._widths = latent.shape[-1], rope.shape[-1]
        self._dtypes = latent.dtype, rope.dtype
        is_fp16 = format == "fp16" or (format != "bf16" and latent.dtype == torch.float16)
        self._query_dtype = torch.float16 if is_fp16 else torch.bfloat16
        self._fp8_scale = 2.0**_MIN_FP8_SCALE_EXPONENT if format == "fp8" else None
        self._allocate(len(latent), latent.shape[2])
        self.append(latent, rope)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in _get_paged_tensors(self._cache))

    def append(self, latent: Tensor, rope: Tensor) -> None:
        batch_size, _, token_count, _ = latent.shape
        if batch_size != len(self._pages):
            raise ValueError(
                f"input: got batch size {batch_size}, expected the cache's {len(self._pages)}"
            )
        end = self.length + token_count
        is_read_only = self._cache.data.is_inference() and not torch.is_inference_mode_enabled()
        if end > self._page_size or is_read_only:
            self._reallocate(self._pages.flatten(), end)
        rows = torch.cat([latent, rope], dim=-1).flatten(0, 2).detach()
        if self._format == "fp8" and rows.numel() > 0:
            self._update_fp8_scale(rows)
        mixmla.append(self._cache, rows, self._get_slots(self.length, end).flatten())
        self.length = end

    def gather(self) -> tuple[Tensor, Tensor]:
        """Dequantizes all rows into views `latent` and `rope` of a new tensor."""
        latent_dtype, rope_dtype = self._dtypes
        rows = mixmla.gather(
            self._cache,
            self._get_slots(0, self.length).flatten(),
            torch.promote_types(*self._dtypes),
        )
        rows = rows.view(len(self._pages), 1, self.length, sum(self._widths))
        latent, rope = rows.split_with_sizes(self._widths, dim=-1)
        return latent.to(latent_dtype), rope.to(rope_dtype)

    def attend(
        self, q_latent: Tensor, q_rope: Tensor, mask: Tensor | None, softmax_scale: float
    ) -> Tensor:
        """Runs `mixmla.decode` on queries [batch * q_len, heads, columns].

        `mask` is boolean [batch, 1, q_len, length], or None if q_len is 1 and all rows are visible.
        """
        index: mixmla.BlockTable | mixmla.TopK
        if mask is None:
            lengths = self._pages.new_full((len(self._pages),), self.length)
            index = mixmla.BlockTable(self._pages, lengths)
        else:
            # A slot list expresses any mask, including padding between the turns of a chat.
            slots = torch.where(mask, self._get_slots(0, self.length)[:, None, None], -1)
            index = mixmla.TopK(slots.contiguous().view(-1, self.length))
        q = q_latent.to(self._query_dtype), q_rope.to(self._query_dtype)
        return mixmla.decode(q, self._cache, index, softmax_scale=softmax_scale).to(q_latent.dtype)

    def select_sequences(self, indices: Any) -> RowStorage:
        """Returns a copy of the sequences at `indices`, which is anything that indexes a vector."""
        if isinstance(indices, Tensor):
            indices = indices.to(self._device)
        selection = copy.copy(self)
        selection._reallocate(self._pages.flatten()[indices].flatten(), self.length)
        return selection

    def repeat_sequences(self, repeats: int) -> RowStorage:
        """Returns a copy with each sequence `repeats` times in a row."""
        return self.select_sequences(self._pages.repeat_interleave(repeats))

    def __getstate__(self) -> dict[str, Any]:
        # `pickle` cannot load a float8 tensor, so the data is saved as bytes.
        data = self._cache.data
        return {**vars(self), "_cache": (data.view(torch.uint8), data.dtype, self._cache.scale)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        data, dtype, scale = state["_cache"]
        self._cache = mixmla.Cache(data.view(dtype), self._format, scale, self._widths[0])
        self._device = data.device

    def _update_fp8_scale(self, new_rows: Tensor) -> None:
        """Raises the scale if `new_rows` would saturate, and requantizes the stored rows.

        Reading `amax` synchronizes with the device.
        """
        assert self._fp8_scale is not None
        amax = float(new_rows.abs().nan_to_num_(nan=0.0, posinf=0.0).max())
        if amax <= _FP8_MAX * self._fp8_scale:
            return
        slots = self._get_slots(0, self.length).flatten()
        stored_rows = mixmla.gather(self._cache, slots, torch.float32)
        self._fp8_scale = 2.0 ** min(math.ceil(math.log2(amax / _FP8_MAX)), _MAX_FP8_SCALE_EXPONENT)
        assert self._cache.scale is not None
        self._cache.scale.fill_(self._fp8_scale)
        mixmla.append(self._cache, stored_rows, slots)

    def _allocate(self, batch_size: int, token_count: int) -> None:
        self._page_size = (token_count // _GROWTH_TOKENS + 1) * _GROWTH_TOKENS
        self._pages = torch.arange(batch_size, dtype=torch.int32, device=self._device)[:, None]
        latent_dim, rope_dim = self._widths
        self._cache = mixmla.Cache.empty(
            batch_size,
            self._page_size,
            self._format,
            device=self._device,
            latent_dim=latent_dim,
            rope_dim=rope_dim,
            scale=self._fp8_scale,
        )

    def _reallocate(self, pages: Tensor, token_count: int) -> None:
        """Copies `pages` into a new cache with capacity for `token_count` rows per page."""
        sources = _get_paged_tensors(self._cache)
        self._allocate(len(pages), token_count)
        for source, target in zip(sources, _get_paged_tensors(self._cache), strict=True):
            target[:, : self.length] = source[pages, : self.length]

    def _get_slots(self, begin: int, end: int) -> Tensor:
        """Returns the slots [batch, end - begin] of the positions from `begin` up to `end`."""
        positions = torch.arange(begin, end, dtype=torch.int32, device=self._device)
        return positions.add(self._pages, alpha=self._page_size)


def _get_paged_tensors(cache: mixmla.Cache) -> list[Tensor]:
    """Returns the tensors of `cache` that are [pages, page_size, ...], viewed as bytes."""
    tensors = cache.data, cache.scale
    return [
        tensor.view(torch.uint8) for tensor in tensors if tensor is not None and tensor.ndim > 1
    ]
